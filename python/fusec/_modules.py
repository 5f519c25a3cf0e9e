"""Prepares a PyTorch module and its data. PyTorch is imported only once there is a module."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fusec._arrays import pair, to_floats, to_numpy
from fusec._core import Error

if TYPE_CHECKING:
    from fusec.torch._convert import Conversion

ByChannel = float | Sequence[float]


def is_module(model: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def from_dataset(data: Any, name: str) -> Any:
    """Reads a PyTorch Dataset of pairs into two arrays. Other data stays as it is."""
    torch = sys.modules.get("torch")
    if torch and isinstance(data, torch.utils.data.DataLoader):
        raise Error(f"{name} is a DataLoader; give its `dataset`, and `batch`")
    if not torch or not isinstance(data, torch.utils.data.Dataset):
        return data
    try:
        loader = torch.utils.data.DataLoader(data, batch_size=256)
        batches = [pair(batch, f"a sample of {name}") for batch in loader]
        first, again = (next(iter(loader))[0] for _ in range(2))
        arrays = tuple(torch.cat(parts) for parts in zip(*batches, strict=True))
        is_fixed = torch.allclose(first, again, rtol=0, atol=0, equal_nan=True)
    except (TypeError, RuntimeError, StopIteration) as error:
        raise Error(f"{name} must have pairs of tensors of one shape: {error}") from error
    if not is_fixed:
        raise Error(
            f"{name} gives other samples each time, but is read only once; take out its random "
            "transforms, and give `augment`"
        )
    return arrays


def fractions(images: Any) -> NDArray[Any]:
    images = to_numpy(images)
    return images / np.float32(255) if images.dtype == np.uint8 else images


def as_module_sees(images: Any, conversion: Conversion, mean: ByChannel, std: ByChannel) -> Any:
    x = fractions(images).reshape(-1, *conversion.shape)
    by_channel = (-1, *[1] * (x.ndim - 2))
    return to_floats((x - np.reshape(mean, by_channel)) / np.reshape(std, by_channel))


def to_targets(targets: Any) -> NDArray[Any]:
    """In the types that PyTorch's losses take."""
    array = to_numpy(targets)
    if array.dtype.kind not in "biuf":
        raise Error(f"the targets of a module must be numbers, not {array.dtype}")
    kind = {"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64)
    return array.astype(kind)


def convert_samples(module: Any, images: Any, **options: Any) -> Conversion:
    if not is_module(module):
        raise Error(f"model must be a path or a torch.nn.Module, not {type(module).__name__}")
    from fusec.torch._convert import convert, sample_shape

    return convert(module, sample_shape(module, to_numpy(images[:1]).shape[1:]), **options)


def convert_module(
    module: Any, data: Any, mean: ByChannel, std: ByChannel, loss: Any = None, augment: str = ""
) -> Conversion:
    if is_module(module) and (data is None or isinstance(data, str | os.PathLike)):
        raise Error("a module does not say what shape it takes: give it arrays, as from load_data")
    images, targets = pair(data, "data") if is_module(module) else (None, None)
    target = None if loss is None or targets is None else to_targets(targets[:3])
    return convert_samples(
        module, images, mean=mean, std=std, loss=loss, target=target, augment=augment
    )
