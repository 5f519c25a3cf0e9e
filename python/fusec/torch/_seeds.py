"""A sweep's module: one for all runs, or one that a function makes under each seed."""

from typing import Any

import torch
from torch import nn

from fusec import _core
from fusec._core import Error
from fusec._options import ModelOptions, on_device
from fusec._results import Arrays
from fusec.torch._check import check_step
from fusec.torch._recipe import Optimization
from fusec.torch._samples import ModuleTask, columns_of, set_samples
from fusec.torch._subject import as_trained, modes_in_training


class SeededModules:
    def __init__(self, model: Any, optimization: Optimization, **task: Any) -> None:
        if not callable(model):
            raise Error(f"model must be a path or a torch.nn.Module, not {type(model).__name__}")
        self.model, self.optimization, self.task = model, optimization, task

    def make(self, seed: int) -> nn.Module:
        if isinstance(self.model, nn.Module):
            return self.model
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            made = self.model()
        if not isinstance(made, nn.Module):
            raise Error(f"the function must make a torch.nn.Module, not {type(made).__name__}")
        return made

    def convert(self, seeds: range, data: Any, test: Any, device: object) -> list[Arrays]:
        """Returns the first weights of each seed, or of all."""
        self.splits = [
            columns_of(data, "data"),
            *([] if test is None else [columns_of(test, "test")]),
        ]
        starts: list[Arrays] = []
        for seed in seeds[:1] if isinstance(self.model, nn.Module) else seeds:
            task = ModuleTask(self.make(seed), **self.task)
            task.settle_shape(self.splits[0], len(self.splits[0]) - 1)
            trained = self.optimization.trained(task.module)
            with as_trained(task.module, modes_in_training(task.module, trained), trained):
                conversion = task.convert(self.splits)
                if not starts:
                    self.first, self.recipe = conversion, self.optimization.for_sweep(conversion)
                    backend = on_device(device, _core.Backend)
                    check_step(
                        task, conversion, self.optimization.optimizer, self.splits[0], backend.gpu
                    )
            if conversion.text != self.first.text:
                raise Error(f"the function makes another network with seed {seed}")
            starts.append(conversion.weights())
        return starts

    def request(self, options: ModelOptions, settings: dict[str, str]) -> _core.ModelRequest:
        return options.request(self.first.name, self.first.text, self.recipe.settings | settings)

    def complete(self, sweep: _core.Sweep) -> _core.Dataset:
        """Gives the sweep its scheduler's values, and returns the samples."""
        dataset = _core.Dataset()
        for name, columns in zip(("data", "test"), self.splits, strict=False):
            set_samples(dataset, sweep.model, self.first.fields, columns, name)
        if self.optimization.scheduler:
            by_step, (epochs, steps) = self.optimization.by_step, sweep.longest(dataset)
            sweep.set_rates(self.optimization.rate_factors(steps if by_step else epochs), by_step)
        return dataset

    def own_names(self) -> dict[str, str]:
        """A constant has "", being no tensor of the module's."""
        constants = self.first.constants
        return {name: "" if own in constants else own for name, own, _ in self.first.tensors()}
