"""The text of a model, and how PyTorch's tensors lie in its lines.

PyTorch knows a dimension by its position, and the model knows an axis by its name. A Value maps one
to the other, so a permutation or a new dimension of size 1 needs no line.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Axes = tuple[str | None, ...]
Sizes = tuple[int, ...]

SPARE_AXES = "abdefgjklmrsuv"
KEYWORDS = "true false inf and or not if sum mean max min def const import train return require"
LONGEST_LIST = 2048
LARGEST_CONSTANT = 32 * LONGEST_LIST
# A name that is not that of a function or an argument.
MENTION = re.compile(r'(?<![\w."])[A-Za-z_]\w*\b(?![(=])')


class Unsupported(Exception):
    """Says why a call cannot be converted."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


class Batch(NamedTuple):
    """The dimension that holds the batch, and the step along it from one sample to the next."""

    dim: int
    step: int = 1


@dataclass(frozen=True)
class Value:
    name: str  # Of a line; or a number.
    sizes: Sizes  # PyTorch's shape, with the batch divided out.
    axes: Axes  # None where the line has no axis, and so is the same all along the dimension.
    batch: Batch | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def at(self, indices: Sequence[str], resized: int | None = None) -> str:
        """An element, in a formula whose result has another size along `resized`."""
        pairs = enumerate(zip(self.axes, indices, strict=True))
        moved = [f"{axis}={i}" for d, (axis, i) in pairs if axis and (axis != i or d == resized)]
        return f"{self}[{', '.join(moved)}]" if moved else self.name

    def arranged(self, dims: Sequence[int | None]) -> "Value":
        """With these of its dimensions. None is a new one of size 1."""
        return Value(
            self.name,
            tuple(1 if dim is None else self.sizes[dim] for dim in dims),
            tuple(None if dim is None else self.axes[dim] for dim in dims),
            self.batch and Batch(dims.index(self.batch.dim), self.batch.step),
        )

    def own_dim(self, dim: int) -> int:
        """A dimension within a sample, counted from 0."""
        dim %= max(self.rank, 1)
        require(not self.batch or self.batch.dim != dim, "it works across the samples of a batch")
        return dim


@dataclass
class Stored:
    """A parameter or a buffer of the module."""

    name: str
    tensor: Tensor
    readers: int
    value: Value | None = None
    in_layer: bool = False


@dataclass
class Line:
    text: str
    indices: str = ""
    # The module's names of the tensors that it holds, by their names within the line.
    tensors: dict[str, str] = field(default_factory=dict)
    in_evaluation: str = ""  # The line that it equals there, if it only acts in training.
    place: str = ""  # In the module's source.


def number(value: float) -> str:
    require(not math.isnan(value), "it has a constant that is NaN")
    text = repr(float(value)).removesuffix(".0")
    return f"({text})" if text[0] == "-" else text


def usual_order(axes: Iterable[str | None]) -> list[str]:
    return sorted(filter(None, axes), key="chw".find)


def name_axes(sizes: Sizes, batch: Batch | None, wanted: Axes | None = None) -> Axes:
    """Has a name for each dimension above size 1, and keeps those that are wanted."""
    if wanted is None:
        dims = [d for d, size in enumerate(sizes) if size > 1 or not batch or d != batch.dim]
        usual = dict(zip(dims, {1: "c", 2: "tc", 3: "chw"}.get(len(dims), ""), strict=False))
        wanted = tuple(usual.get(d) if size > 1 else None for d, size in enumerate(sizes))
    spare = (axis for axis in SPARE_AXES if axis not in wanted)
    return tuple(
        axis if axis and axis not in wanted[:d] else next(spare) if sizes[d] > 1 else None
        for d, axis in enumerate(wanted)
    )


def identifier(name: str) -> str:
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    name = name if re.match(r"[A-Za-z_]", name) else "_" + name
    return name + "_" if name in KEYWORDS.split() or re.fullmatch("[a-z]", name) else name


