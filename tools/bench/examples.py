"""Times the training step of the examples in models/, in fusec and under torch.compile.

    compare.py examples                          # all of them, in bf16
    compare.py examples vit unet --precision tf32

`compile` is torch.compile in a CUDA graph, and `graph` is the graph alone. The case `convolution`
times the library's conv2d beside one that the model's file defines. The data is random.
"""

import argparse
import importlib
import json
import math
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from peerlib.interval import estimate, time_text
from peerlib.markdown import print_table
from peerlib.program import add_program_option, report_of, run_fusec
from peerlib.turns import Figures, alone, take_turns

HERE = Path(__file__).resolve().parent
MODELS = {
    name: HERE.parents[1] / f"models/{name}.cnn"
    for name in ("densenet", "vit", "unet", "signals", "finetune")
} | {"convolution": HERE / "networks/written/convolutions.cnn"}
SYSTEMS = ("fusec", "compile", "graph")
TIMED_EPOCHS = 5
STEPS_IN_A_GRAPH = 40


def parse_arguments(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"of {', '.join(MODELS)}")
    add("--systems", default="fusec,compile", help=f"of {', '.join(SYSTEMS)}")
    add("--precision", choices=["bf16", "tf32"], default="bf16")
    add("--max-autotune", action="store_true", help="torch.compile's slow search")
    add("--batch", type=int, help="default: each model's")
    add("--steps", type=int, default=200, help="in an epoch of fusec's; default: %(default)s")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks this script")
    add("--patience", type=float, default=300, help="seconds for compiling")
    add("--json", type=Path, help="where to write the times")
    add_program_option(parser)
    options = parser.parse_args(words)
    options.cases, options.systems = options.cases or list(MODELS), options.systems.split(",")
    if unknown := set(options.cases) - set(MODELS):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    if not set(options.systems) <= set(SYSTEMS):
        parser.error(f"a system is one of {', '.join(SYSTEMS)}")
    if options.steps < 1 or (options.batch is not None and options.batch < 1):
        parser.error("--steps and --batch must be at least 1")
    return options


def describe(options: argparse.Namespace, name: str, *words: str) -> tuple[list[int], int]:
    """The shape of a batch, and the number of parameters."""
    model = report_of(options.fusec, "export", MODELS[name], *words, "--to=json", option="-o")
    nodes = model["expanded"]["nodes"]
    batch, *sample = next(node["sizes"] for node in nodes if node["op"] == "input")
    stored = [node for node in nodes if node.get("stored", {}).get("role") == "parameter"]
    return [options.batch or batch, *sample], sum(math.prod(node["sizes"]) for node in stored)


def random_samples(name: str, shape: list[int], steps: int) -> dict[str, Any]:
    random, count = np.random.default_rng(0), shape[0] * steps
    if name == "signals":
        return {
            "wave": random.standard_normal((count, *shape[1:]), np.float32),
            "form": np.arange(count) % 4,
            "cycles": random.uniform(4, 16, count).astype(np.float32),
        }
    return {
        "x": random.integers(256, size=(count, *shape[1:]), dtype="u1"),
        "y": np.arange(count) % 10,
    }


def prepare_fusec(
    options: argparse.Namespace, folder: Path, name: str, system: str
) -> Callable[[], Figures]:
    setting = ["--set=written=1"] if system == "written" else []
    (shape, parameters), data = describe(options, name, *setting), folder / f"{name}-{system}.npz"
    arrays: dict[str, Any] = {}
    for key, array in random_samples(name, shape, options.steps).items():
        arrays |= {f"{key}_train": array, f"{key}_test": array[: shape[0]]}
    np.savez(data, **arrays)
    words = [MODELS[name], *setting, "--data", data, f"--batch={shape[0]}", "--untuned"]
    words += [f"--device={options.device}", f"--precision={options.precision}"]
    words += [f"--epochs={1 + TIMED_EPOCHS}"]
    if name == "finetune":  # Noise would make it stop early.
        words += [f"--patience={1 + TIMED_EPOCHS}"]
    run_fusec(options.fusec, *words, "--steps=1")

    def measure() -> Figures:
        epochs = report_of(options.fusec, *words)["epochs"][1:]
        rounds = [epoch["seconds"] * 1e6 / epoch["steps"] for epoch in epochs]
        return estimate(rounds) | {"loss": epochs[-1]["loss"], "parameters": parameters}

    return measure


def prepare_torch(
    options: argparse.Namespace, folder: Path, name: str, system: str
) -> Callable[[], Figures]:
    steps = min(options.steps, STEPS_IN_A_GRAPH)
    arrays = random_samples(name, describe(options, name)[0], steps).values()
    batches = list(zip(*(np.split(array, steps) for array in arrays), strict=True))
    mode = "max-autotune-no-cudagraphs" if options.max_autotune else "default"
    return importlib.import_module("peerlib.example_torch").prepare(
        name,
        batches,
        mode if system == "compile" else None,
        options.precision == "bf16",
        options.device,
        alone(folder),
    )


def checked(row: Figures, parameters: int) -> Figures:
    if row["parameters"] != parameters:
        return {"failed": f"it has {row['parameters']} parameters, and the model has {parameters}"}
    if row["loss"] is None or not math.isfinite(row["loss"]):
        return {"failed": "its loss is not finite"}
    return row


def print_ratios(rows: list[Figures]) -> None:
    own = {row["case"]: row for row in rows if row["system"] == "fusec"}
    lines = []
    for row in rows:
        if row["system"] != "fusec" and (base := own.get(row["case"])):
            ratio = f"{row['us'] / base['us']:.2f}" if "us" in row and "us" in base else ""
            lines.append(
                [row["case"], time_text(base), f"`{row['system']}`", time_text(row), ratio]
            )
    if lines:
        print_table(["Case", "fusec, µs", "Beside", "µs", "Its time over fusec's"], lines)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    options = parse_arguments(parser, words)
    os.environ.update(OMP_NUM_THREADS="1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        cases = {}
        for name in options.cases:
            for system in ("fusec", "written") if name == "convolution" else options.systems:
                prepare = prepare_fusec if system in ("fusec", "written") else prepare_torch
                cases[name, system] = partial(prepare, options, Path(folder), name, system)
        for (name, system), row in take_turns(cases, options.patience):
            if "failed" not in row:
                row = checked(row, describe(options, name)[1])
            rows.append({"case": name, "system": system, **row})
            outcome = row.get("failed") or f"{time_text(row)} us, loss {row['loss']:.3f}"
            print(f"{name:11} {system:7} {outcome}", flush=True)
            if options.json:
                report = {"format_version": 1, "device": options.device, "cases": rows}
                report["precision"] = options.precision
                options.json.write_text(json.dumps(report, indent=1) + "\n")
    print_ratios(rows)
    return any("failed" in row for row in rows)
