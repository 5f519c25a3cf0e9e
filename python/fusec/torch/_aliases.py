"""Follows a change in place to the other views of the same memory."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusec.torch._aten.registry import name_of

aten = torch.ops.aten


def memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


@dataclass(frozen=True)
class View:
    """A call that made a tensor, as its result number `k`, from its first operand's memory."""

    op: Any
    operands: list[Any]
    k: int = 0

    @property
    def parent(self) -> Tensor:
        return self.operands[0]

    def inverse(self, child: Tensor) -> tuple[Any, ...] | None:
        """The operator and the operands that give the parent, with the child written into it."""
        name, (parent, *rest) = name_of(self.op), self.operands
        if name in ("slice", "select", "diagonal"):
            return getattr(aten, f"{name}_scatter").default, parent, child, *rest
        if name.removeprefix("unsafe_") in ("narrow", "chunk", "split", "split_with_sizes"):
            dim = next((d for d in range(child.ndim) if child.size(d) < parent.size(d)), 0)
            start = (child.storage_offset() - parent.storage_offset()) // (parent.stride(dim) or 1)
            return aten.slice_scatter.default, parent, child, dim, start, start + child.size(dim)
        if name in ("transpose", "t"):
            return self.op, child, *rest
        if name == "permute":
            return self.op, child, sorted(range(child.ndim), key=lambda d: rest[0][d] % child.ndim)
        if name in ("alias", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"):
            return aten.reshape.default, child, parent.shape
        return None


class Aliases:
    def __init__(self) -> None:
        self.tensors: dict[int, set[Tensor]] = defaultdict(set)  # By their memory.
        self.views: dict[Tensor, View] = {}

    def add(self, tensor: Tensor, view: View | None = None) -> None:
        self.tensors[memory(tensor)].add(tensor)
        if view:
            self.views[tensor] = view

    def forget_views(self, tensor: Tensor) -> None:
        """For a tensor that has changed its shape in place."""
        for other in self.tensors[memory(tensor)]:
            self.views.pop(other, None)

    def spread(self, changed: Tensor, rewrite: Callable[..., None]) -> dict[Tensor, View | None]:
        """Calls rewrite(tensor, op, *operands) for each tensor that `changed` is a view of. Returns
        the others of its memory, each with the call that makes it anew, if there is one."""
        current = [changed]
        while (view := self.views.get(current[-1])) and (call := view.inverse(current[-1])):
            rewrite(view.parent, *call)
            current.append(view.parent)
        return {
            other: self.views.get(other) for other in self.tensors[memory(changed)] - {*current}
        }
