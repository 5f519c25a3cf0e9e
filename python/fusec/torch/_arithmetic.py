"""PyTorch's elementwise operators, reductions and products in the model language."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fusec.torch._model import Line, Model, Value, converts, name_axes, number, require


def combine(model: Model, pattern: str, *operands: Any, summed: bool = False) -> Value:
    """Broadcasts as PyTorch does. If `summed`, the result is the sum along the last dimension."""
    values = [model.value(operand) for operand in operands]
    rank = max(x.rank for x in values)
    values = [x.arranged([*[None] * (rank - x.rank), *range(x.rank)]) for x in values]
    batch = next((x.batch for x in values if x.batch), None)
    for d, x in enumerate(values):
        if batch and x.batch != batch:
            alike = not x.batch and (x.sizes[batch.dim] == 1 or not x.axes[batch.dim])
            require(alike, "it treats the samples of a batch differently, or mixes them")
            values[d] = replace(x, sizes=(*x.sizes[: batch.dim], 1, *x.sizes[batch.dim + 1 :]))
    sizes = tuple(max(x.sizes[d] for x in values) for d in range(rank))
    largest_first = sorted(values, key=lambda x: (not x.batch, -math.prod(x.sizes)))
    axes = tuple(
        next((x.axes[d] for x in largest_first if x.axes[d] and x.sizes[d] == sizes[d]), None)
        for d in range(rank)
    )

    def element(index: list[str]) -> str:
        reads = [
            x.at([i if x.sizes[d] == sizes[d] else "0" for d, i in enumerate(index)])
            for x in values
        ]
        return pattern.format(*reads)

    if summed:
        require(not batch or batch.dim != rank - 1, "it sums over the samples of a batch")
        total = f"sum[i={sizes[-1]}] "
        return model.formula(sizes[:-1], batch, lambda i: total + element([*i, "i"]), axes[:-1])
    text = pattern.format(*values)
    distinct = name_axes(sizes, batch, axes) == axes
    finite = not any(x.name in ("inf", "(-inf)") for x in values)
    if distinct and finite and element([axis or "0" for axis in axes]) == text:
        return Value(model.add(Line(text)), sizes, axes, batch)
    return model.formula(sizes, batch, element, axes)


SAME_NAMES = "relu sigmoid tanh exp log sqrt rsqrt abs erf sin cos floor sign detach"
PATTERNS = {
    **{name: name + "({})" for name in SAME_NAMES.split()},
    "round.default": "round({})",
    "silu": "swish({})",
    "neg": "-{}",
    "square": "{0} * {0}",
    "reciprocal": "1 / {}",
    "pow": "pow({}, {})",
    **dict.fromkeys(["maximum", "max.other"], "max({}, {})"),
    **dict.fromkeys(["minimum", "min.other"], "min({}, {})"),
    "lt": "{} < {}",
    "le": "{} <= {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "eq": "({0} <= {1}) * ({0} >= {1})",
    "ne": "1 - ({0} <= {1}) * ({0} >= {1})",
    "logical_not": "where({}, 0, 1)",
    "logical_and": "where({}, where({}, 1, 0), 0)",
    "logical_or": "where({}, 1, where({}, 1, 0))",
    "masked_fill": "where({1}, {2}, {0})",
    **{f"where.{kind}": "where({}, {}, {})" for kind in ("self", "ScalarSelf", "ScalarOther")},
    "where.Scalar": "where({}, {}, {})",
}
for _name, _pattern in PATTERNS.items():
    converts(_name)(lambda model, *args, pattern=_pattern: combine(model, pattern, *args))

# Those that the library lacks: their settings, and what they return.
ACTIVATIONS = {
    "mish": ([], "x * tanh(softplus(x))"),
    "relu6": ([], "where(x >= 6, 6, relu(x))"),
    "hardtanh": (["low", "high"], "where(x <= low, low, where(x >= high, high, x))"),
    "hardsigmoid": ([], "where(x >= 3, 1, relu(x + 3) / 6)"),
    "hardswish": ([], "where(x >= 3, x, x * relu(x + 3) / 6)"),
    "leaky_relu": (["slope"], "where(x > 0, x, slope * x)"),
    "elu": (
        ["alpha", "scale", "input_scale"],
        "scale * where(x > 0, x, alpha * (exp(input_scale * where(x > 0, 0, x)) - 1))",
    ),
    "log_sigmoid": ([], "-softplus(-x)"),
    "exact_gelu": ([], "0.5 * x * (1 + erf(x * sqrt(0.5)))"),
}


def activation(model: Model, name: str, x: Any, *settings: float) -> Value:
    names, body = ACTIVATIONS[name]
    callee = model.define(name, f"({', '.join(['x', *names])}): activation", f"return {body}")
    given = [f", {key}={number(value)}" for key, value in zip(names, settings, strict=True)]
    x = model.value(x)
    return model.like(x, f"{callee}({x}{''.join(given)})")


for _name in ACTIVATIONS:
    converts(_name)(lambda model, *args, name=_name: activation(model, name, *args))


@converts("gelu")
def gelu(model: Model, x: Any, approximate: str) -> Value:
    if approximate == "tanh":
        return combine(model, "gelu({})", x)
    return activation(model, "exact_gelu", x)


@converts("log_sigmoid_forward")
def log_sigmoid(model: Model, x: Any) -> list[Value | None]:
    return [activation(model, "log_sigmoid", x), None]


@converts("bitwise_not")
def invert(model: Model, x: Any) -> Value:
    require(model.result.dtype == torch.bool, "it inverts the bits of whole numbers")
    return combine(model, PATTERNS["logical_not"], x)


@converts("softplus")
def softplus(model: Model, x: Any, beta: float, threshold: float) -> Value:
    if (beta, threshold) == (1, 20):
        return combine(model, "softplus({})", x)
    return combine(
        model, "where({0} * {1} > {2}, {0}, softplus({0} * {1}) / {1})", x, beta, threshold
    )


@converts("add")
def add(model: Model, a: Any, b: Any, alpha: float = 1) -> Value:
    require(model.result.dtype != torch.bool, "it adds truth values")
    return combine(model, "{} + {}" if alpha == 1 else "{} + {} * {}", a, b, alpha)


@converts("sub")
def subtract(model: Model, a: Any, b: Any, alpha: float) -> Value:
    return combine(model, "{} - {}" if alpha == 1 else "{} - {} * {}", a, b, alpha)


@converts("rsub")
def subtract_from(model: Model, a: Any, b: Any, alpha: float) -> Value:
    return subtract(model, b, a, alpha)


@converts("clamp", "clip", "clamp_min")
def clamp(model: Model, x: Any, low: Any, high: Any = None) -> Value:
    if low is not None:
        x = combine(model, "where({0} < {1}, {1}, {0})", x, low)
    return x if high is None else clamp_max(model, x, high)


@converts("clamp_max")
def clamp_max(model: Model, x: Any, high: Any) -> Value:
    return combine(model, "where({0} > {1}, {1}, {0})", x, high)


def reduced_axes(model: Model, x: Any, dims: Any) -> tuple[Value, list[int], str]:
    """x with an axis for each of the dimensions, these counted from 0, and their list."""
    x = model.value(x)
    dims = [dims] if isinstance(dims, int) else dims or range(x.rank)
    dims = sorted(dim % x.rank for dim in dims) if x.rank else []
    x = model.with_axes(x, x.axes)
    over = ["n"] * bool(x.batch and x.batch.dim in dims) + [x.axes[d] for d in dims if x.axes[d]]
    return x, dims, f"[{', '.join(over)}]"


def reduce(model: Model, pattern: str, x: Any, dims: Any, keep: bool) -> Value:
    """`pattern` has {x} and {over}."""
    x, dims, over = reduced_axes(model, x, dims)
    batch = None if x.batch and x.batch.dim in dims else x.batch
    require(over != "[]" or "var" not in pattern, "it takes the variance of one number")
    name = x.name if over == "[]" else model.add(Line(pattern.format(x=x, over=over)))
    kept = [None if d in dims else d for d in range(x.rank) if keep or d not in dims]
    return Value(name, x.sizes, x.axes, batch).arranged(kept)


@converts("sum.dim_IntList", "sum.default")
def total(model: Model, x: Any, dims: Any, keep: bool = False, dtype: Any = None) -> Value:
    dims = None if isinstance(dims, torch.dtype) else dims
    return reduce(model, "sum({x}, over={over})", x, dims, keep)


@converts("mean.dim", "mean.default")
def mean(model: Model, x: Any, dims: Any, keep: bool = False, dtype: Any = None) -> Value:
    dims = None if isinstance(dims, torch.dtype) else dims
    return reduce(model, "mean({x}, over={over})", x, dims, keep)


@converts("var.correction", "var.dim")
def variance(model: Model, x: Any, dims: Any, correction: float | None, keep: bool) -> Value:
    less = number(1 if correction is None else correction)
    count = "count({x}, over={over})"
    factor = "" if less == "0" else f" * {count} / ({count} - {less})"
    return reduce(model, "var({x}, over={over})" + factor, x, dims, keep)


@converts("linalg_vector_norm")
def norm(model: Model, x: Any, order: float, dims: Any, keep: bool, dtype: Any) -> Value:
    require(order in (1, 2), f"the norm of order {order} is not supported")
    if order == 1:
        return total(model, combine(model, "abs({})", x), dims, keep)
    squares = total(model, combine(model, "{0} * {0}", x), dims, keep)
    # PyTorch gives the norm of zeros the slope 0.
    return combine(model, "where({0} > 0, sqrt(where({0} > 0, {0}, 1)), 0)", squares)


@converts("max.dim")
def first_maximum(model: Model, x: Any, dim: int, keep: bool) -> list[Value | None]:
    return [reduce(model, "max({x}, over={over})", x, dim, keep), None]


@converts("min.dim")
def first_minimum(model: Model, x: Any, dim: int, keep: bool) -> list[Value | None]:
    return [reduce(model, "min({x}, over={over})", x, dim, keep), None]


@converts("amax", "max.default")
def maximum(model: Model, x: Any, dims: Any = None, keep: bool = False) -> Value:
    """Equal maxima share the gradient."""
    hit = combine(model, "{} >= {}", x, reduce(model, "max({x}, over={over})", x, dims, True))
    chosen = combine(model, "where({}, {}, 0)", hit, x)
    return combine(
        model, "{} / {}", total(model, chosen, dims, keep), total(model, hit, dims, keep)
    )


@converts("amin", "min.default")
def minimum(model: Model, x: Any, dims: Any = None, keep: bool = False) -> Value:
    return combine(model, "-{}", maximum(model, combine(model, "-{}", x), dims, keep))


@converts("softmax", "_softmax")
def softmax(model: Model, x: Any, dim: int, dtype: Any = None, callee: str = "softmax") -> Value:
    x, _, over = reduced_axes(model, x, dim)
    if over == "[]":
        return combine(model, f"0 * {{}} + {int(callee == 'softmax')}", x)
    return model.like(x, f"{callee}({x})" if over == "[c]" else f"{callee}({x}, over={over})")


@converts("log_softmax", "_log_softmax")
def log_softmax(model: Model, x: Any, dim: int, dtype: Any) -> Value:
    return softmax(model, x, dim, dtype, "log_softmax")


def swapped(x: Value) -> Value:
    return x.arranged([*range(x.rank - 2), x.rank - 1, x.rank - 2])


@converts("matmul", "mm", "bmm", "mv", "dot")
def matmul(model: Model, a: Any, b: Any) -> Value:
    a, b = model.value(a), model.value(b)
    b = swapped(b) if b.rank > 1 else b
    if a.rank > 1 and b.rank > 1:
        a = a.arranged([*range(a.rank - 1), None, a.rank - 1])
        b = b.arranged([*range(b.rank - 2), None, b.rank - 2, b.rank - 1])
    return combine(model, "{} * {}", a, b, summed=True)


def along(model: Model, vector: Any, x: Value, dims: Sequence[int]) -> Value:
    """A tensor with x's dimensions `dims`, ready to broadcast with x."""
    places = [dims.index(d) if d in dims else None for d in range(x.rank)]
    return model.value(vector).arranged(places)
