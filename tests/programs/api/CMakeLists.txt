# A user's project. The tests build it against an installed kspy.
cmake_minimum_required(VERSION 3.22)
project(api_user LANGUAGES CUDA)
find_package(kspy 0.1 REQUIRED)

foreach(runtime Static Shared)
  add_executable(lookups_${runtime} lookups.cu)
  set_target_properties(lookups_${runtime} PROPERTIES CUDA_RUNTIME_LIBRARY ${runtime} CUDA_STANDARD 17
                                                      CUDA_ARCHITECTURES "90;100-real")
  target_compile_options(lookups_${runtime} PRIVATE --extended-lambda)
  target_link_libraries(lookups_${runtime} PRIVATE kspy::kspy)
endforeach()
