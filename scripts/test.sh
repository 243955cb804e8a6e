#!/usr/bin/env bash
# Builds kspy and runs its tests. It installs what it needs. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

set_up_build
set_up_tests & # It mostly waits for downloads.
build build -DKSPY_WERROR="${KSPY_WERROR:-OFF}" -- kspy
wait $!
build build -DKSPY_TESTS=ON
cd "$root"

build/tests/unit_tests --gtest_brief=1 &
PATH=$(dirname "$nvcc"):$PATH "$deps/venv/bin/python" -m pytest -n "$test_workers" "$@"
wait $!
