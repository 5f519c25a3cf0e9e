"""From a graph that torch.compile hands over, at one shape of each input, to lines of a model."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from fusec.torch._convert import group_statement, operators_definitions
from fusec.torch._graph import Writer, memory, source_line
from fusec.torch._model import SPARE_AXES, Batch, Line, Model, Stored, Unsupported, Value, require
from fusec.torch._trace import blaming

# How Dynamo spells the path to a module's tensor in the name of an input.
PATH_SEPARATOR = re.compile("_(?:modules|parameters|buffers)_")
AUTOGRAD_METHODS = "backward", "register_hook", "requires_grad_", "retain_grad"

Argument = tuple[str, list[tuple[str, int]], bool]  # As _core.FunctionGraph takes it.


@dataclass
class Capture:
    """Positions are those among the graph's inputs or outputs."""

    text: str
    arguments: list[Argument]
    inputs: dict[str, int]  # The arguments, parameters and statistics, by their names in the text.
    counters: list[int]  # Each num_batches_tracked that counts.
    results: dict[int, str]  # The line of each output that is a tensor.
    outputs: list[Any]  # A tensor has no data, but PyTorch's type, strides and requires_grad.
    device: torch.device
    convolves: bool


class WithoutAutocast(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_autocast = target in (_enter_autocast, _exit_autocast)
        return None if is_autocast else super().call_function(target, args, kwargs)


def refuse_autograd_calls(graph: fx.Graph) -> None:
    """A graph of ATen operators would not show these."""
    for node in graph.nodes:
        is_method = node.op == "call_method" and node.target in AUTOGRAD_METHODS
        if is_method or isinstance(node.target, torch._ops.HigherOrderOperator):
            source = source_line(node.meta.get("stack_trace") or "")
            raise Unsupported(f"{node.target}{f' at {source}' * bool(source)}: it is not supported")


def differentiated(results: Iterable[Tensor]) -> set[Tensor]:
    """The leaves that get a gradient."""
    pending, seen, leaves = [result.grad_fn for result in results], set(), set()
    while pending:
        if (step := pending.pop()) is None or step in seen:
            continue
        seen.add(step)
        is_own = isinstance(step, BackwardCFunction) and "fusec_forward" not in step.name()
        require(not is_own, f"{step.name()} is not the derivative of operators that fusec knows")
        leaves.update([step.variable] if hasattr(step, "variable") else [])
        pending += [before for before, _ in step.next_functions]
    return leaves


def stand_in(tensor: Tensor, is_sample: bool, differentiates: bool) -> Tensor:
    halved = is_sample and tensor.dtype in (torch.float16, torch.bfloat16)
    copy = tensor.detach().to(torch.float32 if halved else tensor.dtype, copy=True)
    needs_gradient = differentiates and tensor.requires_grad
    is_parameter = needs_gradient or isinstance(tensor, nn.Parameter)
    return nn.Parameter(copy, needs_gradient) if is_parameter else copy


def find_samples(names: Sequence[str], tensors: dict[int, Tensor]) -> list[int]:
    """The inputs that are no part of a module, and are as long as the largest of those."""
    free = {
        k: x
        for k, x in tensors.items()
        if x.ndim and not isinstance(x, nn.Parameter) and not re.search(r"\.|^l_self_", names[k])
    }
    require(free, "it has no input with a batch")
    largest = max(free.values(), key=lambda x: (x.ndim, x.numel()))
    return [k for k, x in free.items() if len(x) == len(largest)]


def trace_operators(
    module: fx.GraphModule, inputs: Sequence[Any], stand_ins: dict[int, Tensor]
) -> tuple[fx.GraphModule, list[Any]]:
    """The graph of ATen operators from the stand-ins to the tensors among the outputs, and what
    PyTorch gives for all outputs."""
    outputs: list[Any] = []

    def run(*tensors: Tensor) -> list[Tensor]:
        given = dict(enumerate(inputs)) | dict(zip(stand_ins, tensors, strict=True))
        outputs.extend(WithoutAutocast(module).run(*given.values()))
        return [output for output in outputs if isinstance(output, Tensor)]

    mode = torch.is_grad_enabled()
    with blaming("it cannot be traced"), fx.traceback.preserve_node_meta():
        traced = make_fx(run, pre_dispatch=True)(*stand_ins.values())
    require(torch.is_grad_enabled() == mode, "it turns gradients on or off for the code after it")
    for node in traced.graph.nodes:
        node.meta.pop("nn_module_stack", None)
        is_literal = node.op != "get_attr" or all("lift_fresh" in str(u.target) for u in node.users)
        require(is_literal, "it makes a tensor in a way that PyTorch does not record")
    return traced, outputs


def in_row_major_order(model: Model, x: Value) -> Value:
    if x.batch == Batch(0) and x.rank <= 4:
        return model.as_samples(x)
    if not x.batch and not any(x.axes) and all(size == 1 for size in x.sizes):
        return x
    require(not x.batch or x.batch.dim == 0, "the batch must be the first dimension of an output")
    axes = tuple(SPARE_AXES[d] if size > 1 else None for d, size in enumerate(x.sizes))
    return model.formula(x.sizes, x.batch, x.at, axes)


def bind_inputs(
    writer: Writer, graph: fx.Graph, names: Sequence[str], given: dict[int, Tensor], samples: Any
) -> dict[int, Value]:
    """Tells the writer what each input means, and returns the values of the samples."""
    values: dict[int, Value] = {}
    for node, (k, x) in zip(graph.find_nodes(op="placeholder"), given.items(), strict=True):
        writer.kept[memory(x)] = names[k]
        exact = x.dtype == torch.float32 or not (x.is_floating_point() or x.is_complex())
        require(exact, f"{names[k]} is {x.dtype}, but fusec's kernels take float32")
        if k in samples:
            require(x.ndim <= 4, f"{names[k]} has {x.ndim} dimensions, and 4 are the most")
            axes = (None, *("", "c", "cw", "chw")[x.ndim - 1])
            name = writer.model.add(Line(""), names[k])
            writer.bind(x, values.setdefault(k, Value(name, (1, *x.shape[1:]), axes, Batch(0))))
        else:
            readers = sum("copy_" not in str(user.target) for user in node.users)
            writer.meanings[x] = Stored(names[k], x, readers)
    return values


def write_lines(
    module: fx.GraphModule, inputs: Sequence[Any], tensors: dict[int, Tensor]
) -> Capture:
    placeholders = module.graph.find_nodes(op="placeholder")
    names = [
        PATH_SEPARATOR.sub(".", node.name.removesuffix("_")).replace("l_self.", ".", 1)
        for node in placeholders
    ]
    samples, names = find_samples(names, tensors), [name.removeprefix(".") for name in names]
    examples: list[Any] = [
        getattr(node, "meta", {}).get("example_value")
        for node in module.graph.find_nodes(op="output")[0].args[0]
    ]
    differentiates = any(getattr(example, "requires_grad", False) for example in examples)
    leaves = {k: stand_in(x, k in samples, differentiates) for k, x in tensors.items()}
    with torch.enable_grad():  # A leaf could not be changed in place.
        given = leaves | {k: leaves[k].clone() for k in samples}
    traced, outputs = trace_operators(module, inputs, given)
    positions = [k for k, output in enumerate(outputs) if isinstance(output, Tensor)]
    places = [memory(x) for x in [*given.values(), *(outputs[k] for k in positions)]]
    require(positions, "it returns no tensor")
    require(len(set(places)) == len(places), "an output is a view of an input or another output")
    trained = differentiated(outputs[k] for k in positions)
    for k in positions:
        like = torch.empty_like(outputs[k], dtype=examples[k].dtype, device="meta")
        outputs[k] = like.requires_grad_(outputs[k].requires_grad)

    model = Model(len(tensors[samples[0]]), True, names)
    calls = traced.graph.find_nodes(op="call_function", target=torch.ops.fusec.forward.default)
    imported = operators_definitions(node.args[0] for node in calls)
    model.definitions = dict(imported)
    writer = Writer(model)
    values = bind_inputs(writer, traced.graph, names, given, samples)
    with blaming("its graph cannot be run"):
        ends = writer.run(traced, list(given.values()))
    require(not writer.problems, "\n  ".join(dict.fromkeys(writer.problems)))
    model.hint, results = "result", {}
    for k, end in zip(positions, ends, strict=True):
        require(isinstance(writer.meaning(end), Value), "an output depends on no input")
        results[k] = in_row_major_order(model, writer.meaning(end)).name

    lines = model.needed(results.values())
    stored = {
        f"{name}.{key}": names.index(own)
        for name, line in lines.items()
        for key, own in line.tensors.items()
    }
    frozen = [
        name
        for name, k in stored.items()
        if names[k] in model.frozen
        or (isinstance(given[k], nn.Parameter) and given[k] not in trained)
    ]
    body = "".join(f"{n}{line.indices} = {line.text}\n" for n, line in lines.items() if line.text)
    body += group_statement(frozen, "frozen=true") * bool(frozen)
    values = {k: x for k, x in values.items() if x.name in lines}
    return Capture(
        "\n\n".join([*model.definitions_for(lines, imported), body]),
        [
            (
                x.name,
                list(zip(["n", *filter(None, x.axes)], given[k].shape, strict=True)),
                leaves[k] in trained,
            )
            for k, x in values.items()
        ],
        {x.name: k for k, x in values.items()} | stored,
        [names.index(name) for name in writer.counters],
        results,
        outputs,
        given[samples[0]].device,
        any("conv" in str(node.target) for node in traced.graph.nodes if node.op != "placeholder"),
    )


def capture(module: fx.GraphModule, inputs: Sequence[Any], numbers: Sequence[int]) -> Capture:
    """Runs the graph on copies of the inputs. Those at the positions `numbers` are constants."""
    refuse_autograd_calls(module.graph)
    tensors = {k: x for k, x in enumerate(inputs) if isinstance(x, Tensor) and k not in numbers}
    devices = {x.device for x in tensors.values()}
    require(len(devices) == 1, f"its inputs are on {len(devices)} devices")
    (device,), mode = devices, torch.is_grad_enabled()
    require(device.type in ("cpu", "cuda"), f"fusec's kernels run on cpu and cuda, not {device}")
    for x in tensors.values():
        is_plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
        require(is_plain and x.numel(), "an input is empty, sparse or of a subclass of Tensor")
    with (
        torch.random.fork_rng(devices=[device] * (device.type == "cuda")),
        torch.inference_mode(False),
        torch.set_grad_enabled(mode),
        torch.autocast(device.type, enabled=False),
        sdpa_kernel(SDPBackend.MATH),
    ):
        return write_lines(module, inputs, tensors)
