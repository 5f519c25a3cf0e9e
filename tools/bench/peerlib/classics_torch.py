"""The classic kernels in PyTorch, as they are or under torch.compile."""

from functools import partial
from typing import Any

import torch

from .classics import Loaded, Problem


def monte_carlo_pi(darts: int, device: str) -> Any:
    u, v = torch.rand(2, darts, device=device)
    return (u * u + v * v < 1).sum() * (4 / darts)


def forces(x: Any) -> Any:
    dx, dy, dz = (along - along[:, None] for along in x)
    inverse_cube = torch.rsqrt(dx * dx + dy * dy + dz * dz + 0.01) ** 3
    return torch.stack([(d * inverse_cube).sum(1) for d in (dx, dy, dz)])


def stencil(x: Any) -> Any:
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


def matrix_product(a: Any, b: Any) -> Any:
    return a @ b


def outer_product(a: Any, b: Any) -> Any:
    return torch.outer(a, b)


def contraction(a: Any, b: Any) -> Any:
    return torch.einsum("kil,lkj->ij", a, b)


def load(problem: Problem, device: str, compiled: bool = False) -> Loaded:
    torch.set_float32_matmul_precision("highest")
    function = globals()[problem.kernel]
    arguments = problem.arguments(torch.tensor(problem.input(), device=device))
    if function is monte_carlo_pi:
        arguments += (device,)
    if compiled:
        function = torch.compile(function, fullgraph=True, dynamic=False)
    launch = partial(function, *arguments)
    result, working = launch().cpu().numpy(), 0
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        launch()
        working = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return Loaded(launch, torch.get_device_module(device).synchronize, result, working)
