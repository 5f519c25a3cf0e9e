from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

version: str
alignment: int

_Weights = Mapping[str, NDArray[np.float32]]

class Error(RuntimeError): ...

class ModelRequest:
    def __init__(
        self,
        path: str,
        text: str | None,
        constants: Mapping[str, str],
        batch: int | None,
        mode: int | None,
        rules: Sequence[str],
    ) -> None: ...
    def load(self) -> Model: ...

class Model:
    warnings: list[str]
    data: str
    classes: int
    shape: tuple[int, int, int]
    fields: list[str]
    precision: int
    evaluates_each_epoch: bool
    def load_dataset(self, name: str, seed: int, /) -> Dataset: ...
    def set_recipe(self, settings: Mapping[str, str], lr: float | None) -> None: ...

class Backend:
    name: str
    has_precision: bool
    def __init__(self, gpu: int | None, fuse: int, precision: int) -> None: ...

class Dataset:
    notes: list[str]
    class_names: list[str]
    has_test: bool
    def get(self, test: bool, /) -> tuple[NDArray[Any], NDArray[np.int64]]: ...
    def set(self, test: bool, images: NDArray[Any], labels: NDArray[np.int32], /) -> None: ...
    def set_fields(
        self,
        test: bool,
        model: Model,
        origin: str,
        arrays: Mapping[str, bytes],
        needs_targets: bool,
        /,
    ) -> None: ...

class EpochResult:
    epoch: int
    steps: int
    loss: float
    seconds: float
    validation: dict[str, float]

class Trainer:
    finished: bool
    steps_done: int
    steps_in_run: int
    compile_s: float
    launches: int
    refused_rules: list[str]
    def __init__(
        self,
        backend: Backend,
        model: Model,
        data: Dataset,
        seed: int,
        shuffle: bool,
        steps: int | None,
    ) -> None: ...
    def train_epoch(self, report: Callable[[int, float], object] | None = None) -> EpochResult: ...
    def evaluate(self) -> dict[str, float]: ...
    def restore_best(self) -> int: ...
    def load_part(self, weights: _Weights, name: str, /) -> list[str]: ...
    def weights(self) -> dict[str, NDArray[np.float32]]: ...
    def provenance(self) -> dict[str, str]: ...
    def load(self, weights: _Weights, name: str, /) -> list[str]: ...

class DataOptions:
    def __init__(
        self,
        scale: float = ...,
        layout: int = ...,
        label_column: str = ...,
        train_split: str = ...,
        test_split: str = ...,
        resize: bool = ...,
        /,
    ) -> None: ...

def load_dataset(
    name: str,
    channels: int,
    height: int,
    width: int,
    classes: int,
    seed: int,
    options: DataOptions,
    /,
) -> Dataset: ...
def predict(
    backend: Backend, model: Model, weights: _Weights, name: str, data: Dataset, /
) -> tuple[dict[str, NDArray[np.float32]], list[str]]: ...
def write_file(path: str, text: str, /) -> None: ...
def read_weights(path: str, /) -> dict[str, NDArray[np.float32]]: ...
def write_weights(
    path: str, weights: _Weights, class_names: Sequence[str], provenance: dict[str, str], /
) -> None: ...
def compare_networks(model: Model, path: str, /) -> str | None: ...

class Sweep:
    model: Model  # The first variant.
    def __init__(
        self,
        request: ModelRequest,
        /,
        *,
        settings: Mapping[str, str],
        fuse: int | None,
        precision: int | None,
        vary: dict[str, list[str]],
        baseline: Mapping[str, str],
        start: Sequence[_Weights],
        draws: int,
        seeds: int,
        seed: int,
        shuffle: bool,
        steps: int | None,
        subset: float,
        halve: int,
        at_once: int,
        metric: str,
        ensemble: bool,
        checkpoint: str,
        save: str,
        logits: str,
        fresh: bool,
    ) -> None: ...
    def run(
        self, data: Dataset, pool: WorkerPool, progress: Callable[[float], object], /
    ) -> dict[str, str]: ...

class WorkerPool: ...

def local_pool(sweep: Sweep, data: Dataset, gpu: int | None) -> WorkerPool: ...
def ray_pool(python: str, address: str, device: str, data: Dataset, /) -> WorkerPool: ...

class Worker:
    def __init__(self, data: NDArray[np.uint8], on_gpu: bool, /) -> None: ...
    def train(self, wave: bytes, /) -> bytes: ...

class Storage:
    shape: list[int]
    fill: float
    bound: float
    initializer: str
    def values(self, elements: int, seed: int) -> list[float]: ...

class OperatorGraph:
    result: list[int]
    parameters: list[tuple[str, Storage]]
    statistics: list[tuple[str, Storage]]
    def __init__(
        self,
        expression: str,
        shape: Sequence[int],
        path: str,
        definitions: str,
        constants: Mapping[str, str],
        /,
    ) -> None: ...

class FunctionGraph:
    draws: list[str]
    def __init__(
        self,
        text: str,
        arguments: Sequence[tuple[str, Sequence[tuple[str, int]], bool]],
        results: Mapping[str, str],
        /,
    ) -> None: ...

class Device:
    def __init__(self, gpu: int | None, threads: int) -> None: ...

class Half:
    buffers: list[str]
    launches: int
    scratch: int

class Kernels:
    forward: Half
    backward: Half
    saved: int
    sizes: dict[str, int]
    @overload
    def __init__(self, device: Device, graph: OperatorGraph, training: bool, /) -> None: ...
    @overload
    def __init__(self, device: Device, graph: FunctionGraph, precision: int, /) -> None: ...
    def run(self, half: Half, addresses: Sequence[int], stream: int, /) -> None: ...
