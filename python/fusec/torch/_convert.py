"""From an nn.Module to the text of a model, and the weights both ways."""

import copy
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fusec._arrays import to_floats
from fusec.torch._model import Batch, Line, Model, Unsupported, Value, require
from fusec.torch._operator import Operator
from fusec.torch._trace import (
    ConversionError,
    Loss,
    Task,
    Trace,
    blaming,
    gradients,
    hidden_problems,
    run_eagerly,
    stored_tensors,
    trace,
)

SOFTMAX = re.compile(r"(softmax|log_softmax)\((\w+)\)")


def group_statement(names: Iterable[str], settings: str) -> str:
    return "train " + ",\n  ".join([*(f'"{name}"' for name in names), settings]) + "\n"


@dataclass
class Conversion:
    """A module, and the model that computes the same."""

    module: nn.Module
    task: Task  # With a copy of the module on the CPU, in the modes of training.
    shape: Sequence[int]  # Of one sample.
    definitions: list[str]
    lines: dict[str, Line]
    ending: list[str]
    frozen: set[str]  # By the module's names, as are the counters.
    counters: list[str]
    last_step: str = ""  # The softmax or log_softmax of the module that the model leaves out.
    counted: int = 0  # The steps that store() has added to the counters.

    @property
    def name(self) -> str:
        return f"<{type(self.module).__name__}>"

    @property
    def text(self) -> str:
        return self.write(drops=True)

    def write(self, drops: bool) -> str:
        """Without `drops`, what only acts in training is left out."""
        lines = [
            f"{name}{line.indices} = {line.text if drops else line.in_evaluation or line.text}"
            for name, line in self.lines.items()
        ]
        text = "\n\n".join([*self.definitions, "\n".join(lines + self.ending)]) + "\n"
        frozen = [name for name, own, _ in self.tensors() if own in self.frozen]
        return text + group_statement(frozen, "frozen=true") * bool(frozen)

    def tensors(self) -> list[tuple[str, str, Tensor]]:
        """Each tensor with its name in the model and its name in the module."""
        stored = stored_tensors(self.module)
        return [
            (f"{name}.{key}", own, stored[own])
            for name, line in self.lines.items()
            for key, own in line.tensors.items()
        ]

    def weights(self) -> dict[str, NDArray[np.float32]]:
        return {name: to_floats(tensor).copy() for name, _, tensor in self.tensors()}

    @torch.no_grad()
    def store(self, trained: Mapping[str, NDArray[np.float32]], steps: int) -> None:
        """Gives the module the weights that the run has after so many steps."""
        for name, _, tensor in self.tensors():
            tensor.copy_(torch.from_numpy(trained[name]).view(tensor.shape))
        for counter in self.counters:
            self.module.get_buffer(counter).add_(steps - self.counted)
        self.counted = steps

    def module_weights(self) -> dict[str, NDArray[np.float32]]:
        state = self.module.state_dict()
        return {name: to_floats(t).copy() for name, t in state.items() if t.is_floating_point()}


def operators_definitions(specs: Iterable[str]) -> dict[str, str]:
    """By the names that they define."""
    found: dict[str, str] = {}
    for spec in specs:
        _, path, text, _, _ = json.loads(spec)
        written = text.strip() if path == "<definitions>" else f"import {json.dumps(path)}"
        for name in re.findall(r"\bdef\s+(\w+)", text) or [path] * bool(text):
            same = found.setdefault(name, written) == written
            require(same, f"two Operators define {name}, in different texts")
    return found


def definitions_in(module: nn.Module) -> dict[str, str]:
    return operators_definitions(op.spec for op in module.modules() if isinstance(op, Operator))


@dataclass
class Request:
    task: Task
    shape: Sequence[int]
    source: str
    augment: str
    target: Tensor | None  # Of one sample or more.

    def inputs(self, samples: int) -> list[Tensor]:
        x = torch.rand(samples, *self.shape)
        if self.target is None:
            return [x]
        return [x, self.target[torch.arange(samples) % len(self.target)]]

    def write(self, inputs: list[Tensor], training: bool) -> Trace:
        net = self.task.net
        names = [name for name, part in net.named_modules() if stored_tensors(part)]
        model = Model(len(inputs[0]), training, [*names, *stored_tensors(net)])
        model.definitions = definitions_in(net)
        name = model.add(Line(self.source), "image")
        if self.augment:
            text = re.sub(r"\bx\b", name, self.augment)
            name = model.add(Line(text, in_evaluation=name), "augmented")
        names = [name]
        if self.target is not None:
            names.append(model.add(Line(f"target(shape={list(self.target.shape[1:])})"), "target"))
        sources = [
            Value(name, (1, *x.shape[1:]), (None, *("", "c", "cw", "chw")[x.ndim - 1]), Batch(0))
            for name, x in zip(names, inputs, strict=True)
        ]
        return trace(self.task, inputs, model, sources)


def compare_modes(training: Trace, evaluation: Trace) -> None:
    """The two have different batch sizes, so that a use of either shows as a difference."""
    ends = [[(x.name, x.axes) for x in each.values()] for each in (training, evaluation)]
    models = training.writer.model, evaluation.writer.model
    meanings = [model.meanings() for model in models]
    results = [[(meanings[k].get(name, name), axes) for name, axes in ends[k]] for k in (0, 1)]
    if results[0] == results[1]:
        return
    odd = [
        line.place
        for k, model in enumerate(models)
        for name, line in model.needed(name for name, _ in ends[k]).items()
        if meanings[k][name] not in meanings[1 - k].values()
    ]
    raise Unsupported(f"forward depends on self.training or on the batch size: {[*odd, ''][0]}")


