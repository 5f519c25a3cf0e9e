"""Many runs of a model file or a PyTorch module, and the comparison of their variants."""

from __future__ import annotations

import json
import os
import pathlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Union

import numpy as np
from numpy.typing import NDArray

from fusec import _core
from fusec._constants import Constants, value_text
from fusec._core import Error
from fusec._data import make_dataset
from fusec._options import (
    ByChannel,
    Fuse,
    ModelOptions,
    Path,
    Precision,
    Settings,
    check_file_arguments,
    on_device,
    position,
    precision_level,
    recipe_texts,
    setting_texts,
    warn,
)
from fusec._results import read_weights
from fusec._sources import Source

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack


class Estimate(NamedTuple):
    """A mean over seeds, and its 95% confidence interval if there were several."""

    mean: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Run:
    """One variant with one seed. `report` is its entry in the command's --json."""

    seed: int
    settings: dict[str, Any]
    status: str
    test_loss: float | None
    test_accuracy: float | None
    report: dict[str, Any] = field(repr=False)
    own_names: Mapping[str, str] = field(repr=False)

    def weights(self) -> dict[str, NDArray[np.float32]]:
        """What `save` kept, under a module's own names."""
        saved = self.read("weights", "`save`")
        return {own: x for name, x in saved.items() if (own := self.own_names.get(name, name))}

    def samples(self) -> dict[str, NDArray[np.float32]]:
        """`test_logits`, `train_logits` and `mask`, as far as they were kept."""
        return self.read("samples", "`logits` or `subset`")

    def read(self, kind: str, argument: str) -> dict[str, NDArray[np.float32]]:
        if self.report[kind] is None:
            raise Error(f"a run keeps its {kind} with {argument}, if it goes to the end")
        return _core.read_weights(self.report[kind], False)[0]


@dataclass(frozen=True)
class Variant:
    """One combination of the varied values. `report` is its entry in the command's --json."""

    settings: dict[str, Any]
    metric: Estimate | None
    difference: Estimate | None
    verdict: str
    step_us: float
    runs: list[Run] = field(repr=False)
    report: dict[str, Any] = field(repr=False)


def estimate(entry: dict[str, float] | None) -> Estimate | None:
    return Estimate(**entry) if entry else None


class Answer:
    """Printing it gives the command's table. `report` is the command's --json."""

    def __init__(self, forms: Mapping[str, str]) -> None:
        self._forms = forms
        self.report: dict[str, Any] = json.loads(forms["json"])

    def __str__(self) -> str:
        return self._forms["text"]

    def write(self, path: Path) -> None:
        """As JSON, CSV or HTML, by the path's suffix."""
        form = pathlib.Path(path).suffix[1:].lower()
        position("the suffix", form, ("json", "csv", "html"))
        _core.write_file(os.fspath(path), self._forms[form])


class Sweep(Answer):
    """A finished sweep."""

    def __init__(self, forms: Mapping[str, str], own_names: Mapping[str, str]) -> None:
        super().__init__(forms)
        warn(self.report["notes"])
        self.metric: str = self.report["metric"]
        self.compile_s: float = self.report["compile_s"]
        self.step_us: float = self.report["step_us"]
        keys = ("seed", "settings", "status", "test_loss", "test_accuracy")
        self.runs = [
            Run(**{key: run[key] for key in keys}, report=run, own_names=own_names)
            for run in self.report["runs"]
        ]
        seeds = len(self.runs) // len(self.report["variants"])
        self.variants = [
            Variant(
                entry["settings"],
                estimate(entry.get(self.metric)),
                estimate(entry["difference"]),
                entry["verdict"],
                entry["step_us"],
                self.runs[index * seeds : (index + 1) * seeds],
                entry,
            )
            for index, entry in enumerate(self.report["variants"])
        ]
        self.baseline = self.variants[self.report["baseline"]]
        self.best = None if self.report["best"] is None else self.variants[self.report["best"]]


def choice_text(name: str, value: object) -> str:
    if value is None:
        return "none"
    if name == "rules" and isinstance(value, list | tuple):
        return "+".join(map(os.fspath, value)) or "none"
    return os.fspath(value) if isinstance(value, os.PathLike) else value_text(value)


def choice_texts(name: str, values: object) -> list[str]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    return [choice_text(name, value) for value in values]


Model = Union[Path, "torch.nn.Module", Callable[[], "torch.nn.Module"]]


class Options(Settings, total=False):
    """The keywords that `sweep` and `search` share. Those up to `ray` are the command's options,
    and those from `loss` on are as in `train`."""

    vary: Mapping[str, Iterable[Any] | str] | None
    draws: int
    metric: str
    subset: float
    ensemble: bool
    save: Path
    logits: Path
    checkpoint: Path
    fresh: bool
    at_once: int
    ray: str | None
    on_progress: Callable[[float], object] | None
    loss: Callable[[Any, torch.Tensor], torch.Tensor] | None
    optimizer: str | torch.optim.Optimizer | None
    lr: float | None
    schedule: str | torch.optim.lr_scheduler.LRScheduler | None
    schedule_every: Literal["epoch", "step"] | None
    batch: int | None
    steps: int | None
    seed: int
    shuffle: bool
    mean: ByChannel
    std: ByChannel
    augment: str
    weights: Path | Mapping[str, Any] | None
    constants: Constants | None
    mode: int | None
    rules: Path | Sequence[Path]
    fuse: Fuse | None
    precision: Precision | None
    device: str | torch.device


