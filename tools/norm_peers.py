#!/usr/bin/env python3
"""Times four large normalizations, forward and backward, in fusec and in PyTorch.

The floor is five passes over the tensor (read x, write y; read x and y's gradient, write x's) at
the rate of a copy on this device.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def gelu_layernorm(x: Any, weight: Any, bias: Any, v: Any) -> Any:
    x = F.gelu(x, approximate="tanh")
    if x.dim() == 2:
        return F.layer_norm(x, x.shape[1:], weight, bias)
    return F.group_norm(x, 1, weight, bias)


def batchnorm_relu(x: Any, weight: Any, bias: Any, v: Any) -> Any:
    return F.batch_norm(x, None, None, weight, bias, training=True).relu()


def evonorm_b0(x: Any, weight: Any, bias: Any, v: Any) -> Any:
    def std(*axes: int) -> Any:
        return (x.var(axes, correction=0, keepdim=True) + 1e-5).sqrt()

    weight, bias, v = (part[:, None, None] for part in (weight, bias, v))
    return x / torch.maximum(std(0, 2, 3), v * x + std(2, 3)) * weight + bias


CASES = [
    ("layernorm(gelu(x))", (16384, 4096), gelu_layernorm),
    ("layernorm(gelu(x))", (512, 64, 32, 32), gelu_layernorm),
    ("relu(batchnorm(x))", (128, 256, 28, 28), batchnorm_relu),
    ("evonorm_b0(x)", (128, 256, 28, 28), evonorm_b0),
]


def microseconds(work: Callable[[], Any]) -> float:
    """The median of a few rounds; on a GPU, each is one graph of many calls."""
    calls, run = 1, work
    if DEVICE == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            work()
            work()
        torch.cuda.synchronize()
        calls, graph = 20, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                work()
        run = graph.replay
    rounds = []
    for _ in range(6):
        start = time.perf_counter()
        run()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(rounds[1:])


def time_torch(function: Any, shape: tuple[int, ...]) -> float:
    x, gradient = torch.randn(shape, device=DEVICE), torch.randn(shape, device=DEVICE)
    inputs = [x, *(torch.rand(shape[1], device=DEVICE) for _ in range(3))]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    return microseconds(
        lambda: torch.autograd.grad(function(*inputs), inputs, gradient, allow_unused=True)
    )


def time_floor(shape: tuple[int, ...]) -> float:
    source, target = torch.randn(shape, device=DEVICE), torch.empty(shape, device=DEVICE)
    return microseconds(lambda: target.copy_(source)) * 5 / 2


def time_fusec(program: str, expression: str, shape: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "times.json")
        words = ["time", expression, f"--shape={shape}", f"--device={DEVICE}", f"--json={path}"]
        if subprocess.run([program, *words], stdout=subprocess.DEVNULL).returncode != 0:
            sys.exit(1)  # It has said why.
        return json.loads(path.read_text())["both"]["us"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    built = Path(__file__).resolve().parent.parent / "build/bin/fusec"
    parser.add_argument("--fusec", default=str(built) if built.exists() else "fusec")
    parser.add_argument("--shrink", type=int, default=1, help="divide each batch size by this")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, help="where to write the times")
    options = parser.parse_args()
    if not 1 <= options.shrink <= 128:
        parser.error("--shrink must be from 1 to 128")

    rows = []
    for expression, (batch, *rest), function in CASES:
        shape = (batch // options.shrink, *rest)
        text = "x".join(map(str, shape))
        times = {
            "floor": time_floor(shape),
            "fusec": time_fusec(options.fusec, expression, text),
            "eager": time_torch(function, shape),
        }
        if not options.no_compile:
            compiled = torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)
            times["compile"] = time_torch(compiled, shape)
        listed = ", ".join(f"{name} {value:.0f} us" for name, value in times.items())
        print(f"{expression} at {text}: {listed}", flush=True)
        rows.append({"expression": expression, "shape": shape, "us": times})
        if options.json:
            report = {"format_version": 1, "device": DEVICE, "cases": rows}
            options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"error: {error}")
