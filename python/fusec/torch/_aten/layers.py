"""Linear layers, attention, fusec's own operators, and what the converters of layers share."""

import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusec.torch._aten.arithmetic import along, combine, counting, matmul, swapped
from fusec.torch._aten.chance import dropout
from fusec.torch._aten.reductions import safe_softmax, softmax
from fusec.torch._aten.registry import converts
from fusec.torch._aten.shapes import move
from fusec.torch._kernels import parse
from fusec.torch._model import Line, Model, Stored
from fusec.torch._values import Value, require


def call(callee: str, *operands: Value, **arguments: Any) -> str:
    """Leaves out the arguments that are None."""
    given = [f"{key}={json.dumps(value)}" for key, value in arguments.items() if value is not None]
    return f"{callee}({', '.join([*map(str, operands), *given])})"


def unless(value: Any, default: Any) -> Any:
    """A list of equal numbers counts as that number."""
    if isinstance(value, list | tuple):
        value = value[0] if len(set(value)) == 1 else list(value)
    return None if value == default else value


def owner(**tensors: Any) -> str | None:
    """The submodule that has the tensors under these names, if nothing else reads them."""
    found = set()
    for key, stored in tensors.items():
        if stored is not None:
            alone = isinstance(stored, Stored) and stored.readers == 1 and not stored.value
            if not alone or stored.in_layer or not f".{stored.name}".endswith(f".{key}"):
                return None
            found.add(stored.name.removesuffix(key).removesuffix("."))
    return found.pop() if len(found) == 1 else None


def layer(model: Model, x: Value, text: str, **tensors: Any) -> Value:
    """A line with the axes of x and the sizes of the call's result."""
    held = {key: stored for key, stored in tensors.items() if stored is not None}
    line = Line(text, tensors={key: stored.name for key, stored in held.items()})
    name = model.add(line, owner(**held))
    for stored in held.values():
        stored.in_layer = True
    return Value(name, model.result_sizes(x.batch), x.axes, x.batch)


def add_bias(model: Model, x: Value, bias: Any, dim: int) -> Value:
    return x if bias is None else combine(model, "{} + {}", x, along(model, bias, x, [dim]))


@converts("linear")
def linear(model: Model, x: Any, weight: Any, bias: Any) -> Value:
    x = model.value(x)
    if owner(weight=weight, bias=bias) is None or not x.batch or weight.tensor.ndim != 2:
        weight = model.value(weight)
        product = matmul(model, x, swapped(weight) if weight.rank == 2 else weight)
        return product if bias is None else combine(model, "{} + {}", product, bias)
    x, callee = model.with_channels(x, -1), "linear"
    if {*"dhw"} & {*x.axes}:
        callee = model.define(
            "pixel_linear",
            "(x, features, bias=true)",
            "bound = 1 / sqrt(size(x, c))",
            "param weight[o=features, i=size(x, c)] = uniform(bound)",
            "product[...x, c=features] = sum[i] x[c=i] * weight[c, i]",
            "return product if not bias",
            "param bias[c=features] = uniform(bound)",
            "return product + bias",
        )
    text = call(callee, x, features=len(weight.tensor), bias=unless(bias is not None, True))
    return layer(model, x, text, weight=weight, bias=bias)


@converts("prelu")
def prelu(model: Model, x: Any, weight: Any) -> Value:
    x, pattern = model.value(x), "where({0} > 0, {0}, {1} * {0})"
    if owner(weight=weight) is None or weight.tensor.numel() == 1:
        weight = along(model, model.value(weight).with_rank(1), x, [min(1, x.rank - 1)])
        return combine(model, pattern, x, weight)
    body = "param weight[c] = 0.25", "return " + pattern.format("x", "weight")
    x = model.with_channels(x, 1)
    return layer(model, x, call(model.define("prelu", "(x): activation", *body), x), weight=weight)


@converts("scaled_dot_product_attention")
def attention(model: Model, query: Any, key: Any, values: Any, mask: Any, *more: Any) -> Value:
    query, (p, causal, scale, grouped) = model.value(query), more

    def for_each_head(x: Any) -> Value:
        x = model.value(x)
        if not grouped or x.sizes[-3] == query.sizes[-3]:
            return x
        heads = query.sizes[query.own_dim(-3)]
        return move(model, x, -3, heads, f"floor({{}} / {heads // x.sizes[-3]})".format)

    scale = query.sizes[-1] ** -0.5 if scale is None else scale
    scores = combine(model, "{} * {}", matmul(model, query, swapped(for_each_head(key))), scale)
    if causal:
        rows, columns = (counting(model, scores, dim) for dim in (-2, -1))
        scores = combine(model, "where({} <= {}, {}, {})", columns, rows, scores, -math.inf)
    if mask is None:
        shares = softmax(model, scores, -1)
    elif model.operands[3].dtype == torch.bool:
        shares = safe_softmax(
            model, combine(model, "where({}, {}, {})", mask, scores, -math.inf), -1
        )
    else:
        shares = safe_softmax(model, combine(model, "{} + {}", scores, mask), -1)
    return matmul(model, dropout(model, shares, p, True), for_each_head(values))


@dataclass(frozen=True)
class Updated:
    """What an Operator gives for one of its statistics, whose line updates it too."""

    statistic: Stored


@converts("fusec::forward")
def fused_operator(model: Model, spec: str, training: bool, inputs: list[Any]) -> list[Any]:
    expression, _, source, constants, _ = json.loads(spec)
    require(not constants, "an Operator's `constants` are not supported here")
    x = model.as_samples(model.value(inputs[0]))
    graph = parse(spec, (model.samples, *x.sizes[1:]))
    names = [name.removeprefix("y.") for name, _ in graph.parameters + graph.statistics]
    tensors = dict(zip(names, inputs[1:], strict=True))
    require(not names or owner(**tensors) is not None, "its parameters are shared")
    require(len(graph.result) in (2, x.rank), "its result must have the axes of x, or [n, c]")
    statistics = inputs[1 + len(graph.parameters) :]
    if not training:
        follows_mode = model.training and not statistics and "if_training" in expression + source
        require(not follows_mode, "only an Operator with statistics can stay in evaluation mode")
        model.frozen |= {stored.name for stored in statistics}
    if expression.isidentifier():
        expression += "(x)"
    text = re.sub(r"\bx\b(?!\s*=[^=])", x.name, expression)
    y = layer(model, x, text, **tensors)
    y = y if y.rank == x.rank else replace(y, axes=(None, "c"))
    return [y, None, *map(Updated, statistics * training)]
