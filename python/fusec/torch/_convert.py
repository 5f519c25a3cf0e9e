"""From an nn.Module to the text of a model, by torch.fx, and the weights both ways."""

import copy
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fx, nn

from fusec import _core
from fusec._arrays import to_floats
from fusec.torch._layers import Call, Unsupported, Value, changes_in_place, convert_call
from fusec.torch._operator import Operator


class ConversionError(_core.Error):
    """A module or an optimizer has no equivalent. `problems` names every part at fault."""

    def __init__(self, subject: str, problems: Sequence[str] = ()) -> None:
        self.problems = list(problems)
        super().__init__("\n  ".join([subject, *problems]))


class Proxy(fx.Proxy):
    """torch.fx would record `a += b` as a new tensor, which other names for `a` do not see."""

    def in_place(self, function: Any, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    __iadd__ = partialmethod(in_place, operator.iadd)
    __isub__ = partialmethod(in_place, operator.isub)
    __imul__ = partialmethod(in_place, operator.imul)
    __itruediv__ = partialmethod(in_place, operator.itruediv)


class Tracer(fx.Tracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, Operator) or super().is_leaf_module(m, module_qualified_name)


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


class Writer(fx.Interpreter):
    """Runs a traced module on zeros, for the shapes, and writes a line for each tensor."""

    def __init__(self, module: nn.Module, graph: fx.Graph, source: str) -> None:
        super().__init__(module, garbage_collect_values=False, graph=graph)
        self.extra_traceback = False
        self.source = source
        self.values: dict[fx.Node, Value] = {}
        self.lines: list[str] = []
        self.definitions: dict[str, None] = {}  # A set that keeps its order.
        self.layers: dict[str, str] = {}  # The line of each submodule that has weights.
        self.problems: list[str] = []

    def run_node(self, n: fx.Node) -> Any:
        try:
            result = super().run_node(n)
        except Exception as error:
            problem = f"{self.describe(n)} fails on float32 images of this shape: {error}"
            raise ConversionError("cannot convert the module:", [*self.problems, problem]) from None
        try:
            self.write(n, result)
        except Unsupported as reason:
            self.problems.append(f"{self.describe(n)}: {reason}")
        if isinstance(result, Tensor) and n not in self.values:
            self.values[n] = Value(n.name, result.shape)
        return result

    def describe(self, node: fx.Node) -> str:
        if node.op == "call_module":
            return f"{node.target} ({type(self.fetch_attr(str(node.target))).__name__})"
        inside = list(node.meta.get("nn_module_stack", {}))
        name = getattr(node.target, "__name__", node.target)
        return f"{name} in {inside[-1] + '.' if inside else ''}forward"

    def write(self, node: fx.Node, result: Any) -> None:
        if node.op == "placeholder":
            if isinstance(result, Tensor):
                self.add_line(node, self.source, Value("", result.shape))
        elif node.op == "get_attr":
            raise Unsupported("a tensor is read outside of a layer")
        elif node.op == "output":
            self.write_output(node)
        elif isinstance(result, Tensor):
            self.write_call(node, result)
        elif not isinstance(result, int | torch.Size) and not self.is_arithmetic_on_sizes(node):
            raise Unsupported("there is no such operator")

    def is_arithmetic_on_sizes(self, node: fx.Node) -> bool:
        return not any(operand in self.values for operand in node.all_input_nodes)

    def write_call(self, node: fx.Node, result: Tensor) -> None:
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs), lambda operand: self.values.get(operand, self.env[operand])
        )
        target = self.fetch_attr(str(node.target)) if node.op == "call_module" else node.target
        call = Call(
            target, args, dict(kwargs), result.shape, self.module.training, self.definitions
        )
        for operand in node.all_input_nodes:
            if operand in self.values and self.values[operand].problem:
                raise Unsupported(self.values[operand].problem)
        text, value = convert_call(call)
        self.add_line(node, text, value)
        if isinstance(target, nn.Module) and stored_tensors(target):
            if node.target in self.layers:
                raise Unsupported("a layer with weights is called more than once")
            self.layers[str(node.target)] = self.values[node].name
        if changes_in_place(call) and isinstance(args[0], Value):
            self.overwrite(args[0], self.values[node])

    def add_line(self, node: fx.Node, text: str, value: Value) -> None:
        """Without text, the node is another name for a value."""
        if text:
            name = node.name + "_" if node.name in ("image", "true", "false") else node.name
            value.name = "image" if node.op == "placeholder" else name
            self.lines.append(f"{value.name} = {text}")
        self.values[node] = value

    def overwrite(self, old: Value, new: Value) -> None:
        """After an operation in place, every name for the old tensor means the new one."""
        for node, value in self.values.items():
            if value.name == old.name and value.shape == old.shape:
                self.values[node] = new
            elif (value.view_of or value.name) == (old.view_of or old.name):
                value.problem = "its input was changed in place through a view"

    def write_output(self, node: fx.Node) -> None:
        result = node.args[0]
        value = self.values.get(result) if isinstance(result, fx.Node) else None
        if not value or len(value.shape) != 2:
            raise Unsupported("the result must be one tensor of scores, [n, classes]")
        self.lines.append(f"output softmax({value.name})")


def write_model(module: nn.Module, shape: Sequence[int], source: str, training: bool) -> Writer:
    """`module` is a copy on the CPU that may be changed."""
    subject = f"cannot convert {type(module).__name__}:"
    try:
        graph = Tracer().trace(module.train(training))
    except Exception as error:
        raise ConversionError(subject, [f"torch.fx cannot trace it: {error}"]) from error
    needed = [node.name for node in graph.nodes if node.op == "placeholder" and not node.args]
    if len(needed) != 1:
        raise ConversionError(subject, [f"forward must take one tensor, not {needed}"])
    writer = Writer(module, graph, source)
    # The two modes run at different batch sizes, so that a use of either shows as a difference.
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        writer.run(torch.zeros(2 if training else 3, *shape))
    return writer


