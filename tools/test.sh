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

# The oldest and the newest NVRTC that docs/install.md names.
if ! grep -q '^FUSEC_CUDA_PATH:.*=OFF$' build/CMakeCache.txt; then
  for wheel in 'nvidia-cuda-nvrtc-cu12==12.0.*' 'nvidia-cuda-nvrtc==13.*'; do
    folder=$PWD/.venv/nvrtc-${wheel//[^0-9]/}
    [[ -d $folder/nvidia ]] || install_wheels --no-deps --target "$folder" "$wheel"
    FUSEC_CUDA_PATH=$folder/nvidia XDG_CACHE_HOME=$PWD/build/test/cache \
      build/bin/fusec-tests --gtest_filter='AnyNvrtc.*'
  done
fi
