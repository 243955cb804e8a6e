find_package(GTest REQUIRED)
find_package(benchmark REQUIRED)

add_library(test_paths INTERFACE)
target_include_directories(test_paths INTERFACE .)
# A sanitized build reads the fixtures of the plain one.
set(KSPY_TEST_PROGRAMS ${PROJECT_BINARY_DIR}/programs CACHE PATH "The compiled kernels that the tests read")
target_compile_definitions(
  test_paths INTERFACE TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data" TEST_PROGRAMS="${KSPY_TEST_PROGRAMS}"
                       CUDA_ROOT="${KSPY_CUDA_ROOT}")

add_library(test_support STATIC support/corpus.cpp support/fake_process.cpp layouts/survey.cpp)
target_link_libraries(test_support PUBLIC test_paths kspy_launcher)
file(GLOB fuzz_targets CONFIGURE_DEPENDS fuzz/*targets.cpp)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
file(GLOB unit_tests CONFIGURE_DEPENDS */*_test.cpp)
add_executable(unit_tests ${unit_tests} ${fuzz_targets})
target_link_libraries(unit_tests PRIVATE test_support kspy_analyze GTest::gtest_main)
target_compile_options(unit_tests PRIVATE -O0)
set_target_properties(unit_tests test_support PROPERTIES UNITY_BUILD ${KSPY_UNITY} UNITY_BUILD_BATCH_SIZE 0)

add_executable(ring_tests EXCLUDE_FROM_ALL wire/ring_test.cpp)
target_include_directories(ring_tests PRIVATE .)
target_link_libraries(ring_tests PRIVATE kspy_wire GTest::gtest_main)

add_executable(layout_survey layouts/main.cpp)
target_link_libraries(layout_survey PRIVATE test_support)

add_executable(play_corpus golden/play_corpus.cpp)
target_link_libraries(play_corpus PRIVATE test_support)
set_target_properties(play_corpus PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/programs)

add_executable(collector_bench bench/collector_bench.cpp)
target_link_libraries(collector_bench PRIVATE test_support benchmark::benchmark_main)

add_executable(readers_bench EXCLUDE_FROM_ALL bench/readers_bench.cpp ${fuzz_targets})
target_link_libraries(readers_bench PRIVATE test_support kspy_analyze benchmark::benchmark_main)

if(KSPY_SANITIZE MATCHES fuzzer)
  add_executable(fuzzer fuzz/main.cpp ${fuzz_targets} support/corpus.cpp)
  target_link_libraries(fuzzer PRIVATE test_paths kspy_launcher kspy_analyze)
  target_compile_options(fuzzer PRIVATE -O0)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()

if(NOT KSPY_SANITIZE)
  add_subdirectory(programs)
endif()
