"""A captured graph's kernels as one step of autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusec import _core
from fusec._core import Error
from fusec._training import PRECISIONS
from fusec.torch._capture import Capture
from fusec.torch._kernels import dense, launch, open_device, selected

# None is ever dropped, because a captured CUDA graph may still hold it.
compiled_kernels: dict[str, _core.Kernels] = {}


class Function:
    """Is called as the graph is. Dynamo's guards keep its inputs' shapes, types and device."""

    def __init__(self, capture: Capture, inputs: Sequence[Any], precision: str) -> None:
        self.capture, self.device, self.precision = capture, capture.device, precision
        results = {f"result.{k}": line for k, line in capture.results.items()}
        graph = _core.FunctionGraph(capture.text, capture.arguments, results)
        key = repr((capture.text, capture.arguments, results, self.device, precision))
        if key not in compiled_kernels:
            with selected(self.device):
                level = PRECISIONS.index(precision)
                compiled_kernels[key] = _core.Kernels(open_device(self.device), graph, level)
        self.kernels = compiled_kernels[key]

        sizes, backward = self.kernels.sizes, set(self.kernels.backward.buffers)
        self.results = {f"result.{k}": capture.outputs[k] for k in capture.results}
        self.shapes = {name: inputs[k].shape for name, k in capture.inputs.items()}
        self.shapes |= {name: like.shape for name, like in self.results.items()}
        for name in self.shapes.keys() & sizes.keys():
            if self.shapes[name].numel() != sizes[name]:
                raise Error(f"'{name}' is {list(self.shapes[name])}, not of {sizes[name]} elements")
        self.draws = {name: sizes[name] for name in graph.draws if name in sizes}
        self.updated = [name for name in capture.inputs if f"{name}.next" in sizes]
        self.differentiated = [name for name in capture.inputs if f"{name}.grad" in sizes]
        self.written = {name: self.shapes[name] for name in self.results}
        self.written |= {f"{name}.next": self.shapes[name] for name in self.updated}
        self.written["saved"] = torch.Size([self.kernels.saved])
        self.kept = sorted(backward & {*capture.inputs, *self.draws, *self.written})
        self.overwritten = [name for name in self.updated if name in backward]
        self.differentiates = any(like.requires_grad for like in self.results.values())

    def allocate(self, shape: torch.Size) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def __call__(self, *inputs: Any) -> list[Any]:
        capture = self.capture
        with torch.set_grad_enabled(self.differentiates):
            results = Halves.apply(self, *[inputs[k] for k in capture.inputs.values()])
            outputs = list(capture.outputs)
            for k, y in zip(capture.results, results, strict=True):
                like = outputs[k]
                alike = like.dtype == y.dtype and like.is_contiguous()
                outputs[k] = y if alike else torch.empty_like(like, device=self.device).copy_(y)
        if capture.counters:
            torch._foreach_add_([inputs[k] for k in capture.counters], 1)
        return outputs


class Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, f: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(f.capture.inputs, inputs, strict=True))
        tensors = {name: dense(x) for name, x in given.items()}
        tensors |= {name: f.allocate(shape) for name, shape in f.written.items()}
        tensors |= {name: f.allocate(torch.Size([n])).uniform_() for name, n in f.draws.items()}
        launch(f.kernels, f.kernels.forward, tensors, f.device)
        tensors |= {name: tensors[name].clone() for name in f.overwritten}
        if f.updated:
            new = [tensors[f"{name}.next"] for name in f.updated]
            torch._foreach_copy_([given[name] for name in f.updated], new)
        ctx.function = f
        ctx.save_for_backward(*[tensors[name] for name in f.kept])
        constant = [tensors[name] for name, like in f.results.items() if not like.requires_grad]
        ctx.mark_non_differentiable(*constant)
        return tuple(tensors[name] for name in f.results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error("fusec's back end has no second derivatives, as create_graph=True asks for")
        f: Function = ctx.function
        tensors = dict(zip(f.kept, map(dense, ctx.saved_tensors), strict=True))
        tensors |= {f"{name}.grad": dense(g) for name, g in zip(f.results, incoming, strict=True)}
        gradients = {name: f.allocate(f.shapes[name]) for name in f.differentiated}
        tensors |= {f"{name}.grad": gradient for name, gradient in gradients.items()}
        launch(f.kernels, f.kernels.backward, tensors, f.device)
        return None, *map(gradients.get, f.capture.inputs)
