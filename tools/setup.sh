#!/usr/bin/env bash
# Installs what is missing on Debian or Ubuntu, and builds into build/. Other scripts source it.
#
# usage: tools/setup.sh [CMAKE_OPTION...]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

build_packages=(g++ cmake ninja-build llvm-dev libfmt-dev zlib1g-dev libzstd-dev libarchive-dev
                nettle-dev libbz2-dev liblzma-dev libexif-dev libpng-dev libjpeg-dev
                libcurl4-openssl-dev)
# NVRTC 12 compiles for sm_75 and newer, and its code loads on drivers for CUDA 12 and 13.
cuda_wheels=(nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12 nvidia-cuda-cupti-cu12)

note() { echo "${0##*/}: $*" >&2; }

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    note "there is no sudo; run this as root, and then try again: $*"
    return 1
  fi
}

install_packages() {
  if ! command -v apt-get >/dev/null; then
    note "this is not Debian or Ubuntu, so these must be installed already: $*"
    return
  fi
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status} ' "$package" 2>/dev/null) =~ (^| )installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  note "installing ${missing[*]}"
  as_root apt-get update -qq || note "some package lists could not be updated"
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

# Into .venv/, which leaves the system's Python alone.
install_wheels() {
  if [[ ! -x .venv/bin/pip ]]; then
    install_packages python3-venv ca-certificates && python3 -m venv .venv || return
  fi
  .venv/bin/pip install --quiet --disable-pip-version-check "$@"
}

# In the places where cmake/Cuda.cmake looks.
has_cuda_toolkit() {
  local root
  for root in ${CUDA_HOME:-} ${CUDA_PATH:-} /usr/local/cuda /opt/cuda /usr; do
    if [[ -f $root/include/nvrtc.h ]]; then
      grep -qsE 'define CUDA_VERSION +1[2-9][0-9]{3}' "$root/include/cuda.h"
      return
    fi
  done
  return 1
}

cuda_wheel_folder() {
  local header
  header=$(compgen -G '.venv/lib/python3*/site-packages/nvidia/cuda_nvrtc/include/nvrtc.h') &&
    echo "$PWD/${header%/cuda_nvrtc/*}"
}

configure() {
  install_packages "${build_packages[@]}"
  local cuda=${FUSEC_CUDA_PATH:-}
  if [[ -z $cuda ]] && ! has_cuda_toolkit && ! cuda=$(cuda_wheel_folder); then
    note "there is no CUDA toolkit (12 or newer): taking headers and NVRTC from NVIDIA's wheels"
    if ! { install_wheels "${cuda_wheels[@]}" && cuda=$(cuda_wheel_folder); }; then
      note "that failed, so the CUDA parts are skipped"
      cuda=OFF
    fi
  fi
  cmake -S . -B build -G Ninja --log-level=NOTICE "-DFUSEC_CUDA_PATH=$cuda" "$@"
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
  configure "$@"
  cmake --build build --target fusec fusec-opt fusec-time
fi
