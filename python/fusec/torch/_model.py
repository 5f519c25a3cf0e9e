"""What the converters of PyTorch's operators add to the builder."""

import base64
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fusec._builder.model import Builder, Stored
from fusec._builder.values import Batch, Sizes, Value, changed, number, require

# A kernel finds an element of a list by comparisons, and one of a tensor by a load.
LONGEST_LISTED = 64


@dataclass(frozen=True)
class Mask:
    """Draws of 1 with the chance `keep`, and else 0. As a factor, they are dropout written out."""

    keep: float
    draws: Value
    scaled: bool = False  # They have been divided by `keep`.


class Model(Builder):
    def __init__(self, samples: int, training: bool, module_names: Iterable[str]) -> None:
        super().__init__(samples, training, module_names)
        self.checks: list[tuple[Value, str]] = []  # Each is 1, or else this is wrong.
        # Those that the text leaves out, each as its shape and its floats in Base64.
        self.constants: dict[str, tuple[Sizes, str]] = {}
        self.spreads = False  # Whether operands go through Writer.per_sample().
        # Of the call that is being converted:
        self.op: Any = None
        self.operands: list[Any] = []  # As PyTorch has them.
        self.result: Any = None
        self.reads_all_results = True  # Or only the first, as of a maximum and its place.

    def result_sizes(self, batch: Batch | None) -> Sizes:
        shape = (self.result if isinstance(self.result, Tensor) else self.result[0]).shape
        return changed(shape, batch.dim, shape[batch.dim] // self.samples) if batch else (*shape,)

    def search(self, steps: int) -> None:
        """Tells that the call takes so many more steps than in PyTorch."""

    def value(self, operand: Any) -> Value:
        if isinstance(operand, Mask):
            scale = f" / {operand.keep}" * operand.scaled
            return self.like(operand.draws, f"{operand.draws}{scale}")
        if isinstance(operand, Tensor):
            require(not operand.is_complex(), "it has a complex constant")
            once = operand[tuple(slice(None if step else 1) for step in operand.stride())]
            operand = np.broadcast_to(once.double().numpy(force=True), operand.shape)
        return super().value(operand)

    def draw(self, shape: Sizes, text: str, mean: float, sample: Callable[..., Tensor]) -> Value:
        """Random numbers by a formula, which are like those that `sample` gives for a shape."""
        batch = Batch(0) if shape and shape[0] == self.samples else None
        sizes = (1, *shape[1:]) if batch else shape
        drawn = self.formula(sizes, batch, lambda _: text)
        self.lines[drawn.name].in_evaluation = number(mean)
        return drawn


class ModelWithConstants(Model):
    """Its large constants are no part of its text, and are loaded with the weights."""

    def __init__(self, samples: int, training: bool, module_names: Iterable[str]) -> None:
        super().__init__(samples, training, module_names)
        self.stored: dict[str, Stored] = {}

    def finite_table(self, array: NDArray[Any]) -> Value:
        if array.size <= LONGEST_LISTED:
            return super().finite_table(array)
        floats = array.squeeze().astype(np.float32)
        # Named by its values, so that two traces agree only if those do.
        digest = hashlib.sha256(repr(floats.shape).encode() + floats.tobytes()).hexdigest()
        name = f"constant_{digest[:16]}"
        self.constants[name] = floats.shape, base64.b64encode(floats.tobytes()).decode()
        found = self.value(self.stored.setdefault(name, Stored(name, floats, is_trained=False)))
        # The caller spreads it along the dimensions of size 1, which therefore get no axis.
        dims = iter(range(found.rank))
        return found.arranged([next(dims) if size > 1 else None for size in array.shape])
