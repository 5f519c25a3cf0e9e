#!/usr/bin/env bash
# Installs what is missing, builds fusec and trains models/mnist.cnn.
#
# usage: tools/train.sh [FUSEC_OPTION...]
caller=$PWD
source "$(dirname "$0")/setup.sh"
root=$PWD

configure
cmake --build build --target fusec

lacks_mnist() {
  [[ $("$root/build/bin/fusec" "$root/models/mnist.cnn" --device cpu --steps 1 2>&1) == *"found no data set"* ]]
}

cd "$caller"
data=()
if [[ " $* " != *" --data"[\ =]* ]] && lacks_mnist; then
  note "MNIST was not found, so this trains on Fashion-MNIST; 'fusec fetch mnist' downloads it"
  install_packages dataset-fashion-mnist
  data=(--data fashion-mnist)
fi
exec "$root/build/bin/fusec" "$root/models/mnist.cnn" "${data[@]}" "$@"
