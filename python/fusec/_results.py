"""What a run gives: its epochs, its figures and its weights."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusec import _core
from fusec._arrays import to_floats
from fusec._core import Error
from fusec._options import Path

Arrays = dict[str, NDArray[np.float32]]


class Weights(Arrays):
    """Arrays by name, which know the network and the data that they were trained with."""

    def __init__(
        self, arrays: Mapping[str, Any] | None = None, provenance: dict[str, str] | None = None
    ) -> None:
        super().__init__(arrays or {})
        self.provenance = provenance or {}

    def __or__(self, other: Any) -> "Weights":  # type: ignore[override]
        return Weights(super().__or__(other), self.provenance)

    def copy(self) -> "Weights":
        return Weights(self, self.provenance)


def read_weights(weights: Path | Mapping[str, Any], as_result: bool = False) -> tuple[Weights, str]:
    """With what messages call them. As a result, a checkpoint gives what its run would save."""
    if isinstance(weights, str | os.PathLike):
        return Weights(*_core.read_weights(os.fspath(weights), as_result)), os.fspath(weights)
    # PyTorch's count of batches is not a weight.
    names = [name for name in weights if not name.endswith("num_batches_tracked")]
    arrays = {name: to_floats(weights[name]) for name in names}
    return Weights(arrays, getattr(weights, "provenance", None)), "`weights`"


@dataclass(frozen=True)
class Epoch:
    """One pass over the training samples. The test figures are None without test samples."""

    epoch: int
    steps: int
    loss: float
    seconds: float
    test_loss: float | None
    test_accuracy: float | None
    metrics: dict[str, float] = field(default_factory=dict)
    """Every figure of the validation and the test, such as "validation_loss" or "test_mae"."""
    losses: NDArray[np.float32] = field(
        default_factory=lambda: np.empty(0, "f"), repr=False, compare=False
    )
    """The loss of each step."""

    @property
    def weights(self) -> Weights:
        """As Result.weights, at the end of this epoch. They can only be read within `on_epoch`."""
        if "read_weights" not in vars(self):
            raise Error("an epoch's weights are not kept: read them within `on_epoch`")
        return vars(self)["read_weights"]()

    def __str__(self) -> str:
        text = f"epoch {self.epoch}  loss {self.loss:.4f}"
        for name, value in self.metrics.items():
            figure = f"{value:.2%}" if name.endswith("accuracy") else f"{value:.4f}"
            text += f"  {name.replace('_', ' ', 1)} {figure}"
        return f"{text}  {self.seconds:.3g} s"


@dataclass(frozen=True)
class Result:
    """A finished run. Its figures are those of the command's --json."""

    device: str
    compile_s: float
    launches_per_step: int
    step_us: float
    test_loss: float | None
    test_accuracy: float | None
    epochs: list[Epoch] = field(repr=False)
    weights: Weights = field(repr=False)
    class_names: list[str] = field(repr=False)
    provenance: dict[str, str] = field(repr=False, default_factory=dict)
    """What a saved file records of the network and of how the data was read."""
    metrics: dict[str, float] = field(repr=False, default_factory=dict)
    """Every figure of the test, such as "test_mae"."""
    best_epoch: int | None = field(repr=False, default=None)
    """With patience, the epoch that the weights are from."""

    def save(self, path: Path) -> None:
        """Writes the weights as safetensors."""
        weights = {name: to_floats(array) for name, array in self.weights.items()}
        names = {f"class.{number}": name for number, name in enumerate(self.class_names)}
        _core.write_weights(os.fspath(path), weights, self.provenance | names)
