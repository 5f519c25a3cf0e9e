"""Writes the data of signals.cnn: waves of four forms, with 4 to 16 cycles, in noise."""

import argparse

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help="the .npz file to write")
parser.add_argument("--samples", type=int, default=10_000, help="to train on; a fifth to test")
options = parser.parse_args()

random = np.random.default_rng(0)
arrays = {}
for split, count in (("train", options.samples), ("test", options.samples // 5)):
    form, cycles = random.integers(4, size=count), random.uniform(4, 16, count)
    phase = (np.outer(cycles, np.arange(256) / 256) + random.random((count, 1))) % 1
    forms = [
        np.sin(2 * np.pi * phase),
        np.sign(phase - 0.5),
        2 * phase - 1,
        4 * abs(phase - 0.5) - 1,
    ]
    wave = np.choose(form[:, None], forms) + random.normal(0, 0.3, phase.shape)
    for name, array in (("wave", wave.astype(np.float32)), ("form", form), ("cycles", cycles)):
        arrays[f"{name}_{split}"] = array
np.savez(options.file, **arrays)
