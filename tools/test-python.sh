#!/usr/bin/env bash
# Installs PyTorch, ONNX, Triton and fusec's own wheel into build-python/, and runs test/python.
#
# usage: tools/test-python.sh [-DCMAKE_OPTION...]
source "$(dirname "$0")/setup.sh"

python=build-python/bin/python
pip_install() { $python -m pip install --quiet --disable-pip-version-check "$@"; }

if [[ ! -x $python ]] && command -v micromamba >/dev/null; then
  # PyPI's PyTorch comes with gigabytes of CUDA libraries. conda-forge has a CPU build.
  micromamba create --quiet --yes --prefix "$PWD/build-python" --channel conda-forge \
    python=3.12 pytorch-cpu torchvision pip
elif [[ ! -x $python ]]; then
  install_packages python3-dev python3-venv ca-certificates
  python3 -m venv build-python
fi
pip_install --requirement test/python/requirements.txt

install_packages make
configure "$@"
cmake --build build --target fusec fusec-opt fusec-time
# With the compiler and options of build/, so that ccache has all but the module itself.
cached() { sed -n "s/^$1:[A-Z]*=//p" build/CMakeCache.txt; }
options="-DFUSEC_CUDA_PATH=$(cached FUSEC_CUDA_PATH) -DFUSEC_UNITY=$(cached FUSEC_UNITY) $*"
CXX=$(cached CMAKE_CXX_COMPILER) CMAKE_ARGS=$options \
  pip_install --no-build-isolation --no-deps --force-reinstall .

# Two workers with a thread each: most of the time goes to compilers and to starting Python.
run_tests() {
  OMP_NUM_THREADS=1 XDG_CACHE_HOME=$PWD/build/test/cache CXX=$PWD/test/python/quick-c++ \
    $python -m pytest -q -rs --numprocesses 2 --dist loadfile "$@"
}
run_tests test/python

# The oldest PyTorch that the package declares, on the tests that lean most on its inner parts.
oldest=$(sed -n 's/^torch = \["torch>=\(.*\)"\]/\1/p' pyproject.toml)
packages() { $python -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }
installed=$(packages)
$python -m venv "build-python/torch-$oldest"
python=build-python/torch-$oldest/bin/python
pip_install --no-compile "torch==$oldest.*" numpy pytest pytest-xdist
ln -sfn -t "$(packages)" "$installed"/fusec "$installed"/fusec-*.dist-info
run_tests test/python/test_{aten,backend,module_losses}.py
