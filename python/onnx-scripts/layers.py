"""Imports convolutions, pooling, normalizations, reductions and changes of shape."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from elementwise import as_parameter, without_axis
from values import Call, Pending, Tensor, keywords, listed, number, require


def uniform(name: str, values: Any) -> int:
    values = [int(value) for value in values]
    require(len({*values}) == 1, f"{name}={values} is not supported: they must all be the same")
    return int(values[0])


def image_of(call: Call) -> tuple[Tensor, int]:
    """The first input, and the zeros that a Pad put around it."""
    value = call.value(0)
    padded = isinstance(value, Pending) and value.kind == "padded" and "Max" not in call.op
    x = value.source if padded else call.tensor()
    require(len(x.shape) == 4, "only windows of two dimensions are supported")
    return x, value.amount if padded else 0


def window(call: Call, x: Tensor, sizes: Any, extra: int) -> tuple[int, int, int, tuple[int, ...]]:
    """The kernel, the stride, the padding, and the result's height and width."""
    require(x.axes == "nchw", "its input must have the axes n, c, h and w, in that order")
    kernel = uniform("kernel_shape", sizes)
    stride = uniform("strides", call.attribute("strides", [1]))
    call.expect("dilations", [1, 1])
    plane = [size + 2 * extra for size in x.shape[2:]]
    pads = call.attribute("pads", [0])
    if "SAME" in (mode := call.expect("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")):
        pads = [max((-(-size // stride) - 1) * stride + kernel - size, 0) / 2 for size in plane]
        require(all(pad % 1 == 0 for pad in pads), f"auto_pad={mode} pads the two sides unevenly")
    padding = uniform("pads", pads)
    spans = [size + 2 * padding - kernel for size in plane]
    rounds_up = call.attribute("ceil_mode", 0) and any(span % stride for span in spans)
    require(not rounds_up, "ceil_mode=1 is not supported where it leaves a partial window")
    return kernel, stride, padding + extra, tuple(span // stride + 1 for span in spans)


def dense(call: Call, x: Tensor, weight: np.ndarray, bias: Any) -> Tensor:
    """A linear layer along c, which is a convolution where there are pixels."""
    like = replace(
        x,
        shape=tuple(
            len(weight) if a == "c" else size for a, size in zip(x.axes, x.shape, strict=True)
        ),
    )
    if bias is None and (absorbed := call.absorb("Add", like)):
        bias = absorbed[0]
    call.graph.note_layer(call)
    rest, source = "" if bias is not None else ", bias=false", call.source(1)
    if x.named == "nc":
        text = f"linear({x.text}, features={len(weight)}{rest})"
        return call.line("fc", text, like, source, weight=weight, bias=bias)
    require(len(x.named) == 4, "its input must have the axes n and c, or n, c, h and w")
    text = f"conv2d({x.text}, channels={len(weight)}, kernel=1{rest})"
    return call.line("conv", text, like, source, weight=weight[:, :, None, None], bias=bias)


def conv(call: Call) -> Tensor:
    (x, extra), weight, bias = image_of(call), call.constant(1), call.constant(2)
    call.attribute("kernel_shape")
    groups = call.attribute("group", 1)
    if x.axes == "nc11":  # As in squeeze-and-excitation.
        fit = window(call, replace(x, axes="nchw"), weight.shape[2:], extra)
        require(fit[0] == 1 == groups and fit[2] == 0, "after global pooling, it must be plain 1x1")
        return dense(call, x, weight[:, :, 0, 0], bias)
    kernel, stride, padding, plane = window(call, x, weight.shape[2:], extra)
    rest = keywords(stride=(stride, 1), padding=(padding, 0), groups=(groups, 1))
    rest += "" if bias is not None else ", bias=false"
    call.graph.note_layer(call)
    like = replace(x, shape=(x.shape[0], len(weight), *plane))
    text = f"conv2d({x.text}, channels={len(weight)}, kernel={kernel}{rest})"
    return call.line("conv", text, like, call.source(1), weight=weight, bias=bias)


def gemm(call: Call) -> Tensor:
    call.expect("transA", 0)
    x, weight, bias = call.tensor(), call.constant(1), call.constant(2)
    require(x.axes.endswith("c") and weight.ndim == 2, "it must multiply channels by a matrix")
    weight = (weight if call.attribute("transB", 0) else weight.T) * call.attribute("alpha", 1.0)
    beta = call.attribute("beta", 1.0)
    if bias is not None:
        require(bias.size in (1, *bias.shape[-1:]), "its bias differs from sample to sample")
        bias = np.broadcast_to(bias.reshape(-1) * beta, len(weight))
    return dense(call, x, weight, bias)


def pool(call: Call) -> Tensor:
    x, extra = image_of(call)
    call.attribute("storage_order")
    sizes = call.attribute("kernel_shape")
    if call.op == "AveragePool" and tuple(sizes) == x.shape[2:] and sizes[0] != sizes[1]:
        require(not extra and not any(call.attribute("pads", [])), "its window must be square")
        window(call, x, [1], 0)
        call.attribute("count_include_pad")
        return reduced(call, x, [2, 3], "mean", keep=True)
    kernel, stride, padding, plane = window(call, x, sizes, extra)
    require(padding <= kernel // 2, f"pads={padding} is more than half of the kernel")
    if call.op == "AveragePool":
        counts = call.attribute("count_include_pad", 0) or padding == extra
        require(counts, "count_include_pad=0 is not supported with padding")
    name = "maxpool2d" if call.op == "MaxPool" else "avgpool2d"
    rest = keywords(stride=(stride, kernel), padding=(padding, 0))
    like = replace(x, shape=(*x.shape[:2], *plane))
    return call.line("pool", f"{name}({x.text}, kernel={kernel}{rest})", like)


def reduced(call: Call, x: Tensor, positions: list[int], how: str, keep: bool) -> Tensor:
    positions = [at % len(x.shape) for at in positions]
    over = "".join(x.axes[at] for at in positions).replace("1", "")
    dimensions = [
        ("1", 1) if at in positions else (x.axes[at], x.shape[at])
        for at in range(len(x.shape))
        if keep or at not in positions
    ]
    like = Tensor(x.text, "".join(d[0] for d in dimensions), tuple(d[1] for d in dimensions))
    if not over:
        return like
    if how != "max":
        return call.line(how, f"{how}({x.text}, over={listed(over)})", like)
    square = len(x.named) == 4 and {*over} == {"h", "w"} and x.size("h") == x.size("w")
    require(square, "a maximum must be over the pixels of a square image")
    return call.line("pool", f"flatten(maxpool2d({x.text}, kernel={x.size('h')}))", like)


def reduction(call: Call) -> Tensor:
    x, positions = call.tensor(), call.constant(1, "axes")
    positions = [] if positions is None else positions.tolist()
    if not call.attribute("noop_with_empty_axes", 0):
        positions = positions or list(range(len(x.shape)))
    how = call.op.removeprefix("Reduce").lower()
    return reduced(call, x, positions, how, keep=call.attribute("keepdims", 1))


def global_pool(call: Call) -> Tensor:
    x, how = call.tensor(), "max" if "Max" in call.op else "mean"
    return reduced(call, x, list(range(2, len(x.shape))), how, keep=True)


def channels_first(call: Call) -> Tensor:
    x = call.tensor()
    require(x.axes.startswith("nc"), "its input must start with the axes n and c")
    return x


def eps_keyword(eps: float) -> str:
    return keywords(eps=(number(eps), "1e-05"))


def batch_norm(call: Call) -> Tensor:
    x = channels_first(call)
    call.attribute("training_mode")
    call.expect("spatial", 1)
    momentum = number(round(1 - call.attribute("momentum", 0.9), 6))
    rest = eps_keyword(call.attribute("epsilon", 1e-5)) + keywords(momentum=(momentum, "0.1"))
    parts = ("weight", "bias", "running_mean", "running_var")
    weights = {part: call.constant(index) for index, part in enumerate(parts, 1)}
    return call.line("norm", f"batchnorm({x.text}{rest})", x, call.source(1), **weights)


def group_norm(
    call: Call, x: Tensor, groups: int, eps: float, source: str, **weights: Any
) -> Tensor:
    name, rest = ("layernorm", "") if groups == 1 else ("groupnorm", f", groups={groups}")
    if not weights:
        over = "over=[c, h, w], groups=groups"
        formula = f"return (x - mean(x, {over})) * rsqrt(var(x, {over}) + eps)"
        name = call.model.define("plain_groupnorm", "x, groups, eps=1e-5", "normalization", formula)
        rest = f", groups={groups}"
    return call.line("norm", f"{name}({x.text}{rest}{eps_keyword(eps)})", x, source, **weights)


def instance_or_group_norm(call: Call) -> Tensor | Pending:
    value, weight, bias = call.value(0), call.constant(1), call.constant(2)
    eps = call.attribute("epsilon", 1e-5)
    call.attribute("stash_type")
    is_plain = (weight == 1).all() and (bias == 0).all()
    if isinstance(value, Pending) and value.kind == "grouped" and value.eps is None:
        require(is_plain, "on groups of channels, its scale must be 1 and its bias 0")
        return replace(value, eps=eps)
    x = channels_first(call)
    groups = call.attribute("num_groups", x.size("c"))
    if is_plain and call.op == "InstanceNormalization" and not call.source(1):
        return group_norm(call, x, groups, eps, "")
    weight, bias = (part.repeat(x.size("c") // part.size) for part in (weight, bias))
    return group_norm(call, x, groups, eps, call.source(1), weight=weight, bias=bias)


def layer_norm(call: Call) -> Tensor:
    x, eps = call.tensor(), call.attribute("epsilon", 1e-5)
    over = x.axes[call.attribute("axis", -1) :].replace("1", "")
    require(over and "n" not in over, "it must normalize within each sample")
    call.attribute("stash_type")
    weights = {"weight": call.constant(1), "bias": call.constant(2)}
    if x.axes == "nc" and all(np.shape(part) == x.shape[1:] for part in weights.values()):
        return group_norm(call, x, 1, eps, call.source(1), **weights)
    body, rest = [], ""
    for part, start, symbol in (("weight", 1, "*"), ("bias", 0, "+")):
        if weights[part] is not None:
            axes, weights[part] = as_parameter(weights[part], x)
            body.append(f"param {part}{axes} = {start}")
            rest += f" {symbol} {part}"
    mean, var = (f"{statistic}(x, over={listed(over)})" for statistic in ("mean", "var"))
    body.append(f"return (x - {mean}) * rsqrt({var} + eps){rest}")
    name = call.model.define("layernorm_" + over, "x, eps=1e-5", "normalization", *body)
    return call.line("norm", f"{name}({x.text}{eps_keyword(eps)})", x, call.source(1), **weights)


def flattened(x: Tensor) -> Tensor:
    in_order = "".join(axis for axis in "nchw" if axis in x.axes)
    require(x.named == in_order and "n" in in_order, "it must flatten each sample, channels first")
    text = x.text if x.named == "nc" else f"flatten({x.text})"
    return Tensor(text, "nc", (x.size("n"), math.prod(x.shape) // x.size("n")))


def reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Flattens, or adds and removes dimensions of size 1."""
    if len(shape) == 2 and shape[0] == x.size("n") and "n" in x.axes:
        return flattened(x)
    left, axes = list(x.named), ""
    for size in shape:
        while size > 1 and left and left[0] != "n" and x.size(left[0]) == 1:
            x = without_axis(x, left.pop(0))
        axes += left.pop(0) if left and x.size(left[0]) == size else "1"
        require(axes[-1] != "1" or size == 1, f"{list(x.shape)} to {list(shape)} is no flattening")
    for axis in left:
        require(axis != "n" and x.size(axis) == 1, "it must keep the batch")
        x = without_axis(x, axis)
    return Tensor(x.text, axes, shape)


def ungroup(call: Call, groups: Pending, eps: float) -> Tensor:
    """PyTorch writes GroupNorm as Reshape, InstanceNormalization, Reshape, Mul and Add."""
    x, output = groups.source, call.output
    if (weight := call.absorb("Mul", x)) and (bias := call.absorb("Add", x)):
        return group_norm(call, x, groups.amount, eps, weight[1], weight=weight[0], bias=bias[0])
    call.output = output
    return group_norm(call, x, groups.amount, eps, "")


def reshape(call: Call) -> Tensor | Pending:
    value, sizes = call.value(0), call.constant(1).tolist()
    if not call.attribute("allowzero", 0):
        sizes = [size or value.shape[at] for at, size in enumerate(sizes)]
    shape = np.broadcast_to(False, value.shape).reshape(sizes).shape
    if isinstance(value, Pending) and value.eps is not None and shape == value.source.shape:
        return ungroup(call, value, value.eps)
    x, reader = call.tensor(), call.reader()
    if reader and reader.op_type == "InstanceNormalization" and x.axes.startswith("nc"):
        require(shape[0] == x.shape[0] and x.shape[1] % shape[1] == 0, "its groups split a channel")
        return Pending("grouped", x, shape, shape[1])
    return reshaped(x, shape)


def flatten(call: Call) -> Tensor:
    x, at = call.tensor(), call.attribute("axis", 1)
    require(math.prod(x.shape[:at]) == x.size("n"), f"the attribute axis={at} is not supported")
    return flattened(x)


def squeeze(call: Call) -> Tensor:
    x, positions = call.tensor(), call.constant(1, "axes")
    if positions is None:
        positions = [at for at, size in enumerate(x.shape) if size == 1 and x.axes[at] != "n"]
    change: Any = np.squeeze if call.op == "Squeeze" else np.expand_dims
    return reshaped(x, change(np.broadcast_to(False, x.shape), tuple(positions)).shape)


def transpose(call: Call) -> Tensor:
    x = call.tensor()
    order = call.attribute("perm", range(len(x.shape))[::-1])
    return Tensor(x.text, "".join(x.axes[at] for at in order), tuple(x.shape[at] for at in order))


def pad(call: Call) -> Tensor | Pending:
    x, pads, fill = call.tensor(), call.constant(1, "pads"), call.constant(2, "value")
    call.expect("mode", "constant")
    if not pads.any():
        return x
    require(not fill and call.constant(3) is None, "it must add zeros, and take no axes")
    require(pads.size == 8 and not pads[[0, 1, 4, 5]].any(), "it must pad the sides of an image")
    amount = uniform("pads", pads[[2, 3, 6, 7]])
    require(amount > 0, "it must not crop")
    return Pending(
        "padded", x, (*x.shape[:2], *(size + 2 * amount for size in x.shape[2:])), amount
    )


def dropout(call: Call) -> Tensor:
    x, ratio = call.tensor(), call.constant(1, "ratio")
    call.attribute("seed")
    return call.line("drop", f"dropout({x.text}, p={number(0.5 if ratio is None else ratio)})", x)


def softmax(call: Call) -> Pending:
    x = call.tensor()
    at = call.attribute("axis", -1 if call.graph.opset >= 13 else 1)
    is_scores = x.axes[at] == "c" and math.prod(x.shape) == x.size("n") * x.size("c")
    require(is_scores, f"axis={at} is not supported: it must be over all of a sample's scores")
    return Pending("probabilities", x, x.shape)


OPERATORS: dict[str, Callable[[Call], Any]] = {
    "AveragePool": pool,
    "BatchNormalization": batch_norm,
    "Conv": conv,
    "Dropout": dropout,
    "Flatten": flatten,
    "Gemm": gemm,
    "GlobalAveragePool": global_pool,
    "GlobalMaxPool": global_pool,
    "GroupNormalization": instance_or_group_norm,
    "Identity": lambda call: call.value(0),
    "InstanceNormalization": instance_or_group_norm,
    "LayerNormalization": layer_norm,
    "LogSoftmax": softmax,
    "MatMul": gemm,
    "MaxPool": pool,
    "Pad": pad,
    "ReduceMax": reduction,
    "ReduceMean": reduction,
    "ReduceSum": reduction,
    "Reshape": reshape,
    "Softmax": softmax,
    "Squeeze": squeeze,
    "Transpose": transpose,
    "Unsqueeze": squeeze,
}
