"""Cuts a graph of torch.compile into the parts that fusec runs and those that it leaves.

The parts keep the order of the graph, so random numbers and changes in place keep theirs.
"""

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.split_module import split_module

from fusec.torch._aliases import memory
from fusec.torch._graph import source_line, tensors_in

# A graph of ATen operators would not show these.
AUTOGRAD_METHODS = "backward", "register_hook", "requires_grad_", "retain_grad"
CHECKPOINT = "tag_activation_checkpoint"
PRODUCT = re.compile("conv|linear|matmul|mm$|einsum|attention")
IN_PLACE = re.compile(r"[a-z]\w*_|i(add|sub|mul|truediv)|setitem")
COPIES = "clone", "contiguous"


class Cut(Exception):
    """`left` has the reason for each node that PyTorch must run, or "" if that loses nothing. A new
    part starts at each of `starts`."""

    def __init__(self, left: Mapping[Any, str], starts: Collection[fx.Node] = ()) -> None:
        super().__init__()
        self.left, self.starts = dict(left), starts


def example(node: Any) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op.startswith("call_")]


def callee(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def place_of(node: fx.Node) -> str:
    source = source_line(node.meta.get("stack_trace") or "")
    return callee(node) + f" at {source}" * bool(source)


def is_product(node: fx.Node) -> bool:
    return bool(PRODUCT.search(callee(node)) and tensors_in(example(node)))


def is_item(node: fx.Node) -> bool:
    """Whether it takes a result from the tuple of an operator that has several."""
    return node.target is operator.getitem and isinstance(example(node.args[0]), tuple | list)


def is_new(node: fx.Node) -> bool:
    """Whether it gives a tensor in memory of its own."""
    read = tensors_in([*map(example, node.all_input_nodes)])
    old = {memory(x) for x in read if x.layout == torch.strided}
    return any(y.layout != torch.strided or memory(y) not in old for y in tensors_in(example(node)))


def computing(graph: fx.Graph) -> list[fx.Node]:
    """The calls that write a tensor, other than as a copy."""
    writing = (node for node in calls(graph) if is_new(node) or IN_PLACE.fullmatch(callee(node)))
    return [node for node in writing if callee(node) not in COPIES]


def opaque(graph: fx.Graph) -> dict[fx.Node, str]:
    """The calls that do more than their operators."""
    return {
        node: "" if callee(node) == CHECKPOINT else f"{place_of(node)}: it is not supported"
        for node in calls(graph)
        if isinstance(node.target, torch._ops.HigherOrderOperator)
        or (node.op == "call_method" and node.target in AUTOGRAD_METHODS)
    }


def returned_views(graph: fx.Graph) -> dict[fx.Node, str]:
    """The calls that make an output share its memory with an input or another output. Kernels
    write each output to memory of its own, so PyTorch takes these views."""
    sharing: dict[int, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(x := example(node), Tensor) and x.layout == torch.strided:
            sharing[memory(x)].append(node)
    returned, found = {*graph.output_node().all_input_nodes}, []
    for first, *others in sharing.values():
        count = len(returned.intersection([first, *others]))
        if first.op == "placeholder" or is_item(first) and count > 1:
            found += [first, *others] * bool(count)
        elif count > 1:
            # What only changes the tensor in place, up to its first return, is no view.
            before = first
            while example(others[0]) is example(first) and before not in returned:
                before = others.pop(0)
            found += others
    return {node: "" for node in found if node.op != "placeholder"}


def elements(node: fx.Node) -> int:
    counts: list[Any] = [x.numel() for x in tensors_in(example(node))]
    return sum(count if isinstance(count, int) else count.node.hint or 0 for count in counts)


def narrowest(graph: fx.Graph, spans: Iterable[tuple[fx.Node, fx.Node]]) -> set[fx.Node]:
    """Between the two of each pair, the node before which the least is alive."""
    nodes = [*graph.nodes]
    order, growth = {node: k for k, node in enumerate(nodes)}, [0] * (len(nodes) + 1)
    for node in calls(graph):
        growth[order[node] + 1] += elements(node)
        growth[max(map(order.__getitem__, [node, *node.users])) + 1] -= elements(node)
    alive, found = [*itertools.accumulate(growth)], set()
    for after, last in spans:
        between = nodes[order[after] + 1 : order[last]]
        # A part cannot change its input in place.
        candidates = [node for node in between if node.op.startswith("call_") and is_new(node)]
        found.add(min([*candidates, last], key=lambda node: alive[order[node]]))
    return found


def assign(graph: fx.Graph, cut: Cut) -> list[tuple[list[fx.Node], bool]]:
    """The nodes of each part, and whether it is left to PyTorch."""
    left = {node.args[0] if is_item(node) else node for node in cut.left}
    parts = in_runs(graph, left, cut.starts)
    if any(cut.left.values()):
        # Inductor fuses a part without a product as well as fusec does, and that saves two cuts.
        for nodes, _ in parts:
            if not any(is_product(node) or "fusec" in str(node.target) for node in nodes):
                left.update(nodes)
        parts = in_runs(graph, left, cut.starts)
    return parts


def in_runs(
    graph: fx.Graph, left: Collection[fx.Node], starts: Collection[fx.Node]
) -> list[tuple[list[fx.Node], bool]]:
    parts: list[tuple[list[fx.Node], bool]] = []

    def joins_last(node: fx.Node) -> bool:
        nodes, is_left = parts[-1]
        has_tensor = tensors_in(example(node)) or node.target is operator.setitem
        if is_item(node) or not (node in left or has_tensor):  # Either side can run it.
            return True
        stands_alone = node in starts or CHECKPOINT in (callee(node), callee(nodes[0]))
        return is_left == (node in left) and not stands_alone

    for node in calls(graph):
        if parts and joins_last(node):
            parts[-1][0].append(node)
        else:
            parts.append(([node], node in left))
    return parts


def split(module: fx.GraphModule, parts: list[list[fx.Node]]) -> fx.GraphModule:
    """A module that calls submod_0, submod_1 and so on. Each of those returns a tuple."""
    numbers = {node: k for k, nodes in enumerate(parts) for node in nodes}
    whole = split_module(
        module, module, numbers.__getitem__, keep_original_order=True, keep_original_node_name=True
    )
    for call in whole.graph.find_nodes(op="call_module"):
        part = whole.get_submodule(call.target)
        output = part.graph.output_node()
        if isinstance(output.args[0], fx.Node):
            output.args = ((output.args[0],),)
            part.recompile()
            with whole.graph.inserting_after(call):
                item = whole.graph.call_function(operator.getitem, (call, 0))
            call.replace_all_uses_with(item, lambda user, item=item: user is not item)
    whole.recompile()
    return whole
