"""Operators that only move elements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch import Tensor

from fusec.torch._aten.arithmetic import cast_from
from fusec.torch._aten.registry import converts, selects
from fusec.torch._model import Line, Model
from fusec.torch._values import (
    AcrossBatch,
    Batch,
    Sizes,
    Value,
    changed,
    number,
    position,
    require,
    usual_order,
)


@selects("alias", "clone", "contiguous", "lift_fresh_copy", "prims::clone", "prims::view_of")
def same(model: Model, x: Any, *_: Any) -> Value:
    return model.value(x)


@selects("permute", "prims::transpose")
def permute(model: Model, x: Any, dims: Sequence[int]) -> Value:
    return model.value(x).arranged([dim % len(dims) for dim in dims])


@selects("transpose", "t")
def transpose(model: Model, x: Any, a: int = 0, b: int = -1) -> Value:
    dims = list(range(model.value(x).rank))
    if dims:
        dims[a], dims[b] = dims[b], dims[a]
    return permute(model, x, dims)


@selects("expand", "expand_as")
def expand(model: Model, x: Any, *_: Any) -> Value:
    x = model.value(x).with_rank(model.result.ndim)
    if x.batch and model.shape(x)[x.batch.dim] != model.result.shape[x.batch.dim]:
        raise AcrossBatch("it repeats the batch")
    sizes = model.result_sizes(x.batch)
    kept = tuple(axis if x.sizes[d] == sizes[d] else None for d, axis in enumerate(x.axes))
    if kept != x.axes:
        x = model.formula(x.sizes, x.batch, x.at, kept)
    return replace(x, sizes=sizes)


@selects("prims::broadcast_in_dim")
def expand_along(model: Model, x: Any, shape: Sequence[int], dims: Sequence[int]) -> Value:
    places = [dims.index(d) if d in dims else None for d in range(len(shape))]
    return expand(model, model.value(x).arranged(places))


@converts("copy")
def copy(model: Model, _: Any, source: Any, *__: Any) -> Value:
    x = cast_from(model, source, model.operands[1])
    return expand(model, x.arranged(range(max(x.rank - model.result.ndim, 0), x.rank)))


@selects("fill", "zero", "prims::fill")
def fill(model: Model, _: Any, value: Any = 0) -> Value:
    return expand(model, value)


@selects("view.default", "view_as", "_unsafe_view", "reshape", "reshape_as", "flatten", "unflatten")
@selects("squeeze", "unsqueeze", "prims::squeeze", "prims::reshape")
@selects("prims::split_dim", "prims::collapse", "prims::collapse_view")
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
    raise AcrossBatch("it spreads the batch over several dimensions")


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
    in_order = named == usual_order(named) and set(named) <= set("tcdhw")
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
    return model.formula(
        sizes, x.batch, lambda i: x.at(changed(i, dim, source(i[dim])), [dim]), axes
    )


def take(model: Model, x: Value, dim: int, start: int, size: int, step: int = 1) -> Value:
    offset = f" + {start}" if start else ""
    return move(model, x, dim, size, lambda i: position([i, "0"], [size, step]) + offset)


@selects("slice")
def slice_of(
    model: Model, x: Any, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    x = model.value(x)
    taken = range(model.shape(x)[dim])[start:end:step]
    if len(taken) == model.shape(x)[dim]:
        return x
    return take(model, x, dim, taken.start, len(taken), step)


@selects("select")
def select(model: Model, x: Any, dim: int, index: int) -> Value:
    x = model.value(x)
    kept = [d for d in range(x.rank) if d != dim % x.rank]
    return take(model, x, dim, index % x.sizes[dim], 1).arranged(kept)


@selects("unbind")
def unbind(model: Model, x: Any, dim: int) -> list[Value]:
    return [select(model, x, dim, index) for index in range(len(model.result))]


@selects("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_split_with_sizes")
def split(model: Model, x: Any, _: Any, dim: int) -> list[Value | None]:
    sizes = [part.shape[dim] for part in model.result]
    starts = accumulate(sizes, initial=0)
    parts = zip(starts, sizes, strict=False)
    return [take(model, model.value(x), dim, at, size) if size else None for at, size in parts]


@selects("unfold")
def unfold(model: Model, x: Any, dim: int, size: int, step: int) -> Value:
    x = model.value(x)
    require(x.rank, "it unfolds one number")
    dim = x.own_dim(dim)

    def element(index: list[str]) -> str:
        return x.at(changed(index[:-1], dim, f"{index[dim]} * {step} + {index[-1]}"))

    return model.formula(model.result_sizes(x.batch), x.batch, element)


@selects("diagonal")
def diagonal(model: Model, x: Any, offset: int, a: int, b: int) -> Value:
    x = model.value(x)
    a, b = x.own_dim(a), x.own_dim(b)
    x = x.arranged([*(d for d in range(x.rank) if d not in (a, b)), a, b])

    def element(index: list[str]) -> str:
        return x.at([*index[:-1], *(f"{index[-1]} + {max(k, 0)}" for k in (-offset, offset))])

    return model.formula(model.result_sizes(x.batch), x.batch, element)


@selects("as_strided")
def as_strided(model: Model, x: Any, sizes: Sizes, strides: Sizes, offset: int | None) -> Value:
    given = model.operands[0]
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    is_inside = offset is None and given.is_contiguous() and last < given.numel()
    require(is_inside, "it depends on how its operand lies in memory")
    flat = reshape(model, model.value(x), (given.numel(),))
    flat.own_dim(0)

    def element(index: list[str]) -> str:
        terms = (f"{i} * {stride}" for i, stride in zip(index, strides, strict=True))
        return flat.at([" + ".join(terms) or "0"])

    return model.formula(tuple(sizes), None, element)


@selects("flip", "prims::rev")
def flip(model: Model, x: Any, dims: Sequence[int]) -> Value:
    x = model.value(x)
    for dim in dims if x.rank else []:
        x = move(model, x, dim, x.sizes[dim], f"{x.sizes[dim] - 1} - {{}}".format)
    return x


@selects("roll")
def roll(model: Model, x: Any, shifts: Sequence[int], dims: Sequence[int]) -> Any:
    if not dims:
        return NotImplemented
    x = model.value(x)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.sizes[dim]
        x = move(model, x, dim, size, f"({{}} + {-shift % size}) % {size}".format)
    return x


@selects("cat", "concat", "concatenate", "prims::cat")
def concatenate(model: Model, operands: Sequence[Any], dim: int) -> Value:
    parts = [model.value(x) for x in operands if not isinstance(x, Tensor) or x.numel()]
    first = next((x for x in parts if x.batch), parts[0])
    dim, batch = first.own_dim(dim), first.batch
    parts = [model.with_batch(x, batch) for x in parts] if batch else parts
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
            read = x.at(changed(index, dim, f"{i} - {start}" if start else i), [dim])
            text = f"where({i} < {end}, {read}, {text})" if text else read
        return text

    return model.formula(sizes, batch, element, first.axes)


@selects("constant_pad_nd")
def pad_with(model: Model, x: Any, amounts: Sequence[int], fill: float | None) -> Value:
    x, outside = model.value(x), model.value(fill or 0)
    pairs = enumerate(zip(amounts[::2], amounts[1::2], strict=True))
    before = {x.own_dim(-1 - k): pair[0] for k, pair in pairs if any(pair)}
    if not before:
        return x

    def element(index: list[str]) -> str:
        source = [f"{i} - {number(before[d])}" if d in before else i for d, i in enumerate(index)]
        inside = " and ".join(f"0 <= {source[d]} and {source[d]} < {x.sizes[d]}" for d in before)
        return f"where({inside}, {x.at(source)}, {outside})"

    return model.formula(model.result_sizes(x.batch), x.batch, element, x.axes)


@selects("pad")
def pad(model: Model, x: Any, amounts: Sequence[int], mode: str, fill: float | None) -> Any:
    x = model.value(x)
    is_usual = len(amounts) == 2 * (x.rank - 2) <= 4 and min(amounts, default=-1) >= 0
    if mode not in ("reflect", "replicate") or not is_usual or not model.has_samples(x):
        return NotImplemented
    x = model.as_samples(x)
    sides = [amounts[k] for k in ((2, 0, 3, 1) if x.rank == 4 else (0, 1))]
    padded = model.like(x, f'pad{x.rank - 2}d({x}, padding={sides}, mode="{mode}")')
    return replace(padded, sizes=model.result_sizes(x.batch))
