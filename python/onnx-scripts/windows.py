"""Imports convolutions, pooling and resizing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from axes import channels_first, mixed, position, usual_axes
from onnx import helper
from products import dense
from values import Call, Tensor, affine, compact, keywords, require

PAD_MODES = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass
class Window:
    """How a kernel moves along one axis."""

    axis: str
    tap: str  # The index within the kernel.
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def place(self) -> str:
        return affine((self.stride, self.axis), (self.dilation, self.tap), offset=-self.before)

    def pad(self, total: int, mode: str) -> None:
        self.before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        self.after = total - self.before

    def count(self, rounds_up: bool = False) -> int:
        room = self.before + self.size + self.after - self.span
        count = (room + rounds_up * (self.stride - 1)) // self.stride + 1
        return count - (rounds_up and (count - 1) * self.stride >= self.before + self.size)

    def inside(self, with_padding: bool = False) -> str:
        low, high = -self.before * with_padding, self.size + self.after * with_padding
        return f"{low} <= {self.place} and {self.place} < {high}"


def image_of(call: Call) -> Tensor:
    x = call.tensor()
    require(3 <= len(x.shape) <= 5, "only windows of one to three dimensions are supported")
    sample = usual_axes(len(x.shape) - 1)
    call.graph.note_window(dict(zip(x.axes[1:], sample, strict=True)))
    return channels_first(call.model, x, sample)


def windows_of(call: Call, x: Tensor, kernel: Sequence[int]) -> list[Window]:
    rank = len(x.shape) - 2
    strides, dilations = (call.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = call.attribute("pads", [0] * 2 * rank)
    require(min(pads) >= 0, f"the attribute pads={pads} is not supported")
    columns = x.axes[2:], "rpq"[-rank:], x.shape[2:], kernel, strides, dilations
    return [Window(*row) for row in zip(*columns, pads[:rank], pads[rank:], strict=True)]


def sliding(call: Call, x: Tensor, kernel: Sequence[int]) -> list[Window]:
    windows, mode = windows_of(call, x, kernel), call.expect("auto_pad", *PAD_MODES)
    for w in windows if "SAME" in mode else []:
        w.pad(max((-(-w.size // w.stride) - 1) * w.stride + w.span - w.size, 0), mode)
    return windows


def settings(windows: list[Window], usual_stride: Any = 1) -> str:
    """As the library's layers take them."""
    before, after = [w.before for w in windows], [w.after for w in windows]
    return f"kernel={compact(w.kernel for w in windows)}" + keywords(
        stride=(compact(w.stride for w in windows), usual_stride),
        padding=(compact(before if before == after else before + after), 0),
        dilation=(compact(w.dilation for w in windows), 1),
    )


def taps(windows: list[Window]) -> str:
    return ", ".join(f"{w.tap}={w.kernel}" for w in windows)


def under_kernel(x: Tensor, windows: list[Window], outside: str) -> str:
    inside = " and ".join(w.inside() for w in windows)
    return f"where({inside}, {x.read({w.axis: w.place for w in windows})}, {outside})"


def conv(call: Call) -> Tensor:
    x, weight, bias = call.tensor(), call.constant(1), call.constant(2)
    call.attribute("kernel_shape")
    groups = call.attribute("group", 1)
    is_pooled = x.axes == "nc11" and weight.shape[2:] == (1, 1) and groups == 1
    if is_pooled and not any(call.unread.get("pads", [])):  # As in squeeze-and-excitation.
        sliding(call, x, (1, 1))
        return dense(call, x, weight[:, :, 0, 0], bias)
    x = image_of(call)
    require(x.size("c") == weight.shape[1] * groups, "the shapes of its inputs do not fit")
    windows = sliding(call, x, weight.shape[2:])
    like = x.resized({"c": len(weight)} | {w.axis: w.count() for w in windows})
    rest = settings(windows) + keywords(groups=(groups, 1)) + ", bias=false" * (bias is None)
    text = f"conv{len(windows)}d({x.text}, channels={len(weight)}, {rest})"
    call.graph.note_layer(call)
    return call.line("conv", text, like, call.source(1), weight=weight, bias=bias)


def conv_transpose(call: Call) -> Tensor:
    x, weight, bias = image_of(call), call.constant(1), call.constant(2)
    call.attribute("kernel_shape")
    groups, mode = call.attribute("group", 1), call.expect("auto_pad", *PAD_MODES)
    windows = windows_of(call, x, weight.shape[2:])
    extras = call.attribute("output_padding", [0] * len(windows))
    same = [w.size * w.stride for w in windows] if "SAME" in mode else []
    wanted, sizes = call.attribute("output_shape", same)[-len(windows) :], {}
    for at, (w, extra) in enumerate(zip(windows, extras, strict=True)):
        full = (w.size - 1) * w.stride + w.span + extra
        if wanted:
            w.pad(max(full - wanted[at], 0), mode)
            extras[at] += max(wanted[at] - full, 0)
        require(
            extras[at] < max(w.stride, w.dilation), "its result is longer than its windows reach"
        )
        sizes[w.axis] = full - extra + extras[at] - w.before - w.after
    like = x.resized({"c": weight.shape[1] * groups} | sizes)
    rest = settings(windows) + keywords(output_padding=(compact(extras), 0), groups=(groups, 1))
    rest += ", bias=false" * (bias is None)
    text = f"conv_transpose{len(windows)}d({x.text}, channels={like.size('c')}, {rest})"
    call.graph.note_layer(call)
    return call.line("up", text, like, call.source(1), weight=weight, bias=bias)


