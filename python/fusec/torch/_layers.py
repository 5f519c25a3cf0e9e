"""PyTorch's layers in the model language, as the library's where it has them."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusec.torch._arithmetic import (
    PATTERNS,
    along,
    combine,
    matmul,
    mean,
    reduced_axes,
    softmax,
    swapped,
    total,
)
from fusec.torch._kernels import parse
from fusec.torch._model import Batch, Line, Model, Stored, Value, converts, require, usual_order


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
            if not alone or not f".{stored.name}".endswith(f".{key}"):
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


def slide(
    model: Model, x: Value, weight: Value, stride: Any, pad: Any, dilation: Any, groups: int
) -> Value:
    """Convolves what has no batch, such as a table of positions, which the library cannot."""
    require(x.rank == weight.rank and not weight.batch, "its input must have a batch and channels")
    channels, inputs, *kernel = weight.sizes
    taps = dict(zip("pq", kernel, strict=False))

    def element(index: list[str]) -> str:
        first = f"floor({index[1]} / {channels // groups}) * {inputs} + " * (groups > 1)
        places = [
            f"{i} * {stride[k % len(stride)]} + {tap} * {dilation[k % len(dilation)]}"
            f" - {pad[k % len(pad)]}"
            for k, (i, tap) in enumerate(zip(index[2:], taps, strict=True))
        ]
        bounds = zip(places, x.sizes[2:], strict=True)
        inside = " and ".join(f"0 <= {place} and {place} < {size}" for place, size in bounds)
        read = f"where({inside}, {x.at([index[0], first + 'i', *places])}, 0)"
        ranges = "".join(f", {tap}={size}" for tap, size in taps.items())
        return f"sum[i={inputs}{ranges}] {read} * {weight.at([index[1], 'i', *taps])}"

    # A table that is repeated for each sample is convolved once.
    sizes = x.sizes[0] if x.axes[0] else 1, *model.result_sizes(None)[1:]
    return model.formula(sizes, None, element)


@converts("conv1d", "conv2d")
def convolution(
    model: Model, x: Any, weight: Any, bias: Any, stride: Any, pad: Any, dilation: Any, groups: int
) -> Value:
    x = model.value(x)
    own = x.batch and owner(weight=weight, bias=bias) is not None
    channels, _, *kernel = weight.tensor.shape if own else model.value(weight).sizes
    if isinstance(pad, str):
        spans = [(size - 1) * dilation[k % len(dilation)] for k, size in enumerate(kernel)]
        same = [span // 2 for span in spans] + [span - span // 2 for span in spans]
        pad = same if pad == "same" else [0]
    if not x.batch:
        product = slide(model, x, model.value(weight), stride, pad, dilation, groups)
        return replace(add_bias(model, product, bias, 1), sizes=model.result_sizes(None))
    x = model.as_samples(x)
    settings = {"stride": unless(stride, 1), "padding": unless(pad, 0)}
    settings |= {"groups": unless(groups, 1), "dilation": unless(dilation, 1)}
    if own:
        settings = {"channels": channels, "kernel": unless(kernel, 0), **settings}
        text = call(f"conv{len(kernel)}d", x, **settings, bias=unless(bias is not None, True))
        return layer(model, x, text, weight=weight, bias=bias)
    weight = model.value(weight)
    weight = model.formula(weight.sizes, weight.batch, weight.at, tuple("abde"[: weight.rank]))
    product = layer(model, x, call(f"convolve{len(kernel)}d", x, weight, **settings))
    return add_bias(model, product, bias, 1)


@converts("conv_transpose1d", "conv_transpose2d")
def transposed_convolution(model: Model, x: Any, weight: Any, bias: Any, *settings: Any) -> Value:
    require(owner(weight=weight, bias=bias) is not None, "its weight is shared or computed")
    x = model.as_samples(model.value(x))
    defaults = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
    given = {
        key: unless(value, defaults[key]) for key, value in zip(defaults, settings, strict=True)
    }
    given |= {"bias": unless(bias is not None, True)}
    channels, kernel = model.result.shape[1], unless(weight.tensor.shape[2:], 0)
    text = call(f"conv_transpose{x.rank - 2}d", x, channels=channels, kernel=kernel, **given)
    return layer(model, x, text, weight=weight, bias=bias)


@converts("linear")
def linear(model: Model, x: Any, weight: Any, bias: Any) -> Value:
    x = model.value(x)
    if owner(weight=weight, bias=bias) is None or not x.batch or weight.tensor.ndim != 2:
        weight = model.value(weight)
        product = matmul(model, x, swapped(weight) if weight.rank == 2 else weight)
        return add_bias(model, product, bias, product.rank - 1)
    x, callee = model.with_channels(x, -1), "linear"
    if "h" in x.axes or "w" in x.axes:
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
        return combine(model, pattern, x, along(model, weight, x, [min(1, x.rank - 1)]))
    body = "param weight[c] = 0.25", "return " + pattern.format("x", "weight")
    x = model.with_channels(x, 1)
    return layer(model, x, call(model.define("prelu", "(x): activation", *body), x), weight=weight)


def windows(model: Model, callee: str, x: Any, **settings: Any) -> Value:
    x = model.as_samples(model.value(x))
    require(x.rank == 2 + int(callee[-2]), "its input must have a batch and channels")
    return layer(model, x, call(callee, x, **settings))


def pool(
    model: Model, callee: str, x: Any, kernel: Any, stride: Any, pad: Any, **more: Any
) -> Value:
    kernel = unless(kernel, 0)
    stride = unless(stride or kernel, kernel)
    return windows(model, callee, x, kernel=kernel, stride=stride, padding=unless(pad, 0), **more)


def add_pools(d: str) -> None:
    @converts(f"max_pool{d}")
    def maxpool(model: Model, x: Any, kernel: Any, stride: Any, pad: Any, *more: Any) -> Value:
        settings = {"dilation": unless(more[0], 1), "ceil_mode": unless(more[1], False)}
        return pool(model, f"maxpool{d}", x, kernel, stride, pad, **settings)

    @converts(f"avg_pool{d}")
    def avgpool(model: Model, x: Any, kernel: Any, stride: Any, pad: Any, *more: Any) -> Value:
        require(not any(more[2:]), "divisor_override is not supported")
        settings = {"ceil_mode": unless(more[0], False), "count_include_pad": unless(more[1], True)}
        return pool(model, f"avgpool{d}", x, kernel, stride, pad, **settings)

    @converts(f"adaptive_avg_pool{d}")
    def adaptive_avgpool(model: Model, x: Any, size: Any) -> Value:
        return windows(model, f"adaptive_avgpool{d}", x, size=unless(size, 0))

    @converts(f"adaptive_max_pool{d}")
    def adaptive_maxpool(model: Model, x: Any, size: Any) -> list[Value | None]:
        return [windows(model, f"adaptive_maxpool{d}", x, size=unless(size, 0)), None]


add_pools("1d")
add_pools("2d")


def upsample(model: Model, callee: str, x: Any, factors: Any) -> Value:
    sizes = zip(model.result.shape[2:], model.operands[0].shape[2:], strict=True)
    scale = factors or [new / old for new, old in sizes]
    require(all(factor % 1 == 0 for factor in scale), "it must enlarge by whole factors")
    return windows(model, callee, x, scale=unless([int(factor) for factor in scale], 0))


@converts("upsample_nearest2d.vec")
def nearest(model: Model, x: Any, size: Any, factors: Any) -> Value:
    return upsample(model, "upsample_nearest2d", x, factors)


@converts("upsample_bilinear2d.vec")
def bilinear(model: Model, x: Any, size: Any, align_corners: bool, factors: Any) -> Value:
    require(not align_corners, "align_corners=True is not supported")
    return upsample(model, "upsample_bilinear2d", x, factors)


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
    if owner(**tensors) is None or (weight is None) != (bias is None):
        require(not training, "its running statistics are shared, or its weight is computed")
        statistics = [along(model, each, x, [1]) for each in (mean, var)]
        x = combine(model, "({} - {}) * rsqrt({} + {})", x, *statistics, eps)
        return affine(model, x, weight, bias, [1])
    if not training:
        model.frozen |= {mean.name, var.name}
    # Rows that a view has joined with the batch, as tokens, are normalized as pixels are.
    given, has_rows = x, x.batch and x.batch.dim == 0 and x.sizes[0] > 1
    if has_rows:
        x = replace(x.arranged([None, 1, 0, *range(2, x.rank)]), batch=Batch(0))
    x, callee = model.as_samples(x), "batchnorm"
    if weight is None:
        callee = model.define(
            "plain_batchnorm",
            "(x, eps=1e-5, momentum=0.1): normalization",
            "state running_mean[c] = 0",
            "state running_var[c] = 1",
            "mean = mean(x, over=[n, h, w])",
            "var = var(x, over=[n, h, w])",
            "m = count(x, over=[n, h, w])",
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
    require(mean is None, "track_running_stats=True is not supported")
    x, eps = model.value(x), more[3]
    return normalize(
        model, "instance_norm", x, range(2, x.rank), eps, [1], weight=weight, bias=bias
    )


@converts("group_norm")
def group_norm(
    model: Model, x: Any, groups: int, weight: Any, bias: Any, eps: float, _: Any
) -> Value:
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


@converts("dropout")
def dropout(model: Model, x: Any, p: float, training: bool, callee: str = "dropout") -> Value:
    x = model.value(x)
    if not training or p == 0:
        return x
    require(model.training, "it also drops in evaluation: give training=self.training")
    require(p < 1, "p must be below 1")
    require(x.axes == model.with_axes(x, x.axes).axes, "it drops from an expanded tensor")
    return replace(x, name=model.add(Line(call(callee, x, p=p), in_evaluation=x.name)))


@converts("feature_dropout")
def channel_dropout(model: Model, x: Any, p: float, training: bool) -> Value:
    return dropout(model, model.as_samples(model.value(x)), p, training, "channel_dropout")


@dataclass(frozen=True)
class Mask:
    """Draws of 1 with the chance `keep`, and else 0: dropout that is written out."""

    keep: float
    shape: tuple[int, ...]
    scaled: bool = False  # It has been divided by `keep`.


@converts("bernoulli.float", "bernoulli.p")
def bernoulli(model: Model, _: Any, keep: float, generator: Any) -> Mask:
    return Mask(keep, tuple(model.result.shape))


@converts("div", "true_divide")
def divide(model: Model, a: Any, b: Any, rounding: str | None = None) -> Value | Mask:
    require(rounding != "trunc", "rounding_mode='trunc' is not supported")
    if isinstance(a, Mask) and not a.scaled and isinstance(b, float) and math.isclose(b, a.keep):
        return replace(a, scaled=True)
    return combine(model, "floor({} / {})" if rounding else "{} / {}", a, b)


@converts("mul")
def multiply(model: Model, a: Any, b: Any) -> Value:
    x, mask = (b, a) if isinstance(a, Mask) else (a, b)
    if not isinstance(mask, Mask):
        return combine(model, "{} * {}", a, b)
    require(mask.scaled, "its random mask must be divided by the share that it keeps")
    x, p, shape = model.value(x), round(1 - mask.keep, 12), tuple(model.result.shape)
    if mask.shape == shape:
        return dropout(model, x, p, True)
    by_sample = x.batch == (0, 1) and mask.shape == (model.samples, *[1] * (x.rank - 1))
    require(by_sample, "its random mask must have a draw for each element or for each sample")
    return dropout(model, x, p, True, "stochastic_depth")


@converts("cross_entropy_loss")
def cross_entropy(model: Model, scores: Any, target: Any, weight: Any, *more: Any) -> Value:
    (reduction, ignored, smoothing), scores = more, model.as_samples(model.value(scores))
    wanted, is_soft = model.value(target), model.operands[1].is_floating_point()
    weight, classes = 1 if weight is None else along(model, weight, scores, [1]), scores.sizes[1]
    if is_soft:
        counted: Any = 1
    else:
        labels = wanted.arranged([0, None, *range(1, wanted.rank)])
        counted = combine(model, PATTERNS["ne"], labels, ignored)
        numbers = along(model, torch.arange(classes), scores, [1])
        wanted = combine(model, PATTERNS["eq"] + " * {2}", labels, numbers, counted)
        # A label that is no class divides by 0, and a loss that is not finite stops the run.
        counted = combine(model, "{0} / (1 - {0} + {1})", counted, total(model, wanted, 1, True))
    logs = softmax(model, scores, 1, None, "log_softmax")
    pattern = "-({} * {} + {} * {}) * {} * {}"
    terms = combine(
        model, pattern, wanted, 1 - smoothing, counted, smoothing / classes, weight, logs
    )
    if reduction != 1:  # 0 keeps each loss, 1 takes the mean, and 2 the sum.
        return total(model, terms, None if reduction else 1)
    if is_soft:
        return mean(model, total(model, terms, 1), None)
    weights = total(model, combine(model, "{} * {}", wanted, weight), None)
    return combine(model, "{} / {}", total(model, terms, None), weights)


@converts("scaled_dot_product_attention")
def attention(model: Model, query: Any, key: Any, values: Any, mask: Any, *more: Any) -> Value:
    query, key, (p, causal, scale, grouped) = model.value(query), model.value(key), more
    require(not grouped, "enable_gqa is not supported")
    scale = query.sizes[-1] ** -0.5 if scale is None else scale
    scores = combine(model, "{} * {}", matmul(model, query, swapped(key)), scale)
    is_truth = causal or (mask is not None and model.operands[3].dtype == torch.bool)
    if causal:
        mask = torch.ones(scores.sizes[-2:]).tril()
    if is_truth:
        scores = combine(model, "where({}, {}, {})", mask, scores, -math.inf)
    elif mask is not None:
        scores = combine(model, "{} + {}", scores, mask)
    return matmul(model, dropout(model, softmax(model, scores, -1), p, True), values)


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
