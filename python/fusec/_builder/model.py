"""The lines and definitions of a model that is being written."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusec._builder.values import (
    HIDDEN,
    SAMPLE_AXES,
    SPARE_AXES,
    AcrossBatch,
    Axes,
    Batch,
    Sizes,
    Value,
    changed,
    name_axes,
    number,
    position,
    require,
    usual_order,
)

KEYWORDS = "true false inf and or not if sum mean max min def const import train return require"
LONGEST_NAME = 100
KEPT_OF_A_NAME = 80  # Leaves room for what tells two apart.
LONGEST_LIST = 2048
LARGEST_CONSTANT = 32 * LONGEST_LIST
# A name that is not that of a function or an argument.
MENTION = re.compile(r'(?<![\w."])[A-Za-z_]\w*\b(?![(=])')


@dataclass
class Stored:
    """A parameter or a buffer, under its name in the network."""

    name: str
    tensor: Any  # PyTorch's or NumPy's.
    is_trained: bool
    readers: int = 1
    value: Value | None = None
    layer: str = ""  # The line that holds it, if that is a layer's.


@dataclass
class Line:
    text: str
    indices: str = ""
    # The module's names of the tensors that it holds, by their names within the line.
    tensors: dict[str, str] = field(default_factory=dict)
    # What stands for it where chance is left out: the line that dropout is in evaluation, or the
    # mean of random numbers.
    in_evaluation: str = ""
    place: str = ""  # In the module's source.
    calls: tuple[tuple[str, str], ...] = ()  # Of the layers that it is within: a key and a path.
    channels: int = 1  # The dimension of the tensor that is its axis c.
    shares: str = ""  # The line whose tensors it has.


def identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    name = name if len(name) < LONGEST_NAME else name[-KEPT_OF_A_NAME:]
    name = name if re.match(r"[A-Za-z_]", name) else "_" + name
    return name + "_" if name in KEYWORDS.split() or re.fullmatch("[a-z]", name) else name


def statements(lines: Mapping[str, Line], drops: bool = True) -> list[str]:
    """Without `drops`, what only acts in training is left out."""
    found = []
    for name, line in lines.items():
        if text := line.text if drops else line.in_evaluation or line.text:
            found.append(f"{name}{line.indices} = {text}")
        if line.shares:
            found.append(f"share {name} with {line.shares}")
    return found


class Builder:
    """For batches of any size, of which `samples` is that of the shapes that it is told."""

    is_fixed = False  # Whether every batch has that size.

    def __init__(self, samples: int, training: bool, reserved: Iterable[str] = ()) -> None:
        self.samples, self.training = samples, training
        self.lines: dict[str, Line] = {}
        self.definitions: dict[str, str] = {}  # By name.
        self.frozen: set[str] = set()  # Statistics that training uses as evaluation does.
        self.reserved = {identifier(name) for name in reserved}  # For the lines that own tensors.
        # Of the call that is being converted:
        self.hint = self.place = ""
        self.calls: tuple[tuple[str, str], ...] = ()

    def shape(self, x: Value) -> Sizes:
        """With the batch."""
        if not x.batch or x.batch == HIDDEN:
            return x.sizes
        return changed(x.sizes, x.batch.dim, x.sizes[x.batch.dim] * self.samples)

    def add(self, line: Line, owner: str | None = None) -> str:
        """A line with tensors has its `owner`'s name, so that the module's weights load."""
        name = first = identifier(self.hint[-KEPT_OF_A_NAME:] if owner is None else owner)
        count = 0
        while name in self.lines or (owner is None and name in self.reserved):
            count += 1
            name = f"{first}_{count}" if owner is None else name + "_"
        line.place, line.calls = self.place, self.calls
        self.lines[name] = line
        return name

    def like(self, x: Value, text: str) -> Value:
        return Value(self.add(Line(text)), x.sizes, x.axes, x.batch)

    def define(self, name: str, head: str, *body: str) -> str:
        """Returns the name that the definition gets."""
        rest = "\n  ".join([f"{head} {{", *body]) + "\n}"
        unique, count = name, 1
        while self.definitions.setdefault(unique, f"def {unique}{rest}") != f"def {unique}{rest}":
            count += 1
            unique = f"{name}_{count}"
        return unique

    def formula(
        self,
        sizes: Sizes,
        batch: Batch | None,
        element: Callable[[list[str]], str],
        wanted: Axes | None = None,
    ) -> Value:
        """`element` gets an index for each dimension."""
        axes = name_axes(sizes, batch, wanted)
        indices = ["n"] * bool(batch) + [f"{a}={sizes[axes.index(a)]}" for a in usual_order(axes)]
        text = element([axis or "0" for axis in axes])
        line = Line(text, f"[{', '.join(indices)}]") if indices else Line(f"sum[z=1] ({text})")
        return Value(self.add(line), sizes, axes, batch)

    def with_axes(self, x: Value, wanted: Axes) -> Value:
        if x.axes == name_axes(x.sizes, x.batch, wanted):
            return x
        return self.formula(x.sizes, x.batch, x.at, wanted)

    def with_channels(self, x: Value, dim: int) -> Value:
        """With the axis c at `dim`."""
        swapped = [x.axes[dim] if axis == "c" else axis for axis in x.axes]
        swapped[x.own_dim(dim)] = "c"
        return self.with_axes(x, tuple(swapped))

    def with_batch(self, x: Value, batch: Batch) -> Value:
        """With this batch, or with none if it is the same all along that dimension."""
        if batch in (x.batch, HIDDEN):
            return x
        is_alike = not x.batch and (x.sizes[batch.dim] == 1 or not x.axes[batch.dim])
        require(
            is_alike, "it treats the samples of a batch differently, or mixes them", AcrossBatch
        )
        return Value(x.name, changed(x.sizes, batch.dim, 1), x.axes)

    def without_batch(self, x: Value) -> Value:
        """With the batch as an axis like any other, which a fixed one can be."""
        raise NotImplementedError

    def has_samples(self, x: Value) -> bool:
        """Whether as_samples() takes it."""
        return x.batch in (Batch(0), HIDDEN) and x.sizes[:1] == (1,) and x.rank in SAMPLE_AXES

    def convolves(self, x: Value) -> bool:
        """Whether a convolution of x is to be the library's."""
        return self.has_samples(x)

    def as_samples(self, x: Value) -> Value:
        """With the axes that the library's layers take."""
        is_first = x.batch in (Batch(0), HIDDEN) and x.sizes[:1] == (1,)
        require(is_first, "its first dimension must be the batch", AcrossBatch)
        most = max(SAMPLE_AXES)
        require(x.rank <= most, f"it has {x.rank} dimensions, and {most} are the most")
        return self.with_axes(x, (None, *SAMPLE_AXES[x.rank]))

    def value(self, operand: Any) -> Value:
        if isinstance(operand, Stored):
            require(not operand.layer, f"{operand.name} is also part of a layer")
            operand.value = operand.value or self.declare(operand)
            return operand.value
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        if isinstance(operand, float) and math.isnan(operand):
            return self.formula((), None, lambda _: "sqrt(-inf)")
        if isinstance(operand, int | float):
            return Value(number(operand), (), ())
        require(isinstance(operand, Value), f"it has an operand of type {type(operand).__name__}")
        return operand

    def first_value(self, tensor: Any) -> str:
        return number(tensor.max().item()) if tensor.min() == tensor.max() else "normal(0.02)"

    def declare(self, stored: Stored) -> Value:
        tensor, trained = stored.tensor, stored.is_trained
        require(tensor.ndim < 12, "it has too many dimensions")
        axes = tuple("c" if tensor.ndim == 1 else SPARE_AXES[: tensor.ndim])
        indices = ", ".join(f"{a}={size}" for a, size in zip(axes, tensor.shape, strict=True))
        head = f"{'param' if trained else 'state'} value{f'[{indices}]' * bool(axes)}"
        body = f"{head} = {self.first_value(tensor)}", "return value"
        callee = self.define("parameter" if trained else "buffer", "()", *body)
        name = self.add(Line(f"{callee}()", tensors={"value": stored.name}), stored.name)
        return Value(name, tuple(tensor.shape), axes)

    def constant(self, array: NDArray[Any]) -> Value:
        require(array.size, "it has an empty tensor")
        core = array
        for dim in range(core.ndim):
            if (core == (first := core.take([0], dim))).all():
                core = first
        shape, flat = core.shape, core.ravel().astype(float)
        if len(flat) == 1:
            return Value(self.value(flat.item()).name, array.shape, (None,) * array.ndim)
        steps = np.unique(np.diff(flat)) if np.isfinite(flat).all() else []
        if len(steps) == 1 and flat[0] % 1 == steps[0] % 1 == 0:
            line = f"({{}}) * {number(steps[0])} + {number(flat[0])}"
            found = self.formula(shape, None, lambda index: line.format(position(index, shape)))
        else:
            found = self.table(core)
        return Value(found.name, array.shape, found.axes)

    def table(self, array: NDArray[Any]) -> Value:
        shape, flat = array.shape, array.ravel().astype(float)
        require(not np.isnan(flat).any(), "it has a constant that is NaN")
        # Lists and weights are finite, so a number that overflows when doubled stands for infinity.
        huge = float(np.finfo(np.float32).max)
        found = self.finite_table(flat.clip(-huge, huge).reshape(shape))
        if np.isinf(flat).any():
            return self.like(found, f"where(abs({found}) > {huge / 2}, 2 * {found}, {found})")
        return found

    def finite_table(self, array: NDArray[Any]) -> Value:
        count, shape, text = array.size, array.shape, ""
        require(
            count <= LARGEST_CONSTANT,
            f"it reads a constant of {count} numbers, which is too many for a model's text: "
            "make it a buffer that is in the state dict",
        )
        for start in reversed(range(0, count, LONGEST_LIST)):
            part = array.ravel()[start : start + LONGEST_LIST]
            items = ", ".join(f"{item:.9g}" for item in part.tolist())
            name = self.add(Line(f"[{items}]", f"[z={len(part)}]"))
            read = f"{name}[z - {start}]"
            text = f"where(z < {start + len(part)}, {read}, {text})" if text else read
        if count > LONGEST_LIST:
            name = self.add(Line(text, f"[z={count}]"))
        listed = Value(name, (count,), ("z",))
        return self.formula(shape, None, lambda index: listed.at([position(index, shape)]))

    def needed(self, results: Iterable[str]) -> dict[str, Line]:
        names = set(results)
        for name, line in reversed(self.lines.items()):
            if name in names:
                names.update(MENTION.findall(line.text))
        return {name: line for name, line in self.lines.items() if name in names}

    def definitions_for(self, lines: dict[str, Line], imported: dict[str, str]) -> list[str]:
        """All that are `imported`, since they may call one another, and those that lines call."""
        text = "\n".join(line.text for line in lines.values())
        used = [written for name, written in self.definitions.items() if f"{name}(" in text]
        return list(dict.fromkeys([*imported.values(), *used]))
