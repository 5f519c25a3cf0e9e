"""Training and classifying, with a model file or a PyTorch module."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from fusec import _core
from fusec._arrays import Samples, pair, to_floats, to_images, to_labels, to_npy
from fusec._constants import Constants, constant_texts
from fusec._core import Error
from fusec._modules import (
    ByChannel,
    as_module_sees,
    convert_module,
    convert_samples,
    fractions,
    from_dataset,
    is_module,
    to_targets,
)
from fusec._progress import ProgressLine

if TYPE_CHECKING:
    import torch

    from fusec.torch._convert import Conversion

Path = str | os.PathLike[str]
Fuse = Literal["none", "rules", "all"]
Precision = Literal["f32", "tf32", "bf16"]
Weights = dict[str, NDArray[np.float32]]
Opened = TypeVar("Opened")

# In the order of the runtime's enumerators.
FUSE_LEVELS = ("none", "rules", "all")
PRECISIONS = ("f32", "tf32", "bf16")


@dataclass(frozen=True)
class Epoch:
    """One pass over the training samples. The test figures are None without test samples."""

    epoch: int
    steps: int
    loss: float
    seconds: float
    test_loss: float | None
    test_accuracy: float | None
    metrics: dict[str, float] = field(default_factory=dict)
    """Every figure of the validation and the test, such as "validation_loss" or "test_mae"."""

    @property
    def weights(self) -> Weights:
        """As Result.weights, at the end of this epoch. They can only be read within `on_epoch`."""
        if "read_weights" not in vars(self):
            raise Error("an epoch's weights are not kept: read them within `on_epoch`")
        return vars(self)["read_weights"]()

    def __str__(self) -> str:
        text = f"epoch {self.epoch}  loss {self.loss:.4f}"
        for name, value in self.metrics.items():
            figure = f"{value:.2%}" if name.endswith("accuracy") else f"{value:.4f}"
            text += f"  {name.replace('_', ' ', 1)} {figure}"
        return f"{text}  {self.seconds:.3g} s"


@dataclass(frozen=True)
class Result:
    """A finished run. Its figures are those of the command's --json."""

    device: str
    compile_s: float
    launches_per_step: int
    step_us: float
    test_loss: float | None
    test_accuracy: float | None
    epochs: list[Epoch] = field(repr=False)
    weights: dict[str, NDArray[np.float32]] = field(repr=False)
    class_names: list[str] = field(repr=False)
    provenance: dict[str, str] = field(repr=False, default_factory=dict)
    """What a saved file records of the network and of how the data was read."""
    metrics: dict[str, float] = field(repr=False, default_factory=dict)
    """Every figure of the test, such as "test_mae"."""
    best_epoch: int | None = field(repr=False, default=None)
    """With patience, the epoch that the weights are from."""

    def save(self, path: Path) -> None:
        """Writes the weights as safetensors."""
        weights = {name: to_floats(array) for name, array in self.weights.items()}
        _core.write_weights(os.fspath(path), weights, self.class_names, self.provenance)


def warn(notes: Iterable[str]) -> None:
    for note in notes:
        warnings.warn(note, stacklevel=3)