def pool(call: Call) -> Tensor:
    x, is_max = image_of(call), call.op == "MaxPool"
    call.attribute("storage_order")
    windows = sliding(call, x, call.attribute("kernel_shape"))
    rounds_up = bool(call.attribute("ceil_mode", 0))
    rounds_up &= any(w.count(True) != w.count() for w in windows)
    with_padding = bool(call.attribute("count_include_pad", 0))
    like = x.resized({w.axis: w.count(rounds_up) for w in windows})
    if all(2 * max(w.before, w.after) <= w.kernel and (is_max or w.dilation == 1) for w in windows):
        rest = settings(windows, compact(w.kernel for w in windows))
        rest += ", ceil_mode=true" * rounds_up
        if not is_max and not with_padding and any(w.before or w.after for w in windows):
            rest += ", count_include_pad=false"
        name = f"{'max' if is_max else 'avg'}pool{len(windows)}d"
        return call.line("pool", f"{name}({x.text}, {rest})", like)
    if is_max:
        text = f"max[{taps(windows)}] {under_kernel(x, windows, '-inf')}"
        return call.model.formula("pool", text, like)
    require(
        not (rounds_up and with_padding and any(w.dilation > 1 for w in windows)),
        "ONNX's tests and ONNX Runtime differ on dilations with ceil_mode and count_include_pad",
    )
    inside = " and ".join(w.inside(with_padding) for w in windows)
    plane = Tensor("", like.axes[2:], like.shape[2:])
    count = call.model.formula("count", f"sum[{taps(windows)}] where({inside}, 1, 0)", plane)
    text = f"(sum[{taps(windows)}] {under_kernel(x, windows, '0')}) / {count.text}"
    return call.model.formula("pool", text, like)


def interpolation(size: int, how: str, amount: np.ndarray, **attributes: Any) -> np.ndarray:
    """The matrix of a Resize along one axis: what ONNX's reference makes of the identity."""
    from onnx.reference import ReferenceEvaluator  # Slow to load.

    inputs = ["x", "", "amount"] if how == "scales" else ["x", "", "", "amount"]
    node = helper.make_node("Resize", inputs, ["y"], axes=[0], **attributes)
    feeds = {"x": np.eye(size), "amount": amount}
    return np.asarray([*ReferenceEvaluator(node, opsets={"": 19}).run(None, feeds)][0])


def upsampling(x: Tensor, matrices: dict[int, np.ndarray]) -> str | None:
    """The call of the library that does the same, if there is one."""
    by_axis = {x.axes[at]: matrix for at, matrix in matrices.items()}
    scales = {axis: len(matrix) // x.size(axis) for axis, matrix in by_axis.items()}
    if {*x.named} != {*"nchw"} or not {*by_axis} <= {*"hw"}:
        return None
    if not by_axis or any(len(matrix) % x.size(axis) for axis, matrix in by_axis.items()):
        return None

    def matches(axis: str, kind: str) -> bool:
        steps = np.arange(len(by_axis[axis]))
        places = steps // scales[axis] if kind == "nearest" else (steps + 0.5) / scales[axis] - 0.5
        distances = np.subtract.outer(places.clip(0, x.size(axis) - 1), np.arange(x.size(axis)))
        return np.allclose(by_axis[axis], (1 - abs(distances)).clip(0), rtol=0, atol=1e-6)

    for kind in ("nearest", "bilinear"):
        if all(matches(axis, kind) for axis in by_axis):
            return f"upsample_{kind}2d({x.text}, scale={compact(scales.get(a, 1) for a in 'hw')})"
    return None


def resize(call: Call) -> Tensor:
    x, is_old = call.tensor(), call.graph.opset < 11
    scales, sizes = call.constant(1 if is_old else 2, "scales"), call.constant(3)
    how, amounts = ("scales", scales) if sizes is None or not sizes.size else ("sizes", sizes)
    positions = [position(x, at) for at in call.attribute("axes", range(len(x.shape)))]
    call.expect("keep_aspect_ratio_policy", "stretch")
    call.attribute("extrapolation_value")
    modes = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners")
    coordinates = call.expect("coordinate_transformation_mode", *modes, "asymmetric")
    attributes = {name: call.attribute(name) for name in [*call.unread]}
    attributes["coordinate_transformation_mode"] = "asymmetric" if is_old else coordinates
    if is_old:
        require(min(scales) >= 1, "before version 11, it must not shrink")
        attributes["nearest_mode"] = "floor"
    matrices = {
        at: interpolation(x.shape[at], how, amount, **attributes)
        for at, amount in zip(positions, amounts.reshape(-1, 1), strict=True)
        if amount != (1 if how == "scales" else x.shape[at])
    }
    if text := upsampling(x, matrices):
        return call.line("up", text, x.resized({x.axes[at]: len(m) for at, m in matrices.items()}))
    for at, matrix in matrices.items():
        x = mixed(call.model, x, at, matrix)
    return x


OPERATORS: dict[str, Callable[[Call], Any]] = {
    "AveragePool": pool,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": pool,
    "Resize": resize,
    "Upsample": resize,
}
