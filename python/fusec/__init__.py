"""Trains CNNs with fused kernels. PyTorch layers are in `fusec.torch`."""

from pathlib import Path

from fusec._arrays import Samples
from fusec._core import Error
from fusec._core import version as __version__
from fusec._sweeps import Estimate, Run, Sweep, Variant, sweep
from fusec._training import Epoch, Result, load_data, predict, train

MODELS = Path(__file__).parent / "models"
"""The folder of the example models."""

__all__ = [
    "MODELS",
    "Epoch",
    "Error",
    "Estimate",
    "Result",
    "Run",
    "Samples",
    "Sweep",
    "Variant",
    "__version__",
    "load_data",
    "predict",
    "sweep",
    "train",
]
