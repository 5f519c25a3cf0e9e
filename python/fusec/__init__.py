"""Trains CNNs with fused kernels. PyTorch layers are in `fusec.torch`."""

from pathlib import Path

from fusec._arrays import Samples
from fusec._core import Error
from fusec._core import version as __version__
from fusec._data import load_data
from fusec._prediction import predict
from fusec._results import Epoch, Result
from fusec._sweeps import Estimate, Run, Sweep, Variant, sweep
from fusec._training import train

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
