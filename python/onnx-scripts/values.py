"""What an import knows of each ONNX value, and the model file that it writes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import onnx

# The axes that the library gives no meaning. The letters i, k, p, q and r are left for sums.
SPARE_AXES = "tsuvabefgjlm"
RESERVED = {"true", "false", "and", "or", "not", "def", "const", "import", "output"}
RESERVED |= {"train", "param", "state", "update", "require", "return", "inf", "sum", "max"}


class Unsupported(ValueError):
    """The reason why a node cannot be imported."""


class MixesSamples(Unsupported):
    """A reason that holds only if the first dimension of the input is the batch."""


def require(condition: Any, reason: str, kind: type[Unsupported] = Unsupported) -> None:
    if not condition:
        raise kind(reason)


def in_order(axes: Iterable[str]) -> str:
    """The order in which every line has its axes, whatever that of ONNX's dimensions."""
    present = set(axes)
    return "".join(axis for axis in f"n{SPARE_AXES}cdhw" if axis in present)


@dataclass(frozen=True)
class Tensor:
    """The value of a line."""

    text: str  # The line's name.
    axes: str  # For each ONNX dimension, its axis; "1" for one of size 1 that the line lacks.
    shape: tuple[int, ...]
    hidden: str = ""  # "n" if the ONNX value is one sample, and so has no dimension for the batch.

    @property
    def named(self) -> str:
        return self.hidden + self.axes.replace("1", "")

    def size(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    def resized(self, sizes: dict[str, int]) -> "Tensor":
        return replace(self, shape=tuple(map(sizes.get, self.axes, self.shape)))

    def read(self, subscripts: dict[str, str]) -> str:
        """An element, in a formula."""
        given = ", ".join(f"{axis}={at}" for axis, at in subscripts.items() if at != axis)
        return f"{self.text}[{given}]" if given else self.text

    def indices(self) -> str:
        sized = [a if a == "n" else f"{a}={self.size(a)}" for a in in_order(self.named)]
        return f"[{', '.join(sized)}]" if sized else ""


Operand: TypeAlias = Tensor | np.ndarray


def number(value: Any) -> str:
    """The shortest text that gives the same float32."""
    single = np.float32(np.reshape(value, ()))
    require(np.isfinite(single), f"the constant {single} is not finite")
    return str(single).removesuffix(".0")


def listed(axes: str) -> str:
    return "[" + ", ".join(in_order(axes)) + "]"


def keywords(**pairs: tuple[Any, Any]) -> str:
    """Each is a value and the default, which is left out."""
    return "".join(f", {key}={value}" for key, (value, usual) in pairs.items() if value != usual)


def compact(values: Iterable[Any]) -> int | list[int]:
    """One number, if they are all the same."""
    whole = [int(value) for value in values]
    return whole[0] if len({*whole}) == 1 else whole


def affine(*terms: tuple[int, str], offset: int = 0) -> str:
    """A sum of indices times numbers."""
    text = " + ".join(index if factor == 1 else f"{factor} * {index}" for factor, index in terms)
    return f"{text} {'-' if offset < 0 else '+'} {abs(offset)}" if offset else text


@dataclass
class ModelFile:
    definitions: dict[str, list[str]] = field(default_factory=dict)
    lines: dict[str, str] = field(default_factory=dict)
    indices: dict[str, str] = field(default_factory=dict)  # Of the lines that are formulas.
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    normalization: dict[str, str] = field(default_factory=dict)  # The input's mean and std.
    has_layers: bool = False
    has_input_axes: bool = True  # Whether each axis is still the input's of that name.

    def define(self, name: str, arguments: str, kind: str, *body: str) -> str:
        """Returns the name, which gets a suffix if another definition has it."""
        text = [f"({arguments}){kind and ': ' + kind} {{", *(f"  {line}" for line in body), "}"]
        unique, suffix = name, 1
        while self.definitions.setdefault(unique, text) != text:
            unique, suffix = f"{name}_{suffix + 1}", suffix + 1
        return unique

    def add(self, stem: str, source: str, text: str) -> str:
        """The line is named after `source`, or else `stem`."""
        name = re.sub(r"[^A-Za-z0-9]+", "_", source).strip("_")[-80:]
        if name[:1].isdigit():
            name = f"{stem}_{name}"
        count = 0
        while len(name) < 2 or name in self.lines or name in RESERVED:
            name, count = f"{stem}{count + 1}", count + 1
        self.lines[name] = text
        return name

    def line(self, stem: str, text: str, like: Tensor, source: str = "", **weights: Any) -> Tensor:
        """Its value has the axes and shape of `like`. `source` is PyTorch's name for a weight."""
        require(min(like.shape, default=1) > 0, "its result is empty")
        name = self.add(stem, source.rpartition(".")[0] or source, text)
        for part, value in weights.items():
            if value is not None:
                require(np.isfinite(value).all(), f"its {part} has values that are not finite")
                self.weights[f"{name}.{part}"] = value
        return replace(like, text=name)

    def formula(self, stem: str, text: str, like: Tensor) -> Tensor:
        require(like.named, "it leaves no axis", MixesSamples)
        result = self.line(stem, text, like)
        self.indices[result.text] = like.indices()
        return result

    def keep_needed(self, statements: list[str]) -> None:
        needed = set(re.findall(r"\w+", " ".join(statements)))
        for name, text in reversed([*self.lines.items()]):
            if name in needed:
                needed.update(re.findall(r"\w+", text))
            else:
                del self.lines[name]


class Call:
    """One node, as the function that imports it sees it."""

    def __init__(self, node: onnx.NodeProto, graph: Any) -> None:
        self.node, self.graph, self.op = node, graph, node.op_type
        self.model: ModelFile = graph.model
        self.line = self.model.line
        self.output = node.output[0]
        self.unread = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.unread.pop(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def expect(self, name: str, *allowed: Any) -> Any:
        """The first that is allowed is the default."""
        value = self.attribute(name, allowed[0])
        require(value in allowed, f"the attribute {name}={value} is not supported")
        return value

    def value(self, index: int) -> Any:
        name = self.node.input[index] if index < len(self.node.input) else ""
        return self.graph.values[name] if name else None

    def operands(self) -> list[Operand]:
        return [self.value(index) for index in range(len(self.node.input))]

    def tensor(self, index: int = 0) -> Tensor:
        value = self.value(index)
        if not isinstance(value, Tensor):
            raise Unsupported(f"its input {index + 1} must depend on the model's input")
        return value

    def constant(self, index: int, attribute: str = "") -> Any:
        """None if it is left out. Older versions of an operator may have it as an attribute."""
        value = self.attribute(attribute, self.value(index))
        require(not isinstance(value, Tensor), f"its input {index + 1} must be a constant")
        return None if value is None else np.asarray(value)

    def source(self, index: int) -> str:
        """PyTorch's name for the parameter that an input is made from, or ""."""
        return str(self.graph.sources.get(self.node.input[index], ""))

    def reader(self, op: str) -> onnx.NodeProto | None:
        """The only node that reads the result, if it is `op`."""
        readers = self.graph.readers[self.output]
        return readers[0] if len(readers) == 1 and readers[0] and readers[0].op_type == op else None

    def absorb(self, op: str, x: Tensor) -> tuple[np.ndarray, str] | None:
        """Takes over the next node, if it is `op` of the result and a constant per channel."""
        reader = self.reader(op)
        if reader is None or reader.attribute:
            return None
        name = reader.input[reader.input[0] == self.output]
        value = self.graph.values.get(name)
        if not isinstance(value, np.ndarray) or value.ndim > len(x.shape):
            return None
        wanted = tuple(x.size("c") if axis == "c" else 1 for axis in x.axes)
        if (1,) * (len(x.shape) - value.ndim) + value.shape != wanted:
            return None
        self.output = reader.output[0]
        return value.reshape(-1), self.graph.sources.get(name, "")
