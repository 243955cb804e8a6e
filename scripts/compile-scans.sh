#!/usr/bin/env bash
# Makes src/shim/probes/scan.ptx, which is kept in the repository so that a build needs no nvcc.
set -euo pipefail
cd "$(dirname "$0")/../src"

{
  echo "// scripts/compile-scans.sh made this from sources with the SHA-256"
  echo "// $(cat wire/scan.h shim/probes/tally.h shim/probes/scan.cu | sha256sum | cut -d' ' -f1)"
  # The kernels use nothing new, so they can claim a version and a GPU that every supported driver knows.
  nvcc -std=c++20 --expt-relaxed-constexpr -I. -ptx -arch=compute_75 -o /dev/stdout shim/probes/scan.cu |
    sed -E 's/^\.version .*/.version 7.0/; s/^\.target .*/.target sm_52/; s/[[:space:]]+/ /g; s/^ //; /^(\/\/|$)/d'
} >shim/probes/scan.ptx
