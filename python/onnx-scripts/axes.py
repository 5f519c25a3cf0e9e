"""Bridges ONNX's dimensions, which go by position, and the language's axes, which go by name."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from values import (
    SPARE_AXES,
    Call,
    MixesSamples,
    ModelFile,
    Operand,
    Tensor,
    affine,
    in_order,
    keywords,
    require,
)


def usual_axes(rank: int) -> str:
    """Those of a sample of this many dimensions."""
    return ["", "c", "cw", "chw", "cdhw"][rank] if rank < 5 else ""


def unused_axis(taken: Iterable[str], preferred: str = "") -> str:
    left = [axis for axis in preferred + SPARE_AXES if axis not in taken]
    require(left, "it has too many dimensions")
    return left[0]


def position(x: Operand, at: int) -> int:
    require(-len(x.shape) <= at < len(x.shape), f"its input has no dimension {at}")
    return int(at) % len(x.shape)


def within_sample(x: Tensor, positions: Iterable[int]) -> None:
    require(all(x.axes[at] != "n" for at in positions), "it works across the batch", MixesSamples)


def renamed(model: ModelFile, x: Tensor, axes: str) -> Tensor:
    """The same ONNX value with other axes. Only a dimension of size 1 can get or lose one."""
    if axes == x.axes:
        return x
    require(axes.find("n") == x.axes.find("n"), "it needs the batch elsewhere", MixesSamples)
    moves = {old: new.replace("1", "0") for old, new in zip(x.axes, axes, strict=True)}
    moves.pop("1", None)
    model.has_input_axes &= all(new in (old, "0") for old, new in moves.items())
    return model.formula("moved", x.read(moves), replace(x, axes=axes))


def with_axes(model: ModelFile, x: Tensor, positions: Sequence[int]) -> Tensor:
    """With an axis of the sample for each of these dimensions."""
    within_sample(x, positions)
    axes = list(x.axes)
    for at in positions:
        axes[at] = unused_axis(axes) if axes[at] == "1" else axes[at]
    return renamed(model, x, "".join(axes))


def channels_first(model: ModelFile, x: Tensor, sample: str) -> Tensor:
    """With the batch, and then these axes."""
    require(not x.hidden or x.shape[0] == 1, "its first dimension must be the batch")
    return renamed(model, x, ("1" if x.hidden else "n") + sample)


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    require(sorted(order) == [*range(len(x.shape))], f"perm={list(order)} does not fit its input")
    shape = tuple(x.shape[at] for at in order)
    return replace(x, axes="".join(x.axes[at] for at in order), shape=shape)


def matching_runs(old: dict[str, int], new: dict[int, int]) -> list[tuple[list[str], list[int]]]:
    """Cuts two sequences of sizes into the shortest runs with equal products."""
    runs: list[tuple[list[str], list[int]]] = []
    axes, places, have, need = list(old), list(new), 1, 1
    while axes or places:
        if have == need:
            runs.append(([], []))
        if have <= need:
            runs[-1][0].append(axes[0])
            have *= old[axes.pop(0)]
        else:
            runs[-1][1].append(places[0])
            need *= new[places.pop(0)]
    return runs


def merged(model: ModelFile, x: Tensor, runs: dict[str, list[str]], like: Tensor) -> Tensor:
    """Each key of `runs` counts through its axes of x. Other axes that `like` lacks have size 1."""
    kept = [axis for axis in like.named if axis not in runs]
    subscripts = {axis: "0" for axis in x.named if axis not in kept}
    for name, axes in runs.items():
        model.has_input_axes &= axes == [name]
        for at, axis in enumerate(axes):
            step = math.prod(map(x.size, axes[at + 1 :]))
            quotient = f"floor({name} / {step})" if step > 1 else name
            subscripts[axis] = f"{quotient} % {x.size(axis)}" if at else quotient
    if x.read(subscripts) == x.text:
        return replace(like, text=x.text)
    if like.named == "nc" and x.named == in_order(x.named) and {*x.named} <= {*"ncdhw"}:
        return model.line("flat", f"flatten({x.text})", like)
    return model.formula("merged", x.read(subscripts), like)


def reshaped(model: ModelFile, x: Tensor, shape: Sequence[int]) -> Tensor:
    """Merges and then splits, because a subscript that does both has a slow gradient."""
    shape, axes = tuple(shape), ["1"] * len(shape)
    require(math.prod(shape) == math.prod(x.shape), f"{[*x.shape]} cannot become {[*shape]}")
    if "n" in x.axes:
        batch = x.size("n"), math.prod(x.shape[: x.axes.index("n")])
        places = [at for at, size in enumerate(shape) if (size, math.prod(shape[:at])) == batch]
        require(places, f"{[*x.shape]} to {[*shape]} does not keep the batch", MixesSamples)
        axes[places[0]] = "n"
    runs = matching_runs(
        {axis: x.size(axis) for axis in x.named if axis != "n" and x.size(axis) > 1},
        {at: size for at, size in enumerate(shape) if axes[at] != "n" and size > 1},
    )
    usual = dict(enumerate(usual_axes(max(len(shape) - 1, 0)), 1))
    for at, axis in usual.items():
        if axes[at] == "1" and shape[at] == 1 and axis in x.axes and x.size(axis) == 1:
            axes[at] = axis

    sizes, sources = list(shape), {}
    for old, new in runs:
        is_flattened = len(runs) == 1 and len(old) > 1 and new[-1] == len(shape) - 1
        is_channels = "c" in old or (is_flattened and "c" not in axes)
        axes[new[0]] = "c" if is_channels else old[0]
        sources[axes[new[0]]] = old
        for at in new:
            sizes[at] = math.prod(map(x.size, old)) if at == new[0] else 1
    x = merged(model, x, sources, replace(x, axes="".join(axes), shape=tuple(sizes)))

    subscripts = {}
    for _, new in runs:
        if len(new) > 1:
            whole, axes[new[0]] = axes[new[0]], "1"
            for at in new:
                axes[at] = unused_axis(axes, usual.get(at, ""))
            steps = [math.prod(shape[later] for later in new if later > at) for at in new]
            subscripts[whole] = affine(*zip(steps, [axes[at] for at in new], strict=True))
    if not subscripts:
        return x
    model.has_input_axes = False
    return model.formula("split", x.read(subscripts), replace(x, axes="".join(axes), shape=shape))


def broadcast(model: ModelFile, operands: Sequence[Operand]) -> tuple[Tensor, list[Operand]]:
    """The form of the result, and the operands with its axes, less those that they repeat along."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    tensors = sorted((x for x in operands if isinstance(x, Tensor)), key=lambda x: -len(x.named))
    axes = ["1"] * len(shape)
    claims = [
        (at, x.axes[at])
        for x in tensors
        for at in range(-len(x.shape), 0)
        if x.shape[at] == shape[at]
    ]
    for at, axis in sorted(claims, key=lambda claim: claim[1] != "n"):
        if axes[at] == "1" and axis not in axes:
            axes[at] = axis
    for at, size in enumerate(shape):
        if axes[at] == "1" and size > 1:
            axes[at] = unused_axis(axes)

    def aligned(x: Tensor) -> Tensor:
        own = [
            axes[at] if x.shape[at] > 1 or (x.axes[at], 1) == (axes[at], shape[at]) else "1"
            for at in range(-len(x.shape), 0)
        ]
        repeats_batch = "n" in x.axes and x.size("n") != shape[x.axes.index("n") - len(x.shape)]
        require(not repeats_batch, "it repeats the batch", MixesSamples)
        return renamed(model, x, "".join(own))

    like = Tensor("", "".join(axes), shape, max(x.hidden for x in tensors))
    return like, [aligned(x) if isinstance(x, Tensor) else x for x in operands]


