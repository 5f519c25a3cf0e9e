"""The back end "fusec" of torch.compile."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.amp.autocast_mode import _enter_autocast

from fusec._core import Error
from fusec._training import PRECISIONS, position
from fusec.torch._capture import capture
from fusec.torch._function import Function
from fusec.torch._graph import source_line
from fusec.torch._model import Unsupported, require

# Of one graph with symbolic sizes. An integer that grows with each step would have no end.
MOST_VARIANTS = 16


class FallbackWarning(UserWarning):
    """A graph of torch.compile runs in PyTorch, because it does not convert."""


def allows_tf32(convolves: bool) -> bool:
    flags: Any = torch.backends.cudnn if convolves else torch.backends.cuda.matmul
    if not hasattr(torch.backends.cudnn, "conv"):  # Before PyTorch 2.9.
        return flags.allow_tf32
    return (flags.conv if convolves else flags).fp32_precision == "tf32"


def choose_precision(graph: fx.Graph, convolves: bool) -> str:
    types = {getattr(node.meta.get("example_value"), "dtype", None) for node in graph.nodes}
    exempts = any(node.target is _enter_autocast and not node.args[2] for node in graph.nodes)
    if torch.bfloat16 in types and not exempts:
        return "bf16"
    # tf32 has the digits of float16.
    return "tf32" if (torch.float16 in types and not exempts) or allows_tf32(convolves) else "f32"


class Variants:
    """Compiles a graph at its first call with each value of its symbolic sizes and numbers."""

    def __init__(self, module: fx.GraphModule, precision: str | None) -> None:
        self.module, self.precision = module, precision
        self.functions: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self.numbers: list[int] = []  # Positions among the inputs.
        self.resizable: list[int] = []
        for k, node in enumerate(module.graph.find_nodes(op="placeholder")):
            example = node.meta["example_value"]
            # Dynamo wraps a float that has changed in a tensor.
            is_wrapped = node.users and all(user.target == "item" for user in node.users)
            if not isinstance(example, Tensor) or is_wrapped:
                self.numbers.append(k)
            elif not all(isinstance(size, int) for size in example.shape):
                self.resizable.append(k)

    def __call__(self, *inputs: Any) -> Any:
        numbers = (inputs[k] for k in self.numbers)
        key = (
            *(x.item() if isinstance(x, Tensor) else x for x in numbers),
            *(inputs[k].shape for k in self.resizable),
        )
        if key not in self.functions:
            if len(self.functions) > MOST_VARIANTS:
                return self.module(*inputs)
            self.functions[key] = self.compile(inputs)
        return self.functions[key](*inputs)

    def compile(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in inputs)
        if on_gpu and torch.cuda.is_current_stream_capturing():
            raise Error(
                "run the compiled function once at this shape before capturing a CUDA graph"
            )
        try:
            count = len(self.functions)
            require(count < MOST_VARIANTS, f"it has been compiled for {count} sizes or numbers")
            found = capture(self.module, inputs, self.numbers)
            precision = self.precision or choose_precision(self.module.graph, found.convolves)
            return Function(found, inputs, precision)
        except (Unsupported, Error) as reason:
            nodes = self.module.graph.nodes
            sources = (source_line(node.meta.get("stack_trace") or "") for node in nodes)
            start = next((f" from {source}" for source in sources if source), "")
            message = f"fusec leaves the graph{start} to PyTorch:\n  {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
            return self.module


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, str] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(net, backend="fusec")` calls. The only option is "precision"."""
    options = options or {}
    if unknown := [*filter(None, [mode]), *options.keys() - {"precision"}]:
        raise Error(
            f"fusec's back end has no modes and one option, 'precision', not {unknown[0]!r}"
        )
    position("precision", options.get("precision"), (None, *PRECISIONS))
    return Variants(module, options.get("precision"))
