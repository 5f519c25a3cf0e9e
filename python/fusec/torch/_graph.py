"""Runs a graph of ATen operators, and writes the model's lines along the way."""

import itertools
import operator
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from fusec._builder.arithmetic import combine
from fusec._builder.model import Stored
from fusec._builder.values import (
    AcrossBatch,
    Batch,
    Unsupported,
    Value,
    changed,
    name_axes,
    require,
)
from fusec.torch._aliases import Aliases, View, memory
from fusec.torch._aten import integers
from fusec.torch._aten.layers import Updated
from fusec.torch._aten.registry import CONVERTERS, DEFINITIONS, key_in, name_of
from fusec.torch._counts import Counts, is_on_numbers
from fusec.torch._model import Model

# These read nothing of their operand but its shape.
SHAPED_LIKE = re.compile(
    r"new_(empty|zeros|ones|full|empty_strided)|(empty|zeros|ones|full)_like|_assert_tensor_metadata"
)
DEEPEST_DECOMPOSITION = 12
UNKNOWN = "there is no such operator"


@dataclass(frozen=True)
class Unreadable:
    reason: str
    cause: fx.Node | None = None  # If that is not the node that reads it.


class Unread(Unsupported):
    def __init__(self, meaning: Unreadable) -> None:
        super().__init__(meaning.reason)
        self.cause = meaning.cause


