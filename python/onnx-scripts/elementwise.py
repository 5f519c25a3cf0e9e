"""Imports activations, arithmetic and dropout."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from axes import as_parameter, broadcast, stored
from onnx import TensorProto
from values import Call, Operand, Tensor, listed, number, require

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
BUILT_IN = {
    name: name.lower() + "({})"
    for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Exp", "Log", "Sqrt", "Abs", "Erf")
    + ("Floor", "Ceil", "Round", "Sign", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan")
    + ("Sinh", "Cosh", "Asinh", "Acosh", "Atanh")
} | {"Neg": "-{}", "Reciprocal": "1 / {}"}

# The library's call, by the operator's attributes with their defaults.
ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "LeakyRelu": ("leaky_relu({}, slope={alpha})", {"alpha": 0.01}),
    "Elu": ("elu({}, alpha={alpha})", {"alpha": 1}),
    "Celu": ("elu({}, alpha={alpha}, input_scale=1 / {alpha})", {"alpha": 1}),
    "Selu": ("elu({}, alpha={alpha}, scale={gamma})", {"alpha": 1.6732632, "gamma": 1.050701}),
    "HardSigmoid": ("hardsigmoid({}, slope={alpha}, offset={beta})", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("hardswish({})", {}),
    "Mish": ("mish({})", {}),
    "Softsign": ("softsign({})", {}),
    "Swish": ("{0} * sigmoid({alpha} * {0})", {"alpha": 1}),
    "Gelu": ("exact_gelu({})", {}),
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


def built_in(call: Call) -> Tensor:
    x, reader = call.tensor(), call.reader("Mul")
    if call.op == "Sigmoid" and reader and {*reader.input} == {call.output, call.node.input[0]}:
        call.output = reader.output[0]
        return call.line("swish", f"swish({x.text})", x)
    return call.line(call.op.lower(), BUILT_IN[call.op].format(x.text), x)


def activation(call: Call) -> Tensor:
    x = call.tensor()
    if call.op == "Gelu" and call.expect("approximate", "none", "tanh") == "tanh":
        return call.line("gelu", f"gelu({x.text})", x)
    text, defaults = ACTIVATIONS[call.op]
    given = {key: number(call.attribute(key, usual)) for key, usual in defaults.items()}
    if call.op == "Swish" and given["alpha"] == "1":
        text = "swish({})"
    return call.line(call.op.lower(), text.format(x.text, **given), x)


def clip(call: Call) -> Tensor:
    x, text = call.tensor(), "x"
    low, high = call.constant(1, "min"), call.constant(2, "max")
    given = {k: v for k, v in (("low", low), ("high", high)) if v is not None and np.isfinite(v)}
    if len(given) == 2 and low <= high:
        return call.line("clip", f"hardtanh({x.text}, {number(low)}, {number(high)})", x)
    for name in given:
        text = f"{'max' if name == 'low' else 'min'}({text}, {name})"
    name = call.model.define("clip", ", ".join(["x", *given]), "activation", "return " + text)
    values = "".join(f", {key}={number(value)}" for key, value in given.items())
    return call.line("clip", f"{name}({x.text}{values})", x)


def combine(call: Call, formula: str, operands: list[Operand], source: str = "") -> Tensor:
    """A constant becomes a number, or else a parameter of a definition."""
    like, operands = broadcast(call.model, operands)
    stem = call.op.lower()
    is_parameter = source.rpartition(".")[2] in PARAMETER_NAMES or call.op == "PRelu"
    # Ahead of every layer, a constant scales the image and is not to be trained.
    trains = (is_parameter or call.model.has_layers) and call.op != "Where"
    tables = [x for x in operands if isinstance(x, np.ndarray) and (x.size > 1 or is_parameter)]
    x = next(x for x in operands if isinstance(x, Tensor))
    if len(tables) != 1 or len(operands) != 2 or x.named != like.named:
        for at, operand in enumerate(operands):
            if isinstance(operand, np.ndarray) and any(operand is table for table in tables):
                operands[at] = stored(call.model, operand, like, trains, source)
        texts = [x.text if isinstance(x, Tensor) else number(x) for x in operands]
        return call.line(stem, formula.format(*texts), like)
    form, value = as_parameter(tables[0], like)
    part = "bias" if call.op in ("Add", "Sum", "Sub") else "weight"
    start = 0 if part == "bias" else 0.25 if call.op == "PRelu" else 1
    name = call.model.define(
        "prelu" if call.op == "PRelu" else f"{stem}_{part}",
        "x",
        "activation" if call.op == "PRelu" else "",
        f"{'param' if trains else 'state'} {part}{form.named and listed(form.named)} = {start}",
        "return " + formula.format(*("x" if operand is x else part for operand in operands)),
    )
    return call.line(stem, f"{name}({x.text})", like, source, **{part: value})


def scales_input(call: Call) -> Tensor | None:
    """Moves (image - mean) / std into the input."""
    x, value, known = call.value(0), call.value(1), call.model.normalization
    key = {"Sub": "mean", "Div": "std"}.get(call.op)
    if not key or key in known or "std" in known or not isinstance(x, Tensor):
        return None
    if [*call.model.lines] != ["image"]:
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
    operands = call.operands()
    source = "".join(call.source(index) for index in range(len(operands)))
    if len(operands) > 2:
        operands.sort(key=lambda x: not isinstance(x, Tensor))
    return reduce(lambda a, b: combine(call, BINARY[call.op], [a, b], source), operands)


def prelu(call: Call) -> Tensor:
    return combine(call, "where({0} > 0, {0}, {1} * {0})", call.operands(), call.source(1))


def where(call: Call) -> Tensor:
    return combine(call, "where({}, {}, {})", call.operands())


def cast(call: Call) -> Tensor:
    x = call.tensor()
    call.attribute("saturate")
    if call.expect("to", *FLOATS, TensorProto.BOOL) == TensorProto.BOOL:
        return call.line("nonzero", f"abs({x.text}) > 0", x)
    return x


def dropout(call: Call) -> Tensor:
    x, ratio, name = call.tensor(), call.constant(1, "ratio"), "dropout"
    call.attribute("seed")
    ratio = 0.5 if ratio is None else ratio
    require(0 <= ratio < 1, f"its ratio, {ratio}, must be at least 0 and below 1")
    if call.constant(2) and ratio:
        formula = "return x * where(random(x) < p, 0, 1 / (1 - p))"
        name = call.model.define("training_dropout", "x, p", "", formula)
        call.graph.is_random = True
        call.graph.remark(
            "warning: Dropout has training_mode=1, so it drops in evaluation too; to drop only in"
            " training, call dropout in place of training_dropout"
        )
    return call.line("drop", f"{name}({x.text}, p={number(ratio)})", x)


OPERATORS: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(BUILT_IN, built_in),
    **dict.fromkeys(ACTIVATIONS, activation),
    **dict.fromkeys(BINARY, binary),
    "Clip": clip,
    "PRelu": prelu,
    "Where": where,
    "Cast": cast,
    "Dropout": dropout,
}