def hidden_problems(module: nn.Module) -> list[str]:
    """What would change the training, but does not show in a trace."""
    problems = []
    for name, part in module.named_modules():
        hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
        if any(getattr(part, kind) for kind in hooks):
            problems.append(f"{name or 'the module'} has hooks, which would not run")
        has_modes = isinstance(part, nn.Dropout) or any(True for _ in part.buffers(recurse=False))
        if module.training and not part.training and has_modes:
            problems.append(f"{name} is in evaluation mode, but every layer is trained")
    first_names: dict[Tensor, str] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if first_names.setdefault(parameter, name) != name:
            problems.append(f"{name} is shared with {first_names[parameter]}")
        if not parameter.requires_grad:
            problems.append(f"{name} is frozen, but every parameter is trained")
        if parameter._backward_hooks:
            problems.append(f"{name} has hooks, which would not run")
        if nn.parameter.is_lazy(parameter):
            problems.append(f"{name} has no shape yet: run the module once")
        elif parameter.dtype != torch.float32:
            problems.append(f"{name} is {parameter.dtype}, but training is in float32")
    return problems


@dataclass
class Conversion:
    """A module, and the model that computes the same."""

    module: nn.Module
    text: str
    layers: dict[str, str]

    @property
    def name(self) -> str:
        return f"<{type(self.module).__name__}>"

    def tensors(self) -> list[tuple[str, str, Tensor]]:
        """Each tensor with its name in the model and its name in the module."""
        return [
            (f"{line}.{name}", f"{path}.{name}", tensor)
            for path, line in self.layers.items()
            for name, tensor in stored_tensors(self.module.get_submodule(path)).items()
        ]

    def weights(self) -> dict[str, NDArray[np.float32]]:
        return {name: to_floats(t) for name, _, t in self.tensors() if t.is_floating_point()}

    @torch.no_grad()
    def store(
        self, trained: Mapping[str, NDArray[np.float32]], steps: int
    ) -> dict[str, NDArray[np.float32]]:
        """Writes the weights into the module, and returns them under the module's names."""
        for name, _, tensor in self.tensors():
            if name in trained:
                tensor.copy_(torch.from_numpy(trained[name]))
            elif name.endswith(".num_batches_tracked"):
                tensor += steps
        return {own: trained[name] for name, own, _ in self.tensors() if name in trained}

    def optimizer(self, optimizer: str | torch.optim.Optimizer | None) -> str | None:
        """As the `train` statement writes it."""
        if optimizer is None or isinstance(optimizer, str):
            return optimizer
        subject = f"cannot convert {type(optimizer).__name__}:"
        if type(optimizer) not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
            raise ConversionError(subject, ["the optimizers are SGD, Adam and AdamW"])
        group, *others = ({**group, "params": None} for group in optimizer.param_groups)
        held = {parameter for each in optimizer.param_groups for parameter in each["params"]}
        problems = [
            f"it has {key}" for key in ("dampening", "amsgrad", "maximize") if group.get(key)
        ]
        problems += [
            f"it lacks {name}" for name, p in self.module.named_parameters() if p not in held
        ]
        if any(other != group for other in others):
            problems.append("its groups of parameters have different settings")
        if "initial_lr" in group:
            problems.append("it has a scheduler: give `schedule` in its place")
        if any(optimizer.state.values()):
            problems.append("it has state from earlier steps, which would be lost")
        if problems:
            raise ConversionError(subject, problems)

        if isinstance(optimizer, torch.optim.SGD):
            name, settings = "sgd", {key: group[key] for key in ("momentum", "nesterov")}
        else:
            decoupled = type(optimizer) is torch.optim.AdamW or group.get("decoupled_weight_decay")
            name = "adamw" if decoupled else "adam"
            settings = {"beta1": group["betas"][0], "beta2": group["betas"][1], "eps": group["eps"]}
        settings = {"lr": group["lr"], "weight_decay": group["weight_decay"], **settings}
        return f"{name}({', '.join(f'{key}={float(value)}' for key, value in settings.items())})"


def convert(module: nn.Module, shape: Sequence[int], *, mean: float, std: float) -> Conversion:
    subject = f"cannot convert {type(module).__name__}:"
    if len(shape) not in (1, 3):
        raise ConversionError(subject, [f"a sample must be [c, h, w] or [c], not {list(shape)}"])
    problems = hidden_problems(module)
    source = f"input(shape={list(shape)}, mean={float(mean)}, std={float(std)})"
    try:
        twin = copy.deepcopy(module).to("cpu", torch.float32)
        training, evaluation = (write_model(twin, shape, source, mode) for mode in (True, False))
    except ConversionError as error:
        raise ConversionError(subject, problems + error.problems) from error.__cause__
    except Exception as error:
        raise ConversionError(subject, [*problems, f"it cannot be copied: {error}"]) from error
    problems += dict.fromkeys(training.problems + evaluation.problems)
    if not problems and training.lines != evaluation.lines:
        lines = [*training.lines, *evaluation.lines]
        odd = next((line for line in lines if lines.count(line) == 1), "")
        problems.append(f"forward depends on self.training or on the batch size, at `{odd}`")
    if problems:
        raise ConversionError(subject, problems)
    text = "\n\n".join([*training.definitions, "\n".join(training.lines)]) + "\n"
    return Conversion(module, text, training.layers)


def to_cnn(module: nn.Module, shape: Sequence[int], *, mean: float = 0, std: float = 1) -> str:
    """The text of a model that computes what `module` does on samples of `shape`."""
    return convert(module, shape, mean=mean, std=std).text
