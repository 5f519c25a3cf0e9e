"""Trains an example's module, channels last and in a CUDA graph."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from .example_modules import MODULES
from .interval import estimate
from .torch_timer import step_timer
from .turns import Figures

ROUNDS = 5


def prepare(
    name: str,
    batches: list[list[Any]],
    mode: str | None,
    half: bool,
    device: str,
    alone: AbstractContextManager[Any],
) -> Callable[[], Figures]:
    """`mode` is that of torch.compile, or None to go without it."""

    def placed(samples: Any, *targets: Any) -> list[Any]:
        x = torch.tensor(samples, device=device)
        if x.dtype == torch.uint8:
            x = ((x / 255 - model.mean) / model.std).contiguous(memory_format=torch.channels_last)
        return [x.bfloat16() if half else x, *(torch.tensor(y, device=device) for y in targets)]

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    model = MODULES[name]().to(device, memory_format=torch.channels_last)
    optimizer = model.optimizer(fused=True, capturable=device == "cuda")
    data, last = [placed(*batch) for batch in batches], torch.zeros((), device=device)

    def loss_of(*batch: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=half, cache_enabled=False):
            return model(*batch)

    def step(index: int) -> None:
        optimizer.zero_grad()
        loss = function(*data[index])
        loss.backward()
        if model.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), model.clip_norm)
        optimizer.step()
        if index == len(data) - 1:
            last.copy_(loss.detach())

    # Loading cuDNN is slow, and needs no turn of its own.
    torch.conv2d(*[torch.ones(8, 8, 3, 3, device=device)] * 2)
    function = loss_of
    with alone:  # cuDNN chooses its algorithms here.
        step(0)
    if mode:
        function = torch.compile(loss_of, mode=mode, fullgraph=True, dynamic=False)
    timer = step_timer(step, len(data), device)
    parameters = sum(parameter.numel() for parameter in model.parameters())

    def measure() -> Figures:
        rounds = [timer() for _ in range(ROUNDS)]
        return estimate(rounds) | {"loss": last.item(), "parameters": parameters}

    return measure
