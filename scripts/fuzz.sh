#!/usr/bin/env bash
# Runs libFuzzer on each parser. Run scripts/test.sh first: its compiled kernels are the seeds.
# Usage: fuzz.sh [SECONDS FOR EACH] [TARGET...]
set -euo pipefail
source "$(dirname "$0")/setup.sh"

seconds=${1:-180}
targets=("${@:2}")
((${#targets[@]})) ||
  targets=(check print export capture events layouts sass ptx_body triton declaration hlo fatbin cubin ptx name)

set_up_tests
# Older ones cannot compile libstdc++'s ranges.
install_packages clang-16 libclang-rt-16-dev
CC=clang-16 CXX=clang++-16 build build-fuzz -DKSPY_TESTS=ON -DKSPY_SAMPLES=OFF \
  -DKSPY_TEST_PROGRAMS="$root/build/programs" -DCMAKE_CXX_FLAGS_RELEASE='-O1 -D_GLIBCXX_ASSERTIONS' \
  -DKSPY_SANITIZE=fuzzer-no-link,address,undefined -- fuzzer
cd "$root/build-fuzz"

# The readers' warnings are dropped. What makes a target fail is saved here, as TARGET-crash-HASH or the like.
# With this much code, the entropic schedule takes most of the time.
for target in "${targets[@]}"; do
  mkdir -p "corpus/$target"
  FUZZ_TARGET=$target FUZZ_SEEDS=corpus/$target tests/fuzzer -max_total_time="$seconds" -max_len=65536 -timeout=10 \
    -entropic=0 -close_fd_mask=2 -verbosity=0 -print_final_stats=1 -artifact_prefix="$target-" "corpus/$target"
done
