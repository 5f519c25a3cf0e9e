"""The kernels of models/kernels/classics.cnn: their sizes, their inputs and their true values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

SIZES = {
    "monte_carlo_pi": [1024, 2048, 4096],
    "forces": [1024, 4096, 16384],
    "stencil": [1024, 2048, 4096],
    "matrix_product": [256, 1024, 4096],
    "outer_product": [1024, 2048, 4096],
    "contraction": [64, 128, 256],
}
# Of the largest value. Products in TF32 exceed it.
TOLERANCE = 3e-5


@dataclass(frozen=True)
class Problem:
    kernel: str
    size: int

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of the input and of the result."""
        n = self.size
        return {
            "monte_carlo_pi": ((0,), ()),
            "forces": ((3, n), (3, n)),
            "stencil": ((n, n), (n - 2, n - 2)),
            "matrix_product": ((n, n), (n, n)),
            "outer_product": ((n,), (n, n)),
            "contraction": ((n, n, n), (n, n)),
        }[self.kernel]

    def input(self) -> Any:
        return 2 * np.random.default_rng(0).random(self.shapes()[0], np.float32) - 1

    def arguments(self, x: Any) -> tuple[Any, ...]:
        """`fusec time` has one input, so that is both factors of a product in every system."""
        if self.kernel == "monte_carlo_pi":
            return (self.size**2,)
        return (x,) if self.kernel in ("forces", "stencil") else (x, x)

    def check(self, result: Any) -> None:
        if (result.dtype, result.shape) != (np.float32, self.shapes()[1]):
            raise ValueError(f"its result is {result.dtype} of shape {result.shape}")
        if self.kernel == "monte_carlo_pi":
            deviation = math.sqrt(math.pi * (4 - math.pi)) / self.size
            expected, allowed = math.pi, 5 * deviation
        else:
            expected = REFERENCES[self.kernel](self.input().astype(np.float64))
            allowed = TOLERANCE * np.abs(expected).max()
        if not (error := np.abs(result - expected).max()) <= allowed:
            raise ValueError(f"its result is off by {error:.2g}, and {allowed:.2g} is allowed")


@dataclass
class Loaded:
    """A problem that a peer has compiled, with its input on the device."""

    launch: Callable[[], Any]
    wait: Callable[[], Any]
    result: Any
    working_bytes: int
    """The result and the peak of temporary values."""


def forces(x: Any) -> Any:
    apart = x[:, None, :] - x[:, :, None]
    return (apart * ((apart**2).sum(0) + 0.01) ** -1.5).sum(2)


REFERENCES: dict[str, Callable[[Any], Any]] = {
    "forces": forces,
    "stencil": lambda x: np.diff(x, 2, axis=0)[:, 1:-1] + np.diff(x, 2, axis=1)[1:-1],
    "matrix_product": lambda x: x @ x,
    "outer_product": lambda x: np.outer(x, x),
    "contraction": lambda x: np.tensordot(x, x, ([0, 2], [1, 0])),
}
