add_library(mock_objects OBJECT driver.cpp graphs.cpp kernels.cpp memory.cpp modules.cpp probes.cpp rare_calls.cpp
                                streams.cpp transfers.cpp triton_calls.cpp edited_kernels.cpp)
target_link_libraries(mock_objects PUBLIC kspy_cuda_headers kspy_binary)

function(kspy_mock_library target folder name version)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name}.so SUFFIX .${version}
                                             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/programs/${folder})
  # Like NVIDIA's libraries, it calls and hands out its own functions, whatever is preloaded.
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions)
endfunction()

kspy_mock_library(mock_driver mock cuda 1)
target_link_libraries(mock_driver PRIVATE mock_objects)

kspy_mock_library(mock_old_driver mock_old cuda 1)
target_link_libraries(mock_old_driver PRIVATE mock_objects)
target_link_options(mock_old_driver PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/old_driver.map)

# The real runtime refuses a mock driver, so a launch that passes both layers needs a mock runtime too.
foreach(major 12 13)
  kspy_mock_library(mock_runtime${major} mock_runtime cudart ${major} runtime.cpp)
  target_compile_definitions(mock_runtime${major} PRIVATE MAJOR=${major})
  target_link_libraries(mock_runtime${major} PRIVATE kspy_cuda_headers kspy_options ${CMAKE_DL_LIBS})
  target_link_options(mock_runtime${major} PRIVATE LINKER:--default-symver)
endforeach()

kspy_mock_library(mock_blas mock cublas 13 blas.cpp)
target_link_libraries(mock_blas PRIVATE mock_driver kspy_options)
kspy_mock_library(mock_cupti mock cupti 13 cupti.cpp)
find_path(cupti_include cupti.h HINTS ${KSPY_CUDA_ROOT} ${KSPY_CUDA_ROOT}/extras/CUPTI PATH_SUFFIXES include REQUIRED)
target_include_directories(mock_cupti SYSTEM PRIVATE ${cupti_include})
target_link_libraries(mock_cupti PRIVATE mock_driver kspy_cuda_headers)
add_library(mock_torch SHARED torch.cpp)
foreach(type bool int)
  add_library(mock_torch_with_${type} SHARED torch.cpp)
  target_compile_definitions(mock_torch_with_${type} PRIVATE LAST_PARAMETER=${type})
endforeach()
set(KSPY_TEST_TORCH ${PROJECT_SOURCE_DIR}/.deps/torch/torch CACHE PATH "The PyTorch that the hooks are tested on")
if(EXISTS ${KSPY_TEST_TORCH})
  add_library(real_torch SHARED ../libtorch.cpp)
  target_compile_options(real_torch PRIVATE -O0)
  target_include_directories(real_torch SYSTEM PRIVATE ${KSPY_TEST_TORCH}/include)
  target_link_libraries(real_torch PRIVATE ${KSPY_TEST_TORCH}/lib/libtorch_cpu.so ${KSPY_TEST_TORCH}/lib/libc10.so)
endif()
add_library(strange_python SHARED strange_python.cpp)

add_executable(scenarios scenarios.cpp)
target_link_libraries(scenarios PRIVATE kspy_options kspy_cuda_headers mock_driver Threads::Threads)
target_compile_definitions(scenarios PRIVATE KERNELS="${PROJECT_BINARY_DIR}/programs/kernels.fatbin")
