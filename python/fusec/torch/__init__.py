"""fusec's operators as PyTorch layers, and PyTorch modules as fusec's models."""

from fusec.torch._convert import ConversionError, to_cnn
from fusec.torch._operator import Operator

__all__ = ["ConversionError", "Operator", "to_cnn"]
