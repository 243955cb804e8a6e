#!/usr/bin/env bash
# Runs the collector and the parsers under ASan and UBSan, and the ring under TSan. Run scripts/test.sh first.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

set_up_tests
install_packages clang-16 libclang-rt-16-dev # As in fuzz.sh.
cd "$root"
options=(-DKSPY_TESTS=ON -DKSPY_TEST_PROGRAMS="$root/build/programs")

# Unoptimised clang compiles this in a third of GCC's time, and its program starts sooner, more so with no relocations.
CC=clang-16 CXX=clang++-16 build build-asan "${options[@]}" -DKSPY_SANITIZE=address,undefined -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS=-fsanitize-address-use-after-return=never -DCMAKE_EXE_LINKER_FLAGS=-no-pie -- kspy unit_tests
# These take no sanitizer.
cp build/lib/libkspy* build-asan/lib
cp -R build/libexec build-asan

build-asan/tests/unit_tests --gtest_brief=1 --gtest_filter='-Libraries/*' &
# A report from a collector in the background would otherwise go unseen.
reports=$(mktemp -d)
trap 'rm -r "$reports"' EXIT
# Following __tls_get_addr, LeakSanitizer can misread a loaded library's thread-local block and crash:
# https://github.com/google/sanitizers/issues/1322
ASAN_OPTIONS=log_path=$reports/report:intercept_tls_get_addr=0 UBSAN_OPTIONS=log_path=$reports/report \
  KSPY_TEST_PREFIX=$root/build-asan "$deps/venv/bin/python" -m pytest -n "$test_workers" -m 'not gpu'
if grep -r '' "$reports"; then exit 1; fi
wait $!

build build-tsan "${options[@]}" -DKSPY_SANITIZE=thread -DCMAKE_CXX_FLAGS_RELEASE=-O1 -- ring_tests
# Older ThreadSanitizers cannot cope with the address randomisation of newer kernels.
setarch -R build-tsan/tests/ring_tests --gtest_brief=1
