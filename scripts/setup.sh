#!/usr/bin/env bash
# Sourced by the other scripts. Installs what a fresh Debian or Ubuntu machine lacks: system packages
# with apt, and everything else under .deps/ in the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
deps=$(realpath -m "$root/.deps") # Worktrees can share it through a link.
export test_workers=$((2 * $(nproc))) # Tests spend half their time waiting.
# PyTorch is installed without bytecode, since little of it is used. Unless Python keeps what it compiles, each test that
# imports it takes more than twice as long.
unset PYTHONDONTWRITEBYTECODE

# .ci/run has two scripts going at once, and neither apt nor pip may run twice.
one_at_a_time() { mkdir -p "$deps" && flock --close "$deps" "$@" >&2; }

install_packages() {
  local missing=() package sudo=()
  if ! command -v dpkg-query >/dev/null; then
    echo "kspy: this is not Debian or Ubuntu. Make sure that the equivalents of these are installed: $*" >&2
    return
  fi
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "kspy: installing ${missing[*]}" >&2
  one_at_a_time "${sudo[@]}" apt-get update -qq
  one_at_a_time "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# pip_install NAME ARGUMENTS...: does nothing if NAME was last installed with the same arguments.
pip_install() {
  local stamp=$deps/$1.installed
  shift
  [[ -f $stamp && $(<"$stamp") == "$*" ]] && return
  [[ -x $deps/venv/bin/pip ]] || /usr/bin/python3 -m venv "$deps/venv"
  one_at_a_time "$deps/venv/bin/pip" install --quiet --disable-pip-version-check "$@"
  echo "$*" >"$stamp"
}

# Sets $nvcc: the machine's own if it is from CUDA 12.4 or later, else one from NVIDIA's packages.
find_nvcc() {
  local release
  for nvcc in "${CUDA_HOME:-/nonexistent}/bin/nvcc" "$(command -v nvcc || true)" /usr/local/cuda/bin/nvcc; do
    [[ -x $nvcc ]] || continue
    release=$("$nvcc" --version | sed -n 's/.*release \([0-9]*\)\.\([0-9]*\).*/\1 * 100 + \2/p') || continue
    ((release >= 1204)) && return
  done
  pip_install cuda --upgrade --target "$deps/cuda" nvidia-cuda-nvcc==13.0.88 nvidia-cuda-crt==13.0.88 \
    nvidia-nvvm==13.0.88 nvidia-cuda-runtime==13.0.96 nvidia-cuda-cccl==13.0.85 nvidia-cuda-culibos==13.0.85 \
    nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-cupti==13.0.85 nvidia-nvtx==13.0.85
  ln -sfn lib "$deps/cuda/nvidia/cu13/lib64" # Where nvcc looks.
  nvcc=$deps/cuda/nvidia/cu13/bin/nvcc
}

set_up_build() {
  install_packages g++ cmake ninja-build pkg-config jq python3-venv libcli11-dev libdw-dev libfmt-dev libiberty-dev \
    liblz4-dev libpcre2-dev libsimdjson-dev libspdlog-dev libxxhash-dev libzstd-dev nlohmann-json3-dev
  find_nvcc
}

# Each CPython whose stacks kspy reads. Without micromamba, their tests are skipped.
install_pythons() {
  local version build
  command -v micromamba >/dev/null || return 0
  for version in 3.9 3.10 3.11 3.12 3.13 3.13t 3.14 3.14t 3.15; do
    [[ -x $deps/python/$version/bin/python ]] && continue
    [[ $version == *t ]] && build=python-freethreading || build=python
    micromamba create --quiet --yes --prefix "$deps/python/$version" --override-channels --channel conda-forge \
      "$build=${version%t}" >&2
  done
}

set_up_tests() {
  set_up_build
  install_packages libgtest-dev libbenchmark-dev binutils gdb graphviz make locales openmpi-bin strace time zstd
  install_packages bash-completion man-db zsh
  pip_install pytest pytest==8.3.5 pytest-xdist==3.6.1 numpy==2.2.6
  # The schema's validator, and the engines that run the docs' queries.
  pip_install readers jsonschema-rs==0.66.1 duckdb==1.4.1 pandas==2.3.3 zstandard==0.25.0
  pip_install perfetto perfetto==0.59.1 protobuf==7.37.1
  # CUDA 12's runtime and assembler, to test with both major versions.
  pip_install cuda12 --upgrade --target "$deps/cuda12" nvidia-cuda-runtime-cu12==12.9.79 nvidia-cuda-nvcc-cu12==12.4.131
  # kspy show needs the first, and the second is what kspy kernels is checked against.
  pip_install tools --upgrade --target "$deps/tools" nvidia-cuda-nvdisasm==13.2.86 nvidia-cuda-cuobjdump==13.2.86
  # The tests make cuBLASLt's descriptors with its newest release.
  pip_install cublas --upgrade --no-deps --target "$deps/cublas" nvidia-cublas==13.11.0.59
  # The newest PyTorch that kspy knows, with the two libraries that libtorch_cpu.so needs. It is never imported.
  pip_install torch --upgrade --no-deps --no-compile --python-version 3.12 --only-binary :all: --target "$deps/torch" \
    torch==2.16.0 nvidia-cuda-runtime==13.2.86 nvidia-cuda-cupti==13.2.86
  # A whole PyTorch with its Triton. Their operators run on the CPU, and their kernels on the mock driver.
  pip_install pytorch --upgrade --no-compile --target "$deps/pytorch" torch==2.11.0
  # The headers and the runtime that kspy's tables are compared with.
  pip_install newest-cuda --upgrade --no-deps --target "$deps/newest-cuda" nvidia-cuda-runtime==13.5.76
  install_pythons
}

# configure FOLDER [CMAKE OPTIONS...]
configure() {
  local folder=$root/$1 options=("${@:2}")
  [[ -f $folder/CMakeCache.txt ]] || options+=(-G Ninja)
  cmake -S "$root" -B "$folder" --log-level=WARNING -DKSPY_NVCC="$nvcc" "${options[@]}" >&2
}

# build FOLDER [CMAKE OPTIONS...] [-- TARGETS...]
build() {
  local name=$1 options=()
  shift
  while (($#)) && [[ $1 != -- ]]; do
    options+=("$1")
    shift
  done
  configure "$name" "${options[@]}"
  cmake --build "$root/$name" --parallel "$(nproc)" "$@" >&2
}