class Model:
    def __init__(self, samples: int, training: bool, module_names: Iterable[str]) -> None:
        self.samples, self.training = samples, training
        self.lines: dict[str, Line] = {}
        self.definitions: dict[str, str] = {}  # By name.
        self.frozen: set[str] = set()  # Statistics that training uses as evaluation does.
        self.reserved = {identifier(name) for name in module_names}
        # Of the call that is being converted:
        self.hint = self.place = ""
        self.operands: list[Any] = []  # As PyTorch has them.
        self.result: Any = None

    def result_sizes(self, batch: Batch | None) -> Sizes:
        shape = (self.result if isinstance(self.result, Tensor) else self.result[0]).shape
        return tuple(
            size // self.samples if batch and dim == batch.dim else size
            for dim, size in enumerate(shape)
        )

    def add(self, line: Line, owner: str | None = None) -> str:
        """A line with tensors has its `owner`'s name, so that the module's weights load."""
        name = first = identifier(self.hint if owner is None else owner)
        count = 0
        while name in self.lines or (owner is None and name in self.reserved):
            count += 1
            name = f"{first}_{count}" if owner is None else name + "_"
        line.place = self.place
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

    def as_samples(self, x: Value) -> Value:
        """As [n], [n, c], [n, c, w] or [n, c, h, w]."""
        require(x.batch == Batch(0) and x.sizes[0] == 1, "its first dimension must be the batch")
        require(x.rank <= 4, f"it has {x.rank} dimensions, and 4 are the most")
        return self.with_axes(x, (None, *("", "c", "cw", "chw")[x.rank - 1]))

    def value(self, operand: Any) -> Value:
        if isinstance(operand, Stored):
            require(not operand.in_layer, f"{operand.name} is also part of a layer")
            operand.value = operand.value or self.declare(operand)
            return operand.value
        if isinstance(operand, Tensor):
            return self.constant(operand)
        if isinstance(operand, int | float):
            return Value(number(operand), (), ())
        require(isinstance(operand, Value), "its operand is random, and not as in dropout")
        return operand

    def declare(self, stored: Stored) -> Value:
        tensor = stored.tensor.detach()
        trained = isinstance(stored.tensor, torch.nn.Parameter)
        axes = tuple("c" if tensor.ndim == 1 else SPARE_AXES[: tensor.ndim])
        indices = ", ".join(f"{a}={size}" for a, size in zip(axes, tensor.shape, strict=True))
        first = number(tensor.max().item()) if tensor.min() == tensor.max() else "normal(0.02)"
        statement = (
            f"{'param' if trained else 'state'} value{f'[{indices}]' * bool(axes)} = {first}"
        )
        callee = self.define("parameter" if trained else "buffer", "()", statement, "return value")
        name = self.add(Line(f"{callee}()", tensors={"value": stored.name}), stored.name)
        return Value(name, tuple(tensor.shape), axes)

    def constant(self, tensor: Tensor) -> Value:
        sizes, core = tuple(tensor.shape), tensor.detach().double()
        for dim in range(core.ndim):
            if (core == core.narrow(dim, 0, 1)).all():
                core = core.narrow(dim, 0, 1)
        if core.numel() == 1:
            return Value(number(core.item()), sizes, (None,) * len(sizes))
        count = core.numel()
        require(count <= LARGEST_CONSTANT, f"it reads a constant of {count} numbers: use a buffer")
        require(not core.isnan().any(), "it has a constant that is NaN")
        # A list can hold no infinity, so a number that overflows when doubled stands for it.
        huge = torch.finfo(torch.float32).max
        text, end = "", count
        for part in reversed(core.flatten().clamp(-huge, huge).split(LONGEST_LIST)):
            items = ", ".join(f"{item:.9g}" for item in part.tolist())
            name, start = self.add(Line(f"[{items}]", f"[z={len(part)}]")), end - len(part)
            read = f"{name}[z - {start}]"
            text, end = f"where(z < {end}, {read}, {text})" if text else read, start
        if count > LONGEST_LIST:
            name = self.add(Line(text, f"[z={count}]"))
        if core.isinf().any():
            name = self.add(Line(f"where(abs({name}) > {huge / 2}, 2 * {name}, {name})"))
        flat = Value(name, (count,), ("z",))
        shape = tuple(core.shape)
        shaped = self.formula(shape, None, lambda index: flat.at([position(index, shape)]))
        return Value(shaped.name, sizes, shaped.axes)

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


def position(indices: Sequence[str], sizes: Sequence[int]) -> str:
    """In row-major order."""
    steps = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    pairs = zip(indices, steps, strict=True)
    return " + ".join(i if step == 1 else f"{i} * {step}" for i, step in pairs if i != "0") or "0"


# A converter takes the Model and then the operator's arguments, in the order of its schema.
Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str) -> Callable[[Converter], Converter]:
    """A name stands for all overloads and the form in place; "max.dim" for one overload."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register
