"""Runs a graph of ATen operators on a few samples, and writes the model's lines along the way."""

import operator
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fusec.torch._arithmetic import combine
from fusec.torch._layers import Updated
from fusec.torch._model import (
    CONVERTERS,
    Batch,
    Model,
    Stored,
    Unsupported,
    Value,
    name_axes,
    require,
)
from fusec.torch._shapes import reshape

# These read nothing of their operand but its shape.
SHAPED_LIKE = re.compile(r"new_(empty|zeros|ones|full)|(empty|zeros|ones|full)_like|_assert_\w+")
DEEPEST_DECOMPOSITION = 8


@dataclass(frozen=True)
class Unreadable:
    reason: str


def source_line(trace: str) -> str:
    """The last line of a traceback that is the user's."""
    ours = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<"
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n(?!\s*File ") *(.*)', trace + "\n")
    found = [frame for frame in frames if not frame[0].startswith(ours)]
    return "{}:{}: `{}`".format(*found[-1]) if found else ""


def memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def in_schema_order(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


class Writer:
    """A tensor that depends on no input and no weight has no meaning here: it is a constant."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.meanings: dict[Tensor, Any] = {}
        self.views: dict[int, set[Tensor]] = defaultdict(set)  # By their memory.
        self.kept: dict[int, str] = {}  # The names of what outlives the call, by its memory.
        self.counters: list[str] = []  # Each num_batches_tracked that counts.
        self.problems: list[str] = []
        self.depth = 0

    def bind(self, tensor: Tensor, meaning: Any) -> None:
        self.views[memory(tensor)].add(tensor)
        if meaning is not None:
            self.meanings[tensor] = meaning

    def meaning(self, tensor: Tensor) -> Any:
        found = self.meanings.get(tensor, tensor)
        if isinstance(found, Unreadable):
            raise Unsupported(found.reason)
        return found

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        results: dict[fx.Node, Any] = {}
        given = iter(inputs)
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), results.__getitem__)
            if node.op == "placeholder":
                results[node] = next(given)
            elif node.op == "get_attr":
                results[node] = operator.attrgetter(node.target)(module)
            elif node.op == "output":
                return args[0]
            elif node.target in (operator.getitem, torch._C._set_grad_enabled):
                results[node] = node.target(*args)
            elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled:
                with torch.set_grad_enabled(args[0]):
                    results[node] = self.run(args[1], args[2:])
            elif node.target is torch.ops.higher_order.wrap_with_autocast:
                _, dtype, enabled, _, body, *operands = args
                if enabled:
                    self.locate(next(iter(body.graph.find_nodes(op="output")[0].all_input_nodes)))
                    raise Unsupported(f"{self.model.place}: it is under autocast to {dtype}")
                results[node] = self.run(body, operands)
            else:
                if not self.depth:
                    self.locate(node)
                results[node] = self.call(node.target, args, dict(kwargs))

    def locate(self, node: fx.Node) -> None:
        path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
        path, name = path.removeprefix("net").removeprefix("."), str(node.target).split(".")[-2:][0]
        is_layer = path and kind.startswith("torch.nn.")
        self.model.hint = path if is_layer else name.strip("_")
        subject = f"{name} in {path} ({kind.rpartition('.')[2]})" if path else name
        source = source_line(node.meta.get("stack_trace") or "")
        self.model.place = f"{subject} at {source}" if source else subject

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        require(hasattr(op, "_schema"), f"{self.model.place}: there is no such operator")
        name = op._schema.name.removeprefix("aten::")
        operands = in_schema_order(op, args, kwargs)
        tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, Tensor)]
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        varies = any(tensor in self.meanings for tensor in tensors)
        written = [
            operand
            for operand, argument in zip(operands, op._schema.arguments, strict=True)
            if argument.alias_info and argument.alias_info.is_write
        ]
        plain = name.removesuffix("_")
        converter = CONVERTERS.get(f"{plain}.{op._overloadname}") or CONVERTERS.get(plain)
        is_constant = SHAPED_LIKE.fullmatch(name) or not (varies or is_random)
        is_unknown = not (converter or is_constant or written or is_random)
        if is_unknown and (result := self.decompose(op, args, kwargs)) is not None:
            return result

        result = op(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        try:
            if written and self.changes_module(name, operands, written[0]):
                return result
            if is_constant:
                for tensor in results:
                    self.bind(tensor, None)
                return result
            require(converter or name == "copy_", "there is no such operator")
            self.model.operands, self.model.result = operands, result
            meanings = self.convert(converter, operands, tensors, results)
        except Unsupported as reason:
            self.problems.append(f"{self.model.place}: {reason}")
            meanings = [self.stand_in(tensor) for tensor in results]
        for tensor, meaning in zip(results, meanings, strict=True):
            # An operator that returns a weight as it is must leave it a weight.
            if not isinstance(self.meanings.get(tensor), Stored):
                self.bind(tensor, meaning or Unreadable("it reads the positions of extremes"))
        if written:
            self.spread_change(results[0])
        return result

    def convert(
        self, converter: Any, operands: list[Any], tensors: list[Tensor], results: list[Tensor]
    ) -> list[Any]:
        for tensor in results:
            exact = tensor.dtype == torch.float32 or not tensor.dtype.is_floating_point
            require(exact and not tensor.is_complex(), f"it computes in {tensor.dtype}")
            require(tensor.numel() or tensor is not results[0], "its result is empty")
        meanings = tree_map_only(Tensor, self.meaning, operands)
        if converter:
            found = converter(self.model, *meanings)
        else:
            require(operands[0].dtype == operands[1].dtype, "it copies to another type")
            found = CONVERTERS["expand"](self.model, meanings[1])
        found = found if isinstance(found, list) else [found]
        if torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            return found
        require(results[0] not in set(tensors), "it changes or passes on a tensor under no_grad")
        return [combine(self.model, "detach({})", x) if isinstance(x, Value) else x for x in found]

    def changes_module(self, name: str, operands: list[Any], target: Any) -> bool:
        """Whether this is one of the changes to a buffer that the model makes by itself."""
        require(target is operands[0] and isinstance(target, Tensor), "`out` is not supported")
        buffer = self.kept.get(memory(target))
        if buffer is None:
            return False
        if name == "add_" and buffer.endswith("num_batches_tracked") and operands[1:] == [1, 1]:
            self.counters.append(buffer)
            self.bind(target, Unreadable(f"it reads {buffer}, which changes in each step"))
            return True
        source = self.meanings.get(operands[1]) if name == "copy_" else None
        known = isinstance(source, Updated) and source.statistic.name == buffer
        require(known, f"it changes {buffer}, as only a normalization may")
        return True

    def spread_change(self, changed: Tensor) -> None:
        """Tells the other views of a tensor that was changed in place."""
        value = self.meanings.get(changed)
        for view in self.views[memory(changed)] - {changed}:
            if isinstance(self.meanings.get(view), Stored):
                continue
            self.meanings[view] = Unreadable("its input was changed in place through a view")
            alike = len({(t.numel(), t.storage_offset(), t.requires_grad) for t in (view, changed)})
            dense = view.is_contiguous() and changed.is_contiguous()
            if isinstance(value, Value) and alike == 1 and dense:
                self.meanings[view] = reshape(self.model, value, tuple(view.shape))

    def decompose(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs PyTorch's own definition of the operator in simpler ones, if there is one."""
        composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        definition = op.decompose if composite else decomposition_table.get(op)
        if not definition or self.depth == DEEPEST_DECOMPOSITION:
            return None
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]

        def apply(*stand_ins: Tensor) -> Any:
            given = iter(stand_ins)
            new = tree_map(lambda x: next(given) if isinstance(x, Tensor) else x, (args, kwargs))
            return definition(*new[0], **new[1])

        try:
            graph = make_fx(apply, tracing_mode="fake")(*(t.detach() for t in tensors))
        except Exception:  # It depends on the values, so the caller reports the operator.
            return None
        self.depth += 1
        result = self.run(graph, tensors)
        self.depth -= 1
        return result

    def stand_in(self, tensor: Tensor) -> Value:
        """Lets the run go on after a problem, to find the others."""
        sizes, batch = tuple(tensor.shape), None
        if sizes and sizes[0] % self.model.samples == 0:
            step = sizes[0] // self.model.samples
            sizes, batch = (step, *sizes[1:]), Batch(0, step)
        return Value("unknown", sizes, name_axes(sizes, batch), batch)
