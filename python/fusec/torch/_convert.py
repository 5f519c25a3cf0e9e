"""From an nn.Module to the text of a model, and the weights both ways."""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fusec._arrays import to_floats
from fusec._builder.model import MENTION, Line, statements
from fusec._builder.values import SAMPLE_AXES, Batch, Bounds, Sizes, Unsupported, Value, require
from fusec.torch._borrowing import borrowed
from fusec.torch._model import Model, ModelWithConstants
from fusec.torch._modes import TracesDiffer, compare_modes, switch_noise_off
from fusec.torch._operator import Operator
from fusec.torch._precisions import follow_switches
from fusec.torch._trace import (
    ConversionError,
    Loss,
    Task,
    Trace,
    gradients,
    hidden_problems,
    run_eagerly,
    shared_memory,
    stored_tensors,
    trace,
)

SOFTMAX = re.compile(r"(softmax|log_softmax)\((\w+)\)")


def group_statement(names: Iterable[str], settings: str) -> str:
    return "train " + ",\n  ".join([*(f'"{name}"' for name in names), settings]) + "\n"


@dataclass
class Example:
    """An input or a target."""

    samples: Tensor  # A few, in the type that the module or the loss takes.
    bounds: Bounds | None = None  # Of all samples, if they are whole numbers.

    def widened(self) -> Bounds | None:
        """Bounds that other samples of the kind are likely to have too."""
        if not self.bounds:
            return None
        least, most = ((1 << abs(end).bit_length()) - 1 for end in self.bounds)
        return -least * (self.bounds[0] < 0), most


@dataclass
class Conversion:
    """A module, and the model that computes the same."""

    module: nn.Module
    shape: Sequence[int]  # Of one sample.
    definitions: list[str]
    lines: dict[str, Line]
    ending: list[str]
    frozen: set[str]  # By the module's names, as are the counters.
    counters: list[str]
    last_step: str  # The softmax or log_softmax of the module that the model leaves out.
    fields: list[int]  # Which of the inputs, and of the target after them, the model reads.
    bounds: list[Bounds | None]  # That it relies on for each of them.
    outputs: list[int]  # Which of the tensors in the module's result the model gives.
    constants: dict[str, tuple[Sizes, str]]  # As Model has them.

    @property
    def name(self) -> str:
        return f"<{type(self.module).__name__}>"

    @property
    def text(self) -> str:
        return self.write(drops=True)

    def write(self, drops: bool) -> str:
        lines = statements(self.lines, drops)
        text = "\n\n".join([*self.definitions, "\n".join(lines + self.ending)]) + "\n"
        frozen = [name for name, own, _ in self.tensors() if own in self.frozen]
        return text + group_statement(frozen, "frozen=true") * bool(frozen)

    def by_switches(self) -> tuple[str, str]:
        """The precision and the text with which a GPU computes each product as PyTorch would."""
        precision, lines, added = follow_switches(self.lines)
        return precision, replace(self, lines=lines, definitions=self.definitions + added).text

    def tensors(self) -> list[tuple[str, str, Tensor]]:
        """Each tensor with its name in the model and its name in the module."""
        stored = stored_tensors(self.module) | {
            name: torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.float32).view(
                shape
            )
            for name, (shape, text) in self.constants.items()
        }
        return [
            (f"{name}.{key}", own, stored[own])
            for name, line in self.lines.items()
            for key, own in line.tensors.items()
        ]

    def weights(self) -> dict[str, NDArray[np.float32]]:
        return {name: to_floats(tensor).copy() for name, _, tensor in self.tensors()}

    def covers(self, columns: Sequence[NDArray[Any]]) -> bool:
        """Whether these inputs and targets are within the bounds."""
        pairs = zip(columns, self.bounds, strict=False)
        return all(ends[0] <= x.min() and x.max() <= ends[1] for x, ends in pairs if ends)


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
    examples: list[Example]  # The inputs, and then the target if the task has a loss.
    scale: str  # The mean and the std of the first input.
    augment: str
    stored: Sequence[int] | None  # The shape of the first input before that, if it is another.
    kind: type[Model]
    counts: bool = False  # Whether the task may compute with the batch's size.
    spreads: bool = False  # Whether what it repeats for each sample is computed for each.

    def inputs(self, samples: int) -> list[Tensor]:
        first, *others = (x.samples[torch.arange(samples) % len(x.samples)] for x in self.examples)
        return [torch.rand(first.shape) if first.is_floating_point() else first, *others]

    def add_field(self, model: Model, k: int) -> tuple[str, Value]:
        """The line that reads it, and what the task gets."""
        example = self.examples[k]
        shape = list(example.samples.shape[1:])

        def declared(text: str) -> Line:
            """Until a crop, the first input is larger, and so is what is cropped with it."""
            own = text.format(shape or [1] * text.startswith("input"))
            if not self.stored or (k > 0 and len(shape) < 2):
                return Line(own)
            stored = [*shape[:-2], *self.stored[-2:]] if k else list(self.stored)
            return Line(text.format(stored), in_evaluation=own)

        if self.task.loss and k == len(self.examples) - 1:
            name = field = model.add(declared("target(shape={})"), "target")
        else:
            scale = self.scale if k == 0 and example.samples.is_floating_point() else "raw=true"
            line = declared(f"input(shape={{}}, {scale})")
            name = field = model.add(line, f"input_{k + 1}" if k else "image")
            if not shape:
                name = model.add(Line(f"{name}[c=0]", "[n]"), f"{name}_number")
        if self.augment and k == 0:
            text = re.sub(r"\bx\b", name, self.augment)
            name = model.add(Line(text, in_evaluation=name), "augmented")
        axes = (None, *SAMPLE_AXES[len(shape) + 1])
        return field, Value(name, (1, *shape), axes, Batch(0), example.widened())

    def write(self, inputs: list[Tensor], training: bool, computes: bool = False) -> Trace:
        net = self.task.net
        names = [name for name, part in net.named_modules() if stored_tensors(part)]
        model = self.kind(len(inputs[0]), training, [*names, *stored_tensors(net)])
        model.definitions, model.spreads = definitions_in(net), self.spreads
        self.fields = [self.add_field(model, k) for k in range(len(inputs))]
        return trace(
            self.task, inputs, model, [value for _, value in self.fields], self.counts, computes
        )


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


