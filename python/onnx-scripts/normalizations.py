"""Imports normalizations, softmax and reductions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from axes import (
    as_parameter,
    channels_first,
    position,
    reshaped,
    usual_axes,
    with_axes,
)
from values import Call, Tensor, keywords, listed, number

REDUCTIONS = {
    "Mean": "mean({x}, over={over})",
    "Sum": "sum({x}, over={over})",
    "Max": "max({x}, over={over})",
    "Min": "min({x}, over={over})",
    "L2": "sqrt(sum({x} * {x}, over={over}))",
}
BATCH_STATISTICS = (
    "param weight[c] = 1",
    "param bias[c] = 0",
    "state running_mean[c] = 0",
    "state running_var[c] = 1",
    "mean = mean(x, over=axes(x, except=[c]))",
    "var = var(x, over=axes(x, except=[c]))",
    "m = count(x, over=axes(x, except=[c]))",
    "update running_mean = (1 - momentum) * running_mean + momentum * mean",
    "update running_var = (1 - momentum) * running_var + momentum * m / max(m - 1, 1) * var",
    "return (x - mean) * (rsqrt(var + eps) * weight) + bias",
)


def reduced(call: Call, x: Tensor, positions: Sequence[int], how: str, keep: bool) -> Tensor:
    positions = [position(x, at) for at in positions]
    over = "".join(x.axes[at] for at in positions).replace("1", "")
    dimensions = [
        ("1", 1) if at in positions else (x.axes[at], x.shape[at])
        for at in range(len(x.shape))
        if keep or at not in positions
    ]
    like = replace(x, axes="".join(d[0] for d in dimensions), shape=tuple(d[1] for d in dimensions))
    if not over:
        return call.line("abs", f"abs({x.text})", like) if how == "L2" else like
    return call.line(how.lower(), REDUCTIONS[how].format(x=x.text, over=listed(over)), like)


def reduction(call: Call) -> Tensor:
    x, positions = call.tensor(), call.constant(1, "axes")
    positions = [] if positions is None else np.ravel(positions).tolist()
    if not call.attribute("noop_with_empty_axes", 0):
        positions = positions or list(range(len(x.shape)))
    how = call.op.removeprefix("Reduce")
    return reduced(call, x, positions, how, keep=call.attribute("keepdims", 1))


def global_pool(call: Call) -> Tensor:
    x, how = call.tensor(), "Max" if "Max" in call.op else "Mean"
    return reduced(call, x, range(2, len(x.shape)), how, keep=True)


def by_channel(call: Call, stem: str, rest: str, source: str, **weights: Any) -> Tensor:
    """Calls a normalization of the library's kind, whose input has the channels second."""
    x = given = call.tensor()
    if not 2 <= len(x.shape) <= 5:
        x = reshaped(call.model, x, (x.shape[0], (*x.shape, 1)[1], math.prod(x.shape[2:])))
    is_usual = x.named.startswith("nc") and x.axes[1] == "c" and {*x.named} <= {*"ncdhw"}
    x = x if is_usual else channels_first(call.model, x, usual_axes(len(x.shape) - 1))
    result = call.line("norm", f"{stem}({x.text}{rest})", x, source, **weights)
    return result if result.shape == given.shape else reshaped(call.model, result, given.shape)


def eps_keyword(eps: float) -> str:
    return keywords(eps=(number(eps), "1e-05"))


def batch_norm(call: Call) -> Tensor:
    call.expect("spatial", 1)
    name = "batchnorm"
    # Before version 14, the further outputs say so.
    if call.attribute("training_mode", call.graph.opset < 14 and len(call.node.output) > 1):
        arguments = "x, eps=1e-5, momentum=0.1"
        name = call.model.define(
            "training_batchnorm", arguments, "normalization", *BATCH_STATISTICS
        )
        call.graph.remark(
            "warning: BatchNormalization has training_mode=1, so it uses each batch's statistics in"
            " evaluation too; for the running ones, call batchnorm in place of training_batchnorm"
        )
    momentum = number(round(1 - call.attribute("momentum", 0.9), 6))
    rest = eps_keyword(call.attribute("epsilon", 1e-5)) + keywords(momentum=(momentum, "0.1"))
    parts = ("weight", "bias", "running_mean", "running_var")
    weights = {part: call.constant(index) for index, part in enumerate(parts, 1)}
    return by_channel(call, name, rest, call.source(1), **weights)


