"""fusec's operators as PyTorch layers, modules as its models, and torch.compile's back end."""

import torch

from fusec._core import Error

if torch.__version__ < (2, 11):
    raise Error(f"fusec needs PyTorch 2.11 or newer, but this is {torch.__version__}")

from fusec.torch._backend import FallbackWarning, backend
from fusec.torch._convert import to_cnn
from fusec.torch._operator import Operator
from fusec.torch._report import Report, explain
from fusec.torch._rules import apply_rules
from fusec.torch._trace import ConversionError

__all__ = [
    "ConversionError",
    "FallbackWarning",
    "Operator",
    "Report",
    "apply_rules",
    "backend",
    "explain",
    "to_cnn",
]
