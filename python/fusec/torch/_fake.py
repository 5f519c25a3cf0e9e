"""Converts on tensors that have no data, and so take no memory and no time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_map_only

from fusec.torch._aten.registry import name_of
from fusec.torch._graph import Writer, apply, tensors_in
from fusec.torch._model import Model


class FakeWriter(Writer):
    """Each constant has a real twin."""

    def __init__(self, model: Model, mode: FakeTensorMode) -> None:
        super().__init__(model)
        self.mode = mode
        self.twins: dict[Tensor, Tensor] = {}

    def operand(self, tensor: Tensor) -> Tensor:
        self.twins[fake := self.mode.from_tensor(tensor, static_shapes=True)] = tensor
        return fake

    def constant(self, tensor: Tensor) -> Tensor:
        return self.twins[tensor] if isinstance(tensor, FakeTensor) else tensor

    def execute(self, op: Any, operands: list[Any]) -> Any:
        with self.mode:
            return apply(op, operands)

    def fold(self, op: Any, operands: list[Any]) -> Any:
        def real(x: Tensor) -> Tensor:
            if x in self.meanings:  # The operator reads only its shape.
                return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)
            return self.constant(x)

        if name_of(op) == "_assert_tensor_metadata":
            return None
        twins = super().fold(op, tree_map_only(Tensor, real, operands))
        result = self.execute(op, operands)
        self.twins.update(zip(tensors_in(result), tensors_in(twins), strict=True))
        return result


def backward_steps(results: Iterable[Tensor]) -> tuple[set[Tensor], list[str]]:
    """The leaves that get a gradient, and the steps that have a backward of their own."""
    pending, seen, leaves, own = [result.grad_fn for result in results], set(), set(), []
    while pending:
        if (step := pending.pop()) is None or step in seen:
            continue
        seen.add(step)
        if isinstance(step, BackwardCFunction) and "fusec_forward" not in step.name():
            own.append(step.name())
        leaves.update([step.variable] if hasattr(step, "variable") else [])
        pending += [before for before, _ in step.next_functions]
    return leaves, own
