"""A network of the ladder in PyTorch's own functions, channels last, in a CUDA graph."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F

from .network import MOMENTUM, RATE, Network
from .torch_timer import step_timer
from .turns import Figures


def evonorm_b0(x: Any, w: Any, b: Any, v: Any) -> Any:
    def std(*axes: int) -> Any:
        return (x.var(axes, correction=0, keepdim=True) + 1e-5).sqrt()

    w, b, v = (part[:, None, None] for part in (w, b, v))
    return x / torch.maximum(std(0, 2, 3), v * x + std(2, 3)) * w + b


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "conv2d": lambda x, w, kernel, b=None, **window: F.conv2d(x, w, b, **window),
    "linear": lambda x, w, b=None: F.linear(x, w, b),
    "maxpool2d": lambda x, kernel, stride, padding: F.max_pool2d(x, kernel, stride, padding),
    "batchnorm": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "layernorm": lambda x, w, b: F.group_norm(x, 1, w, b),
    "evonorm_b0": evonorm_b0,
    "relu": F.relu,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "add": torch.add,
    "flatten": lambda x: x.flatten(1),
    "mean": lambda x: x.mean((2, 3)),
}


def prepare(
    network: Network, system: str, half: bool, device: str, alone: AbstractContextManager[Any]
) -> Callable[[], Figures]:
    def placed(array: Any) -> Any:
        layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
        return torch.tensor(array, device=device).contiguous(memory_format=layout)

    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    arrays, classes = network.batches(20)
    images = [placed(one).to(torch.bfloat16 if half else torch.float32) for one in arrays]
    labels, last = placed(classes), torch.zeros((), device=device)
    weights = {name: placed(one).requires_grad_() for name, one in network.first_weights().items()}
    optimizer = torch.optim.SGD(weights.values(), RATE, MOMENTUM, fused=True)

    def loss_of(x: Any, y: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=half, cache_enabled=False):
            return F.cross_entropy(network.forward(FUNCTIONS, weights, x), y)

    def timer_of(function: Any) -> Callable[[], float]:
        def step(index: int) -> None:
            optimizer.zero_grad()
            loss = function(images[index], labels[index])
            loss.backward()
            optimizer.step()
            if index == len(images) - 1:
                last.copy_(loss.detach())

        return step_timer(step, len(images), device)

    with alone:  # cuDNN chooses its algorithms here.
        timer = timer_of(loss_of)
    if system == "compile":
        timer = timer_of(torch.compile(loss_of, fullgraph=True, dynamic=False))
    return lambda: {"step_us": timer(), "loss": last.item()}