def add_accuracy(model: Model, request: Request, scores: Value) -> dict[str, str]:
    """The metrics, with their expressions, if the result and the target speak of classes."""
    loss, example, target = request.task.loss, request.examples[-1], request.fields[-1][1]
    if scores.sizes == target.sizes and isinstance(loss, nn.BCEWithLogitsLoss | nn.BCELoss):
        middle = 0.5 if isinstance(loss, nn.BCELoss) else 0
        return {"accuracy": f"binary_accuracy({scores} - {middle}, {target})"}
    if scores.rank < 2 or scores.sizes[1] < 2:
        return {}
    if scores.sizes == target.sizes and isinstance(loss, nn.CrossEntropyLoss):
        return {"accuracy": f"accuracy({scores}, {target})"}
    ignored = getattr(loss, "ignore_index", -100)
    if not example.bounds or target.sizes != (1, *scores.sizes[2:]):
        return {}
    if example.bounds[1] >= scores.sizes[1] and example.bounds[1] not in (ignored, 255):
        return {}
    model.hint = "classes"
    placed = model.with_axes(target, (None, *scores.axes[2:]))
    wanted = model.add(Line(f"c == {placed} and {placed} != {ignored}", f"[...{scores}]"))
    return {
        "accuracy": f"accuracy({scores}, {wanted})",
        "accuracy_weight": f"max({wanted}, over=[c])",
    }


def finish(module: nn.Module, request: Request, traced: Trace, trains: bool) -> Conversion:
    task, model, last_step = request.task, traced.writer.model, ""
    values = traced.values()
    loss = values.pop() if task.loss else None
    model.hint = "result"
    outputs = list(range(len(values)))
    if loss:
        require(traced.tensors[-1].numel() == 1, "the loss must be one number")
        outputs = [next((k for k in outputs if model.has_samples(values[k])), 0)]
    results = [model.as_samples(values[k]) for k in outputs]
    if trains and not loss:
        is_scores = len(results) == 1 and results[0].rank == 2
        require(is_scores, "without `loss`, the result must be one tensor of scores, [n, classes]")
        if found := SOFTMAX.fullmatch(model.lines[results[0].name].text):
            last_step = found[1]
        ending = {"output": f"softmax({found[2] if found else results[0]})"}
    else:
        names = ["output"] if len(results) == 1 else [f"output out_{k} =" for k in outputs]
        ending = dict(zip(names, map(str, results), strict=True)) | {
            "loss": str(loss or results[0])
        }
    if loss:
        metrics = add_accuracy(model, request, results[0])
        ending |= {f"metric {name} =": text for name, text in metrics.items()}
    lines = model.needed(MENTION.findall(" ".join(ending.values())))
    for line in lines.values():
        require(line.shares in ("", *lines), f"{line.place}: its first call's result is not used")
    fields = [k for k, (name, _) in enumerate(request.fields) if name in lines]
    require(
        fields and fields[0] < len(request.fields) - bool(loss),
        "its result does not depend on its inputs",
    )
    return Conversion(
        module,
        request.examples[0].samples.shape[1:],
        model.definitions_for(lines, definitions_in(task.net)),
        lines,
        [f"{statement} {text}" for statement, text in ending.items()],
        model.frozen,
        traced.writer.counters,
        last_step,
        fields,
        [example.widened() for example in request.examples],
        outputs,
        model.constants,
    )


