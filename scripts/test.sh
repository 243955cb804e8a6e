#!/usr/bin/env bash
# Builds kspy and runs its tests. It installs what it needs. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh"

set_up_tests
build build -DKSPY_TESTS=ON -DKSPY_WERROR="${KSPY_WERROR:-OFF}"
cd "$root"

build/tests/unit_tests --gtest_brief=1
PATH=$(dirname "$nvcc"):$PATH "$deps/venv/bin/python" -m pytest -n "$(nproc)" "$@"
