"""What each of PyTorch's layers and functions is in the model language."""

import inspect
import json
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fusec.torch._operator import Operator


class Unsupported(Exception):
    """Says why a call cannot be converted."""


@dataclass
class Value:
    """A tensor, as a line of the model."""

    name: str
    shape: torch.Size  # In PyTorch.
    flat: bool = False  # It is [n, c] in the model, where PyTorch has [n, c, 1, 1].
    view_of: str = ""  # The line whose memory it shares in PyTorch.
    problem: str = ""  # Why nothing but the output may read it.

    def __str__(self) -> str:
        return self.name


@dataclass
class Call:
    """A layer, a function or the name of a method, with Values in place of its tensors."""

    target: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    shape: torch.Size  # Of the result.
    training: bool
    definitions: dict[str, None]

    def define(self, name: str, head: str, *body: str) -> str:
        self.definitions["\n  ".join([f"def {name}{head} {{", *body]) + "\n}"] = None
        return name


# A converter takes the Call and then PyTorch's arguments. A layer's attributes fill those that
# have their names. It returns an expression, or a Value that needs no line, or both.
Converted = str | Value | tuple[str, Value]
Converter = Callable[..., Converted]
CONVERTERS: dict[Any, Converter] = {}


def converts(*targets: Any) -> Callable[[Converter], Converter]:
    """A name stands for the method, its form in place, and the functions that have that name."""

    def register(converter: Converter) -> Converter:
        for target in targets:
            CONVERTERS[target] = converter
            for name in (target, f"{target}_") if isinstance(target, str) else ():
                forms = [name, getattr(torch, name, None), getattr(F, name, None)]
                CONVERTERS.update(dict.fromkeys(filter(None, forms), converter))
        return converter

    return register


def changes_in_place(call: Call) -> bool:
    name = getattr(call.target, "__name__", call.target)
    if isinstance(name, str) and (
        name.endswith("_") or name in ("iadd", "isub", "imul", "itruediv")
    ):
        return True
    return bool(getattr(call.target, "inplace", call.kwargs.get("inplace")))


def convert_call(call: Call) -> tuple[str, Value]:
    is_layer = isinstance(call.target, nn.Module)
    converter = CONVERTERS.get(type(call.target) if is_layer else call.target)
    require(converter is not None, "there is no such operator")
    assert converter
    signature = inspect.signature(converter)
    kwargs = {key: value for key, value in call.kwargs.items() if key != "inplace"}
    if is_layer:
        names = list(signature.parameters)[2:]
        kwargs |= {name: getattr(call.target, name) for name in names if hasattr(call.target, name)}
    try:
        signature.bind(call, *call.args, **kwargs)
    except TypeError as error:
        raise Unsupported(f"its arguments are not supported: {error}") from None
    converted = converter(call, *call.args, **kwargs)
    if isinstance(converted, Value):
        return "", converted
    if isinstance(converted, tuple):
        return converted
    operands = [arg for arg in (*call.args, *call.kwargs.values()) if isinstance(arg, Value)]
    return converted, Value("", call.shape, flat=all(value.flat for value in operands))


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def square(name: str, size: int | Sequence[int]) -> int:
    sizes = {size} if isinstance(size, int) else set(size)
    require(len(sizes) == 1, f"{name}={size} is not square")
    return sizes.pop()


def write(callee: str, x: Value, **arguments: Any) -> str:
    """Leaves out the arguments that are None."""
    given = [f"{key}={json.dumps(value)}" for key, value in arguments.items() if value is not None]
    return f"{callee}({', '.join([x.name, *given])})"


def unless(value: Any, default: Any) -> Any:
    return None if value == default else value


def require_image(x: Value) -> None:
    require(len(x.shape) == 4 and not x.flat, "its input must be [n, c, h, w], not from a mean")