class Setup:
    """The samples and the options, from which sweeps are planned and run."""

    def __init__(self, data: Any, test: Any, seeds: int, given: Options) -> None:
        self.given, self.seeds, self.seed = given, seeds, given.get("seed", 0)
        self.settings = recipe_texts(given, Options) | setting_texts(lr=given.get("lr"))
        self.device, self.ray = given.get("device", "auto"), given.get("ray")
        if self.seed < 0 or seeds < 1:
            raise Error(
                f"a sweep needs a seed of 0 or more and 1 or more seeds, not {self.seed}, {seeds}"
            )
        self.source, self.tested = Source(data, "data").load(), Source(test, "test").load().data
        if self.source.is_random:
            raise Error(
                "data gives other samples each time, but the runs of a sweep share one copy; take "
                "out its random transforms, and give `augment`"
            )
        self.dataset: _core.Dataset | None = None  # As the first model takes it.
        self.own_names: dict[str, str] = {}

    def plan(
        self,
        model: Model,
        halve: int = 0,
        baseline: Mapping[str, Any] | None = None,
        for_search: bool = False,
    ) -> _core.Sweep:
        given, vary = self.given, self.given.get("vary") or {}
        mode, rules, weights = given.get("mode"), given.get("rules", ()), given.get("weights")
        optimizer, schedule = given.get("optimizer"), given.get("schedule")
        mean, std = given.get("mean", 0), given.get("std", 1)
        loss, augment = given.get("loss"), given.get("augment", "")
        batch = given.get("batch") or self.source.batch
        options = ModelOptions(given.get("constants"), batch, mode, rules, given.get("fuse"))
        modules = None
        if isinstance(model, str | os.PathLike):
            check_file_arguments(mean, std, optimizer)
            if loss or augment or not isinstance(schedule, str | None):
                raise Error(
                    "a model file has its own loss and augmentation, and its schedule is text"
                )
            settings = self.settings | setting_texts(optimizer=optimizer, schedule=schedule)
            request = options.request(model, None, settings)
            start = [] if weights is None else [dict(read_weights(weights)[0])]
        else:
            if weights is not None:
                raise Error("a module has its own weights, so `weights` cannot go with it")
            from fusec.torch._recipe import Optimization
            from fusec.torch._seeds import SeededModules

            recipe = Optimization(optimizer, schedule, given.get("schedule_every"))
            modules = SeededModules(model, recipe, mean=mean, std=std, loss=loss, augment=augment)
            count = self.seeds + for_search * _core.choosing_seeds
            seeds, device = range(self.seed, self.seed + count), "auto" if self.ray else self.device
            start = modules.convert(seeds, self.source.data, self.tested, device)
            request = modules.request(options, self.settings)
            self.own_names = modules.own_names()
        gains_layers = mode is not None or rules or {"mode", "rules"} & {*vary}
        planned = _core.Sweep(
            request,
            precision=precision_level(given.get("precision")),
            partial=bool(modules and gains_layers),
            vary={name: choice_texts(name, values) for name, values in vary.items()},
            baseline={name: choice_text(name, value) for name, value in (baseline or {}).items()},
            start=start,
            draws=given.get("draws", 0),
            seeds=self.seeds,
            seed=self.seed,
            shuffle=given.get("shuffle", True),
            steps=given.get("steps"),
            subset=given.get("subset", 1),
            halve=halve,
            at_once=given.get("at_once", 0),
            metric=given.get("metric", ""),
            ensemble=given.get("ensemble", False),
            checkpoint=os.fspath(given.get("checkpoint", "")),
            save=os.fspath(given.get("save", "")),
            logits=os.fspath(given.get("logits", "")),
            fresh=given.get("fresh", False),
        )
        dataset = modules.complete(planned) if modules else None
        if self.dataset is None:
            self.dataset = dataset or make_dataset(
                planned.model, self.source.data, self.tested, self.seed
            )
            self.dataset.class_names = self.dataset.class_names or self.source.class_names
            warn(self.dataset.notes)
        warn(planned.model.warnings)
        return planned

    def run(self, planned: _core.Sweep | _core.Search) -> dict[str, str]:
        """Returns the answer in each of its forms."""
        dataset, device = self.dataset, self.device
        assert dataset is not None
        if self.ray is None:
            pool = on_device(device, lambda gpu: _core.local_pool(planned.runs, dataset, gpu), -1)
        else:
            position("on Ray, device", str(device), ("auto", "cuda", "cpu"))
            pool = _core.ray_pool(sys.executable, self.ray, str(device), dataset)
        try:
            return planned.run(dataset, pool, self.given.get("on_progress") or (lambda _: None))
        finally:
            del pool  # A traceback would keep its devices or its cluster.


def sweep(
    model: Model,
    data: Any = None,
    test: Any = None,
    *,
    seeds: int = 1,
    halve: int = 0,
    baseline: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Sweep:
    """Trains every combination of the values in `vary` with `seeds` seeds, and compares them.

    The keywords are the options of `fusec sweep`, and those of `train` that say what is trained
    and how. A module is left as it is, and every run starts from its weights. For new weights in
    each seed, give a function that makes the module, such as its class.
    """
    setup = Setup(data, test, seeds, options)
    planned = setup.plan(model, halve, baseline)
    return Sweep(setup.run(planned), setup.own_names)
