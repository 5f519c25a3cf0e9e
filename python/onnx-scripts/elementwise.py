"""Imports activations and arithmetic."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto
from values import Call, Pending, Tensor, listed, number, require

Operand: TypeAlias = Tensor | np.ndarray

BUILT_IN = {
    name: name.lower() + "({})"
    for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Exp", "Log", "Sqrt", "Abs", "Erf")
} | {"Neg": "-{}", "Reciprocal": "1 / {}"}

HARD_SIGMOID = "max(0, min(1, {}))"
# The definition's name, its formula, and the defaults of the attributes.
ACTIVATIONS: dict[str, tuple[str, str, dict[str, float]]] = {
    "LeakyRelu": ("leaky_relu", "where(x > 0, x, alpha * x)", {"alpha": 0.01}),
    "Elu": ("elu", "where(x > 0, x, alpha * (exp(min(x, 1)) - 1))", {"alpha": 1}),
    "Celu": ("celu", "where(x > 0, x, alpha * (exp(min(x, 1) / alpha) - 1))", {"alpha": 1}),
    "Selu": (
        "selu",
        "gamma * where(x > 0, x, alpha * (exp(min(x, 1)) - 1))",
        {"alpha": 1.6732632, "gamma": 1.050701},
    ),
    "HardSigmoid": (
        "hard_sigmoid",
        HARD_SIGMOID.format("alpha * x + beta"),
        {"alpha": 0.2, "beta": 0.5},
    ),
    "HardSwish": ("hard_swish", "x * " + HARD_SIGMOID.format("x / 6 + 0.5"), {}),
    "Mish": ("mish", "x * tanh(softplus(x))", {}),
    "Softsign": ("softsign", "x / (1 + abs(x))", {}),
    "Swish": ("scaled_swish", "x * sigmoid(alpha * x)", {"alpha": 1}),
    "Gelu": ("exact_gelu", "0.5 * x * (1 + erf(x / sqrt(2)))", {}),
}

BINARY = {
    "Add": "{} + {}",
    "Sum": "{} + {}",
    "Sub": "{} - {}",
    "Mul": "{} * {}",
    "Div": "{} / {}",
    "Pow": "pow({}, {})",
    "Max": "max({}, {})",
    "Min": "min({}, {})",
    "Less": "{} < {}",
    "LessOrEqual": "{} <= {}",
    "Greater": "{} > {}",
    "GreaterOrEqual": "{} >= {}",
}
PARAMETER_NAMES = ("weight", "bias", "alpha", "beta", "gamma", "scale")


def built_in(call: Call) -> Tensor | Pending:
    if call.op == "Log" and getattr(call.value(0), "kind", "") == "probabilities":
        return call.value(0)
    x, reader = call.tensor(), call.reader()
    swish = [call.output, call.node.input[0]]
    if call.op == "Sigmoid" and reader and reader.op_type == "Mul" and {*reader.input} == {*swish}:
        call.output = reader.output[0]
        return call.line("swish", f"swish({x.text})", x)
    return call.line(call.op.lower(), BUILT_IN[call.op].format(x.text), x)


def activation(call: Call) -> Tensor:
    x = call.tensor()
    if call.op == "Gelu" and call.expect("approximate", "none", "tanh") == "tanh":
        return call.line("gelu", f"gelu({x.text})", x)
    name, formula, defaults = ACTIVATIONS[call.op]
    name = call.model.define(name, ", ".join(["x", *defaults]), "activation", "return " + formula)
    given = "".join(f", {k}={number(call.attribute(k, usual))}" for k, usual in defaults.items())
    return call.line(name, f"{name}({x.text}{given})", x)


def clip(call: Call) -> Tensor:
    x, text = call.tensor(), "x"
    low, high = call.constant(1, "min"), call.constant(2, "max")
    given = {k: v for k, v in (("low", low), ("high", high)) if v is not None and np.isfinite(v)}
    for name in given:
        text = f"{'max' if name == 'low' else 'min'}({text}, {name})"
    name = call.model.define("clip", ", ".join(["x", *given]), "activation", "return " + text)
    values = "".join(f", {key}={number(value)}" for key, value in given.items())
    return call.line("clip", f"{name}({x.text}{values})", x)


def without_axis(x: Tensor, axis: str) -> Tensor:
    return Tensor(f"sum({x.text}, over=[{axis}])", x.axes.replace(axis, "1"), x.shape)


def broadcast(operands: list[Operand]) -> tuple[Tensor, list[Operand]]:
    """The form of the result, and the operands without the axes of size 1 that are repeated."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    axes, operands = ["1"] * len(shape), list(operands)
    for index, x in enumerate(operands):
        if not isinstance(x, Tensor):
            continue
        for at in range(-len(x.shape), 0):
            if x.axes[at] != "1" and x.shape[at] != shape[at]:
                require(x.axes[at] != "n", "it repeats the batch")
                operands[index] = x = without_axis(x, x.axes[at])
            if x.axes[at] != "1":
                require(axes[at] in ("1", x.axes[at]), "it lines up different axes of its inputs")
                axes[at] = x.axes[at]
    result = Tensor("", "".join(axes), shape)
    require(len({*result.named}) == len(result.named), "it lines up different axes of its inputs")
    sizes = [size for size, axis in zip(shape, axes, strict=True) if axis == "1"]
    require(set(sizes) <= {1}, "its constant has an axis that its other input lacks")
    return result, operands


