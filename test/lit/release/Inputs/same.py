"""Compares what fusec writes with what release 0.1 wrote.

usage: same.py weights|report RELEASED NEW
"""

import json
import math
import struct
import sys
from pathlib import Path


def tensors(path):
    content = Path(path).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    del header["__metadata__"]
    return {
        name: (entry["shape"], content[start:][slice(*entry["data_offsets"])])
        for name, entry in header.items()
    }


def weights(released, new):
    released, new = tensors(released), tensors(new)
    assert released.keys() == new.keys(), released.keys() ^ new.keys()
    for name, (shape, values) in released.items():
        assert new[name][0] == shape, name
        pairs = zip(*(struct.iter_unpack("<f", one) for one in (values, new[name][1])), strict=True)
        for (before,), (now,) in pairs:
            assert math.isclose(before, now, abs_tol=2e-4), (name, before, now)


def keeps_keys(released, new, place):
    """A report may gain keys, but none goes or changes its type."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert key in new, f"{place}.{key} is gone"
            keeps_keys(value, new[key], f"{place}.{key}")
    elif isinstance(released, list):
        assert isinstance(new, list) and bool(new) == bool(released), place
        if released:
            keeps_keys(released[0], new[0], f"{place}[0]")
    else:
        kinds = {type(released), type(new)}
        assert len(kinds) == 1 or kinds == {int, float}, place


def report(released, new):
    released, new = (json.loads(Path(path).read_bytes()) for path in (released, new))
    keeps_keys(released, new, "report")
    for before, now in zip(released["epochs"], new["epochs"], strict=True):
        for key in ("epoch", "steps", "loss", "test_loss", "test_accuracy"):
            assert math.isclose(before[key], now[key], abs_tol=1e-3), (key, before, now)


{"weights": weights, "report": report}[sys.argv[1]](*sys.argv[2:])
