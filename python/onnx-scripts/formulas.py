"""Spells out an index formula with Gather, Where and Einsum.

Each index is a range along an axis of its own, so every term broadcasts with every other.
"""

import string
from typing import Any, Protocol

import numpy as np
from onnx import TensorProto

Node = dict[str, Any]

ELEMENTWISE = {
    name.lower(): name
    for name in (  # noqa: SIM905
        "Add Sub Mul Div Neg Pow Max Min Exp Log Sqrt Abs Erf Tanh Sigmoid Softplus Sin Cos Floor "
        "Round"
    ).split()
}
COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual"}
OPERATORS = ELEMENTWISE | COMPARISONS | {"equal": "Equal", "and": "And", "or": "Or", "imin": "Min"}


class Builder(Protocol):
    def add(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str: ...
    def constant(self, value: Any, dtype: Any = ...) -> str: ...
    def integers(self, values: list[int]) -> str: ...
    def batch(self) -> str: ...


def variables(term: Node) -> set[str]:
    own = {term["name"]} if term["op"] == "index" else set()
    return own.union(*map(variables, term["args"]))


class Formula:
    def __init__(self, onnx: Builder, node: Node, sources: list[Node], inputs: list[str]) -> None:
        self.onnx, self.sources, self.inputs = onnx, sources, inputs
        self.formula, self.outputs = node["formula"], node["axes"]
        self.axes = node["axes"] + self.formula["axes"]
        self.sizes = [
            onnx.batch() if axis in node["batch"] else onnx.integers([size])
            for axis, size in zip(self.axes, node["sizes"] + self.formula["sizes"], strict=True)
        ]

    def whole(self, value: int) -> str:
        return self.onnx.constant(value, np.int64)

    def index(self, name: str) -> str:
        add, at = self.onnx.add, self.axes.index(name)
        values = add("Range", self.whole(0), add("Squeeze", self.sizes[at]), self.whole(1))
        shape = [-1 if axis == at else 1 for axis in range(len(self.axes))]
        return add("Reshape", values, self.onnx.integers(shape))

    def load(self, position: int, subscripts: list[str]) -> str:
        """A subscript can only be outside the tensor where the formula does not use the element."""
        add, offset, source = self.onnx.add, self.whole(0), self.sources[position]
        for subscript, axis, size in zip(subscripts, source["axes"], source["sizes"], strict=True):
            step = (
                add("Squeeze", self.onnx.batch()) if axis in source["batch"] else self.whole(size)
            )
            offset = add("Add", add("Mul", offset, step), subscript)
        flat = add("Reshape", self.inputs[position], self.onnx.integers([-1]))
        last = add("Sub", add("Size", flat), self.whole(1))
        return add("Gather", flat, add("Clip", offset, self.whole(0), last))

    def term(self, term: Node) -> str:
        add, op = self.onnx.add, term["op"]
        if op == "number":
            kinds = {"int": np.int64, "float": np.float32, "bool": np.bool_}
            return self.onnx.constant(float(term["value"]), kinds[term["type"]])
        if op == "index":
            return self.index(term["name"])
        if op == "batch_size":
            return add("Squeeze", self.onnx.batch())
        args = [self.term(arg) for arg in term["args"]]
        if op == "load":
            return self.load(term["input"], args)
        if op in ("float", "int"):
            return add("Cast", *args, to=TensorProto.FLOAT if op == "float" else TensorProto.INT64)
        if op == "rsqrt":
            return add("Reciprocal", add("Sqrt", *args))
        if op == "remainder":  # ONNX's has the sign of the dividend.
            rest, zero = add("Mod", *args, fmod=1), self.onnx.constant(0)
            differs = add("Less", add("Mul", add("Sign", rest), args[1]), zero)
            return add("Where", differs, add("Add", rest, args[1]), rest)
        if op == "select" and term["type"] == "bool":  # Runtimes lack Where on truth values.
            return add("Or", add("And", *args[:2]), add("And", add("Not", args[0]), args[2]))
        return add({"select": "Where", "mod": "Mod"}.get(op) or OPERATORS[op], *args)

    def others(self, used: set[str], axes: list[str]) -> list[int]:
        return [at for at, axis in enumerate(axes) if axis not in used]

    def contraction(self, factors: list[Node]) -> str:
        add, values, labels = self.onnx.add, [], []
        letters = dict(zip(self.axes, string.ascii_letters, strict=False))
        for factor in factors:
            value, used = self.term(factor), variables(factor)
            if idle := self.others(used, self.axes):
                value = add("Squeeze", value, self.onnx.integers(idle))
            values.append(value)
            labels.append("".join(letters[axis] for axis in self.axes if axis in used))
        used = variables(self.formula["body"])
        result = "".join(letters[axis] for axis in self.outputs if axis in used)
        value = add("Einsum", *values, equation=f"{labels[0]},{labels[1]}->{result}")
        idle = self.others(used, self.outputs)
        return add("Unsqueeze", value, self.onnx.integers(idle)) if idle else value

    def expanded(self, value: str, count: int) -> str:
        if count == 0:
            return value
        return self.onnx.add("Expand", value, self.onnx.add("Concat", *self.sizes[:count], axis=0))

    def build(self) -> str:
        body, reduced = self.formula["body"], self.formula["axes"]
        if (
            self.formula["product"]
            and variables(body) >= set(reduced)
            and all(map(variables, body["args"]))
        ):
            value = self.expanded(self.contraction(body["args"]), len(self.outputs))
        else:
            value = self.expanded(self.term(body), len(self.axes))
            if reduced:
                positions = self.onnx.integers(list(range(len(self.outputs), len(self.axes))))
                op = "ReduceMax" if self.formula["combiner"] == "max" else "ReduceSum"
                value = self.onnx.add(op, value, positions, keepdims=0)
        scale = self.formula["scale"]
        return value if scale == 1 else self.onnx.add("Mul", value, self.onnx.constant(scale))
