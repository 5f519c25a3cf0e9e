"""Elementwise operators, casts and products."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusec.torch._aten.registry import converts, selects
from fusec.torch._model import Line, Mask, Model
from fusec.torch._values import AcrossBatch, Batch, Value, number, require


def broadcast(model: Model, operands: Sequence[Any]) -> tuple[list[Value], Batch | None]:
    """The operands with one rank, and the one batch that they have."""
    values = [model.value(operand) for operand in operands]
    values = [x.with_rank(max(x.rank for x in values)) for x in values]
    batch = next((x.batch for x in values if x.batch), None)
    return [model.with_batch(x, batch) for x in values] if batch else values, batch


def combine(model: Model, pattern: str, *operands: Any, summed: bool = False) -> Value:
    """Broadcasts as PyTorch does. If `summed`, the result is the sum along the last dimension."""
    values, batch = broadcast(model, operands)
    rank = values[0].rank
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

    # A dimension along which no operand varies gets no axis.
    core = tuple(size if any(x.axes[d] for x in values) else 1 for d, size in enumerate(sizes))
    if summed:
        is_own = not batch or batch.dim != rank - 1
        require(is_own, "it sums over the samples of a batch", AcrossBatch)
        total = f"sum[i={sizes[-1]}] "
        found = model.formula(core[:-1], batch, lambda i: total + element([*i, "i"]), axes[:-1])
        return replace(found, sizes=sizes[:-1])
    text = pattern.format(*values)
    distinct = len({*axes} - {None}) == len([*filter(None, axes)])
    finite = not any(x.name in ("inf", "(-inf)") for x in values)
    if (
        distinct
        and finite
        and (batch or any(axes) or not sizes)
        and element([axis or "0" for axis in axes]) == text
    ):
        return Value(model.add(Line(text)), sizes, axes, batch)
    return replace(model.formula(core, batch, element, axes), sizes=sizes)


def along(model: Model, vector: Any, x: Value, dims: Sequence[int]) -> Value:
    """A tensor with x's dimensions `dims`, ready to broadcast with x."""
    places = [dims.index(d) if d in dims else None for d in range(x.rank)]
    return model.value(vector).arranged(places)


def counting(model: Model, x: Value, dim: int) -> Value:
    """Each element's index along a dimension, ready to broadcast with x."""
    dim = x.own_dim(dim)
    indices = model.formula((x.sizes[dim],), None, lambda i: i[0], (x.axes[dim],))
    return along(model, indices, x, [dim])


SAME_NAMES = """sigmoid tanh exp expm1 log log1p log2 log10 sqrt rsqrt abs sign erf isnan signbit
    sin cos tan asin acos atan sinh cosh asinh acosh atanh
    mish relu6 hardsigmoid hardswish log_sigmoid"""
EQUAL = "({0} <= {1}) * ({0} >= {1})"
PATTERNS = {
    **{name: name + "({})" for name in SAME_NAMES.split()},
    "silu": "swish({})",
    "exp2": "pow(2, {})",
    "neg": "-{}",
    "square": "{0} * {0}",
    "reciprocal": "1 / {}",
    "pow": "pow({}, {})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "eq": EQUAL,
    "ne": "1 - " + EQUAL,
    "logical_not": "where({}, 0, 1)",
    "logical_and": "where({}, where({}, 1, 0), 0)",
    "logical_or": "where({}, 1, where({}, 1, 0))",
    "logical_xor": "abs(where({}, 1, 0) - where({}, 1, 0))",
}
SELECTIONS = {
    **{name: name + "({})" for name in ("relu", "detach", "floor", "ceil", "trunc")},
    "round.default": "round({})",
    **dict.fromkeys(["maximum", "max.other"], "max({}, {})"),
    **dict.fromkeys(["minimum", "min.other"], "min({}, {})"),
    "fmax": "where(max({0} >= {1}, isnan({1})), {0}, {1})",
    "fmin": "where(max({0} <= {1}, isnan({1})), {0}, {1})",
    "masked_fill": "where({1}, {2}, {0})",
    **{f"where.{kind}": "where({}, {}, {})" for kind in ("self", "ScalarSelf", "ScalarOther")},
    **dict.fromkeys(["where.Scalar", "prims::where"], "where({}, {}, {})"),
}
for _register, _patterns in (converts, PATTERNS), (selects, SELECTIONS):
    for _name, _pattern in _patterns.items():
        _register(_name, f"prims::{_name}")(
            lambda model, *args, pattern=_pattern: combine(model, pattern, *args)
        )

for _name in "not", "and", "or", "xor":

    @converts(f"bitwise_{_name}", f"prims::bitwise_{_name}")
    def bitwise(model: Model, *operands: Any, name: str = _name) -> Value:
        require(model.result.dtype == torch.bool, "it works on the bits of whole numbers")
        return combine(model, PATTERNS[f"logical_{name}"], *operands)


@converts("atan2", "prims::atan2")
def atan2(model: Model, *operands: Any) -> Value:
    """Within a formula, the definition would be too long."""
    like = combine(model, "{} + {}", *operands)

    def aligned(x: Value) -> Value:
        def element(index: list[str]) -> str:
            return x.at([i if size > 1 else "0" for i, size in zip(index, x.sizes, strict=True)])

        return model.formula(like.sizes, like.batch, element, like.axes)

    y, x = map(aligned, broadcast(model, operands)[0])
    return model.like(y, f"atan2({y}, {x})")


def activation(model: Model, name: str, x: Any, **settings: float) -> Value:
    given = "".join(f", {key}={number(value)}" for key, value in settings.items())
    x = model.value(x)
    return model.like(x, f"{name}({x}{given})")


