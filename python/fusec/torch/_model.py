"""The text of a model, as the converters of PyTorch's operators write it."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusec.torch._values import (
    SAMPLE_AXES,
    SPARE_AXES,
    AcrossBatch,
    Axes,
    Batch,
    Sizes,
    Unsupported,
    Value,
    changed,
    name_axes,
    number,
    position,
    require,
    usual_order,
)

__all__ = ["Batch", "Line", "Mask", "Model", "Stored", "Unsupported", "Value", "require"]

KEYWORDS = "true false inf and or not if sum mean max min def const import train return require"
LONGEST_LIST = 2048
LARGEST_CONSTANT = 32 * LONGEST_LIST
# A name that is not that of a function or an argument.
MENTION = re.compile(r'(?<![\w."])[A-Za-z_]\w*\b(?![(=])')


@dataclass
class Stored:
    """A parameter or a buffer of the module."""

    name: str
    tensor: Tensor
    readers: int
    value: Value | None = None
    in_layer: bool = False


@dataclass(frozen=True)
class Mask:
    """Draws of 1 with the chance `keep`, and else 0. As a factor, they are dropout written out."""

    keep: float
    draws: Value
    scaled: bool = False  # They have been divided by `keep`.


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
    channels: int = 1  # The dimension of PyTorch's tensor that is its axis c.


def identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    name = name if re.match(r"[A-Za-z_]", name) else "_" + name
    return name + "_" if name in KEYWORDS.split() or re.fullmatch("[a-z]", name) else name


class Model:
    """For batches of any size, of which `samples` is that of the trace."""

    is_fixed = False  # Whether every batch has that size.

    def __init__(self, samples: int, training: bool, module_names: Iterable[str]) -> None:
        self.samples, self.training = samples, training
        self.lines: dict[str, Line] = {}
        self.definitions: dict[str, str] = {}  # By name.
        self.frozen: set[str] = set()  # Statistics that training uses as evaluation does.
        self.checks: list[tuple[Value, str]] = []  # Each is 1, or else this is wrong.
        self.reserved = {identifier(name) for name in module_names}
        # Of the call that is being converted:
        self.hint = self.place = ""
        self.calls: tuple[tuple[str, str], ...] = ()
        self.op: Any = None
        self.operands: list[Any] = []  # As PyTorch has them.
        self.result: Any = None
        self.reads_all_results = True  # Or only the first, as of a maximum and its place.

    def result_sizes(self, batch: Batch | None) -> Sizes:
        shape = (self.result if isinstance(self.result, Tensor) else self.result[0]).shape
        return changed(shape, batch.dim, shape[batch.dim] // self.samples) if batch else (*shape,)

    def shape(self, x: Value) -> Sizes:
        """PyTorch's."""
        if not x.batch:
            return x.sizes
        return changed(x.sizes, x.batch.dim, x.sizes[x.batch.dim] * self.samples)

    def add(self, line: Line, owner: str | None = None) -> str:
        """A line with tensors has its `owner`'s name, so that the module's weights load."""
        name = first = identifier(self.hint if owner is None else owner)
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
        if x.batch == batch:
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
        return x.batch == Batch(0) and x.sizes[0] == 1 and x.rank in SAMPLE_AXES

    def convolves(self, x: Value) -> bool:
        """Whether a convolution of x is to be the library's."""
        return self.has_samples(x)

    def as_samples(self, x: Value) -> Value:
        """With the axes that the library's layers take."""
        require(x.batch == Batch(0) and x.sizes[0] == 1, "its first dimension must be the batch")
        most = max(SAMPLE_AXES)
        require(x.rank <= most, f"it has {x.rank} dimensions, and {most} are the most")
        return self.with_axes(x, (None, *SAMPLE_AXES[x.rank]))

    def search(self, steps: int) -> None:
        """Tells that the call takes so many more steps than in PyTorch."""

    def value(self, operand: Any) -> Value:
        if isinstance(operand, Stored):
            require(not operand.in_layer, f"{operand.name} is also part of a layer")
            operand.value = operand.value or self.declare(operand)
            return operand.value
        if isinstance(operand, Tensor):
            return self.constant(operand)
        if isinstance(operand, float) and math.isnan(operand):
            return self.formula((), None, lambda _: "sqrt(-inf)")
        if isinstance(operand, int | float):
            return Value(number(operand), (), ())
        if isinstance(operand, Mask):
            scale = f" / {operand.keep}" * operand.scaled
            return self.like(operand.draws, f"{operand.draws}{scale}")
        require(isinstance(operand, Value), f"it has an operand of type {type(operand).__name__}")
        return operand

    def first_value(self, tensor: Tensor) -> str:
        return number(tensor.max().item()) if tensor.min() == tensor.max() else "normal(0.02)"

    def declare(self, stored: Stored) -> Value:
        tensor = stored.tensor
        trained = isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
        require(tensor.ndim < 12, "it has too many dimensions")
        axes = tuple("c" if tensor.ndim == 1 else SPARE_AXES[: tensor.ndim])
        indices = ", ".join(f"{a}={size}" for a, size in zip(axes, tensor.shape, strict=True))
        head = f"{'param' if trained else 'state'} value{f'[{indices}]' * bool(axes)}"
        body = f"{head} = {self.first_value(tensor)}", "return value"
        callee = self.define("parameter" if trained else "buffer", "()", *body)
        name = self.add(Line(f"{callee}()", tensors={"value": stored.name}), stored.name)
        return Value(name, tuple(tensor.shape), axes)

    def constant(self, tensor: Tensor) -> Value:
        require(tensor.numel(), "it has an empty tensor")
        require(not tensor.is_complex(), "it has a complex constant")
        sizes, core = tuple(tensor.shape), tensor.detach()
        for dim in range(core.ndim):
            if (core == core.narrow(dim, 0, 1)).all():
                core = core.narrow(dim, 0, 1)
        shape, flat = tuple(core.shape), core.flatten().double()
        if len(flat) == 1:
            return Value(self.value(flat.item()).name, sizes, (None,) * len(sizes))
        steps = flat.diff().unique()
        if len(steps) == 1 and flat[0] % 1 == steps % 1 == 0:
            line = f"({{}}) * {number(steps.item())} + {number(flat[0].item())}"
            found = self.formula(shape, None, lambda index: line.format(position(index, shape)))
        else:
            found = self.table(core)
        return Value(found.name, sizes, found.axes)

    def table(self, tensor: Tensor) -> Value:
        count, shape, flat = tensor.numel(), tuple(tensor.shape), tensor.flatten().double()
        require(count <= LARGEST_CONSTANT, f"it reads a constant of {count} numbers: use a buffer")
        require(not flat.isnan().any(), "it has a constant that is NaN")
        # A list can hold no infinity, so a number that overflows when doubled stands for it.
        huge = torch.finfo(torch.float32).max
        text, end = "", count
        for part in reversed(flat.clamp(-huge, huge).split(LONGEST_LIST)):
            items = ", ".join(f"{item:.9g}" for item in part.tolist())
            name, start = self.add(Line(f"[{items}]", f"[z={len(part)}]")), end - len(part)
            read = f"{name}[z - {start}]"
            text, end = f"where(z < {end}, {read}, {text})" if text else read, start
        if count > LONGEST_LIST:
            name = self.add(Line(text, f"[z={count}]"))
        if flat.isinf().any():
            name = self.add(Line(f"where(abs({name}) > {huge / 2}, 2 * {name}, {name})"))
        listed = Value(name, (count,), ("z",))
        return self.formula(shape, None, lambda index: listed.at([position(index, shape)]))

    def draw(self, shape: Sizes, text: str, mean: float, sample: Callable[..., Tensor]) -> Value:
        """Random numbers by a formula, which are like those that `sample` gives for a shape."""
        batch = Batch(0) if shape and shape[0] == self.samples else None
        sizes = (1, *shape[1:]) if batch else shape
        drawn = self.formula(sizes, batch, lambda _: text)
        self.lines[drawn.name].in_evaluation = number(mean)
        return drawn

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

    def meanings(self) -> dict[str, int]:
        """Equal for lines that compute the same in evaluation, whatever their names."""
        found: dict[str, int] = {}
        for name, line in self.lines.items():
            text = MENTION.sub(lambda word: str(found.get(word[0], word[0])), line.text)
            callee = self.definitions.get(text.partition("(")[0])
            meaning = hash((text, callee, line.indices, *line.tensors.values()))
            found[name] = found.get(line.in_evaluation, meaning)
        return found
