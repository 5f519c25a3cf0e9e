#!/bin/bash
# Writes IDX files of ten 28x28 images, one for each class, into the folder $1.
set -e
for split in train t10k; do
  { printf '\0\0\x08\x03\0\0\0\x0a\0\0\0\x1c\0\0\0\x1c'; seq 9999 | head -c 7840; } > "$1/$split-images-idx3-ubyte"
  printf '\0\0\x08\x01\0\0\0\x0a\0\1\2\3\4\5\6\7\x08\x09' > "$1/$split-labels-idx1-ubyte"
done
