#!/usr/bin/env bash
# Builds dist/: the sdist, and from it a wheel that needs only glibc 2.17. It needs micromamba, and installs the rest.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

platform=manylinux_2_17_x86_64
toolchain=$deps/manylinux
work=$root/build-wheel
compiler=$toolchain/bin/x86_64-conda-linux-gnu

conda_packages=(sysroot_linux-64=2.17 gxx_impl_linux-64=12.4 elfutils=0.194 lz4-c=1.10 lz4-c-static=1.9.4
  liblzma-devel nlohmann_json=3.11.2 pcre2=10.47 xxhash=0.8.3 zlib zstd-static=1.5.7)
# conda-forge has these only as shared libraries, which would need a recent libstdc++. spdlog needs fmt.
debian_sources=(cli11 fmtlib spdlog simdjson)
# The conda packages whose code is in the wheel.
conda_carried=(bzip2 elfutils liblzma libzlib lz4-c nlohmann_json pcre2 xxhash zstd)

# Downloads into the current folder, and leaves the machine's own lists of packages alone.
download_debian_sources() {
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
  mkdir lists
  echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian bookworm main" \
    >sources.list
  "${apt[@]}" update
  "${apt[@]}" source "${debian_sources[@]}"
}

build_debian_sources() (
  mkdir "$toolchain/src"
  cd "$toolchain/src"
  download_debian_sources
  for name in "${debian_sources[@]}"; do
    cmake -S "$name"-*/ -B "build-$name" -G Ninja --log-level=ERROR --no-warn-unused-cli -DCMAKE_BUILD_TYPE=Release \
      -DCMAKE_INSTALL_PREFIX="$toolchain" -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_POSITION_INDEPENDENT_CODE=ON \
      -DBUILD_SHARED_LIBS=OFF -DCLI11_BUILD_{TESTS,EXAMPLES,DOCS}=OFF -DFMT_{TEST,DOC}=OFF \
      -DSPDLOG_FMT_EXTERNAL=ON -DSPDLOG_BUILD_EXAMPLE=OFF
    cmake --build "build-$name" --parallel "$(nproc)" --target install
    cat "$name"-*/LICENSE* >"$toolchain/licenses/$name.txt"
  done
)

set_up_toolchain() {
  local stamp=$deps/manylinux.installed wanted="${conda_packages[*]} ${debian_sources[*]}" name unpacked
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  if ! command -v micromamba >/dev/null; then
    echo "kspy: the wheel is built with conda-forge's compiler, which needs micromamba on the PATH" >&2
    exit 2
  fi
  rm -rf "$toolchain" "$stamp"
  micromamba create --yes --prefix "$toolchain" --override-channels --channel conda-forge "${conda_packages[@]}"
  # This would write the toolchain's path into everything that is linked.
  rm -f "$toolchain"/lib/gcc/*/*/specs
  mkdir "$toolchain/licenses"
  for name in "${conda_carried[@]}"; do
    unpacked=$(jq -r --arg name "$name" 'select(.name == $name).extracted_package_dir' "$toolchain"/conda-meta/*.json)
    cp -R "$unpacked/info/licenses" "$toolchain/licenses/$name"
  done
  mkdir "$toolchain/licenses/gcc"
  cp "$toolchain/share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION" /usr/share/common-licenses/GPL-3 "$toolchain/licenses/gcc"
  cp /usr/share/common-licenses/GPL-3 "$toolchain/licenses/elfutils"
  cp "$toolchain/share/doc/pcre2/LICENCE.md" "$toolchain/licenses/pcre2"
  build_debian_sources
  # Debian's demangler, as in any other build. It uses nothing recent of glibc.
  cp -R /usr/include/libiberty "$toolchain/include"
  cp /usr/lib/x86_64-linux-gnu/libiberty.a "$toolchain/lib"
  cp /usr/share/doc/libiberty-dev/copyright "$toolchain/licenses/libiberty.txt"
  echo "$wanted" >"$stamp"
}

install_packages cmake ninja-build pkg-config jq python3-venv debian-archive-keyring dpkg-dev libiberty-dev
pip_install packaging auditwheel==6.4.2 build==1.3.0 scikit-build-core==1.2.1 wheel==0.45.1 \
  nvidia-cuda-crt==13.0.88 nvidia-cuda-runtime==13.0.96
python=$deps/venv/bin/python
export CC=$compiler-gcc CXX=$compiler-g++ CMAKE_PREFIX_PATH=$toolchain PKG_CONFIG_LIBDIR=$toolchain/lib/pkgconfig
set_up_toolchain >&2

rm -rf "$work" "$root"/dist/kspy-*
mkdir -p "$work/source"
"$python" -m build --no-isolation --sdist --outdir "$root/dist" "$root" >&2
tar -xf "$root"/dist/kspy-*.tar.gz -C "$work/source" --strip-components=1
cp -R "$toolchain/licenses" "$work/source/third-party"

# libkspy.so keeps its symbols, for backtraces and the benchmarks.
CXXFLAGS="-include $work/source/scripts/old_glibc.h" CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) \
  LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--as-needed,--strip-debug,-rpath-link,$toolchain/lib" \
  "$python" -m build --no-isolation --wheel --outdir "$work" "$work/source" -Cbuild-dir="$work/build" \
  -Ccmake.define.CMAKE_BUILD_RPATH="$toolchain/lib" -C'wheel.license-files=LICENSE;third-party/**/*' >&2

# Only a wheel that passes the audit gets the tag.
"$python" -m auditwheel show "$work"/kspy-*.whl | tee "$work/audit.txt" >&2
grep -qF "following platform tag: \"$platform\"" < <(tr -s '\n' ' ' <"$work/audit.txt")
mv "$work/$("$python" -m wheel tags --platform-tag "$platform.manylinux2014_x86_64" "$work"/kspy-*.whl)" "$root/dist"
ls "$root"/dist/kspy-*.whl