def as_parameter(value: np.ndarray, like: Tensor) -> tuple[Tensor, np.ndarray]:
    """The form of a constant that broadcasts to `like`, and its values in the order of its axes."""
    value = value.reshape((1,) * (len(like.shape) - value.ndim) + value.shape)
    if "n" in like.axes:
        first = value.take([0], like.axes.index("n"))
        require((value == first).all(), "its constant differs from sample to sample", MixesSamples)
        value = first
    sizes = zip(like.axes, value.shape, strict=True)
    form = Tensor("", "".join(axis if size > 1 else "1" for axis, size in sizes), value.shape)
    return form, value.squeeze().transpose([form.named.index(a) for a in in_order(form.named)])


def stored(model: ModelFile, value: np.ndarray, like: Tensor, trains: bool, source: str) -> Tensor:
    """A constant as a line."""
    form, value = as_parameter(value, like)
    keyword = "param" if trains else "state"
    body = f"{keyword} weight{form.indices()} = 0", "return weight"
    name = model.define("learned" if trains else "fixed", "", "", *body)
    return model.line("table", f"{name}()", form, source, weight=value)


def stored_input(call: Call, index: int, value: np.ndarray, like: Tensor) -> Tensor:
    """It is trained if it is of floats, and has a name or comes after the first layer."""
    trains = value.dtype.kind == "f" and bool(call.source(index) or call.model.has_layers)
    return stored(call.model, value, like, trains, call.source(index))


def mixed(model: ModelFile, x: Tensor, at: int, matrix: np.ndarray) -> Tensor:
    """Along a dimension, each element is a fixed combination of those of x."""
    x = with_axes(model, x, [at])
    axis = x.axes[at]
    table = stored(model, matrix, Tensor("", "ts", matrix.shape), False, "")
    factor = table.read({old: new for old, new in (("t", axis), ("s", "k")) if old in table.axes})
    text = f"sum[k={x.shape[at]}] {x.read({axis: 'k'})} * {factor}"
    return model.formula("mixed", text, x.resized({axis: len(matrix)}))


def picked(model: ModelFile, x: Tensor, at: int, chosen: Sequence[int]) -> Tensor:
    """These elements along a dimension."""
    require(chosen, "its result is empty")
    if [*chosen] == [*range(x.shape[at])]:
        return x
    step = chosen[1] - chosen[0] if len(chosen) > 1 else 1
    if any(index != chosen[0] + step * count for count, index in enumerate(chosen)):
        return mixed(model, x, at, np.equal.outer(chosen, range(x.shape[at])))
    x = with_axes(model, x, [at])
    axis = x.axes[at]
    like = x.resized({axis: len(chosen)})
    if step < 1:
        return model.formula("part", x.read({axis: affine((step, axis), offset=chosen[0])}), like)
    rest = keywords(step=(step, 1), along=(f"[{axis}]", "[c]"))
    return model.line("part", f"slice({x.text}, {chosen[0]}, {chosen[-1] + 1}{rest})", like)