def compare_gradients(eager: dict[str, Tensor], traced: dict[str, Tensor]) -> None:
    largest = max((float(g.norm()) for g in eager.values() if g.isfinite().all()), default=0)
    for name in reversed({**eager, **traced}):
        both = name in eager and name in traced
        if not both or (eager[name] - traced[name]).norm() > (
            1e-3 * eager[name].norm() + 1e-5 * largest
        ):
            raise Unsupported(
                f"the gradient of {name} is not that of forward's operators: a later step has an "
                "autograd.Function with its own backward, or a hook"
            )


def finish(module: nn.Module, request: Request, traced: Trace, classifies: bool) -> Conversion:
    task, model, last_step = request.task, traced.writer.model, ""
    values = traced.values()
    model.hint = "result"
    result = model.as_samples(values[0])
    roots = [result.name]
    if classifies:
        require(result.rank == 2, "the result must be one tensor of scores, [n, classes]")
        if found := SOFTMAX.fullmatch(model.lines[result.name].text):
            last_step, roots = found[1], [found[2]]
        ending = [f"output softmax({roots[0]})"]
    else:
        loss = values[-1]
        require(len(values) == 1 or traced.tensors[1].numel() == 1, "the loss must be one number")
        roots.append(loss.name)
        ending = [f"output {result}", f"loss {loss}"]
    lines = model.needed(["image", *roots])
    definitions = model.definitions_for(lines, definitions_in(task.net))
    counters = traced.writer.counters
    return Conversion(
        module, task, request.shape, definitions, lines, ending, model.frozen, counters, last_step
    )


def convert_for_training(module: nn.Module, request: Request) -> Conversion:
    task, inputs = request.task, request.inputs(2)
    if not any(part.training for part in module.modules()):
        task.train()
    # A weight of zeros, as many blocks start with, would hide the gradients before it.
    for parameter in task.net.parameters():
        if not parameter.any():
            parameter.data.uniform_(0.1, 0.2)
    eager = run_eagerly(task, inputs)
    training = request.write(inputs, training=True)
    traced = gradients(task, training.tensors[-1])
    modes = {part: part.training for part in task.modules()}
    task.eval()
    evaluation = request.write(request.inputs(3), training=False)
    for part, mode in modes.items():
        part.training = mode
    if problems := list(dict.fromkeys(training.writer.problems + evaluation.writer.problems)):
        raise ConversionError("", problems)
    compare_gradients(eager, traced)
    compare_modes(training, evaluation)
    conversion = finish(module, request, training, classifies=task.loss is None)
    conversion.frozen |= {name for name, _ in task.net.named_parameters() if name not in eager}
    return conversion


def convert_for_prediction(module: nn.Module, request: Request) -> Conversion:
    run_eagerly(request.task.eval(), request.inputs(2))
    first, second = (request.write(request.inputs(size), training=False) for size in (2, 3))
    if first.writer.problems:
        raise ConversionError("", list(dict.fromkeys(first.writer.problems)))
    compare_modes(first, second)
    conversion = finish(module, request, first, classifies=False)
    conversion.frozen = set()
    return conversion


def sample_shape(module: nn.Module, given: Sequence[int]) -> Sequence[int]:
    """A matrix is an image of one channel, unless the module takes it otherwise."""
    if len(given) != 2:
        return given
    x, results = torch.linspace(0, 1, 2 * given[0] * given[1]), []
    for shape in given, (1, *given):
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                twin = copy.deepcopy(module).to("cpu", torch.float32).eval()
                results.append(twin(x.clone().view(2, *shape)).tolist())
        except Exception:  # The conversion reports it, if the other shape fails too.
            results.append(None)
    return given if results[0] is not None and results[0] != results[1] else (1, *given)


def convert(
    module: nn.Module,
    shape: Sequence[int],
    *,
    mean: float | Sequence[float],
    std: float | Sequence[float],
    augment: str = "",
    loss: Loss | None = None,
    target: NDArray[Any] | None = None,
    trains: bool = True,
) -> Conversion:
    """`target` has some samples of what `loss` takes."""
    subject = f"cannot convert {type(module).__name__}:"
    if len(shape) not in (1, 2, 3) or (target is not None and target.ndim > 4):
        raise ConversionError(subject, ["a sample must be [c, h, w], [c, w] or [c]"])
    mean, std = (np.asarray(each, float).tolist() for each in (mean, std))
    source = f"input(shape={list(shape)}, mean={mean}, std={std})"
    problems = hidden_problems(module)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            with blaming("it cannot be copied"):
                task = copy.deepcopy(Task(module, loss)).to("cpu", torch.float32)
            request = Request(
                task, shape, source, augment, None if target is None else torch.tensor(target)
            )
            conversion = (convert_for_training if trains else convert_for_prediction)(
                module, request
            )
    except ConversionError as error:
        raise ConversionError(subject, problems + error.problems) from None
    except Unsupported as reason:
        raise ConversionError(subject, [*problems, str(reason)]) from reason.__cause__
    if problems:
        raise ConversionError(subject, problems)
    return conversion


def to_cnn(
    module: nn.Module,
    shape: Sequence[int],
    *,
    mean: float | Sequence[float] = 0,
    std: float | Sequence[float] = 1,
) -> str:
    """The text of a model that computes what `module` does on samples of `shape`."""
    return convert(module, shape, mean=mean, std=std).text
