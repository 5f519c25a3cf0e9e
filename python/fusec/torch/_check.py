"""Compares one step of a converted model with PyTorch's, on a few samples."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fusec.torch._convert import Conversion
from fusec.torch._trace import ConversionError, KeepAll, stored_tensors

SAMPLES = 8
# So large that a step leaves the gradient's digits in the weight, and a power of two.
LEARNING_RATE = 2.0**20
TOLERANCE = 0.01
# PyTorch runs again with weights that are off by this share, to see how much rounding can matter.
JITTER = 1e-5
OUTPUT, LOSS = "the output in evaluation", "the loss"

Figures = dict[str, Tensor]


def pytorchs(conversion: Conversion, x: Tensor, y: Tensor | None, jitter: float) -> Figures:
    """The output, and with a target the step, in the order in which an error would spread."""
    task = copy.deepcopy(conversion.task)
    tensors, generator = stored_tensors(task.net), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in stored_tensors(conversion.module).items():
            tensors[name].copy_(tensor)
            tensors[name].grad = None
        for tensor in task.net.parameters():
            tensor *= 1 + jitter * torch.randn(tensor.shape, generator=generator)
        output = copy.deepcopy(task.net).eval()(x.clone())
    if y is None:
        return {OUTPUT: output}
    with KeepAll(), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        result, *losses = task(x.clone(), y)
        scores = result.clamp_min(1e-37).log() if conversion.last_step == "softmax" else result
        loss = losses[0] if losses else F.cross_entropy(scores, y)
        if loss.requires_grad:
            loss.backward()
    order = {own: tensors[own] for _, own, _ in conversion.tensors()}
    buffers = {name: t for name, t in task.net.named_buffers() if t.is_floating_point()}
    figures = {name: buffers[name] for name in order | buffers if name in buffers}
    figures |= {OUTPUT: output, LOSS: loss.detach()}
    for name, tensor in reversed(order.items()):
        if tensor.grad is not None:
            figures[f"the gradient of {name}"] = tensor.grad
    return figures


def compare(conversion: Conversion, ours: Figures, x: Tensor, y: Tensor | None) -> None:
    theirs, jittered = (pytorchs(conversion, x, y, jitter) for jitter in (0, JITTER))
    # A gradient that cancels, as a bias's before a normalization does, is all rounding.
    largest = max((float(t.norm()) for key, t in theirs.items() if "gradient" in key), default=0)
    for key, right in theirs.items():
        size, gap = float(right.norm()), float((ours[key].view(right.shape) - right).norm())
        rounding = 10 * float((jittered[key] - right).norm())
        if not gap <= TOLERANCE * size + rounding + 1e-5 * (largest if "gradient" in key else 1):
            raise ConversionError(
                f"the converted {type(conversion.module).__name__} is not the module:",
                [f"{key} differs from PyTorch's by {gap:.3g}, where its norm is {size:.3g}"],
            )


def check_output(conversion: Conversion, x: NDArray[Any], output: NDArray[np.float32]) -> None:
    """`x` is what the module would get."""
    compare(conversion, {OUTPUT: torch.from_numpy(output)}, torch.from_numpy(x), None)


def check_step(
    conversion: Conversion,
    x: NDArray[Any],
    y: NDArray[Any],
    output: NDArray[np.float32],
    loss: float,
    after: Mapping[str, NDArray[np.float32]],
) -> None:
    """`after` has the weights after a step of plain SGD at LEARNING_RATE."""
    ours = {name: t.cpu() for name, t in conversion.module.named_buffers()}
    ours |= {OUTPUT: torch.from_numpy(output), LOSS: torch.tensor(loss)}
    if conversion.last_step:
        ours[OUTPUT] = getattr(torch, conversion.last_step)(ours[OUTPUT], 1)
    for name, own, before in conversion.tensors():
        ours[own] = torch.from_numpy(after[name]).view(before.shape)
        ours[f"the gradient of {own}"] = (before.detach().cpu() - ours[own]) / LEARNING_RATE
    target = torch.from_numpy(y)
    compare(
        conversion, ours, torch.from_numpy(x), target if conversion.task.loss else target.long()
    )
