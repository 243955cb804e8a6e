cmake_minimum_required(VERSION 3.22)
project(kspy VERSION 0.2.0 DESCRIPTION "strace for CUDA kernels" LANGUAGES C CXX)

option(KSPY_SAMPLES "Build the samples, which needs nvcc" ON)
option(KSPY_TESTS "Build the tests and benchmarks, which needs nvcc" OFF)
option(KSPY_WERROR "Treat warnings as errors" OFF)
option(KSPY_UNITY "Compile each folder as one unit: quicker for a whole build, slower after a small edit" ON)
option(KSPY_SMALL_UNITS "With KSPY_UNITY, make each folder and subfolder a unit of its own" OFF)
set(KSPY_SANITIZE "" CACHE STRING "Sanitizers for everything but libkspy.so, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# A build tree has the shape of an installed one: each half finds the other by its own path.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(scripts/dependencies.cmake)
if(KSPY_SAMPLES OR KSPY_TESTS)
  include(scripts/cuda.cmake)
else()
  include(scripts/cuda_headers.cmake)
endif()

add_library(kspy_options INTERFACE)
target_include_directories(kspy_options INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(kspy_options INTERFACE KSPY_VERSION="${PROJECT_VERSION}")
target_compile_options(kspy_options INTERFACE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
                                              # GCC 12 reports overlaps in plain string concatenation (its bug 105329).
                                              $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>
                                              $<$<BOOL:${KSPY_WERROR}>:-Werror>)

add_subdirectory(src)
add_subdirectory(samples)
if(KSPY_TESTS)
  add_subdirectory(tests)
endif()

install(FILES LICENSE README.md CHANGELOG.md CONTRIBUTING.md DESTINATION share/doc/kspy)
install(DIRECTORY docs DESTINATION share/doc/kspy)
