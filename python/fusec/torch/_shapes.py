"""PyTorch's operators that only move elements, in the model language."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import Tensor

from fusec.torch._model import (
    Batch,
    Line,
    Model,
    Sizes,
    Unsupported,
    Value,
    converts,
    number,
    position,
    require,
    usual_order,
)


def changed(items: Sequence[Any], dim: int, item: Any) -> tuple[Any, ...]:
    return (*items[:dim], item, *items[dim + 1 :])


@converts("alias", "clone", "contiguous", "lift_fresh_copy")
def same(model: Model, x: Any, *_: Any) -> Value:
    return model.value(x)


@converts("to", "_to_copy", "type_as")
def cast(model: Model, x: Any, *_: Any) -> Value:
    kept = model.result.is_floating_point() or model.result.dtype == model.operands[0].dtype
    require(kept or not model.operands[0].is_floating_point(), "it rounds to whole numbers")
    require(kept or model.result.dtype.itemsize >= 4, f"it casts to {model.result.dtype}")
    return model.value(x)


@converts("permute")
def permute(model: Model, x: Any, dims: Sequence[int]) -> Value:
    return model.value(x).arranged([dim % len(dims) for dim in dims])


@converts("transpose")
def transpose(model: Model, x: Any, a: int, b: int) -> Value:
    dims = list(range(model.value(x).rank))
    dims[a], dims[b] = dims[b], dims[a]
    return permute(model, x, dims)


@converts("expand", "expand_as")
def expand(model: Model, x: Any, *_: Any) -> Value:
    x = model.value(x)
    x = x.arranged([*[None] * (model.result.ndim - x.rank), *range(x.rank)])
    sizes = model.result_sizes(x.batch)
    kept = tuple(axis if x.sizes[d] == sizes[d] else None for d, axis in enumerate(x.axes))
    if kept != x.axes:
        x = model.formula(x.sizes, x.batch, x.at, kept)
    return replace(x, sizes=sizes)


@converts("view", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten")
@converts("squeeze", "unsqueeze")
def view(model: Model, x: Any, *_: Any) -> Value:
    return reshape(model, model.value(x), tuple(model.result.shape))


def reshape(model: Model, x: Value, shape: Sizes) -> Value:
    if not x.batch:
        if x.rank and shape and x.sizes[0] == shape[0] > 1 and not x.axes[0]:
            # It may have been repeated for each sample, so no line must know how often.
            one = regroup(model, replace(x, sizes=(1, *x.sizes[1:])), (1, *shape[1:]), None)
            return replace(one, sizes=shape)
        return regroup(model, x, shape, None)
    step = x.batch.step * math.prod(x.sizes[x.batch.dim + 1 :])
    for dim, size in enumerate(shape):
        inner = math.prod(shape[dim + 1 :])
        if step % inner == 0 and size * inner % (step * model.samples) == 0:
            sizes = changed(shape, dim, size // model.samples)
            return regroup(model, x, sizes, Batch(dim, step // inner))
    raise Unsupported("it spreads the batch over several dimensions")


def runs(sizes: Sizes, ends: Sequence[int]) -> list[list[int]]:
    """The dimensions above size 1, split where their running product is one of `ends`."""
    products = list(accumulate(sizes, lambda a, b: a * b))
    dims = [dim for dim, size in enumerate(sizes) if size > 1]
    return [
        [dim for dim in dims if start < products[dim] <= end]
        for start, end in zip([1, *ends], ends, strict=False)
    ]


def regroup(model: Model, x: Value, sizes: Sizes, batch: Batch | None) -> Value:
    if sizes == x.sizes or not any(x.axes):
        return Value(x.name, sizes, x.axes if sizes == x.sizes else (None,) * len(sizes), batch)
    products = [set(accumulate(each, lambda a, b: a * b)) - {1} for each in (x.sizes, sizes)]
    ends = sorted(products[0] & products[1])
    groups = list(zip(runs(x.sizes, ends), runs(sizes, ends), strict=True))
    axes = None
    if products[0] == products[1]:
        names = {new[0]: x.axes[old[0]] for old, new in groups}
        axes = tuple(names.get(dim) for dim in range(len(sizes)))
        if set(x.axes) - {None} == set(axes) - {None}:
            return Value(x.name, sizes, axes, batch)
    named = [axis for axis in x.axes if axis]
    in_order = named == usual_order(named) and set(named) <= set("tchw")
    whole = all(axis or size == 1 for axis, size in zip(x.axes, x.sizes, strict=True))
    if batch and sizes == (1, math.prod(sizes)) and batch.dim == 0 and in_order and whole:
        return Value(model.add(Line(f"flatten({x})")), sizes, (None, "c"), batch)
    if any(len(old) > 1 and len(new) > 1 for old, new in groups):
        # The gradient of one formula that both joins and splits would have to search.
        joined = tuple(math.prod(x.sizes[dim] for dim in old) for old, _ in groups)
        return regroup(model, regroup(model, x, (1, *joined), batch and Batch(0)), sizes, batch)

    def element(index: list[str]) -> str:
        source = ["0"] * x.rank
        for old, new in groups:
            at = position([index[dim] for dim in new], [sizes[dim] for dim in new])
            for k, dim in enumerate(old):
                step = math.prod(x.sizes[later] for later in old[k + 1 :])
                quotient = at if step == 1 else f"floor({at} / {step})"
                source[dim] = f"{quotient} % {x.sizes[dim]}" if k else quotient
        return x.at(source)

    return model.formula(sizes, batch, element, axes)


def move(model: Model, x: Value, dim: int, size: int, source: Callable[[str], str]) -> Value:
    """`source` gives the index to read along `dim`."""
    dim = x.own_dim(dim)
    require(size > 0, "its result is empty")
    axes = changed(x.axes, dim, x.axes[dim] if size > 1 else None)
    sizes = changed(x.sizes, dim, size)
    return model.formula(sizes, x.batch, lambda i: x.at(changed(i, dim, source(i[dim])), dim), axes)


def take(model: Model, x: Value, dim: int, start: int, size: int, step: int = 1) -> Value:
    offset = f" + {start}" if start else ""
    return move(model, x, dim, size, lambda i: position([i, "0"], [size, step]) + offset)


@converts("slice")
def slice_of(
    model: Model, x: Any, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    x = model.value(x)
    if model.result.shape == model.operands[0].shape:
        return x
    taken = range(x.sizes[dim])[start:end:step]
    return take(model, x, dim, taken.start, len(taken), step)


@converts("select")
def select(model: Model, x: Any, dim: int, index: int) -> Value:
    x = model.value(x)
    kept = [d for d in range(x.rank) if d != dim % x.rank]
    return take(model, x, dim, index % x.sizes[dim], 1).arranged(kept)


@converts("unbind")
def unbind(model: Model, x: Any, dim: int) -> list[Value]:
    return [select(model, x, dim, index) for index in range(len(model.result))]


@converts("split", "split_with_sizes", "chunk")
def split(model: Model, x: Any, _: Any, dim: int) -> list[Value]:
    sizes = [part.shape[dim] for part in model.result]
    starts = accumulate(sizes, initial=0)
    return [take(model, model.value(x), dim, *part) for part in zip(starts, sizes, strict=False)]


@converts("unfold")
def unfold(model: Model, x: Any, dim: int, size: int, step: int) -> Value:
    x = model.value(x)
    dim = x.own_dim(dim)

    def element(index: list[str]) -> str:
        return x.at(changed(index[:-1], dim, f"{index[dim]} * {step} + {index[-1]}"))

    return model.formula(model.result_sizes(x.batch), x.batch, element)


@converts("flip")
def flip(model: Model, x: Any, dims: Sequence[int]) -> Value:
    x = model.value(x)
    for dim in dims:
        x = move(model, x, dim, x.sizes[dim], f"{x.sizes[dim] - 1} - {{}}".format)
    return x


@converts("roll")
def roll(model: Model, x: Any, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    require(dims, "it needs `dims`")
    x = model.value(x)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.sizes[dim]
        x = move(model, x, dim, size, f"({{}} + {-shift % size}) % {size}".format)
    return x


@converts("cat", "concat", "concatenate")
def concatenate(model: Model, operands: Sequence[Any], dim: int) -> Value:
    parts = [model.value(x) for x in operands if not isinstance(x, Tensor) or x.numel()]
    first = next((x for x in parts if x.batch), parts[0])
    dim, batch = first.own_dim(dim), first.batch
    for x in parts:
        alike = x.batch == batch or (batch and not x.batch and not x.axes[batch.dim])
        require(alike, "it treats the samples of a batch differently")
    if len(parts) == 1:
        return first
    ends = list(accumulate(x.sizes[dim] for x in parts))
    sizes = changed(first.sizes, dim, ends[-1])
    if len(parts) == 2 and first.axes[dim] == "c" and len({(x.axes, x.batch) for x in parts}) == 1:
        return replace(model.like(first, f"concat({parts[0]}, {parts[1]})"), sizes=sizes)

    def element(index: list[str]) -> str:
        text, i = "", index[dim]
        for x, end in reversed(list(zip(parts, ends, strict=True))):
            start = end - x.sizes[dim]
            read = x.at(changed(index, dim, f"{i} - {start}" if start else i), dim)
            text = f"where({i} < {end}, {read}, {text})" if text else read
        return text

    return model.formula(sizes, batch, element, first.axes)


@converts("constant_pad_nd")
def pad_with(model: Model, x: Any, amounts: Sequence[int], fill: float | None) -> Value:
    x = model.value(x)
    pairs = enumerate(zip(amounts[::2], amounts[1::2], strict=True))
    before = {x.own_dim(-1 - k): pair[0] for k, pair in pairs if any(pair)}
    if not before:
        return x

    def element(index: list[str]) -> str:
        source = [f"{i} - {number(before[d])}" if d in before else i for d, i in enumerate(index)]
        inside = " and ".join(f"0 <= {source[d]} and {source[d]} < {x.sizes[d]}" for d in before)
        return f"where({inside}, {x.at(source)}, {number(fill or 0)})"

    return model.formula(model.result_sizes(x.batch), x.batch, element, x.axes)


@converts("pad")
def pad(model: Model, x: Any, amounts: Sequence[int], mode: str, fill: float | None) -> Value:
    if mode == "constant":
        return pad_with(model, x, amounts, fill)
    x = model.value(x)
    if mode == "circular":
        for k, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
            size = x.sizes[-1 - k]
            wrapped = f"({{}} + {-before % size}) % {size}".format
            x = move(model, x, -1 - k, before + size + after, wrapped)
        return x
    x = model.as_samples(x)
    require(len(amounts) == 2 * (x.rank - 2), "it must pad all dimensions after the channels")
    sides = [amounts[k] for k in ((2, 0, 3, 1) if x.rank == 4 else (0, 1))]
    padded = model.like(x, f'pad{x.rank - 2}d({x}, padding={sides}, mode="{mode}")')
    return replace(padded, sizes=model.result_sizes(x.batch))


@converts("gather")
def gather(model: Model, x: Any, dim: int, ids: Any, sparse: bool) -> Value:
    x, ids = model.value(x), model.value(ids)
    dim = x.own_dim(dim)
    require(x.batch == ids.batch, "its two operands must both have the batch")
    return model.formula(ids.sizes, x.batch, lambda i: x.at(changed(i, dim, ids.at(i))), ids.axes)


@converts("index_select")
def look_up(model: Model, x: Any, dim: int, ids: Any) -> Value:
    """The dimensions of `ids` take the place of `dim`."""
    if isinstance(ids, Tensor):
        ids = ids % model.value(x).sizes[dim]
    x, ids = model.value(x), model.value(ids)
    dim = x.own_dim(dim)
    require(not (x.batch and ids.batch), "both its operands have the batch")
    end = dim + ids.rank
    batch = ids.batch and ids.batch._replace(dim=dim + ids.batch.dim)
    if x.batch:
        batch = x.batch._replace(dim=x.batch.dim + (ids.rank - 1) * (x.batch.dim > dim))
    sizes = (*x.sizes[:dim], *ids.sizes, *x.sizes[dim + 1 :])
    return model.formula(sizes, batch, lambda i: x.at([*i[:dim], ids.at(i[dim:end]), *i[end:]]))


@converts("index.Tensor")
def index(model: Model, x: Any, subscripts: Sequence[Any]) -> Value:
    dims = [dim for dim, ids in enumerate(subscripts) if ids is not None]
    require(len(dims) == 1, "only one subscript may be a tensor")
    ids = subscripts[dims[0]]
    require(model.operands[1][dims[0]].dtype.itemsize > 1, "it selects by a mask")
    if not isinstance(ids, Tensor):
        ids, size = model.value(ids), model.value(x).sizes[dims[0]]
        ids = model.like(ids, f"where({ids} < 0, {ids} + {size}, {ids})")
    return look_up(model, x, dims[0], ids)


@converts("embedding")
def embedding(model: Model, table: Any, ids: Any, padding: int, by_count: bool, _: bool) -> Value:
    require(padding < 0 and not by_count, "padding_idx and scale_grad_by_freq are not supported")
    return look_up(model, table, 0, ids)
