"""fusec's operators as PyTorch layers, modules as its models, and torch.compile's back end."""

from fusec.torch._backend import FallbackWarning, backend
from fusec.torch._convert import to_cnn
from fusec.torch._operator import Operator
from fusec.torch._trace import ConversionError

__all__ = ["ConversionError", "FallbackWarning", "Operator", "backend", "to_cnn"]
