"""Imports the operators that only move elements."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from axes import (
    broadcast,
    picked,
    position,
    renamed,
    reshaped,
    stored_input,
    transposed,
    with_axes,
)
from normalizations import as_group_norm
from values import Call, Tensor, affine, compact, keywords, number, require


def new_shape(call: Call, old: tuple[int, ...]) -> tuple[int, ...]:
    sizes = call.constant(1, "shape").tolist()
    if not call.attribute("allowzero", 0):
        sizes = [size or old[at] for at, size in enumerate(sizes)]
    return np.broadcast_to(False, old).reshape(sizes).shape


def grouped(call: Call, x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """PyTorch writes GroupNorm as Reshape, InstanceNormalization, Reshape, Mul and Add."""
    keeps_channels = len(shape) > 2 and shape[0] == x.shape[0] and x.size("c") % shape[1] == 0
    if not (node := call.reader("InstanceNormalization")) or not keeps_channels:
        return None
    call.graph.fold_constants()  # The second Reshape may ask for the shape of x.
    norm = Call(node, call.graph)
    if not (back := norm.reader("Reshape")) or x.axes[1:2] != "c":
        return None
    scale, bias, sizes = map(call.graph.values.get, [*node.input[1:], back.input[-1]])
    if not all(isinstance(value, np.ndarray) for value in (scale, bias, sizes)):
        return None
    if (scale != 1).any() or bias.any() or new_shape(Call(back, call.graph), shape) != x.shape:
        return None
    call.output = back.output[0]
    return as_group_norm(call, shape[1], norm.attribute("epsilon", 1e-5))


def reshape(call: Call) -> Tensor:
    x = call.tensor()
    shape = new_shape(call, x.shape)
    return grouped(call, x, shape) or reshaped(call.model, x, shape)


def flatten(call: Call) -> Tensor:
    x, at = call.tensor(), call.attribute("axis", 1)
    return reshaped(call.model, x, (math.prod(x.shape[:at]), math.prod(x.shape[at:])))


def squeeze(call: Call) -> Tensor:
    x, positions = call.tensor(), call.constant(1, "axes")
    if positions is None:
        positions = [at for at, size in enumerate(x.shape) if size == 1 and x.axes[at] != "n"]
    change: Any = np.squeeze if call.op == "Squeeze" else np.expand_dims
    shape = change(np.broadcast_to(False, x.shape), tuple(np.ravel(positions).astype(int))).shape
    return reshaped(call.model, x, shape)


def transpose(call: Call) -> Tensor:
    x = call.tensor()
    return transposed(x, call.attribute("perm", range(len(x.shape))[::-1]))


def concat(call: Call) -> Tensor:
    parts = {index: x for index, x in enumerate(call.operands()) if 0 not in x.shape}
    first = max((x for x in parts.values() if isinstance(x, Tensor)), key=lambda x: len(x.named))
    at = position(first, call.attribute("axis"))
    first = with_axes(call.model, first, [at])
    axis, texts = first.axes[at], []
    for index, part in parts.items():
        like = first.resized({axis: part.shape[at]})
        require(part.shape == like.shape, "the shapes of its inputs do not fit")
        if isinstance(part, Tensor):
            texts.append(renamed(call.model, part, like.axes).text)
        else:
            table = stored_input(call, index, part, like)
            texts.append(call.model.formula("repeated", table.text, like).text)
    along = keywords(along=(f"[{axis}]", "[c]"))
    text = reduce(lambda a, b: f"concat({a}, {b}{along})", texts)
    size = sum(part.shape[at] for part in parts.values())
    return call.line("joined", text, first.resized({axis: size})) if len(texts) > 1 else first


def split(call: Call) -> list[Tensor]:
    x, sizes = call.tensor(), call.constant(1, "split")
    at, count = position(x, call.attribute("axis", 0)), len(call.node.output)
    call.expect("num_outputs", count)
    ends = np.cumsum([-(-x.shape[at] // count)] * count if sizes is None else sizes).tolist()
    every = range(x.shape[at])
    return [picked(call.model, x, at, every[a:b]) for a, b in zip([0, *ends], ends, strict=False)]


def slice_(call: Call) -> Tensor:
    x, starts, ends = call.tensor(), call.constant(1, "starts"), call.constant(2, "ends")
    positions, steps = call.constant(3, "axes"), call.constant(4)
    for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        at = position(x, index if positions is None else positions[index])
        step = 1 if steps is None else int(steps[index])
        x = picked(call.model, x, at, range(x.shape[at])[max(start, -x.shape[at]) : end : step])
    return x


def gather(call: Call) -> Tensor:
    indices, x = call.constant(1), call.tensor()
    at = position(x, call.attribute("axis", 0))
    shape = (*x.shape[:at], *indices.shape, *x.shape[at + 1 :])
    chosen = np.arange(x.shape[at])[indices.reshape(-1)].tolist()
    return reshaped(call.model, picked(call.model, x, at, chosen), shape)


def tile(call: Call) -> Tensor:
    x = call.tensor()
    for at, count in enumerate(call.constant(1).tolist()):
        if count != 1:
            x = with_axes(call.model, x, [at])
            axis, size = x.axes[at], x.shape[at]
            text = x.read({axis: f"{axis} % {size}"})
            x = call.model.formula("tiled", text, x.resized({axis: size * count}))
    return x


def expand(call: Call) -> Tensor:
    form = np.broadcast_to(False, call.constant(1).tolist())
    like, (x, _) = broadcast(call.model, [call.tensor(), form])
    assert isinstance(x, Tensor)
    if x.named == like.named:
        return replace(like, text=x.text)
    return call.model.formula("repeated", x.text, like)


def shuffle_pixels(call: Call) -> Tensor:
    x, side = call.tensor(), call.attribute("blocksize")
    (n, c, h, w), depth_first = x.shape, call.expect("mode", "DCR", "CRD") == "DCR"
    if call.op == "SpaceToDepth":
        blocks = n, c, h // side, side, w // side, side
        order = (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4)
        shape = n, c * side**2, h // side, w // side
    else:
        c //= side**2
        blocks = (n, side, side, c, h, w) if depth_first else (n, c, side, side, h, w)
        order = (0, 3, 4, 1, 5, 2) if depth_first else (0, 1, 4, 2, 5, 3)
        shape = n, c, h * side, w * side
    return reshaped(call.model, transposed(reshaped(call.model, x, blocks), order), shape)


def pad(call: Call) -> Tensor:
    x, pads, fill = call.tensor(), call.constant(1, "pads"), call.constant(2, "value")
    mode, positions = call.expect("mode", "constant", "reflect", "edge", "wrap"), call.constant(3)
    fill = number(0 if fill is None or not fill.size else fill)
    positions = range(len(x.shape)) if positions is None else positions
    ends = {}
    for at, (before, after) in zip(positions, pads.reshape(2, -1).T.tolist(), strict=True):
        at = position(x, at)
        x = picked(call.model, x, at, range(max(-before, 0), x.shape[at] + min(after, 0)))
        if max(before, after) > 0:
            ends[at] = max(before, 0), max(after, 0)
    x = with_axes(call.model, x, [*ends])
    sides = {x.axes[at]: pair for at, pair in ends.items()}
    like = x.resized({axis: x.size(axis) + sum(pair) for axis, pair in sides.items()})
    own_mode = {"constant": "zeros", "edge": "replicate"}.get(mode, mode)
    is_usual = fill == "0" and mode != "wrap" and {*x.named} == {*"nchw"} and {*sides} <= {*"hw"}
    is_short = mode != "reflect" or all(max(pair) < x.size(a) for a, pair in sides.items())
    if sides and is_usual and is_short:
        amounts = compact(sides.get(axis, (0, 0))[end] for end in (0, 1) for axis in "hw")
        rest = keywords(mode=(f'"{own_mode}"', '"zeros"'))
        return call.line("padded", f"pad2d({x.text}, {amounts}{rest})", like)
    if sides and mode == "constant":
        places = {axis: affine((1, axis), offset=-pair[0]) for axis, pair in sides.items()}
        inside = " and ".join(f"0 <= {at} and {at} < {x.size(a)}" for a, at in places.items())
        return call.model.formula("padded", f"where({inside}, {x.read(places)}, {fill})", like)
    for at, pair in ends.items():
        x = picked(call.model, x, at, np.pad(np.arange(x.shape[at]), pair, mode).tolist())
    return x


OPERATORS: dict[str, Callable[[Call], Any]] = {
    "Concat": concat,
    "DepthToSpace": shuffle_pixels,
    "Expand": expand,
    "Flatten": flatten,
    "Gather": gather,
    "Identity": Call.tensor,
    "Pad": pad,
    "Reshape": reshape,
    "Slice": slice_,
    "SpaceToDepth": shuffle_pixels,
    "Split": split,
    "Squeeze": squeeze,
    "Tile": tile,
    "Transpose": transpose,
    "Unsqueeze": squeeze,
}