def position(name: str, value: object, choices: Sequence[object]) -> int:
    if value not in choices:
        raise Error(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices.index(value)


def on_device(device: object, open_on: Callable[[int | None], Opened], any_gpu: int = 0) -> Opened:
    """Calls `open_on` with a GPU's index, or with None for the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", str(device))
    if not match:
        raise Error(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    try:
        return open_on(None if match[0] == "cpu" else int(match[1] or any_gpu))
    except Error as error:
        if device != "auto":
            raise
        if os.path.exists("/dev/nvidiactl"):  # There is a GPU, so the user expects it.
            warn([f"using the CPU, because {error}"])
        return open_on(None)


def open_backend(
    device: object, mode: int | None, fuse: str | None, precision: str | None, model: _core.Model
) -> _core.Backend:
    fuse = fuse or ("all" if mode is None else "rules" if mode else "none")
    wanted = precision or PRECISIONS[model.precision]
    levels = position("fuse", fuse, FUSE_LEVELS), position("precision", wanted, PRECISIONS)
    backend = on_device(device, lambda gpu: _core.Backend(gpu, *levels))
    if backend.has_precision:
        return backend
    problem = f"precision {wanted!r} needs a GPU of sm_80 or newer, not {backend.name}"
    if precision:
        raise Error(problem)
    warn([f"the model's {problem}; using 'f32'"])
    return open_backend(device, mode, fuse, "f32", model)


def model_request(
    path: str,
    text: str | None,
    constants: Constants | None,
    batch: int | None,
    mode: int | None,
    rules: Path | Sequence[Path],
) -> _core.ModelRequest:
    position("mode", mode, (None, 0, 1, 2, 3))
    files = [rules] if isinstance(rules, str | os.PathLike) else rules
    paths = [os.fspath(file) for file in files]
    return _core.ModelRequest(path, text, constant_texts(constants), batch, mode, paths)


def read_weights(weights: Path | Mapping[str, Any]) -> tuple[dict[str, NDArray[np.float32]], str]:
    """The arrays, and what messages call them."""
    if isinstance(weights, str | os.PathLike):
        return _core.read_weights(os.fspath(weights)), os.fspath(weights)
    # PyTorch's count of batches is not a weight.
    names = [name for name in weights if not name.endswith("num_batches_tracked")]
    return {name: to_floats(weights[name]) for name in names}, "`weights`"


def set_split(
    dataset: _core.Dataset, model: _core.Model, data: Any, name: str, needs_targets: bool = True
) -> None:
    """`name` is that of the argument. Any but "data" is the test split."""
    if model.fields:
        if not isinstance(data, Mapping):
            given = data if isinstance(data, tuple) else (data,)
            if len(given) > len(model.fields):
                raise Error(f"{name} has {len(given)} arrays, but the model takes {model.fields}")
            data = dict(zip(model.fields, given, strict=False))
        arrays = {str(key): to_npy(array) for key, array in data.items()}
        dataset.set_fields(name != "data", model, name, arrays, needs_targets)
        return
    split = {"data": "training ", "test": "test "}.get(name, "")
    labelled = needs_targets and model.classes > 0
    if labelled or (needs_targets and isinstance(data, tuple)):
        data, labels = pair(data, name)
    images = to_images(data, model.shape, f"{split}images")
    if labelled:
        labels = to_labels(labels, len(images), model.classes, f"{split}labels")
    dataset.set(name != "data", images, labels if labelled else np.empty(0, np.int32))


def make_dataset(model: _core.Model, data: Any, test: Any, seed: int) -> _core.Dataset:
    if data is None and not model.data:
        raise Error("the model names no data set; give a pair (images, labels), a path or a name")
    if data is None or isinstance(data, str | os.PathLike):
        dataset = model.load_dataset(model.data if data is None else os.fspath(data), seed)
    else:
        dataset = _core.Dataset()
        set_split(dataset, model, data, "data")
    if test is not None:
        set_split(dataset, model, test, "test")
    return dataset


def check_file_arguments(mean: ByChannel, std: ByChannel, optimizer: object) -> None:
    if np.any(mean) or np.any(np.not_equal(std, 1)):
        raise Error("a model file has its own mean and std, in input(...)")
    if not isinstance(optimizer, str | None):
        raise Error("for a model file, the optimizer is text, such as 'adam(lr=1e-3)'")


def module_data(model: _core.Model, data: Any, name: str) -> Any:
    """A module's uint8 is scaled whatever its shape, where a file's named arrays may not be."""
    if data is None or not model.fields:
        return data
    images, targets = pair(data, name)
    return fractions(images), targets


def run_model(
    backend: _core.Backend, model: _core.Model, weights: Path | Mapping[str, Any], images: Any
) -> tuple[Any, list[str]]:
    """The output or the outputs by name, and notes."""
    arrays, name = read_weights(weights)
    dataset = _core.Dataset()
    set_split(dataset, model, images, "images", needs_targets=False)
    outputs, unused = _core.predict(backend, model, arrays, name, dataset)
    notes = [f"{name} holds '{key}', which this model does not use" for key in unused]
    return outputs if len(outputs) > 1 else outputs["output"], notes


def check_module(
    conversion: Conversion, data: Any, mean: ByChannel, std: ByChannel, device: object
) -> None:
    """Takes one step on the first samples, in float32, and compares it with PyTorch's."""
    from fusec.torch._check import LEARNING_RATE, SAMPLES, check_step

    images, targets = fractions(data[0][:SAMPLES]), to_targets(data[1][:SAMPLES])
    text, weights = conversion.write(drops=False), conversion.weights()
    model = model_request(conversion.name, text, None, len(images), None, ()).load()
    model.set_recipe({"optimizer": "sgd()"}, LEARNING_RATE)
    backend = open_backend(device, None, None, "f32", model)
    trainer = _core.Trainer(
        backend, model, make_dataset(model, (images, targets), None, 0), 0, False, 1
    )
    trainer.load(weights, conversion.name)
    loss = trainer.train_epoch().loss
    output, _ = run_model(backend, model, weights, images)
    x = as_module_sees(images, conversion, mean, std)
    check_step(conversion, x, targets, output, loss, trainer.weights())


def is_false(answer: Any) -> bool:
    """Also takes the False that comparing NumPy's or PyTorch's numbers gives. None is not one."""
    holds_one = hasattr(answer, "item") and math.prod(getattr(answer, "shape", ())) == 1
    return (answer.item() if holds_one else answer) is False


def prefixed(split: str, figures: Mapping[str, float]) -> dict[str, float]:
    return {f"{split}_{name}": figures[name] for name in sorted(figures, key=lambda n: n != "loss")}


def goes_on(
    on_epoch: Callable[[Epoch], object],
    epoch: Epoch,
    trainer: _core.Trainer,
    conversion: Conversion | None,
) -> bool:
    if conversion:  # The callback may save or run the module.
        conversion.store(trainer.weights(), trainer.steps_done)
    # Lent for the call, because a copy for each epoch of the history could fill the memory.
    vars(epoch)["read_weights"] = conversion.module_weights if conversion else trainer.weights
    try:
        return not is_false(on_epoch(epoch))
    finally:
        del vars(epoch)["read_weights"]


def run_epochs(
    trainer: _core.Trainer,
    conversion: Conversion | None,
    evaluates: bool,
    on_epoch: Callable[[Epoch], object] | None,
    line: ProgressLine,
) -> list[Epoch]:
    epochs = []
    while not trainer.finished:
        done = trainer.train_epoch(line.show)
        test = trainer.evaluate() if evaluates else {}
        metrics = prefixed("validation", done.validation) | prefixed("test", test)
        figures = test.get("loss"), test.get("accuracy"), metrics
        epochs.append(Epoch(done.epoch, done.steps, done.loss, done.seconds, *figures))
        if on_epoch:
            line.clear()  # It may print.
            if not goes_on(on_epoch, epochs[-1], trainer, conversion):
                break
    return epochs


def train(
    model: Path | torch.nn.Module,
    data: Any = None,
    test: Any = None,
    *,
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
    optimizer: str | torch.optim.Optimizer | None = None,
    lr: float | None = None,
    schedule: str | torch.optim.lr_scheduler.LRScheduler | None = None,
    schedule_every: Literal["epoch", "step"] | None = None,
    label_smoothing: float | None = None,
    validation: float | None = None,
    patience: int | None = None,
    batch: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    mean: ByChannel = 0,
    std: ByChannel = 1,
    augment: str = "",
    check: bool = True,
    weights: Path | Mapping[str, Any] | None = None,
    partial: bool = False,
    constants: Constants | None = None,
    mode: int | None = None,
    rules: Path | Sequence[Path] = (),
    fuse: Fuse | None = None,
    precision: Precision | None = None,
    device: str | torch.device = "auto",
    on_epoch: Callable[[Epoch], object] | None = None,
    progress: bool | None = None,
) -> Result:
    """Trains a .cnn file, or a PyTorch module with `loss`, which is cross-entropy by default.

    `data` and `test` are pairs (images, labels), or PyTorch Datasets. For a file, `data` may also
    be a data set's path or name, and is the model's own by default. uint8 images are scaled to
    0..1. A model of other inputs and targets takes a mapping from their names to arrays, or a tuple
    with the inputs first.

    A module starts from its own weights and receives the trained ones, also after Ctrl-C. Its
    input is (image - mean) / std. `on_epoch` may read the weights, and return False to end the run.
    `progress` says whether a line on stderr follows the run: by default, after two seconds in a
    terminal or a notebook.
    """
    for name, value in {"lr": lr, "steps": steps, "seed": seed}.items():
        if value is not None and not 0 <= value < math.inf:
            raise Error(f"{name} must be 0 or more, not {value}")
    position("schedule_every", schedule_every, (None, "epoch", "step"))
    if schedule_every and isinstance(schedule, str | None):
        raise Error("`schedule_every` is for one of PyTorch's schedulers")
    data, test, conversion = from_dataset(data, "data"), from_dataset(test, "test"), None
    if isinstance(model, str | os.PathLike):
        check_file_arguments(mean, std, optimizer)
        if loss or augment or not isinstance(schedule, str | None):
            raise Error("a model file has its own loss and augmentation, and its schedule is text")
        parsed = model_request(os.fspath(model), None, constants, batch, mode, rules).load()
    else:
        if weights is not None or mode is not None:
            raise Error("a module is trained as it is, so `weights` and `mode` cannot go with it")
        if loss and label_smoothing:
            raise Error("`label_smoothing` is for the default loss; give it to your own")
        conversion = convert_module(model, data, mean, std, loss, augment)
        from fusec.torch._recipe import read_recipe

        recipe = read_recipe(conversion, optimizer, schedule, schedule_every, lr is not None)
        optimizer, schedule, weights = recipe.optimizer, recipe.schedule, conversion.weights()
        text = conversion.text + recipe.groups
        parsed = model_request(conversion.name, text, constants, batch, None, rules).load()
        data, test = module_data(parsed, data, "data"), module_data(parsed, test, "test")
    settings = {
        "optimizer": optimizer,
        "schedule": schedule,
        "label_smoothing": label_smoothing,
        "validation": validation,
        "patience": patience,
        "epochs": epochs,
    }
    parsed.set_recipe({key: str(value) for key, value in settings.items() if value is not None}, lr)
    start = None if weights is None else read_weights(weights)
    dataset = make_dataset(parsed, data, test, seed)
    backend = open_backend(device, mode, fuse, precision, parsed)
    if conversion and check:
        check_module(conversion, data, mean, std, device)
    trainer = _core.Trainer(backend, parsed, dataset, seed, shuffle, steps)
    unused = (trainer.load_part if partial else trainer.load)(*start) if start else []
    warn(parsed.warnings + dataset.notes + trainer.refused_rules + unused)

    line = ProgressLine(trainer, progress)
    evaluates = dataset.has_test and parsed.evaluates_each_epoch
    try:
        history = run_epochs(trainer, conversion, evaluates, on_epoch, line)
        best_epoch = trainer.restore_best()
        trained = trainer.weights()
        figures = trainer.evaluate() if dataset.has_test else {}
    except KeyboardInterrupt:
        if conversion:
            conversion.store(trainer.weights(), trainer.steps_done)
        raise
    except Exception:
        if conversion and start:
            conversion.store(start[0], 0)
        raise
    finally:
        line.clear()
    if conversion:
        conversion.store(trained, trainer.steps_done)
    return Result(
        device=backend.name,
        compile_s=trainer.compile_s,
        launches_per_step=trainer.launches,
        step_us=1e6 * sum(epoch.seconds for epoch in history) / max(trainer.steps_done, 1),
        test_loss=figures.get("loss"),
        test_accuracy=figures.get("accuracy"),
        epochs=history,
        weights=conversion.module_weights() if conversion else trained,
        class_names=dataset.class_names,
        provenance={} if conversion else trainer.provenance(),
        metrics=prefixed("test", figures),
        best_epoch=best_epoch or None,
    )


def predict(
    model: Path | torch.nn.Module,
    weights: Any = None,
    images: Any = None,
    *,
    mean: ByChannel = 0,
    std: ByChannel = 1,
    batch: int | None = None,
    constants: Constants | None = None,
    mode: int | None = None,
    rules: Path | Sequence[Path] = (),
    fuse: Fuse | None = None,
    precision: Precision | None = None,
    device: str | torch.device = "auto",
) -> Any:
    """The output of a .cnn file with trained weights, or its several outputs by name.

    A classifier's is its scores before softmax, [n, classes]. Several inputs come as in `train`.
    A module has its own weights, so the call is `predict(module, images)`. It gives what the module
    does in evaluation, on (image - mean) / std.
    """
    if is_module(model):
        if (weights is None) == (images is None) or mode is not None:
            raise Error("a module is run as it is: predict(module, images)")
        from fusec.torch._check import SAMPLES, check_output

        images = fractions(weights if images is None else images)
        conversion = convert_samples(model, images, mean=mean, std=std, trains=False)
        parsed = model_request(
            conversion.name, conversion.text, constants, batch, None, rules
        ).load()
        backend = open_backend(device, None, fuse, precision, parsed)
        output, _ = run_model(backend, parsed, conversion.weights(), images)
        if not rules and precision in (None, "f32"):
            x = as_module_sees(images[:SAMPLES], conversion, mean, std)
            check_output(conversion, x, output[:SAMPLES])
        return output
    if not isinstance(model, str | os.PathLike) or weights is None or images is None:
        raise Error("expected predict(path, weights, images) or predict(module, images)")
    check_file_arguments(mean, std, None)
    parsed = model_request(os.fspath(model), None, constants, batch, mode, rules).load()
    backend = open_backend(device, mode, fuse, precision, parsed)
    outputs, notes = run_model(backend, parsed, weights, images)
    if isinstance(weights, str | os.PathLike) and (
        other := _core.compare_networks(parsed, os.fspath(weights))
    ):
        warn([other])
    warn(parsed.warnings + notes)
    return outputs


def load_data(
    data: Path,
    shape: tuple[int, int, int],
    classes: int,
    *,
    seed: int = 0,
    scale: float | None = None,
    layout: Literal["chw", "hwc"] | None = None,
    label_column: str | int = "",
    train_split: str = "",
    test_split: str = "",
    resize: bool = False,
) -> tuple[Samples, Samples]:
    """The training and the test samples of a data set, by path or name, as the command reads it.

    `shape` is one image's [c, h, w]. `seed` picks the hold-out of a set that has no test split.
    The other arguments are the command's --scale, --layout and so on.
    """
    if len(shape) != 3 or min(*shape, classes) < 1:
        raise Error(f"expected a shape (c, h, w) and a number of classes, not {shape}, {classes}")
    layouts = [None, "chw", "hwc"]
    if layout not in layouts or not (scale is None or 0 < scale < math.inf):
        raise Error(f"expected a layout 'chw' or 'hwc' and a scale above 0, not {layout}, {scale}")
    options = _core.DataOptions(
        scale or 0, layouts.index(layout), str(label_column), train_split, test_split, resize
    )
    dataset = _core.load_dataset(os.fspath(data), *shape, classes, seed, options)
    warn(dataset.notes)
    return Samples(*dataset.get(False)), Samples(*dataset.get(True))
