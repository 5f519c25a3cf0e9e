"""Times four large normalizations, forward and backward, in fusec and in PyTorch.

The floor is five passes over the tensor (read x, write y; read x and y's gradient, write x's) at
the rate of a copy on this device.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peerlib.ladder_torch import evonorm_b0
from peerlib.program import add_program_option, report_of
from peerlib.torch_timer import step_timer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def gelu_layernorm(x: Any, weight: Any, bias: Any, v: Any) -> Any:
    x = F.gelu(x, approximate="tanh")
    if x.dim() == 2:
        return F.layer_norm(x, x.shape[1:], weight, bias)
    return F.group_norm(x, 1, weight, bias)


def batchnorm_relu(x: Any, weight: Any, bias: Any, v: Any) -> Any:
    return F.batch_norm(x, None, None, weight, bias, training=True).relu()


CASES = [
    ("layernorm(gelu(x))", (16384, 4096), gelu_layernorm),
    ("layernorm(gelu(x))", (512, 64, 32, 32), gelu_layernorm),
    ("relu(batchnorm(x))", (128, 256, 28, 28), batchnorm_relu),
    ("evonorm_b0(x)", (128, 256, 28, 28), evonorm_b0),
]


def microseconds(work: Callable[[], Any]) -> float:
    return step_timer(lambda _: work(), 20 if DEVICE == "cuda" else 1, DEVICE)()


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


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_program_option(parser)
    parser.add_argument("--shrink", type=int, default=1, help="divide each batch size by this")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, help="where to write the times")
    options = parser.parse_args(words)
    if not 1 <= options.shrink <= 128:
        parser.error("--shrink must be from 1 to 128")

    rows = []
    for expression, (batch, *rest), function in CASES:
        shape = (batch // options.shrink, *rest)
        text = "x".join(map(str, shape))
        own = report_of(options.fusec, "time", expression, f"--shape={text}", f"--device={DEVICE}")
        times = {
            "floor": time_floor(shape),
            "fusec": own["both"]["us"],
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
    return 0
