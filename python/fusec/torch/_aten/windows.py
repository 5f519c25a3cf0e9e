"""Convolutions, pools and resampling.

They are the library's layers where their input is a batch of samples, and else formulas.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusec.torch._aten.layers import add_bias, call, layer, owner, unless
from fusec.torch._aten.registry import converts
from fusec.torch._model import Model
from fusec.torch._values import SPARE_AXES, Value, changed, require

# An axis is resampled in at most so many phases, each of which the gradient visits.
LONGEST_PERIOD = 64


def each(setting: Sequence[int], dims: int) -> list[int]:
    return [setting[k % len(setting)] for k in range(dims)]


def slide(model: Model, x: Value, weight: Value, *settings: Any) -> Value:
    """`pad` has the amounts before each dimension, and may have those after."""
    stride, pad, dilation, groups = settings
    for dim in range(1, x.rank):
        x.own_dim(dim)
    channels, inputs, *kernel = weight.sizes
    taps = dict(zip("pqo", kernel, strict=False))

    def element(index: list[str]) -> str:
        first = f"floor({index[1]} / {channels // groups}) * {inputs} + " * (groups > 1)
        places = [
            f"{i} * {stride[k]} + {tap} * {dilation[k]} - ({pad[k]})"
            for k, (i, tap) in enumerate(zip(index[2:], taps, strict=True))
        ]
        bounds = zip(places, x.sizes[2:], strict=True)
        inside = " and ".join(f"0 <= {place} and {place} < {size}" for place, size in bounds)
        read = f"where({inside}, {x.at([index[0], first + 'i', *places])}, 0)"
        ranges = "".join(f", {tap}={size}" for tap, size in taps.items())
        return f"sum[i={inputs}{ranges}] {read} * {weight.at([index[1], 'i', *taps])}"

    # A table that is repeated for each sample is convolved once.
    lengths = model.result.shape[-len(kernel) :]
    found = model.formula((x.sizes[0] if x.axes[0] else 1, channels, *lengths), x.batch, element)
    return replace(found, sizes=(x.sizes[0], channels, *lengths))


def convolve(model: Model, x: Value, weight: Any, bias: Any, *settings: Any) -> Value:
    """With a weight from any expression."""
    weight = model.value(weight)
    for dim in range(weight.rank):
        weight.own_dim(dim)
    if x.rank < weight.rank:
        product = convolve(model, x.with_rank(weight.rank), weight, bias, *settings)
        product = model.without_batch(product) if model.is_fixed else product
        return product.arranged(range(1, weight.rank))
    stride, pad, dilation, groups = settings
    if min(pad) < 0 or not model.convolves(x):
        return add_bias(model, slide(model, x, weight, *settings), bias, 1)
    x = model.as_samples(x)
    weight = model.formula(weight.sizes, None, weight.at, tuple(SPARE_AXES[: weight.rank]))
    text = call(f"convolve{x.rank - 2}d", x, weight, **window(stride, pad, dilation, groups))
    sizes = 1, weight.sizes[0], *model.result.shape[2 - x.rank :]
    return add_bias(model, replace(model.like(x, text), sizes=sizes), bias, 1)


def window(stride: Any, pad: Any, dilation: Any, groups: int) -> dict[str, Any]:
    settings = {"stride": unless(stride, 1), "padding": unless(pad, 0)}
    return settings | {"groups": unless(groups, 1), "dilation": unless(dilation, 1)}


def is_layer(model: Model, x: Value, weight: Any, bias: Any) -> bool:
    is_own = owner(weight=weight, bias=bias) is not None
    return is_own and x.rank == model.operands[1].ndim and model.convolves(x)


@converts("conv1d", "conv2d", "conv3d")
def convolution(
    model: Model, x: Any, weight: Any, bias: Any, stride: Any, pad: Any, dilation: Any, groups: int
) -> Value:
    x, (channels, _, *kernel) = model.value(x), model.operands[1].shape
    stride, dilation = each(stride, len(kernel)), each(dilation, len(kernel))
    spans = [(size - 1) * step for size, step in zip(kernel, dilation, strict=True)]
    if pad == "same":
        pad = [span // 2 for span in spans] + [span - span // 2 for span in spans]
    else:
        pad = each([0] if pad == "valid" else pad, len(kernel))
    if not is_layer(model, x, weight, bias):
        return convolve(model, x, weight, bias, stride, pad, dilation, groups)
    x = model.as_samples(x)
    settings = {"channels": channels, "kernel": unless(kernel, 0)}
    settings |= window(stride, pad, dilation, groups) | {"bias": unless(bias is not None, True)}
    return layer(model, x, call(f"conv{len(kernel)}d", x, **settings), weight=weight, bias=bias)


@converts("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def transposed_convolution(model: Model, x: Any, weight: Any, bias: Any, *settings: Any) -> Value:
    x, (_, outputs, *kernel) = model.value(x), model.operands[1].shape
    groups = settings[3]
    stride, pad, extra, dilation = (each(settings[k], len(kernel)) for k in (0, 1, 2, 4))
    if is_layer(model, x, weight, bias):
        x = model.as_samples(x)
        given = {"channels": outputs * groups, "kernel": unless(kernel, 0)}
        given |= window(stride, pad, dilation, groups) | {"output_padding": unless(extra, 0)}
        text = call(
            f"conv_transpose{len(kernel)}d", x, **given, bias=unless(bias is not None, True)
        )
        return layer(model, x, text, weight=weight, bias=bias)
    # A convolution with the kernel turned around, over x with zeros between its elements.
    weight, first = model.value(weight), x.rank - len(kernel)
    inputs = weight.sizes[weight.own_dim(0)] // groups

    def turned(index: list[str]) -> str:
        taps = [f"{size - 1} - {i}" for size, i in zip(kernel, index[2:], strict=True)]
        row = f"floor({index[0]} / {outputs}) * {inputs} + {index[1]}"
        return weight.at([row, f"{index[0]} % {outputs}", *taps])

    def spread(index: list[str]) -> str:
        pairs = [*zip(index[first:], stride, strict=True)]
        on_grid = " and ".join(f"{i} % {step} == 0" for i, step in pairs)
        read = x.at([*index[:first], *(f"floor({i} / {step})" for i, step in pairs)])
        return f"where({on_grid}, {read}, 0)"

    lengths = [(x.sizes[x.own_dim(first + k)] - 1) * step + 1 for k, step in enumerate(stride)]
    before = [
        step * (size - 1) - cut for step, size, cut in zip(dilation, kernel, pad, strict=True)
    ]
    sides = before + [a + b for a, b in zip(before, extra, strict=True)]
    filters = model.formula((outputs * groups, inputs, *kernel), None, turned)
    sparse = model.formula((*x.sizes[:first], *lengths), x.batch, spread, x.axes)
    return convolve(model, sparse, filters, bias, [1] * len(kernel), sides, dilation, groups)


@converts("convolution", "_convolution")
def any_convolution(model: Model, x: Any, weight: Any, bias: Any, *settings: Any) -> Value:
    stride, pad, dilation, is_transposed, extra, groups = settings[:6]
    if is_transposed:
        return transposed_convolution(model, x, weight, bias, stride, pad, extra, groups, dilation)
    return convolution(model, x, weight, bias, stride, pad, dilation, groups)


def is_batch(model: Model, x: Any, dims: int) -> bool:
    is_float = model.operands[0].is_floating_point()
    return is_float and model.operands[0].ndim == 2 + dims and model.has_samples(model.value(x))


def windows(model: Model, callee: str, x: Any, **settings: Any) -> Any:
    if not is_batch(model, x, int(callee[-2])):
        return NotImplemented
    x = model.as_samples(model.value(x))
    return layer(model, x, call(callee, x, **settings))


def pool(model: Model, callee: str, x: Any, kernel: Any, stride: Any, pad: Any, **more: Any) -> Any:
    kernel = unless(kernel, 0)
    stride = unless(stride or kernel, kernel)
    return windows(model, callee, x, kernel=kernel, stride=stride, padding=unless(pad, 0), **more)


def mix(model: Model, x: Value, dim: int, matrix: Tensor) -> Value:
    """Multiplies along a dimension by a matrix whose entries lie about its diagonal."""
    (length, size), dim = matrix.shape, x.own_dim(dim)
    if length == size and matrix.equal(torch.eye(size)):
        return x
    rows, columns = matrix.nonzero().unbind(1)

    # The subscript floor(i / period) * step + tap is one that the gradient can be solved for.
    def band(period: int) -> tuple[int, int, int, int]:
        step = round(period * size / length)
        taps = columns - rows // period * step
        return int(taps.max() - taps.min()) + 1, period, step, int(taps.min())

    width, period, step, first = min(map(band, range(1, LONGEST_PERIOD + 1)))
    shares = torch.zeros(length, width)
    shares[rows, columns - rows // period * step - first] = matrix[rows, columns]
    table = model.value(shares)

    def element(index: list[str]) -> str:
        place = f"floor({index[dim]} / {period}) * {step} + q + ({first})"
        read = f"where(0 <= {place} and {place} < {size}, {x.at(changed(index, dim, place))}, 0)"
        share = table.at([index[dim], "q"])
        return f"sum[q={width}] where({share}, {read} * {share}, 0)"

    axes = changed(x.axes, dim, x.axes[dim] if length > 1 else None)
    return model.formula(changed(x.sizes, dim, length), x.batch, element, axes)


def resample(model: Model, x: Any, dims: int, *settings: Any) -> Value:
    """For an operator that is linear along each of the last dimensions. What PyTorch makes of an
    identity matrix is its matrix. Those settings that are lists have an item for each dimension."""
    require(model.result.is_floating_point(), "it rounds to whole numbers")
    x, op = model.value(x), model.op
    for k in reversed(range(dims)):
        size = x.sizes[k - dims]
        # The other dimensions keep a size of 2. With 1, PyTorch's antialiasing is wrong.
        alone = [
            changed([1.0 if isinstance(s[0], float) else 2] * dims, k, s[k % len(s)])
            if isinstance(s, list | tuple)
            else s
            for s in settings
        ]
        identity = torch.eye(size, device="cpu").view(size, 1, *changed([1] * dims, k, size))
        found = op(identity.repeat(1, 1, *changed([2] * dims, k, 1)), *alone)
        x = mix(model, x, k - dims, found[(slice(None), 0, *changed([0] * dims, k, slice(None)))].T)
    return x


def add_pools(dims: int) -> None:
    @converts(f"max_pool{dims}d")
    def maxpool(model: Model, x: Any, kernel: Any, stride: Any, pad: Any, *more: Any) -> Any:
        settings = {"dilation": unless(more[0], 1), "ceil_mode": unless(more[1], False)}
        return pool(model, f"maxpool{dims}d", x, kernel, stride, pad, **settings)

    @converts(f"avg_pool{dims}d")
    def avgpool(model: Model, x: Any, kernel: Any, stride: Any, pad: Any, *more: Any) -> Any:
        if any(more[2:]):
            return NotImplemented
        settings = {"ceil_mode": unless(more[0], False), "count_include_pad": unless(more[1], True)}
        return pool(model, f"avgpool{dims}d", x, kernel, stride, pad, **settings)

    @converts(f"adaptive_avg_pool{dims}d", f"_adaptive_avg_pool{dims}d")
    def adaptive_avgpool(model: Model, x: Any, size: Any) -> Value:
        found = windows(model, f"adaptive_avgpool{dims}d", x, size=unless(size, 0))
        return resample(model, x, dims, size) if found is NotImplemented else found

    @converts(f"adaptive_max_pool{dims}d")
    def adaptive_maxpool(model: Model, x: Any, size: Any) -> Any:
        if model.reads_all_results:
            return NotImplemented
        found = windows(model, f"adaptive_maxpool{dims}d", x, size=unless(size, 0))
        return found if found is NotImplemented else [found, None]


for _dims in 1, 2, 3:
    add_pools(_dims)

LIBRARY_UPSAMPLINGS = [
    f"upsample_{kind}" for kind in ("nearest2d", "bilinear2d", "nearest3d", "trilinear3d")
]
UPSAMPLINGS = """upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""


@converts(*(f"{name}.vec" for name in UPSAMPLINGS.split()))
def upsample(model: Model, x: Any, *settings: Any) -> Value:
    """`settings` are the size, perhaps align_corners, and the factors."""
    name, dims = model.op.overloadpacket.__name__, model.result.ndim - 2
    sizes = zip(model.result.shape[2:], model.operands[0].shape[2:], strict=True)
    scale = settings[-1] or [new / old for new, old in sizes]
    is_whole = all(factor % 1 == 0 for factor in scale) and not any(settings[1:-1])
    if name in LIBRARY_UPSAMPLINGS and is_whole and is_batch(model, x, dims):
        return windows(model, name, x, scale=unless([int(factor) for factor in scale], 0))
    return resample(model, x, dims, *settings)
