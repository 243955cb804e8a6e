#!/bin/sh
# Builds the reproducer and runs it. It needs a C++ compiler, the CUDA toolkit's cuda.h, and NVIDIA's driver.
# Usage: run.sh [--rtol X] [--atol X] [--together]
# Exits 0 if the results match, 1 if they differ or the launch fails, 2 on an error, and 3 if it cannot tell.
# Afterwards, tools can run the program itself: compute-sanitizer ./reproducer, or ncu ./reproducer
cd -- "$(dirname -- "$0")" || exit 2
if [ ! reproducer -nt main.cpp ] || [ ! reproducer -nt reproducer.h ]; then
  nvcc=$(command -v nvcc) && beside_nvcc=$(dirname -- "$(readlink -f -- "$nvcc")")/..
  cuda=${CUDA_HOME:-${beside_nvcc:-/usr/local/cuda}}
  "${CXX:-c++}" -std=c++17 -O1 -g -I"$cuda/include" main.cpp -L"$cuda/lib64/stubs" -lcuda -o reproducer || exit 2
fi
exec ./reproducer "$@"