def group_norm(call: Call, groups: int, eps: float, source: str, **weights: Any) -> Tensor:
    name, rest = ("layernorm", "") if groups == 1 else ("groupnorm", f", groups={groups}")
    if not weights:
        over = "over=axes(x, except=[n]), groups=groups"
        formula = f"return (x - mean(x, {over})) * rsqrt(var(x, {over}) + eps)"
        name = call.model.define("plain_groupnorm", "x, groups, eps=1e-5", "normalization", formula)
        rest = f", groups={groups}"
    return by_channel(call, name, rest + eps_keyword(eps), source, **weights)


def as_group_norm(call: Call, groups: int, eps: float) -> Tensor:
    """With the Mul and the Add that follow, if they do."""
    x, output = call.tensor(), call.output
    if (weight := call.absorb("Mul", x)) and (bias := call.absorb("Add", x)):
        return group_norm(call, groups, eps, weight[1], weight=weight[0], bias=bias[0])
    call.output = output
    return group_norm(call, groups, eps, "")


def instance_or_group_norm(call: Call) -> Tensor:
    channels, weight, bias = call.tensor().shape[1], call.constant(1), call.constant(2)
    eps, groups = call.attribute("epsilon", 1e-5), call.attribute("num_groups", channels)
    call.attribute("stash_type")
    is_plain = (weight == 1).all() and (bias == 0).all()
    if is_plain and call.op == "InstanceNormalization" and not call.source(1):
        return group_norm(call, groups, eps, "")
    weight, bias = (part.repeat(channels // part.size) for part in (weight, bias))
    return group_norm(call, groups, eps, call.source(1), weight=weight, bias=bias)


def with_some_axis(call: Call, positions: Sequence[int]) -> tuple[Tensor, str]:
    """The first input, and its axes at these dimensions, of which there is at least one."""
    x = call.tensor()
    named = [at for at in positions if x.axes[at] != "1"] or positions[:1]
    x = with_axes(call.model, x, named)
    return x, "".join(x.axes[at] for at in named)


def layer_norm(call: Call) -> Tensor:
    x, eps = call.tensor(), call.attribute("epsilon", 1e-5)
    x, over = with_some_axis(call, range(position(x, call.attribute("axis", -1)), len(x.shape)))
    call.attribute("stash_type")
    weights = {"weight": call.constant(1), "bias": call.constant(2)}
    if x.axes == "nc" and all(np.shape(part) == x.shape[1:] for part in weights.values()):
        return group_norm(call, 1, eps, call.source(1), **weights)
    body, rest = [], ""
    for part, start, symbol in (("weight", 1, "*"), ("bias", 0, "+")):
        if weights[part] is not None:
            form, weights[part] = as_parameter(weights[part], x)
            body.append(f"param {part}{form.named and listed(form.named)} = {start}")
            rest += f" {symbol} {part}"
    mean, var = (f"{statistic}(x, over={listed(over)})" for statistic in ("mean", "var"))
    body.append(f"return (x - {mean}) * rsqrt({var} + eps){rest}")
    name = call.model.define("layernorm_" + over, "x, eps=1e-5", "normalization", *body)
    return call.line("norm", f"{name}({x.text}{eps_keyword(eps)})", x, call.source(1), **weights)


def softmax(call: Call) -> Tensor:
    x, is_new = call.tensor(), call.graph.opset >= 13
    at = position(x, call.attribute("axis", -1 if is_new else 1))
    x, over = with_some_axis(call, [at] if is_new else range(at, len(x.shape)))
    call.graph.softmax_axes[call.output] = over
    name = "softmax" if call.op == "Softmax" else "log_softmax"
    return call.line(name, f"{name}({x.text}{keywords(over=(listed(over), '[c]'))})", x)


OPERATORS: dict[str, Callable[[Call], Any]] = {
    **{"Reduce" + how: reduction for how in REDUCTIONS},
    "BatchNormalization": batch_norm,
    "GlobalAveragePool": global_pool,
    "GlobalMaxPool": global_pool,
    "GroupNormalization": instance_or_group_norm,
    "InstanceNormalization": instance_or_group_norm,
    "LayerNormalization": layer_norm,
    "LogSoftmax": softmax,
    "Softmax": softmax,
}
