#!/usr/bin/env bash
# Installs outside the checkout, moves the installation, and uses it as a newcomer would.
#
# usage: run.sh BUILD_FOLDER CMAKE CXX LLVM_DIR
set -euxo pipefail
build=$1 cmake=$2 compiler=$3 llvm=$4
here=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$cmake" --install "$build" --prefix "$scratch/first" --strip >/dev/null
mv first "moved here"
prefix="$scratch/moved here"
export PATH="$prefix/bin:$PATH" FUSEC_CACHE=$scratch/cache
cp "$here/tiny.cnn" "$here/../data/sets/png.tar.gz" "$here/../data/images/rgba.png" .

[[ $(fusec --version) == "fusec "[0-9]* ]]
[[ $(fusec --help) == *"fusec predict"* ]]
rules=("$prefix"/share/fusec/rules/*1*.rules)
[[ $(fusec "$prefix/share/fusec/models/mnist.cnn" --rules "${rules[0]}" --dump-cuda) == *__global__* ]]

fusec tiny.cnn --device cpu --data png.tar.gz --save tiny.safetensors >/dev/null
[[ $(fusec predict tiny.cnn --device cpu --load tiny.safetensors rgba.png --csv -) == *rgba.png,1,* ]]

# A bare system has none of these. Where it has no static archives, they cannot be left out.
if grep -q 'FUSEC_archive_LIBRARY.*\.a$' "$build/CMakeCache.txt"; then
  [[ ! $(ldd "$prefix/bin/fusec") =~ lib(LLVM|fmt|png|jpeg|exif|archive|nettle|bz2|lzma|zstd|curl|cuda|nvrtc|z3) ]]
fi

cp -r "$here" source
"$cmake" -S source -B consumer "-DCMAKE_PREFIX_PATH=$prefix" "-DCMAKE_CXX_COMPILER=$compiler" \
  "-DLLVM_DIR=$llvm" >/dev/null
"$cmake" --build consumer
consumer/consumer "$here/../data/saved/0.1" "$here/../data/sets/keras.npz"