@converts(nn.Conv2d)
def conv2d(call: Call, x: Value) -> Converted:
    layer = call.target
    require_image(x)
    require(layer.padding_mode == "zeros", f"padding_mode={layer.padding_mode!r} is not supported")
    require(layer.dilation == (1, 1), f"dilation={layer.dilation} is not supported")
    kernel = square("kernel_size", layer.kernel_size)
    require(layer.padding != "same" or kernel % 2, "padding='same' needs an odd kernel")
    padding = {"same": kernel // 2, "valid": 0}.get(layer.padding, layer.padding)
    return write(
        "conv2d",
        x,
        channels=layer.out_channels,
        kernel=kernel,
        stride=unless(square("stride", layer.stride), 1),
        padding=unless(square("padding", padding), 0),
        groups=unless(layer.groups, 1),
        bias=unless(layer.bias is not None, True),
    )


@converts(nn.Linear)
def linear(call: Call, x: Value, out_features: int, bias: Any) -> Converted:
    require(len(x.shape) == 2, f"its input must be [n, c], not {len(x.shape)} axes")
    return write("linear", x, features=out_features, bias=unless(bias is not None, True))


def pool(call: Call, callee: str, x: Value, kernel: Any, stride: Any, padding: Any) -> str:
    require_image(x)
    kernel, padding = square("kernel_size", kernel), square("padding", padding)
    stride = square("stride", stride or kernel)
    floored = [(size + 2 * padding - kernel) // stride + 1 for size in x.shape[2:]]
    require(floored == list(call.shape[2:]), "ceil_mode=True is not supported")
    return write(
        callee, x, kernel=kernel, stride=unless(stride, kernel), padding=unless(padding, 0)
    )


@converts(nn.MaxPool2d, "max_pool2d")
def maxpool2d(
    call: Call,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Converted:
    require(square("dilation", dilation) == 1, f"dilation={dilation} is not supported")
    return pool(call, "maxpool2d", x, kernel_size, stride, padding)


@converts(nn.AvgPool2d, "avg_pool2d")
def avgpool2d(
    call: Call,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Converted:
    require(count_include_pad or not square("padding", padding), "the padding must be counted")
    require(divisor_override is None, "divisor_override is not supported")
    return pool(call, "avgpool2d", x, kernel_size, stride, padding)


def adaptive_pool(call: Call, callee: str, x: Value) -> str:
    windows = [size / out for size, out in zip(x.shape[-2:], call.shape[-2:], strict=True)]
    require(windows[0] == windows[1] == int(windows[0]), "its windows must be equal squares")
    return pool(call, callee, x, int(windows[0]), None, 0)


@converts(nn.AdaptiveAvgPool2d, "adaptive_avg_pool2d")
def adaptive_avgpool2d(call: Call, x: Value, output_size: Any) -> Converted:
    if call.shape[2:] == (1, 1) and x.shape[2] != x.shape[3]:
        return mean(call, x, (2, 3))
    return adaptive_pool(call, "avgpool2d", x)


@converts(nn.AdaptiveMaxPool2d, "adaptive_max_pool2d")
def adaptive_maxpool2d(call: Call, x: Value, output_size: Any, return_indices: bool = False) -> str:
    return adaptive_pool(call, "maxpool2d", x)


@converts("mean")
def mean(call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Converted:
    require_image(x)
    axes = sorted(axis % 4 for axis in dim) if isinstance(dim, Sequence) else dim
    require(axes == [2, 3], "only the mean over h and w is supported")
    return f"mean({x}, over=[h, w])", Value("", call.shape, flat=len(call.shape) == 4)


@converts(nn.Flatten, nn.Unflatten, "flatten", "view", "reshape", "squeeze", "unsqueeze")
def reshape(call: Call, x: Value, *sizes: Any, **named_sizes: Any) -> Converted:
    if call.shape == x.shape:
        return x
    n, features = x.shape[0], math.prod(x.shape[1:])
    require(
        call.shape in ((n, features), (n, features, 1), (n, features, 1, 1)),
        f"a sample can be flattened, but not go from {list(x.shape[1:])} to {list(call.shape[1:])}",
    )
    value = Value(x.name, call.shape, flat=len(call.shape) > 2, view_of=x.view_of or x.name)
    return value if x.flat or len(x.shape) == 2 else (f"flatten({x})", value)


@converts(nn.Identity, "contiguous")
def identity(call: Call, x: Value) -> Converted:
    return x


@converts(nn.Dropout, F.dropout)
def dropout(call: Call, x: Value, p: float = 0.5, training: bool = True) -> Converted:
    require(
        call.training or not training, "it also drops in evaluation: give training=self.training"
    )
    require(p < 1, "p must be below 1")
    # If it does not drop in training, this line differs between the modes and is reported.
    return write("dropout", x, p=p if training == call.training else 0)


@converts(nn.Softmax, nn.LogSoftmax, "softmax", "log_softmax")
def softmax(
    call: Call, x: Value, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Converted:
    require(len(x.shape) == 2 and dim in (1, -1, None), "it must be over the classes of [n, c]")
    return Value(x.name, x.shape, problem="it reads a softmax, which can only be the last step")


def normalize(call: Call, name: str, over: str, axes: str, groups: int = 0) -> str:
    """Defines a normalization that is not built in. `axes` are those of its parameters."""
    weight, bias = (getattr(call.target, key, None) is not None for key in ("weight", "bias"))
    reduced = f"(x, over=[{over}], groups=groups)"
    return call.define(
        name + ("" if bias else "_no_bias" if weight else "_plain"),
        "(x, eps, groups=0): normalization",
        *[f"param weight[{axes}] = 1"] * weight,
        *[f"param bias[{axes}] = 0"] * bias,
        f"return (x - mean{reduced}) * rsqrt(var{reduced} + eps)"
        + " * weight" * weight
        + " + bias" * bias,
    )


@converts(nn.BatchNorm1d, nn.BatchNorm2d)
def batchnorm(call: Call, x: Value, eps: float, momentum: float | None, bias: Any) -> Converted:
    require(len(x.shape) in (2, 4), "its input must be [n, c] or [n, c, h, w]")
    if not call.target.track_running_stats:
        return write(normalize(call, "batch_norm", "n, h, w", "c"), x, eps=eps)
    require(bias is not None, "it needs a weight and a bias (affine=True)")
    require(momentum is not None, "momentum=None is not supported")
    return write("batchnorm", x, eps=unless(eps, 1e-5), momentum=unless(momentum, 0.1))


@converts(nn.GroupNorm)
def groupnorm(call: Call, x: Value, num_groups: int, eps: float, bias: Any) -> Converted:
    if bias is None:
        return write(normalize(call, "group_norm", "c, h, w", "c"), x, eps=eps, groups=num_groups)
    callee = "layernorm" if num_groups == 1 else "groupnorm"
    return write(callee, x, groups=unless(num_groups, 1), eps=unless(eps, 1e-5))


@converts(nn.LayerNorm)
def layernorm(call: Call, x: Value, normalized_shape: Any, eps: float, bias: Any) -> Converted:
    whole = normalized_shape == x.shape[1:] and not x.flat
    require(whole, "normalized_shape must be the shape of a sample")
    if len(x.shape) == 2 and bias is not None:
        return write("layernorm", x, eps=unless(eps, 1e-5))
    name, axes = ("feature_norm", "c") if len(x.shape) == 2 else ("image_norm", "c, h, w")
    return write(normalize(call, name, "c, h, w", axes), x, eps=eps)


@converts(nn.InstanceNorm2d)
def instancenorm(call: Call, x: Value, eps: float, track_running_stats: bool) -> Converted:
    require_image(x)
    require(not track_running_stats, "track_running_stats=True is not supported")
    return write(normalize(call, "instance_norm", "h, w", "c"), x, eps=eps)


@converts(Operator)
def fused_operator(call: Call, x: Value, spec: str) -> Converted:
    expression, path, definitions, constants, _ = json.loads(spec)
    require(not constants, "an Operator's `constants` are not supported here")
    if definitions:
        is_text = path == "<definitions>"
        call.definitions[definitions.strip() if is_text else f"import {json.dumps(path)}"] = None
    if expression.isidentifier():
        return f"{expression}({x})"
    return re.sub(r"\bx\b(?!\s*=[^=])", x.name, expression)


@converts(nn.GELU, "gelu")
def gelu(call: Call, x: Value, approximate: str = "none") -> Converted:
    if approximate == "tanh":
        return f"gelu({x})"
    body = "return 0.5 * x * (1 + erf(x * sqrt(0.5)))"
    return write(call.define("exact_gelu", "(x): activation", body), x)


@converts(nn.LeakyReLU, "leaky_relu")
def leaky_relu(call: Call, x: Value, negative_slope: float = 0.01) -> Converted:
    body = "return where(x > 0, x, slope * x)"
    return write(call.define("leaky_relu", "(x, slope): activation", body), x, slope=negative_slope)


@converts(nn.PReLU)
def prelu(call: Call, x: Value, num_parameters: int) -> Converted:
    name, axes = ("prelu", "[c]") if num_parameters > 1 else ("shared_prelu", "")
    body = f"param weight{axes} = 0.25", "return where(x > 0, x, weight * x)"
    return write(call.define(name, "(x): activation", *body), x)


@converts(nn.ELU, "elu")
def elu(call: Call, x: Value, alpha: float = 1.0) -> Converted:
    body = "return where(x > 0, x, alpha * (exp(where(x > 0, 0, x)) - 1))"
    return write(call.define("elu", "(x, alpha): activation", body), x, alpha=alpha)


@converts(nn.Softplus, "softplus")
def softplus(call: Call, x: Value, beta: float = 1, threshold: float = 20) -> Converted:
    require((beta, threshold) == (1, 20), "beta and threshold must have their defaults")
    return f"softplus({x})"


def add_unary(name: str, *targets: Any, body: str = "") -> None:
    """With a body, it is an activation that is not built in."""

    @converts(*targets)
    def unary(call: Call, x: Value) -> Converted:
        return write(call.define(name, "(x): activation", f"return {body}") if body else name, x)


add_unary("relu", nn.ReLU, "relu")
add_unary("swish", nn.SiLU, "silu")
add_unary("sigmoid", nn.Sigmoid, "sigmoid")
add_unary("tanh", nn.Tanh, "tanh")
add_unary("-", operator.neg, "neg")
for _name in ("exp", "log", "sqrt", "rsqrt", "abs", "erf"):
    add_unary(_name, _name)
add_unary("mish", nn.Mish, "mish", body="x * tanh(softplus(x))")
add_unary("relu6", nn.ReLU6, "relu6", body="where(x >= 6, 6, relu(x))")
add_unary("hardsigmoid", nn.Hardsigmoid, "hardsigmoid", body="where(x >= 3, 1, relu(x + 3) / 6)")
add_unary("hardswish", nn.Hardswish, "hardswish", body="where(x >= 3, x, x * relu(x + 3) / 6)")


def operand(call: Call, value: Any) -> str:
    """PyTorch broadcasts by position, and the model by the names of the axes."""
    if not isinstance(value, Value):
        require(math.isfinite(value), f"{value} is not finite")
        return repr(float(value))
    if value.shape == call.shape:
        return value.name
    require(
        len(call.shape) == 4 and value.shape == (*call.shape[:2], 1, 1),
        f"it broadcasts {list(value.shape[1:])} to {list(call.shape[1:])}",
    )
    return value.name if value.flat else f"flatten({value})"


def add_binary(pattern: str, *targets: Any) -> None:
    @converts(*targets)
    def binary(call: Call, a: Any, b: Any) -> Converted:
        return pattern.format(operand(call, a), operand(call, b))


add_binary("{} + {}", operator.add, operator.iadd, "add")
add_binary("{} - {}", operator.sub, operator.isub, "sub")
add_binary("{} * {}", operator.mul, operator.imul, "mul")
add_binary("{} / {}", operator.truediv, operator.itruediv, "div")
add_binary("pow({}, {})", operator.pow, "pow")
add_binary("max({}, {})", "maximum")
add_binary("min({}, {})", "minimum")
