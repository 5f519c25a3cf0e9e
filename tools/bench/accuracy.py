"""Trains models/resnet20.cnn in bf16 with many seeds, in fusec and in PyTorch.

    compare.py accuracy cifar-10-batches-bin --seeds 24

A single run's test accuracy varies by more than the systems differ, so only means can be compared.
"""

import argparse
import importlib
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from peerlib.markdown import print_table
from peerlib.program import add_program_option, report_of
from peerlib.turns import Figures

MODEL = Path(__file__).resolve().parents[2] / "models/resnet20.cnn"
FIGURES = {"test_accuracy": "Test accuracy", "test_loss": "Test loss", "loss": "Last epoch's loss"}
RECORD_BYTES = 1 + 3 * 32 * 32
STREAMS = 8


def with_fusec(options: argparse.Namespace) -> Iterator[Figures]:
    words = [MODEL, "--data", options.data, "--precision=bf16", f"--device={options.device}"]
    words += [f"--seeds={options.seeds}", f"--epochs={options.epochs}"]
    for run in report_of(options.fusec, "sweep", *words)["runs"]:
        yield {"seed": run["seed"]} | {key: run["epochs"][-1][key] for key in FIGURES}


def with_torch(options: argparse.Namespace) -> Iterator[Figures]:
    peer, splits = importlib.import_module("peerlib.resnet20_torch"), []
    for names in [f"data_batch_{i}" for i in range(1, 6)], ["test_batch"]:
        records = np.concatenate([np.fromfile(options.data / f"{n}.bin", "u1") for n in names])
        splits.append(peer.Split.of(records.reshape(-1, RECORD_BYTES), options.device))
    for first in range(0, options.seeds, STREAMS):
        yield from peer.train(range(options.seeds)[first:][:STREAMS], options.epochs, *splits)


SYSTEMS = {"fusec": with_fusec, "torch": with_torch}


def mean_text(values: list[float]) -> str:
    error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.fmean(values):.4f} ± {error:.4f}"


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add = parser.add_argument
    add("data", type=Path, help="the folder of CIFAR-10's binary batches")
    add("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    add("--seeds", type=int, default=24, help="default: %(default)s")
    add("--epochs", type=int, default=30, help="default: %(default)s")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks this script")
    add("--json", type=Path, help="where to write each run's figures")
    add_program_option(parser)
    options = parser.parse_args(words)
    if options.seeds < 2 or options.epochs < 1:
        parser.error("--seeds must be at least 2, and --epochs at least 1")
    rows, lines = [], []
    for system in options.systems:
        for row in SYSTEMS[system](options):
            rows.append({"system": system} | row)
            print(f"{system} seed {row['seed']}: {row['test_accuracy']:.2%}", flush=True)
            if options.json:
                options.json.write_text(json.dumps({"format_version": 1, "runs": rows}) + "\n")
        own = rows[-options.seeds :]
        lines.append([system, *(mean_text([row[key] for row in own]) for key in FIGURES)])
    print_table(["Mean ± standard error", *FIGURES.values()], lines)
    return 0
