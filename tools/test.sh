#!/usr/bin/env bash
# Installs what is missing, builds everything and runs the tests.
#
# usage: tools/test.sh [CMAKE_OPTION...]
source "$(dirname "$0")/setup.sh"

# lit and FileCheck come with llvm-dev.
install_packages python3 libgtest-dev libgmock-dev
configure -DFUSEC_TESTS=ON "$@"
cmake --build build
ctest --test-dir build --parallel "$(nproc)" --output-on-failure