def as_parameter(value: np.ndarray, x: Tensor) -> tuple[str, np.ndarray]:
    """The axes along which a constant varies, as a list, and its values in that order."""
    sizes = (1,) * (len(x.shape) - value.ndim) + value.shape
    axes = "".join(axis for axis, size in zip(x.axes, sizes, strict=True) if size > 1)
    require("n" not in axes, "its constant differs from sample to sample")
    order = [axes.index(axis) for axis in "chw" if axis in axes]
    return listed(axes) if axes else "", value.squeeze().transpose(order)


def combine(call: Call, formula: str, operands: list[Operand], source: str = "") -> Tensor:
    """A constant becomes a number, or else a parameter of a definition."""
    like, operands = broadcast(operands)
    stem = call.op.lower()
    is_parameter = source.rpartition(".")[2] in PARAMETER_NAMES or call.op == "PRelu"
    stored = [x for x in operands if isinstance(x, np.ndarray) and (x.size > 1 or is_parameter)]
    if not stored:
        texts = [x.text if isinstance(x, Tensor) else number(x) for x in operands]
        return call.line(stem, formula.format(*texts), like)
    require(len(operands) == 2, "only one of its inputs can be a constant tensor")
    x = next(x for x in operands if isinstance(x, Tensor))
    axes, value = as_parameter(stored[0], like)
    part = "bias" if call.op in ("Add", "Sum", "Sub") else "weight"
    # Ahead of every layer, a constant scales the image and is not to be trained.
    keyword = "param" if is_parameter or call.model.has_layers else "state"
    start = 0 if part == "bias" else 0.25 if call.op == "PRelu" else 1
    name = call.model.define(
        "prelu" if call.op == "PRelu" else f"{stem}_{part}",
        "x",
        "activation" if call.op == "PRelu" else "",
        f"{keyword} {part}{axes} = {start}",
        "return " + formula.format(*("x" if operand is x else part for operand in operands)),
    )
    return call.line(stem, f"{name}({x.text})", like, source, **{part: value})


def scales_input(call: Call) -> Tensor | None:
    """Moves (image - mean) / std into the input."""
    x, value, known = call.operand(0), call.value(1), call.model.normalization
    key = {"Sub": "mean", "Div": "std"}.get(call.op)
    if not key or call.model.lines or key in known or "std" in known or not isinstance(x, Tensor):
        return None
    images = [name for name, other in call.graph.values.items() if isinstance(other, Tensor)]
    alone = all(len(call.graph.readers[name]) == 1 for name in images)
    if (
        not alone
        or not isinstance(value, np.ndarray)
        or value.size > 1
        or value.ndim > len(x.shape)
    ):
        return None
    if key == "std" and value <= 0:
        return None
    known[key] = number(value)
    return x


def binary(call: Call) -> Operand:
    if scaled := scales_input(call):
        return scaled
    operands = [call.operand(index) for index in range(len(call.node.input))]
    source = "".join(call.source(index) for index in range(len(operands)))
    if len(operands) > 2:
        operands.sort(key=lambda x: not isinstance(x, Tensor))
    return reduce(lambda a, b: combine(call, BINARY[call.op], [a, b], source), operands)


def prelu(call: Call) -> Tensor:
    operands = [call.tensor(), call.constant(1)]
    return combine(call, "where({0} > 0, {0}, {1} * {0})", operands, call.source(1))


def where(call: Call) -> Tensor:
    return combine(call, "where({}, {}, {})", [call.operand(index) for index in range(3)])


def cast(call: Call) -> Tensor:
    x = call.tensor()
    call.attribute("saturate")
    if (
        call.expect("to", TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.BOOL)
        == TensorProto.BOOL
    ):
        return replace(x, text=f"(abs({x.text}) > 0)")
    return x


OPERATORS: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(BUILT_IN, built_in),
    **dict.fromkeys(ACTIVATIONS, activation),
    **dict.fromkeys(BINARY, binary),
    "Clip": clip,
    "PRelu": prelu,
    "Where": where,
    "Cast": cast,
}
