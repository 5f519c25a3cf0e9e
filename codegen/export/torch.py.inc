"""A network that fusec exported, and a script that trains it. See --help."""

import argparse
import gzip
import json
import math
import os
import sys
import tarfile
import time
from pathlib import Path
from typing import Any@TYPING@

import numpy as np
import torch
import torch.nn.functional as F
@IMPORTS@from torch import Tensor, nn

INPUT_SHAPE = @SHAPE@
CLASSES = @CLASSES@
BATCH = @BATCH@
EPOCHS = @EPOCHS@
LEARNING_RATE = @LR@
DATA = @DATA@
WEIGHTS = @WEIGHTS@
# Tensors whose names in saved files cannot be attributes of a module.
SAVED_NAMES: dict[str, str] = {@RENAMED@}


@DEFINITIONS@class Model(nn.Module):
    """@PURPOSE@"""

@MODEL@

def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict().items()
    return {SAVED_NAMES.get(name, name): value for name, value in state if value.is_floating_point()}


def load_weights(model: nn.Module, path: Any = WEIGHTS) -> None:
    from safetensors.torch import load_file

    saved = load_file(path)
    for name, value in saved_tensors(model).items():
        if name not in saved or saved[name].shape != value.shape:
            raise ValueError(f"{path} has no tensor '{name}' of shape {list(value.shape)}")
        value.copy_(saved[name])


def save_weights(model: nn.Module, path: Any) -> None:
    from safetensors.torch import save_file

    tensors = {name: value.float().contiguous() for name, value in saved_tensors(model).items()}
    save_file(tensors, path, metadata={"format": "pt"})


def find_data(name: str) -> Path:
    cache = os.environ.get("FUSEC_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fusec")
    folders = [*os.environ.get("FUSEC_DATA", "").split(":"), "data", Path(cache, "datasets"), "/usr/share/datasets"]
    for path in [Path(name), *(Path(folder, name) for folder in folders)]:
        if path.exists():
            return path
    raise ValueError(f"the data set '{name}' was not found")


def read_idx(path: Path) -> np.ndarray:
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if raw[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an IDX file of bytes")
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(np.frombuffer(raw, ">u4", raw[3], 4))


def read_cifar(folder: Path, pattern: str) -> bytes:
    for path in folder.glob("cifar-10-binary.tar.gz"):
        with tarfile.open(path) as archive:
            members = sorted(archive, key=lambda member: member.name)
            files = [archive.extractfile(member) for member in members if Path(member.name).match(pattern)]
            return b"".join(file.read() for file in files if file)
    return b"".join(path.read_bytes() for path in sorted(folder.rglob(pattern)))


def read_split(path: Path, split: str) -> list[np.ndarray]:
    if path.suffix == ".npz" and f"x_{split}" in np.load(path):
        return [np.load(path)[f"{part}_{split}"] for part in "xy"]
    if raw := read_cifar(path, "data_batch_*.bin" if split == "train" else "test_batch.bin"):
        records = np.frombuffer(raw, np.uint8).reshape(-1, 3073)
        return [records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]]
    prefix = "train" if split == "train" else "t10k"
    files = [sorted(path.rglob(f"{prefix}-{part}?idx*")) for part in ("images", "labels")]
    if not all(files):
        raise ValueError(f"{path} is not a folder of IDX or CIFAR-10 files, or an .npz with x_{split} and y_{split}")
    return [read_idx(found[0]) for found in files]


@TRAINING@

def main() -> None:
    parser = argparse.ArgumentParser(description="Trains the network.")
    parser.add_argument("--data", default=DATA, required=DATA is None, help="a data set's name, folder or .npz file")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--lr", type=float, default=LEARNING_RATE)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-shuffle", action="store_true")
    parser.add_argument("--load", default=WEIGHTS, help="safetensors to start from")
    parser.add_argument("--save", help="where to write the trained weights, as safetensors")
    parser.add_argument("--json", help="where to write the results")
    options = parser.parse_args()
    if options.batch < 1 or options.epochs < 0:
        parser.error("--batch must be at least 1, and --epochs at least 0")
    for path in (options.save, options.json):
        if path and not os.access(Path(path).parent, os.W_OK):
            parser.error(f"cannot write {path}")

    torch.manual_seed(options.seed)
    torch.backends.cudnn.allow_tf32 = False
    model = Model().to(options.device)
    if options.load:
        load_weights(model, options.load)
    results = train(model, options)
    accuracy = f"accuracy {results['test_accuracy']:.2%}, " if "test_accuracy" in results else ""
    print(f"test {accuracy}loss {results['test_loss']:.4f}")
    if options.save:
        save_weights(model, options.save)
    if options.json:
        Path(options.json).write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