@converts("leaky_relu")
def leaky_relu(model: Model, x: Any, slope: float) -> Value:
    return activation(model, "leaky_relu", x, slope=slope)


@converts("elu")
def elu(model: Model, x: Any, alpha: float, scale: float, input_scale: float) -> Value:
    return activation(model, "elu", x, alpha=alpha, scale=scale, input_scale=input_scale)


@selects("hardtanh")
def hardtanh(model: Model, x: Any, low: float, high: float) -> Value:
    if math.isinf(low) or math.isinf(high):
        return combine(model, "where({0} <= {1}, {1}, where({0} >= {2}, {2}, {0}))", x, low, high)
    return activation(model, "hardtanh", x, low=low, high=high)


@converts("gelu")
def gelu(model: Model, x: Any, approximate: str) -> Value:
    return activation(model, "gelu" if approximate == "tanh" else "exact_gelu", x)


@converts("log_sigmoid_forward")
def log_sigmoid(model: Model, x: Any) -> list[Value | None]:
    return [activation(model, "log_sigmoid", x), None]


@converts("softplus")
def softplus(model: Model, x: Any, beta: float, threshold: float) -> Value:
    if (beta, threshold) == (1, 20):
        return combine(model, "softplus({})", x)
    return combine(
        model, "where({0} * {1} > {2}, {0}, softplus({0} * {1}) / {1})", x, beta, threshold
    )


@converts("add", "prims::add")
def add(model: Model, a: Any, b: Any, alpha: float = 1) -> Value:
    if model.result.dtype == torch.bool:
        return combine(model, "max({}, {} * {})", a, b, bool(alpha))
    return combine(model, "{} + {}" if alpha == 1 else "{} + {} * {}", a, b, alpha)


@converts("sub", "prims::sub")
def subtract(model: Model, a: Any, b: Any, alpha: float = 1) -> Value:
    return combine(model, "{} - {}" if alpha == 1 else "{} - {} * {}", a, b, alpha)


@converts("rsub")
def subtract_from(model: Model, a: Any, b: Any, alpha: float) -> Value:
    return subtract(model, b, a, alpha)


def whole_quotient(model: Model, a: Any, b: Any, rounding: str) -> Value:
    if model.result.is_floating_point():
        # By any other divisor, PyTorch's result rests on a remainder that is not rounded.
        is_exact = isinstance(b, int | float) and abs(math.frexp(b)[0]) == 0.5
        require(is_exact, "fusec has exact remainders of floats only for a power of two")
    return combine(model, f"{rounding}({{}} / {{}})", a, b)


@converts("div", "true_divide", "prims::div")
def divide(model: Model, a: Any, b: Any, rounding: str | None = None) -> Value | Mask:
    if rounding == "floor":
        return whole_quotient(model, a, b, rounding)
    if rounding or not model.result.is_floating_point():
        return combine(model, "trunc({} / {})", a, b)
    if isinstance(a, Mask) and not a.scaled and isinstance(b, float) and math.isclose(b, a.keep):
        return replace(a, scaled=True)
    return combine(model, "{} / {}", a, b)


@converts("floor_divide")
def floor_divide(model: Model, a: Any, b: Any) -> Value:
    return whole_quotient(model, a, b, "floor")


@converts("remainder", "prims::remainder")
def remainder(model: Model, a: Any, b: Any, rounding: str = "floor") -> Value:
    return combine(model, "{} - {} * {}", a, whole_quotient(model, a, b, rounding), b)


@converts("fmod", "prims::fmod")
def fmod(model: Model, a: Any, b: Any) -> Value:
    return remainder(model, a, b, "trunc")


def limited(model: Model, x: Any, limit: Any, beyond: str) -> Any:
    if limit is None:
        return x
    text = f"where({{0}} {beyond} {{1}}, {{1}}, {{0}})"
    if not isinstance(limit, int | float) or math.isnan(limit):
        text = f"where(isnan({{1}}), detach({{1}}), {text})"
    return combine(model, text, x, limit)


@selects("clamp", "clip", "clamp_min")
def clamp(model: Model, x: Any, low: Any, high: Any = None) -> Value:
    return limited(model, limited(model, x, low, "<"), high, ">")


@selects("clamp_max")
def clamp_max(model: Model, x: Any, high: Any) -> Value:
    return limited(model, x, high, ">")


def cast_from(model: Model, x: Any, source: Tensor) -> Value:
    """To the type of the call's result."""
    if model.result.dtype == torch.bool and source.dtype != torch.bool:
        return combine(model, "where({}, 1, 0)", x)
    if source.is_floating_point() and not model.result.is_floating_point():
        return combine(model, "trunc({})", x)
    return model.value(x)


@converts("to", "_to_copy", "type_as", "prims::convert_element_type")
def cast(model: Model, x: Any, *_: Any) -> Value:
    return cast_from(model, x, model.operands[0])


def swapped(x: Value) -> Value:
    return x.arranged([*range(x.rank - 2), x.rank - 1, x.rank - 2])


@converts("matmul", "mm.default", "bmm.default", "mv", "dot", "vdot")
def matmul(model: Model, a: Any, b: Any) -> Value:
    a, b = model.value(a), model.value(b)
    b = swapped(b) if b.rank > 1 else b
    if a.rank > 1 and b.rank > 1:
        a = a.arranged([*range(a.rank - 1), None, a.rank - 1])
        b = b.arranged([*range(b.rank - 2), None, b.rank - 2, b.rank - 1])
    return combine(model, "{} * {}", a, b, summed=True)
