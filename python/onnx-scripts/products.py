"""Imports products of matrices."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from axes import broadcast, renamed, stored_input, transposed, unused_axis, within_sample
from elementwise import combine
from values import Call, Operand, Tensor, require


def dense(call: Call, x: Tensor, weight: np.ndarray, bias: Any, absorbs: bool = True) -> Tensor:
    """A linear layer along c, which is a convolution where there are pixels."""
    require(x.size("c") == weight.shape[1], "the shapes of its inputs do not fit")
    like = x.resized({"c": len(weight)})
    if bias is None and absorbs and (absorbed := call.absorb("Add", like)):
        bias = absorbed[0]
    call.graph.note_layer(call)
    rest, source = "" if bias is not None else ", bias=false", call.source(1)
    if "h" not in x.axes:
        text = f"linear({x.text}, features={len(weight)}{rest})"
        return call.line("fc", text, like, source, weight=weight, bias=bias)
    text = f"conv2d({x.text}, channels={len(weight)}, kernel=1{rest})"
    return call.line("conv", text, like, source, weight=weight[:, :, None, None], bias=bias)


def channels_last(call: Call, x: Tensor) -> Tensor:
    """As an image or as tokens."""
    within_sample(x, [-1])
    if x.axes[-1] == "c" and {*x.named} == {*"nchw"}:
        return x
    axes = list(x.axes[:-1])
    for at, axis in enumerate(axes):
        axes[at] = unused_axis(axes) if axis in "cdhw" else axis
    return renamed(call.model, x, "".join(axes) + "c")


def widened(x: Operand, at: int) -> Operand:
    """With a further dimension of size 1, which is `at` from the end."""
    if not isinstance(x, Tensor):
        return np.expand_dims(x, at)
    at += len(x.shape) + 1
    return replace(x, axes=f"{x.axes[:at]}1{x.axes[at:]}", shape=(*x.shape[:at], 1, *x.shape[at:]))


def product(call: Call, a: Operand, b: Operand) -> Tensor:
    """As numpy.matmul."""
    at = -2 if len(b.shape) > 1 else -1
    require(a.shape[-1] == b.shape[at], "the shapes of its inputs do not fit")
    if len(b.shape) > 1:
        a, b = widened(a, -1), widened(b, -3) if len(a.shape) > 1 else b
    like, operands = broadcast(call.model, [a, b])
    within_sample(like, [at])
    text = " * ".join(
        x.text if isinstance(x, Tensor) else stored_input(call, index, x, like).text
        for index, x in enumerate(operands)
    )
    if like.axes[at] != "1":
        text = f"sum[{like.axes[at]}={like.shape[at]}] {text}"
    axes, shape = list(like.axes), list(like.shape)
    del axes[at], shape[at]
    return call.model.formula("product", text, replace(like, axes="".join(axes), shape=(*shape,)))


def swapped(x: Operand) -> Operand:
    order = [*range(len(x.shape))]
    order[-2:] = order[-2:][::-1]
    return transposed(x, order) if isinstance(x, Tensor) else x.transpose(order)


def gemm(call: Call) -> Tensor:
    a, b, bias = (call.value(index) for index in range(3))
    a = swapped(a) if call.attribute("transA", 0) else a
    b = swapped(b) if call.attribute("transB", 0) else b
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    if isinstance(a, Tensor) and "n" in a.named and isinstance(b, np.ndarray) and b.ndim == 2:
        x, weight = channels_last(call, a), b.T * alpha
        if bias is None:
            return dense(call, x, weight, None)
        if isinstance(bias, np.ndarray) and bias.size in (1, *bias.shape[-1:]):
            return dense(call, x, weight, np.broadcast_to(bias.reshape(-1) * beta, len(weight)))
        result = dense(call, x, weight, None, absorbs=False)
    else:
        require(isinstance(a, Tensor) or isinstance(b, Tensor), "it multiplies two constants")
        result = product(call, a, b)
        result = combine(call, "{} * {}", [result, np.array(alpha)]) if alpha != 1 else result
    if bias is None:
        return result
    return combine(call, "{} + {}" if beta == 1 else f"{{}} + {beta} * {{}}", [result, bias])


OPERATORS: dict[str, Callable[[Call], Any]] = {"Gemm": gemm, "MatMul": gemm}
