"""What an import knows of each ONNX value, and the model file that it writes."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx


class Unsupported(ValueError):
    """The reason why a node cannot be imported."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@dataclass(frozen=True)
class Tensor:
    """A value that depends on the input."""

    text: str  # An expression of the model language.
    axes: str  # For each ONNX dimension, its axis; "1" for one of size 1 that `text` lacks.
    shape: tuple[int, ...]

    @property
    def named(self) -> str:
        return self.axes.replace("1", "")

    def size(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1


@dataclass(frozen=True)
class Pending:
    """A value that only certain operators can read: "padded", "grouped" or "probabilities"."""

    kind: str
    source: Tensor
    shape: tuple[int, ...]
    amount: int = 0  # Of padding, or of groups.
    eps: float | None = None  # Once the groups are normalized.


def number(value: Any) -> str:
    """The shortest text that gives the same float32."""
    single = np.float32(np.reshape(value, ()))
    require(np.isfinite(single), f"the constant {single} is not finite")
    return str(single).removesuffix(".0")


def listed(axes: str) -> str:
    return "[" + ", ".join(axis for axis in "nchw" if axis in axes) + "]"


def keywords(**pairs: tuple[Any, Any]) -> str:
    """Each is a value and the default, which is left out."""
    return "".join(f", {key}={value}" for key, (value, usual) in pairs.items() if value != usual)


@dataclass
class ModelFile:
    definitions: dict[str, list[str]] = field(default_factory=dict)
    lines: dict[str, str] = field(default_factory=dict)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    normalization: dict[str, str] = field(default_factory=dict)  # The input's mean and std.
    has_layers: bool = False

    def define(self, name: str, arguments: str, kind: str, *body: str) -> str:
        """Returns the name, which gets a suffix if another definition has it."""
        text = [f"({arguments}){kind and ': ' + kind} {{", *(f"  {line}" for line in body), "}"]
        unique, suffix = name, 1
        while self.definitions.setdefault(unique, text) != text:
            unique, suffix = f"{name}_{suffix + 1}", suffix + 1
        return unique

    def add(self, stem: str, source: str, text: str, weights: dict[str, np.ndarray]) -> str:
        """The line is named after `source`, PyTorch's name for the layer, or else `stem`."""
        name = re.sub(r"[^A-Za-z0-9]+", "_", source).strip("_")[-80:]
        if name[:1].isdigit():
            name = f"{stem}_{name}"
        count = 0
        while len(name) < 2 or name in self.lines or name in RESERVED:
            name, count = f"{stem}{count + 1}", count + 1
        self.lines[name] = text
        self.weights.update({f"{name}.{part}": value for part, value in weights.items()})
        return name


RESERVED = {"image", "true", "false", "and", "or", "not", "def", "const", "import", "output"}
RESERVED |= {"train", "param", "state", "update", "require", "return"}


class Call:
    """One node, as the function that imports it sees it."""

    def __init__(self, node: onnx.NodeProto, graph: Any) -> None:
        self.node, self.graph, self.op = node, graph, node.op_type
        self.model: ModelFile = graph.model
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

    def operand(self, index: int) -> Tensor | np.ndarray:
        value = self.value(index)
        if isinstance(value, Pending):
            raise Unsupported(PENDING_READERS[value.kind])
        return value

    def tensor(self, index: int = 0) -> Tensor:
        value = self.operand(index)
        if not isinstance(value, Tensor):
            raise Unsupported(f"its input {index + 1} must depend on the image")
        return value

    def constant(self, index: int, attribute: str = "") -> Any:
        """None if it is left out. Older versions of an operator may have it as an attribute."""
        value = self.attribute(attribute, self.value(index))
        require(
            not isinstance(value, Tensor | Pending), f"its input {index + 1} must be a constant"
        )
        return None if value is None else np.asarray(value)

    def source(self, index: int) -> str:
        """PyTorch's name for the parameter that an input is made from, or ""."""
        return str(self.graph.sources.get(self.node.input[index], ""))

    def reader(self) -> onnx.NodeProto | None:
        """The only node that reads the result."""
        readers = self.graph.readers[self.output]
        return readers[0] if len(readers) == 1 else None

    def absorb(self, op: str, x: Tensor) -> tuple[np.ndarray, str] | None:
        """Takes over the next node, if it is `op` of the result and a constant per channel."""
        reader = self.reader()
        if reader is None or reader.op_type != op or reader.attribute:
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

    def line(self, stem: str, text: str, like: Tensor, source: str = "", **weights: Any) -> Tensor:
        """Adds a line, whose value has the axes and shape of `like`."""
        weights = {part: value for part, value in weights.items() if value is not None}
        name = self.model.add(stem, source.rpartition(".")[0] or source, text, weights)
        return Tensor(name, like.axes, like.shape)


PENDING_READERS = {
    "padded": "only Conv and AveragePool can follow a Pad",
    "grouped": "only InstanceNormalization, and a Reshape back, can read groups of channels",
    "probabilities": "Softmax and LogSoftmax are supported only as the last operator",
}
