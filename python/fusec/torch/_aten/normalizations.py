"""Normalizations, as the library's where it has them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fusec.torch._aten.arithmetic import along, combine
from fusec.torch._aten.layers import call, layer, owner, unless
from fusec.torch._aten.reductions import reduced_axes
from fusec.torch._aten.registry import converts
from fusec.torch._model import Model, Stored
from fusec.torch._values import Batch, Unsupported, Value, require, usual_order


class CalledTwice(Unsupported):
    """A layer would update its statistics several times in one step."""


def affine(model: Model, x: Value, weight: Any, bias: Any, dims: Sequence[int]) -> Value:
    for pattern, operand in ("{} * {}", weight), ("{} + {}", bias):
        x = x if operand is None else combine(model, pattern, x, along(model, operand, x, dims))
    return x


def normalize(
    model: Model,
    name: str,
    x: Value,
    over: Sequence[int],
    eps: float,
    dims: Sequence[int],
    groups: int = 0,
    **tensors: Any,
) -> Value:
    """A normalization that the library lacks. Its weight and bias have the dimensions `dims`."""
    x, _, axes = reduced_axes(model, x, over)
    if axes == "[]":
        return affine(
            model, combine(model, "{0} - {0}", x), tensors["weight"], tensors["bias"], dims
        )
    reduced = f"(x, over={axes}{f', groups={groups}' * bool(groups)})"
    text = f"return (x - mean{reduced}) * rsqrt(var{reduced} + eps)"
    own_axes = [x.axes[dim] for dim in dims]
    if owner(**tensors) is None or own_axes != usual_order(own_axes):
        callee = model.define(name, "(x, eps): normalization", text)
        plain = model.like(x, call(callee, x, eps=eps))
        return affine(model, plain, tensors["weight"], tensors["bias"], dims)
    body = []
    for key, first, symbol in ("weight", 1, "*"), ("bias", 0, "+"):
        if tensors[key] is not None:
            body.append(f"param {key}[{', '.join(usual_order(own_axes))}] = {first}")
            text += f" {symbol} {key}"
    callee = model.define(name, "(x, eps): normalization", *body, text)
    return layer(model, x, call(callee, x, eps=eps), **tensors)


@converts("batch_norm")
def batch_norm(
    model: Model, x: Any, weight: Any, bias: Any, mean: Any, var: Any, *more: Any
) -> Value:
    x, (training, momentum, eps, _) = model.value(x), more
    if mean is None:
        others = [dim for dim in range(x.rank) if dim != 1]
        return normalize(model, "batch_norm", x, others, eps, [1], weight=weight, bias=bias)
    require(model.training or not training, "it also updates its statistics in evaluation")
    tensors = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": var}
    if training and isinstance(mean, Stored) and mean.readers > 1:
        raise CalledTwice("its running statistics are shared, or it is called twice")
    is_plain = owner(**tensors) is None or (weight is None) != (bias is None)
    is_own = owner(running_mean=mean, running_var=var) is not None
    if not training and (not is_own or not model.has_samples(x) and not x.batch):
        statistics = [along(model, each, x, [1]) for each in (mean, var)]
        x = combine(model, "({} - {}) * rsqrt({} + {})", x, *statistics, eps)
        return affine(model, x, weight, bias, [1])
    if is_plain:
        require(
            is_own, "it updates statistics that are not a module's running_mean and running_var"
        )
        return affine(model, batch_norm(model, x, None, None, mean, var, *more), weight, bias, [1])
    if not training:
        model.frozen |= {mean.name, var.name}
    # Rows that a view has joined with the batch, as tokens, are normalized as pixels are.
    given, has_rows = x, x.batch and x.batch.dim == 0 and x.sizes[0] > 1 and x.rank < 5
    if has_rows:
        x = replace(x.arranged([None, 1, 0, *range(2, x.rank)]), batch=Batch(0))
    x, callee = model.as_samples(x), "batchnorm"
    if weight is None:
        callee = model.define(
            "plain_batchnorm",
            "(x, eps=1e-5, momentum=0.1): normalization",
            "state running_mean[c] = 0",
            "state running_var[c] = 1",
            "mean = mean(x, over=axes(x, except=[c]))",
            "var = var(x, over=axes(x, except=[c]))",
            "m = count(x, over=axes(x, except=[c]))",
            "update running_mean = (1 - momentum) * running_mean + momentum * mean",
            "unbiased = m / max(m - 1, 1) * var",
            "update running_var = (1 - momentum) * running_var + momentum * unbiased",
            "scale = rsqrt(if_training(var, running_var) + eps)",
            "return (x - if_training(mean, running_mean)) * scale",
        )
    text = call(callee, x, eps=unless(eps, 1e-5), momentum=unless(momentum, 0.1))
    y = layer(model, x, text, **tensors)
    if has_rows:
        return Value(y.name, given.sizes, (x.axes[2], x.axes[1], *x.axes[3:]), given.batch)
    return y


@converts("instance_norm")
def instance_norm(model: Model, x: Any, weight: Any, bias: Any, mean: Any, *more: Any) -> Value:
    x, (var, uses_input, momentum, eps, _) = model.value(x), more
    if not uses_input:
        return batch_norm(model, x, weight, bias, mean, var, False, momentum, eps, False)
    require(mean is None, "it tracks running statistics")
    return normalize(
        model, "instance_norm", x, range(2, x.rank), eps, [1], weight=weight, bias=bias
    )


@converts("group_norm")
def group_norm(
    model: Model, x: Any, groups: int, weight: Any, bias: Any, eps: float, _: Any
) -> Any:
    if not model.has_samples(model.value(x)):
        return NotImplemented
    x, tensors = model.as_samples(model.value(x)), {"weight": weight, "bias": bias}
    if weight is None or bias is None or owner(**tensors) is None:
        return normalize(model, "group_norm", x, range(1, x.rank), eps, [1], groups, **tensors)
    callee = "layernorm" if groups == 1 else "groupnorm"
    text = call(callee, x, groups=unless(groups, 1), eps=unless(eps, 1e-5))
    return layer(model, x, text, **tensors)


@converts("layer_norm")
def layer_norm(
    model: Model, x: Any, shape: Any, weight: Any, bias: Any, eps: float, _: Any
) -> Value:
    x, tensors = model.value(x), {"weight": weight, "bias": bias}
    if len(shape) > 1 or weight is None or bias is None or owner(**tensors) is None:
        dims = range(x.rank - len(shape), x.rank)
        return normalize(model, "layer_norm", x, dims, eps, dims, **tensors)
    x = model.with_channels(x, -1)
    callee = "layernorm" if x.axes == (None, "c") else "token_layernorm"
    return layer(model, x, call(callee, x, eps=unless(eps, 1e-5)), **tensors)