def source_line(trace: str) -> str:
    """The last line of a traceback that is the user's."""
    ours = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<"
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n(?!\s*File ") *(.*)', trace + "\n")
    found = [frame for frame in frames if not frame[0].startswith(ours)]
    return "{}:{}: `{}`".format(*found[-1]) if found else ""


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def readers_of(node: fx.Node) -> int:
    """All calls of one batch normalization count as one."""
    users = (user for user in node.users if "copy_" not in str(user.target))
    return len({(u.args[3] or u,) if "aten.batch_norm." in str(u.target) else u for u in users})


def nothing_like(empty: Tensor) -> Tensor:
    """The meaning of a tensor without elements, which only cat() takes."""
    return torch.empty(empty.shape, dtype=empty.dtype)


def in_schema_order(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def apply(op: Any, operands: Sequence[Any], function: Any = None) -> Any:
    """Calls the operator, or a function with its signature."""
    pairs = [*zip(op._schema.arguments, operands, strict=False)]
    named = {a.name: x for a, x in pairs if a.kwarg_only and x is not None}
    return (function or op)(*(x for a, x in pairs if not a.kwarg_only), **named)


def definition_of(op: Any) -> Any:
    """A function of the operands that computes it in simpler operators, and changes none."""
    if key := key_in(DEFINITIONS, op):
        return DEFINITIONS[key]
    if op._schema.is_mutable and op._schema.name.endswith("_"):
        name = name_of(op).replace("__i", "__")
        op = getattr(getattr(torch.ops.aten, name, None), op._overloadname, None)
    if op is None or op._schema.is_mutable:
        return None
    is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    function = op.decompose if is_composite else decomposition_table.get(op)
    return function and (lambda *operands: apply(op, operands, function))


class Writer:
    """A tensor that depends on no input and no weight has no meaning here: it is a constant."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.meanings: dict[Tensor, Any] = {}
        self.aliases, self.counts = Aliases(), Counts(model)
        self.kept: dict[int, str] = {}  # The names of what outlives the call, by its memory.
        self.counters: list[str] = []  # Each num_batches_tracked that counts.
        self.problems: list[str] = []
        self.node: fx.Node | None = None  # Of the outermost graph.
        self.depth = 0

    def bind(self, tensor: Tensor, meaning: Any) -> None:
        self.aliases.add(tensor)
        if meaning is not None:
            self.meanings[tensor] = meaning

    def meaning(self, tensor: Tensor) -> Any:
        found = self.meanings.get(tensor)
        if isinstance(found, View):  # Its memory has changed since.
            again = self.inner(found.op, found.operands)
            found = self.meanings[tensor] = self.meaning(tensors_in(again)[found.k])
        if isinstance(found, Unreadable):
            raise Unread(found)
        return self.constant(tensor) if found is None else found

    def operand(self, tensor: Tensor) -> Tensor:
        """What the graph is given for a tensor."""
        return tensor

    def constant(self, tensor: Tensor) -> Tensor:
        return tensor

    def execute(self, op: Any, operands: list[Any]) -> Any:
        return apply(op, operands)

    def fold(self, op: Any, operands: list[Any]) -> Any:
        result = apply(op, operands)
        return result.zero_() if "empty" in name_of(op) else result

    def report(self, reason: Unsupported) -> None:
        self.problems.append(f"{self.model.place}: {reason}")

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
            elif is_on_numbers(node):
                results[node] = node.target(*args)
                if isinstance(args[0], Tensor):
                    self.counts.note_size(node, self.meanings.get(args[0]), args[1])
                else:
                    self.counts.note_arithmetic(node, args)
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
                require(hasattr(node.target, "_schema"), f"{self.model.place}: {UNKNOWN}")
                reads_all = any(user.args[1:] != (0,) and user.users for user in node.users)
                operands = in_schema_order(node.target, args, kwargs)
                for k, count in self.counts.factors(node).items():
                    operands[k] = torch.tensor(operands[k])
                    self.bind(operands[k], count)
                results[node] = self.call(node.target, operands, reads_all)

    def locate(self, node: fx.Node) -> None:
        path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
        path, name = path.removeprefix("net").removeprefix("."), str(node.target).split(".")[-2:][0]
        is_layer = path and kind.startswith("torch.nn.")
        stack = node.meta.get("nn_module_stack", {}).items()
        self.model.calls = tuple((key, re.sub(r"^net\b\.?", "", at)) for key, (at, _) in stack)
        self.model.hint = path if is_layer else name.strip("_")
        subject = f"{name} in {path} ({kind.rpartition('.')[2]})" if path else name
        source = source_line(node.meta.get("stack_trace") or "")
        self.node, self.model.place = node, f"{subject} at {source}" if source else subject

    def inner(self, op: Any, operands: Sequence[Any]) -> Any:
        """A call that is part of another, which answers for its problems."""
        outer = self.model.op, self.model.operands, self.model.result
        self.depth += 1
        try:
            return self.call(op, in_schema_order(op, operands, {}))
        finally:
            self.depth -= 1
            self.model.op, self.model.operands, self.model.result = outer

    def call(self, op: Any, operands: list[Any], reads_all: bool = True) -> Any:
        tensors, is_random = tensors_in(operands), torch.Tag.nondeterministic_seeded in op.tags
        written = [
            operand
            for operand, argument in zip(operands, op._schema.arguments, strict=True)
            if argument.alias_info and argument.alias_info.is_write and operand is not None
        ]
        targets = [*map(memory, tensors_in(written))]
        varies = any(x in self.meanings for x in tensors) or any(m in self.kept for m in targets)
        if SHAPED_LIKE.fullmatch(name_of(op)) or not (varies or is_random):
            result = self.fold(op, operands)
            self.note_views(op, operands, tensors_in(result))
            return result
        for target in {*targets} - self.kept.keys():  # A constant is about to lose its values.
            for x in self.aliases.tensors[target] - self.meanings.keys():
                self.meanings[x] = self.constant(x).clone()
        result = self.execute(op, operands)
        results = tensors_in(result)
        if not written and tensors and result is tensors[0]:
            return result
        if not written and results and not any(map(Tensor.numel, results)):
            self.meanings |= {y: nothing_like(y) for y in results}
            return result
        try:
            if not (written and self.changes_module(op, operands, written)):
                self.write(op, operands, result, reads_all)
                if written:
                    self.spread_change(op, results[0])
        except Unsupported as reason:
            if self.depth:
                raise
            self.report(reason)
            for tensor in results:
                if not isinstance(self.meanings.get(tensor), Stored):
                    self.bind(tensor, self.stand_in(tensor))
        if not written:
            self.note_views(op, operands, results)
        return result

    def note_views(self, op: Any, operands: list[Any], results: list[Tensor]) -> None:
        for k, tensor in enumerate(results):
            parent = operands[0] if operands and isinstance(operands[0], Tensor) else tensor
            is_view = tensor is not parent and memory(tensor) == memory(parent)
            # One that has lost its gradient cannot be written back by an operator that has one.
            is_plain = is_view and tensor.requires_grad == parent.requires_grad
            is_plain = is_plain and tensor.dtype == parent.dtype and name_of(op) != "detach"
            self.aliases.add(tensor, View(op, operands, k) if is_plain else None)

    def write(self, op: Any, operands: list[Any], result: Any, reads_all: bool) -> None:
        """Gives the results their meanings."""
        model, tensors, results = self.model, tensors_in(operands), tensors_in(result)
        for tensor in results:
            is_plain = tensor.dtype == torch.float32 or integers.is_whole(tensor)
            require(is_plain, f"it computes in {tensor.dtype}")
            require(tensor.layout == torch.strided, "its result is sparse")
        checks, lines = len(model.checks), len(model.lines)
        found = self.convert(op, operands, result, reads_all)
        if found is NotImplemented:
            found = self.decompose(op, operands, results)
        if not model.is_fixed and not self.depth and model.checks[checks:]:
            require(results, "a run cannot check it")
            for valid, _ in model.checks[checks:]:  # A loss that is not finite stops the run.
                found[0] = replace(
                    combine(model, "{} / {}", found[0], valid), bounds=found[0].bounds
                )
        made = {*itertools.islice(reversed(model.lines), len(model.lines) - lines)}
        has_gradient = any(tensor.requires_grad for tensor in tensors)
        for tensor, meaning in zip(results, found, strict=True):
            if has_gradient and not (torch.is_grad_enabled() and tensor.requires_grad):
                is_cut_off = tensor is tensors[0] and tensor.requires_grad
                require(not is_cut_off, "it changes a tensor that has a gradient under no_grad")
                if isinstance(meaning, Value) and tensor.is_floating_point():
                    meaning = combine(model, "detach({})", meaning)
            if isinstance(meaning, Value) and "c" in meaning.axes and meaning.name in made:
                model.lines[meaning.name].channels = meaning.axes.index("c")
            lost = Unreadable("fusec gives only its first result", self.node)
            self.bind(tensor, (meaning or lost) if tensor.numel() else nothing_like(tensor))

    def bounded(self, tensor: Tensor, meaning: Tensor | Stored) -> Value:
        bounds = integers.bounds_of(tensor, meaning) if integers.is_whole(tensor) else None
        return replace(self.model.value(meaning), bounds=bounds)

    def per_sample(self, operand: Value | Tensor) -> Value | Tensor:
        """With the batch, if it is repeated as often as there are samples, as learned queries are.
        Where that is by chance, the traces of two batch sizes differ."""
        samples = self.model.samples
        if isinstance(operand, Value):
            sizes = () if operand.batch else operand.sizes
            dims = [d for d, n in enumerate(sizes) if n == samples and not operand.axes[d]]
        else:
            dims = [d for d, n in enumerate(operand.shape) if n == samples]
            dims = [d for d in dims if (operand == operand.narrow(d, 0, 1)).all()]
        if not dims:
            return operand
        x = operand if isinstance(operand, Value) else self.bounded(operand, operand)
        found = self.model.formula(changed(x.sizes, dims[0], 1), Batch(dims[0]), x.at, x.axes)
        return replace(found, bounds=x.bounds)

    def by_period(self, constant: Tensor) -> Value | Tensor:
        """With the batch, if it has the same rows for each sample, as the masks of windows do."""
        samples = self.model.samples
        if samples == 1 or constant.ndim < 2 or len(constant) % samples or not constant.numel():
            return constant
        each = constant.unflatten(0, (samples, -1))
        if not (each == each[0]).all() or (constant == constant[0]).all():
            return constant
        x = self.bounded(each[0], each[0])
        return replace(
            self.model.formula(x.sizes, Batch(0, len(each[0])), x.at, x.axes), bounds=x.bounds
        )

    def convert(self, op: Any, operands: list[Any], result: Any, reads_all: bool) -> Any:
        if not (key := key_in(CONVERTERS, op)):
            return NotImplemented
        model, results = self.model, tensors_in(result)
        meanings = tree_map_only(Tensor, self.meaning, operands)
        if model.spreads or model.is_fixed:
            meanings = tree_map_only(Tensor, self.by_period, meanings)
        if model.spreads:
            meanings = tree_map_only((Value, Tensor), self.per_sample, meanings)

        model.op, model.operands, model.result = op, operands, result
        model.reads_all_results = reads_all

        def attempt(given: list[Any]) -> Any:
            if (found := CONVERTERS[key](model, *given)) is NotImplemented:
                return found
            found = found if isinstance(found, list) else [found]
            for tensor, x in zip(results, found, strict=True):
                is_shaped = not isinstance(x, Value) or model.shape(x) == tensor.shape
                require(is_shaped, "it mixes the samples of a batch", AcrossBatch)
            return found

        def with_any_batch(given: list[Any]) -> Any:
            try:
                return attempt(given)
            except AcrossBatch:
                if not model.is_fixed:
                    raise
                return attempt(tree_map_only(Value, model.without_batch, given))

        if (found := with_any_batch(meanings)) is NotImplemented:
            return found
        whole = model.is_fixed and integers.in_int64(model, op, operands, meanings)
        exact = with_any_batch(whole) if whole else [None] * len(found)
        for k, tensor in enumerate(results):
            if isinstance(found[k], Value) and integers.is_whole(tensor):
                try:
                    bounds = integers.of_result(op, operands, meanings, tensor, k)
                except Unsupported:
                    if not exact[k]:
                        raise
                    found[k] = combine(model, "to_float({})", exact[k])
                    bounds = integers.of_int64(op, operands, tensor)
                is_large = integers.magnitude(bounds) > integers.EXACT
                found[k] = replace(found[k], bounds=bounds, exact=exact[k] if is_large else None)
        return found

    def decompose(self, op: Any, operands: list[Any], results: list[Tensor]) -> list[Any]:
        definition, tensors = definition_of(op), tensors_in(operands)
        name = name_of(op).removeprefix("prims::")
        is_part = self.node and name not in str(self.node.target)
        unknown = f"{UNKNOWN} as {name}, which it needs" if is_part else UNKNOWN
        require(definition and self.depth < DEEPEST_DECOMPOSITION, unknown)

        def define(*stand_ins: Tensor) -> Any:
            given = iter(stand_ins)
            found = definition(*tree_map_only(Tensor, lambda _: next(given), operands))
            require(found is not NotImplemented, unknown)
            return tensors_in(found)

        try:
            graph = make_fx(define, tracing_mode="fake")(*(t.detach() for t in tensors))
        except Exception as error:  # It depends on the values, or not all arguments are supported.
            raise Unsupported(f"{unknown}, for these arguments") from error
        made = tensors_in([node.meta.get("val") for node in graph.graph.nodes])
        sizes = [max(map(Tensor.numel, each), default=0) for each in (made, tensors + results)]
        self.model.search(sizes[0] - sizes[1] if sizes[0] > 4 * sizes[1] else 0)
        self.depth += 1
        try:
            parts = self.run(graph, tensors)
        finally:
            self.depth -= 1
        require(results and len(parts) == len(results), unknown)
        found = []
        for part, tensor in zip(parts, results, strict=True):
            is_alike = (part.shape, part.dtype) == (tensor.shape, tensor.dtype)
            require(is_alike or tensor is not results[0], f"it has no definition in {tensor.dtype}")
            meaning = self.meaning(part) if is_alike and part.numel() else None
            if isinstance(meaning, Tensor | Stored):
                meaning = self.bounded(part, meaning)
            found.append(meaning)
        return found

    def changes_module(self, op: Any, operands: list[Any], written: list[Any]) -> bool:
        """Whether this is one of the changes to a buffer that the model makes by itself."""
        target, *others = written
        is_first = target is operands[0] and isinstance(target, Tensor) and not others
        require(is_first, "it writes to an argument other than its first")
        name, buffer = name_of(op), self.kept.get(memory(target))
        if buffer is None:
            return False
        if name == "add" and buffer.endswith("num_batches_tracked") and operands[1:] == [1, 1]:
            self.counters.append(buffer)
            self.bind(target, Unreadable(f"it reads {buffer}, which changes in each step"))
            return True
        source = self.meanings.get(operands[1]) if name == "copy" else None
        known = isinstance(source, Updated) and source.statistic.name == buffer
        require(known, f"it changes {buffer} in place, as only a normalization may")
        return True

    def spread_change(self, op: Any, changed: Tensor) -> None:
        if torch.Tag.inplace_view in op.tags:
            return self.aliases.forget_views(changed)

        def rewrite(parent: Tensor, inverse: Any, *operands: Any) -> None:
            self.meanings[parent] = self.meaning(self.inner(inverse, operands))

        lost = Unreadable("it reads what was changed in place through a view", self.node)
        for other, view in self.aliases.spread(changed, rewrite).items():
            self.meanings[other] = view or lost

    def stand_in(self, tensor: Tensor) -> Value:
        """Lets the run go on after a problem, to find the others."""
        sizes, batch = tuple(tensor.shape), None
        if sizes and sizes[0] and sizes[0] % self.model.samples == 0:
            step = sizes[0] // self.model.samples
            sizes, batch = (step, *sizes[1:]), Batch(0, step)
        return Value("unknown", sizes, name_axes(sizes, batch), batch)
