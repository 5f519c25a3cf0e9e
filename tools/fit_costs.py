#!/usr/bin/env python3
"""Fits the coefficients of passes/cost/Coefficients.h to the kernel times of random models.

    tools/fit_costs.py measure build/bin/fusec timings.json --device cuda --models 60
    tools/fit_costs.py fit build/bin/fusec-opt timings.json

Every third model is left out of the fit, and the error is reported on those too. Needs NumPy.
"""

import argparse
import json
import math
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

SHAPE = (3, 24, 24)
CLASSES = 10
BATCHES = (32, 64, 128, 256)
# What a coefficient's moving by a factor of e counts as, in squared errors of a time's logarithm.
STIFFNESS = 0.5
ROUNDS = 8

Timing = dict[str, Any]  # The model, its schedule, and the microseconds of each kernel.
Vector: TypeAlias = NDArray[np.float64]


def run(*command: str | Path, text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def random_model(dice: random.Random, wide: bool) -> str:
    lines, size = [f"x0 = input(shape={list(SHAPE)})"], SHAPE[1]

    def add(layer: str) -> None:
        lines.append(f"x{len(lines)} = " + layer.format(f"x{len(lines) - 1}"))

    for _ in range(dice.randint(3, 5) if wide else dice.randint(0, 3)):
        channels = dice.choice((24, 48, 64, 96, 128, 200, 320) if wide else (8, 12, 16, 24, 32, 48))
        kernel = dice.choice((1, 3, 3, 5))
        add(f"conv2d({{}}, channels={channels}, kernel={kernel}, padding={kernel // 2})")
        add(dice.choice(("relu({})", "gelu({})", "relu(batchnorm({}))", "swish(layernorm({}))")))
        if size > 4 and dice.random() < 0.7:
            add(dice.choice(("maxpool2d", "avgpool2d")) + "({}, kernel=2)")
            size //= 2
    add("flatten({})")
    for _ in range(dice.randint(0 if len(lines) > 2 else 1, 2)):
        add(f"relu(linear({{}}, features={dice.choice((32, 64, 100, 256))}))")
    add(f"linear({{}}, features={CLASSES})")
    lines.append(f"output softmax(x{len(lines) - 1})")
    lines.append(f"train optimizer=sgd(lr=0.001), batch={dice.choice(BATCHES)}")
    return "\n".join(lines) + "\n"


def measure(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pixels = np.random.default_rng(0).integers(0, 256, (max(BATCHES), *SHAPE), np.uint8)
        labels = np.arange(len(pixels)) % CLASSES
        np.savez(folder / "data.npz", x_train=pixels, y_train=labels, x_test=pixels, y_test=labels)

        def command(seed: int) -> list[str | Path]:
            dice = random.Random(seed)
            model = folder / f"{seed}.cnn"
            wide = options.device == "cuda" and seed % 2 == 1  # These get tiles.
            model.write_text(random_model(dice, wide))
            precisions = ("f32", "tf32", "bf16", "bf16") if wide else ("f32", "tf32", "bf16")
            precision = dice.choice(precisions) if options.device == "cuda" else "f32"
            fuse = dice.choice(("none", "all"))
            settings = f"--fuse {fuse} --precision {precision} --schedule persistent=2"
            return [options.fusec.resolve(), model, "--device", options.device, *settings.split()]

        def train(seed: int) -> dict[str, float]:
            report = folder / f"{seed}.json"
            run(*command(seed), "--data", folder / "data.npz", "--steps", "1", "--json", report)
            return {
                kernel["name"]: kernel["us"] for kernel in json.loads(report.read_text())["kernels"]
            }

        def compile_ahead(seed: int) -> str:
            train(seed)
            return run(*command(seed), "--dump-ir=schedule")

        seeds = range(options.first, options.first + options.models)
        with ThreadPoolExecutor(options.jobs) as pool:
            schedules = list(pool.map(compile_ahead, seeds))
        timings = [
            {
                "seed": seed,
                "schedule": schedule,
                "us": train(seed),
            }  # Alone on the device this time.
            for seed, schedule in zip(seeds, schedules, strict=True)
        ]
    options.timings.write_text(json.dumps({"version": 1, "models": timings}))


class Estimates:
    """The cost models' errors on some timings, and their slopes, all between logarithms."""

    def __init__(self, fusec_opt: Path, timings: list[Timing], costs: dict[str, float]) -> None:
        flags = [f"--cost={name}={value}" for name, value in costs.items()]

        def estimate(timing: Timing) -> Any:
            return json.loads(
                run(
                    fusec_opt.resolve(),
                    "--from=schedule",
                    "--passes=estimate",
                    *flags,
                    text=timing["schedule"],
                )
            )

        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(estimate, timings))
        self.costs: dict[str, float] = {
            name: value for name, value in answers[0]["coefficients"].items() if value
        }
        rows = [
            (
                model,
                math.log(said["us"] / timing["us"][kernel]),
                [said["slopes"].get(name, 0) for name in self.costs],
            )
            for timing, answer in zip(timings, answers, strict=True)
            for kernel, models in answer["kernels"].items()
            for model, said in models.items()
        ]
        self.models = np.array([row[0] for row in rows])
        self.errors: Vector = np.array([row[1] for row in rows])
        self.slopes: Vector = np.array([row[2] for row in rows])

    def describe(self, title: str) -> None:
        for model in sorted(set(self.models)):
            factors = np.exp(np.abs(self.errors[self.models == model]))
            median, tail = np.percentile(factors, (50, 90))
            print(f"{title:32}{model:11}{len(factors):7}{median:9.2f}x{tail:9.2f}x")


def fitted(fusec_opt: Path, timings: list[Timing], start: Estimates) -> Estimates:
    """Gauss-Newton on the logarithms, held near the table's values where the timings say little."""
    names, best, moved = list(start.costs), start, np.zeros(len(start.costs))

    def badness(estimates: Estimates, by: Vector) -> float:
        return float(estimates.errors @ estimates.errors + STIFFNESS * by @ by)

    length = 1.0
    for _ in range(ROUNDS):
        curvature = best.slopes.T @ best.slopes + STIFFNESS * np.eye(len(names))
        by = moved - length * np.linalg.solve(
            curvature, best.slopes.T @ best.errors + STIFFNESS * moved
        )
        tried = Estimates(
            fusec_opt,
            timings,
            {n: start.costs[n] * math.exp(b) for n, b in zip(names, by, strict=True)},
        )
        if badness(tried, by) < badness(best, moved):
            best, moved = tried, by
        else:  # The models have maxima and steps, which slopes do not see.
            length /= 2
    return best


def fit(options: argparse.Namespace) -> None:
    try:
        saved = json.loads(options.timings.read_text())
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {options.timings}: {error}")
    if not isinstance(saved, dict) or saved.get("version") != 1 or len(saved["models"]) < 3:
        sys.exit(f"{options.timings} does not hold timings of version 1, of 3 models or more")
    inside = [timing for i, timing in enumerate(saved["models"]) if i % 3 != 2]
    outside = saved["models"][2::3]
    before = Estimates(options.fusec_opt, inside, {})
    after = fitted(options.fusec_opt, inside, before)
    print(f"{'How far off':32}{'model':11}{'kernels':7}{'median':>10}{'90%':>10}")
    before.describe("the table, inside the fit")
    after.describe("fitted, inside the fit")
    Estimates(options.fusec_opt, outside, {}).describe("the table, outside the fit")
    Estimates(options.fusec_opt, outside, after.costs).describe("fitted, outside the fit")
    print(f"\n{'Coefficient':26}{'table':>10}{'fitted':>10}")
    for name, value in after.costs.items():
        if not math.isclose(value, before.costs[name], rel_tol=0.05):
            print(f"{name:26}{before.costs[name]:10.4g}{value:10.4g}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    measuring = commands.add_parser("measure", help="time the kernels of random models")
    measuring.add_argument("fusec", type=Path)
    measuring.add_argument("timings", type=Path, help="the file to write")
    measuring.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    measuring.add_argument("--models", type=int, default=60)
    measuring.add_argument("--first", type=int, default=0, help="the first model's seed")
    measuring.add_argument("--jobs", type=int, default=8, help="models that are compiled at a time")
    measuring.set_defaults(command=measure)
    fitting = commands.add_parser("fit", help="print the errors and the fitted coefficients")
    fitting.add_argument("fusec_opt", type=Path)
    fitting.add_argument("timings", type=Path)
    fitting.set_defaults(command=fit)
    options = parser.parse_args()
    options.command(options)


if __name__ == "__main__":
    main()
