"""fusec's operators as PyTorch layers, and PyTorch modules as fusec's models."""

from fusec.torch._convert import to_cnn
from fusec.torch._operator import Operator
from fusec.torch._trace import ConversionError

__all__ = ["ConversionError", "Operator", "to_cnn"]
