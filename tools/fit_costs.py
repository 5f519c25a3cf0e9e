#!/usr/bin/env python3
"""Fits the coefficients of passes/cost/Coefficients.h to the kernel times of random models.

    tools/fit_costs.py measure build/bin timings.json --device cuda --models 60
    tools/fit_costs.py fit build/bin/fusec-opt timings.json

Every third model is left out of the fit, and the error is reported on those too. Needs NumPy.
"""

import argparse
import json
import math
import os
import random
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

SHAPES = ((1, 20, 20), (1, 28, 28), (3, 24, 24), (3, 32, 32))
CLASSES = 10
BATCHES = (4, 32, 64, 64, 128, 256)
RANKS = (range(1, 3), range(3, 6), range(6, 9), range(9, 12))
# What a coefficient's moving by a factor of e counts as, in the mean squared error of a logarithm.
STIFFNESS = 0.002
# The weight of an error in how two schedules of one kernel differ.
RIVALRY = 3
ROUNDS = 8

Timing = dict[str, Any]  # The model, its schedule, and the microseconds of each kernel.
Vector: TypeAlias = NDArray[np.float64]


def run(*command: str | Path, text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def random_model(dice: random.Random, wide: bool) -> str:
    shape = dice.choice(SHAPES)
    lines, size = [f"x0 = input(shape={list(shape)})"], shape[1]

    def add(layer: str) -> None:
        lines.append(f"x{len(lines)} = " + layer.format(f"x{len(lines) - 1}"))

    for _ in range(dice.randint(2, 5) if wide else dice.choice((0, 1, 1, 2, 2, 3))):
        channels = dice.choice(
            (24, 32, 48, 64, 96, 128, 200, 320) if wide else (6, 8, 12, 16, 24, 32)
        )
        kernel = dice.choice((1, 3, 3, 5))
        padding = kernel // 2 if size < 12 else dice.choice((0, kernel // 2))
        add(f"conv2d({{}}, channels={channels}, kernel={kernel}, padding={padding})")
        size += 2 * padding - kernel + 1
        add(dice.choice(("relu({})", "gelu({})", "relu(batchnorm({}))", "swish(layernorm({}))")))
        if size > 4 and dice.random() < 0.8:
            add(dice.choice(("maxpool2d", "avgpool2d")) + "({}, kernel=2)")
            size //= 2
    add("flatten({})")
    for _ in range(dice.randint(0 if len(lines) > 2 else 1, 2)):
        add(f"relu(linear({{}}, features={dice.choice((32, 64, 100, 256))}))")
    add(f"linear({{}}, features={CLASSES})")
    lines.append(f"output softmax(x{len(lines) - 1})")
    lines.append(f"train optimizer=sgd(lr=0.001, momentum=0.9), batch={dice.choice(BATCHES)}")
    return "\n".join(lines) + "\n"


def streaming_model(dice: random.Random) -> str:
    """Its tensors do not fit in the cache, and it has little to multiply."""
    size, channels = dice.choice((24, 32, 40)), dice.choice((48, 96, 160))
    layer = dice.choice(
        ("layernorm(x)", "layernorm(swish(x))", "gelu(batchnorm(x))", "evonorm_b0(x)")
    )
    return f"""image = input(shape=[1, {size}, {size}])
x = conv2d(image, channels={channels}, kernel=1)
y = {layer}
scores = linear(mean(y, over=[h, w]), features={CLASSES})
output softmax(scores)
train optimizer=sgd(lr=0.001), batch={dice.choice((192, 384))}
"""


def full_size_model(dice: random.Random) -> str:
    """A few layers from the middle of a network on photos, at any batch."""
    size, batch = dice.choice((7, 14, 14, 28, 28, 56, 112)), dice.choice((1, 2, 4, 32, 64, 64, 128))
    size *= 2 if batch <= 4 else 1
    width = max(dice.choice((2688, 3584, 5376, 7168)) // size // 8 * 8, 16)
    lines = [f"x0 = input(shape=[8, {size}, {size}])", f"x1 = conv2d(x0, {width}, kernel=1)"]
    for _ in range(2):
        x, name = f"x{len(lines) - 1}", f"x{len(lines)}"
        norm = dice.choice(("relu(batchnorm({}))", "swish(batchnorm({}))", "exact_gelu({})"))
        kernel = dice.choice((3, 3, 5, 7))
        first, second = dice.choice(
            (
                (f"{width}, 3, padding=1", f"{width}, 3, padding=1"),
                (f"{width * dice.choice((3, 4))}, 1", f"{width}, 1"),
                (f"{width}, {kernel}, padding={kernel // 2}, groups={width}", f"{width}, 1"),
            )
        )
        lines.append(f"{name} = conv2d({x}, {first})")
        lines.append(f"x{len(lines)} = {norm.format(name)}")
        lines.append(f"x{len(lines)} = {x} + conv2d(x{len(lines) - 1}, {second})")
    lines.append(f"output softmax(linear(mean(x{len(lines) - 1}, over=[h, w]), {CLASSES}))")
    lines.append(f"train optimizer=sgd(lr=0.001), batch={batch}")
    return "\n".join(lines) + "\n"


def plan(options: argparse.Namespace, seed: int) -> tuple[str, list[str]]:
    """A random model, its untuned schedule, and some in which every kernel has a later rank."""
    dice = random.Random(seed)
    on_gpu = options.device == "cuda"
    full_size = on_gpu and seed % 4 == 2
    wide = full_size or (on_gpu and seed % 4 == 3)
    if options.tiled and not wide:
        return "", []
    model = full_size_model(dice) if full_size else random_model(dice, wide)
    precisions = ("f32", "tf32", *["bf16"] * (6 if full_size else 2))
    precision = dice.choice(precisions) if on_gpu else "f32"
    fuse = dice.choice(("none", "all", "all", "all"))
    if on_gpu and seed % 8 == 5:
        model, fuse = streaming_model(dice), "none"
    arch = options.arch if on_gpu else "cpu"
    flags = f"--from=model --passes=build-step,schedule --arch={arch} --precision={precision}"
    flags += f" --fuse={fuse} --schedule=persistent=2,tiles={1 if wide else 2}"
    command = [options.programs / "fusec-opt", *flags.split()]
    schedules = [run(*command, text=model)]
    kernels = re.findall(r"^kernel (\w+)", schedules[0], re.MULTILINE)
    for ranks in RANKS if on_gpu else ():
        choices = ",".join(f"{kernel}={dice.choice(ranks)}" for kernel in kernels)
        schedules.append(run(*command, f"--schedule={choices}", text=model))
    return model, schedules


def measure(options: argparse.Namespace) -> None:
    seeds = range(options.first, options.first + options.models)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        plans = list(pool.map(lambda seed: plan(options, seed), seeds))
    with tempfile.TemporaryDirectory() as scratch:
        timings: list[Timing] = []
        files: list[Path] = []
        for seed, (model, schedules) in zip(seeds, plans, strict=True):
            for schedule in schedules:
                timings.append({"seed": seed, "schedule": schedule})
                for text in (model, schedule):
                    files.append(Path(scratch, str(len(files))))
                    files[-1].write_text(text)
        lines = run(options.programs / "fusec-time", options.device, *files).splitlines()
    timings = [timing | json.loads(line) for timing, line in zip(timings, lines, strict=True)]
    for timing in timings if options.tiled else ():
        timing["us"] = {name: us for name, us in timing["us"].items() if name.startswith("tiled_")}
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
            (model, (timing["seed"], kernel, model), timing["us"][kernel], said)
            for timing, answer in zip(timings, answers, strict=True)
            for kernel, models in answer["kernels"].items()
            for model, said in models.items()
            if kernel in timing["us"]
        ]
        numbers: dict[object, int] = {}
        self.models = np.array([row[0] for row in rows])
        # The schedules of one kernel are rivals.
        self.rivals = np.array([numbers.setdefault(row[1], len(numbers)) for row in rows])
        self.measured: Vector = np.log([row[2] for row in rows])
        self.errors: Vector = np.log([row[3]["us"] for row in rows]) - self.measured
        self.slopes: Vector = np.array(
            [[row[3]["slopes"].get(name, 0) for name in self.costs] for row in rows]
        )

    def stressed(self, values: Vector) -> Vector:
        """With more weight on how rivals differ, since that is what a search goes by."""
        sums = np.zeros((self.rivals.max() + 1, *values.shape[1:]))
        np.add.at(sums, self.rivals, values)
        means: Vector = (sums.T / np.bincount(self.rivals)).T[self.rivals]
        return means + RIVALRY * (values - means)

    def regret(self, model: str) -> float:
        """How much slower the rival with the least estimate is than the fastest one."""
        losses = []
        for kernel in set(self.rivals[self.models == model]):
            measured = self.measured[self.rivals == kernel]
            estimated = measured + self.errors[self.rivals == kernel]
            losses.append(measured[estimated.argmin()] - measured.min())
        return math.exp(np.mean(losses))

    def describe(self, title: str) -> None:
        for model in sorted(set(self.models)):
            factors = np.exp(np.abs(self.errors[self.models == model]))
            median, tail = np.percentile(factors, (50, 90))
            figures = f"{median:9.2f}x{tail:9.2f}x{self.regret(model):9.3f}x"
            print(f"{title:32}{model:11}{len(factors):7}{figures}")


def fitted(fusec_opt: Path, timings: list[Timing], start: Estimates) -> Estimates:
    """Gauss-Newton on the logarithms, held near the table's values where the timings say little."""
    names, best, moved = list(start.costs), start, np.zeros(len(start.costs))
    stiffness = STIFFNESS * len(start.errors)

    def badness(estimates: Estimates, by: Vector) -> float:
        errors = estimates.stressed(estimates.errors)
        return float(errors @ errors + stiffness * by @ by)

    length = 1.0
    for _ in range(ROUNDS):
        slopes, errors = best.stressed(best.slopes), best.stressed(best.errors)
        curvature = slopes.T @ slopes + stiffness * np.eye(len(names))
        by = moved - length * np.linalg.solve(curvature, slopes.T @ errors + stiffness * moved)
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
    if not isinstance(saved, dict) or saved.get("version") != 1:
        sys.exit(f"{options.timings} does not hold timings of version 1")
    inside = [timing for timing in saved["models"] if timing["seed"] % 3 != 2]
    outside = [timing for timing in saved["models"] if timing["seed"] % 3 == 2]
    if not inside or not outside:
        sys.exit(f"{options.timings} needs timings of 3 models or more")
    before = Estimates(options.fusec_opt, inside, {})
    after = fitted(options.fusec_opt, inside, before)
    print(f"{'How far off':32}{'model':11}{'kernels':7}{'median':>10}{'90%':>10}{'regret':>10}")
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
    measuring.add_argument("programs", type=Path, help="the folder with fusec-opt and fusec-time")
    measuring.add_argument("timings", type=Path, help="the file to write")
    measuring.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    measuring.add_argument("--models", type=int, default=60)
    measuring.add_argument("--first", type=int, default=0, help="the first model's seed")
    measuring.add_argument("--tiled", action="store_true", help="time only tiled kernels")
    measuring.add_argument("--arch", default="sm_90", help="the GPU's")
    measuring.set_defaults(command=measure)
    fitting = commands.add_parser("fit", help="print the errors and the fitted coefficients")
    fitting.add_argument("fusec_opt", type=Path)
    fitting.add_argument("timings", type=Path)
    fitting.set_defaults(command=fit)
    options = parser.parse_args()
    options.command(options)


if __name__ == "__main__":
    main()
