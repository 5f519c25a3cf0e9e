"""Checks a run with patience=2 and 9 samples in batches of 5: its report against its curves."""

import csv
import json
import math
import sys
from pathlib import Path

report = json.loads(Path(sys.argv[1]).read_text())
rows = list(csv.DictReader(Path(sys.argv[2]).read_text().splitlines()))
epochs = report["epochs"]
best = min(epochs, key=lambda epoch: epoch["validation_loss"])
assert report["best_epoch"] == best["epoch"] == len(epochs) - 2
assert report["test_loss"] == best["test_loss"] != epochs[-1]["test_loss"]
assert report["validation_loss"] == best["validation_loss"]
assert report["total_s"] > report["train_s"]

assert [int(row["step"]) for row in rows] == list(range(1, 2 * len(epochs) + 1))
for epoch, first, last in zip(epochs, rows[::2], rows[1::2], strict=True):
    mean = (5 * float(first["loss"]) + 4 * float(last["loss"])) / 9
    assert math.isclose(mean, epoch["loss"], rel_tol=1e-5)
    assert first["test_loss"] == ""
    assert math.isclose(float(last["test_loss"]), epoch["test_loss"], rel_tol=1e-5)
    assert float(last["lr"]) == 0.2
