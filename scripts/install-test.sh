#!/usr/bin/env bash
# Installs kspy as its users do, outside the checkout, and traces a sample with each install: the wheel, which is built
# from the sdist, on this glibc and on 2.17; then the last commit, by its git URL. Run scripts/test.sh first.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

set_up_tests
install_packages ccache git
wheel=$("$root/scripts/wheel.sh")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

expect_axpy() { jq -es 'any(.type == "launch" and .["label"] == "axpy<float>" and .args[0].value == 1000)' >/dev/null; }

# check_install NAME PIP ARGUMENTS...
check_install() {
  /usr/bin/python3 -m venv "$1"
  local PATH=$scratch/$1/bin:$PATH
  pip install --quiet --disable-pip-version-check "${@:2}"
  kspy run -o "$1.jsonl.zst" "$root/build/samples/axpy" >/dev/null
  python -c 'import json, sys, kspy; print(*map(json.dumps, kspy.read(sys.argv[1])))' "$1.jsonl.zst" | expect_axpy
  [[ $(man --where kspy) == "$scratch/$1"/* ]]
  echo "kspy: the $1 install works"
}

in_old_root() {
  unshare --map-root-user --mount sh -ec 'mount --rbind /dev old/dev; mount --rbind /proc old/proc; chroot old "$@"' - "$@"
}

# The root holds only conda-forge's copy of glibc 2.17, the wheel's files, and a sample with its runtime.
check_old_glibc() {
  local toolchain=$deps/manylinux runtime=$deps/cuda12/nvidia/cuda_runtime/lib/libcudart.so.12
  mkdir -p old/{dev,proc,tmp,kspy/bin,kspy/lib}
  cp -a "$toolchain/x86_64-conda-linux-gnu/sysroot/lib64" old
  cp -a wheel/bin/kspy old/kspy/bin
  cp -a wheel/lib/{kspy,libkspy.so} old/kspy/lib
  cp "$runtime" old/lib64
  # CUDA 12 is the last to run there. As in tests/programs, this is the launch code that its compiler generates.
  "$nvcc" -ccbin "$toolchain/bin/x86_64-conda-linux-gnu-g++" --legacy-launch-seq --cudadevrt none -cudart none \
    -Xcompiler -static-libstdc++,-static-libgcc -o old/axpy "$root/samples/axpy.cu" -Lold/lib64 -l:libcudart.so.12
  in_old_root /lib64/libc.so.6 | grep 'version 2\.17'
  in_old_root /kspy/bin/kspy run /axpy | expect_axpy
  echo "kspy: the wheel works on glibc 2.17"
}

check_install wheel --no-index "$wheel"
check_old_glibc
# What another compiler and another glibc could break, and what an install must bring along.
PATH=$(dirname "$nvcc"):$PATH KSPY_TEST_PREFIX=$scratch/wheel "$deps/venv/bin/python" -m pytest -n "$test_workers" \
  -m 'not gpu' -k 'not installed_tree' "$root"/tests/{python,help,shim/test_loader.py,shim/test_api.py,collect/test_signals.py}

# With the same compiler, options and relative paths as build/, a unit that has not changed comes from ccache. The rest,
# which include pip's CUDA headers, are compiled unoptimised, because that takes half as long.
printf '#!/bin/sh\nexec "$@" -O0\n' >unoptimised
chmod +x unoptimised
CXX=c++ TMPDIR=$scratch CCACHE_BASEDIR=$scratch CCACHE_READONLY=1 CCACHE_PREFIX=$scratch/unoptimised \
  check_install git --config-settings={build-dir=build,cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache} \
  --config-settings=cmake.define.KSPY_WERROR="${KSPY_WERROR:-OFF}" "git+file://$root@$(git -C "$root" rev-parse HEAD)"