def convert_for_training(module: nn.Module, request: Request) -> Conversion:
    task, inputs = request.task, request.inputs(2)
    is_frozen = not all(parameter.requires_grad for parameter in module.parameters())
    if not is_frozen and not any(part.training for part in module.modules()):
        task.train()
    for name, part in module.named_modules():
        is_cumulative = getattr(part, "track_running_stats", False) and part.momentum is None
        require(not (is_cumulative and part.training), f"{name} has momentum=None: give a number")
    # A weight of zeros, as many blocks start with, would hide the gradients before it.
    for parameter in task.net.parameters():
        if not parameter.any():
            parameter.data.uniform_(0.1, 0.2)
    eager = run_eagerly(task, inputs)
    training = request.write(inputs, training=True, computes=eager.gradients is not None)
    traced = {} if eager.gradients is None else gradients(task, training.tensors[-1])
    modes = {part: part.training for part in task.modules()}
    task.eval()
    evaluation = request.write(request.inputs(3), training=False)
    for part, mode in modes.items():
        part.training = mode
    if problems := list(dict.fromkeys(training.writer.problems + evaluation.writer.problems)):
        raise ConversionError("", problems)
    compare_gradients(eager.gradients or {}, traced)
    try:
        compare_modes(training, evaluation)
    except TracesDiffer:
        # What evaluation leaves out must not depend on the batch's size either.
        compare_modes(training, request.write(request.inputs(3), training=True))
        while switch_noise_off(training, evaluation):
            pass
        compare_modes(training, evaluation)
    conversion = finish(module, request, training, trains=True)
    conversion.frozen |= dict(task.net.named_parameters()).keys() - eager.trained
    return conversion


def convert_for_prediction(module: nn.Module, request: Request) -> Conversion:
    with torch.no_grad():
        run_eagerly(request.task.eval(), request.inputs(2))
    first, second = (request.write(request.inputs(size), training=False) for size in (2, 3))
    if first.writer.problems:
        raise ConversionError("", list(dict.fromkeys(first.writer.problems)))
    compare_modes(first, second)
    conversion = finish(module, request, first, trains=False)
    conversion.frozen = set()
    return conversion


def convert_task(module: nn.Module, request: Request, trains: bool) -> Conversion:
    """Counting is slow to trace and spreading is slow to run, so each is only a second attempt."""
    try:
        return (convert_for_training if trains else convert_for_prediction)(module, request)
    except (TracesDiffer, ConversionError) as reason:
        if isinstance(reason, TracesDiffer) and not request.counts:
            request = replace(request, counts=True)
        elif not request.spreads:
            request = replace(request, spreads=True)
        else:
            raise
        try:
            return convert_task(module, request, trains)
        except (Unsupported, ConversionError):
            raise reason from None


def sample_shape(module: nn.Module, given: Sequence[int]) -> Sequence[int]:
    """A matrix is an image of one channel, unless the module takes it otherwise."""
    if len(given) != 2:
        return given
    x = torch.linspace(0, 1, 2 * given[0] * given[1])
    results: list[Any] = []
    for shape in given, (1, *given):
        try:
            with borrowed(module), torch.no_grad():
                outputs = Task(module, None).eval()(x.clone().view(2, *shape))
                results.append([output.tolist() for output in outputs])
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
    stored: Sequence[int] | None = None,
    loss: Loss | None = None,
    inputs: Sequence[Example] = (),
    target: Example | None = None,
    trains: bool = True,
    kind: type[Model] = ModelWithConstants,
) -> Conversion:
    """Without `inputs`, the module takes one, of floats with samples of `shape`."""
    subject = f"cannot convert {type(module).__name__}:"
    examples = [*(inputs or [Example(torch.zeros(1, *shape))]), *([target] if target else [])]
    if any(example.samples.ndim not in SAMPLE_AXES for example in examples):
        raise ConversionError(subject, [f"a sample has at most {max(SAMPLE_AXES) - 1} dimensions"])
    mean, std = (np.asarray(each, float).tolist() for each in (mean, std))
    task, problems = Task(module, loss), hidden_problems(module) + shared_memory(module) * trains
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise ConversionError(subject, problems)
    request = Request(task, examples, f"mean={mean}, std={std}", augment, stored, kind)
    try:
        with borrowed(task):
            conversion = convert_task(module, request, trains)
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
    return convert(module, shape, mean=mean, std=std, kind=Model).text
