#!/usr/bin/env bash
# Runs every linter, with warnings as errors. It installs what it needs.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

set_up_tests
install_packages git shellcheck
# Pinned, because each version of these formats and warns a little differently.
pip_install linters clang-format==19.1.7 clang-tidy==23.1.7 ruff==0.11.13 mypy==1.15.0
build build -DKSPY_TESTS=ON -- kspy
cd "$root"
PATH=$deps/venv/bin:$PATH

files() { git ls-files --cached --others --exclude-standard "$@"; }

shellcheck -x --source-path=SCRIPTDIR .ci/run scripts/*.sh
ruff check --quiet
ruff format --quiet --check
mypy
files '*.c' '*.cpp' '*.h' '*.hpp' '*.cu' | xargs clang-format --dry-run --Werror

# Makes clang-tidy's messages about a joined file name the source that the line came from.
name_sources() {
  awk -F: -v OFS=: '$1 ~ /\.joined\.cxx$/ {
    joined = $1
    for (number = 1; number <= $2 && (getline text <joined) > 0; ++number)
      if (split(text, words, "\"") == 3 && words[1] == "#line 1 ") { $1 = words[2]; first = number }
    close(joined)
    $2 -= first
  } 1'
}
tidy() { xargs -L 1 -P "$(nproc)" clang-tidy --quiet --extra-arg=-w "$@" 2> >(grep -Ev ' generated\.$|Processing file' >&2) | name_sources; }

# Most of the time goes to the libraries' headers, so the files of a unit are checked together. They are joined, because
# some checks pass over whatever is included.
mapfile -t units < <(jq -r '.[].file | select(test("/Unity/"))' build/compile_commands.json)
cuda=$(dirname "$(sed -n 's/^KSPY_CUDA_INCLUDE:PATH=//p' build/CMakeCache.txt)")
outside=(-std=c++20 -Iinclude -isystem "$cuda/include" -isystem "$cuda/include/cccl" -isystem "$cuda/extras/CUPTI/include")
{
  for unit in "${units[@]}"; do
    sed -n 's/^#include "\(.*\)"$/\1/p' "$unit" | xargs awk 'FNR == 1 { print "#line 1 \"" FILENAME "\"" } 1' \
      >"${unit%.cxx}.joined.cxx"
    echo "-p build ${unit%.cxx}.joined.cxx"
  done
  files '*.cpp' | while read -r file; do
    if grep -qF "\"$root/$file\"" /dev/null "${units[@]}"; then
      continue
    elif grep -qF "\"$root/$file\"" build/compile_commands.json; then
      echo "-p build $file"
    elif [[ $file != *cupti* ]] || [[ -f $cuda/include/cupti.h || -d $cuda/extras/CUPTI ]]; then
      echo "$file -- ${outside[*]} -Isrc -Itests" # Only nvcc or a GPU machine compiles it.
    fi
  done
} | tidy

# clang cannot read CUDA 13's device headers, so it gets each .cu file as C++. The one in tests/data needs
# a newer toolkit.
files '*.cu' ':!tests/data' | while read -r file; do
  copy=build/lint/$file.cpp
  mkdir -p "$(dirname "$copy")"
  sed -E 's/__noinline__ //; s/([[:alnum:]_:]+)<<<(.*)>>>/configure_launch(\2), \1/' "$file" >"$copy"
  echo "$copy -- ${outside[*]} -Isrc -I$(dirname "$file") -include scripts/lint_prelude.h"
done | tidy --checks=-performance-unnecessary-value-param,-readability-redundant-lambda-parameter-list
echo "kspy: the linters found nothing"
