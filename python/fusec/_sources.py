"""Samples that are given as one of PyTorch's Datasets or DataLoaders."""

import math
import random
import sys
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fusec._arrays import to_numpy
from fusec._core import Error

PROBED_SAMPLES = 64
CHECKSUMMED_ELEMENTS = 2**23  # At a time, since an array that is not contiguous is copied.


def generator_states() -> list[Any]:
    numpy = [np.asarray(part).tolist() for part in np.random.get_state()]
    return [random.getstate(), numpy, sys.modules["torch"].get_rng_state().tolist()]


def is_plain(loader: Any) -> bool:
    """Whether its batches are just those of its Dataset, in order or shuffled."""
    data = sys.modules["torch"].utils.data
    sampler = loader.sampler
    is_whole = type(sampler) is data.SequentialSampler or (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and len(sampler) == len(loader.dataset)
    )
    is_cut = loader.drop_last and is_whole and len(sampler) % loader.batch_size
    is_stacked = loader.batch_size and loader.collate_fn is data.default_collate
    return bool(is_whole and is_stacked and not is_cut)


def parts_of(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        raise TypeError("a sample is a mapping, whose order says nothing")
    if isinstance(batch, tuple | list) and not all(isinstance(item, str) for item in batch):
        return [part for item in batch for part in parts_of(item)]
    return [to_numpy(batch)]


def fingerprint(data: Any) -> Any:
    """Changes when arrays are changed in place."""
    if isinstance(data, Mapping | tuple):
        return [fingerprint(x) for x in (data.values() if isinstance(data, Mapping) else data)]
    if isinstance(data, list) and len(data) == 2:
        return fingerprint(tuple(data))
    if not getattr(data, "shape", ()):
        return None
    rows = 1 + CHECKSUMMED_ELEMENTS // max(math.prod(data.shape[1:]), 1)
    version = None if getattr(data, "is_inference", lambda: True)() else data._version
    checksum = 0
    for start in range(0, data.shape[0], rows):
        checksum = zlib.crc32(to_numpy(data[start : start + rows]).tobytes(), checksum)
    return version, checksum


class Source:
    """`arrays` has the inputs and then the target, of one pass. Other data is left as it is."""

    def __init__(self, data: Any, name: str) -> None:
        torch = sys.modules.get("torch")
        self.name, self.given = name, data
        self.loader: Any = None  # One that makes its own batches, which are trained as they come.
        self.dataset: Any = None
        self.batch: int | None = None
        self.shuffle: bool | None = None
        self.workers: dict[str, Any] = {}
        self.arrays: list[Any] = []
        self.is_random, self.passes = False, 0
        self.tensors: Any = None  # What holds the samples, if that is arrays.
        self.seen: Any = None  # Their fingerprint.
        if torch and isinstance(data, torch.utils.data.DataLoader):
            self.dataset, self.batch, self.shuffle = data.dataset, data.batch_size, False
            if is_plain(data):
                self.shuffle = type(data.sampler) is torch.utils.data.RandomSampler
                keys = ("num_workers", "worker_init_fn", "multiprocessing_context")
                self.workers = {key: getattr(data, key) for key in keys if data.num_workers}
            else:
                self.loader = data
        elif torch and isinstance(data, torch.utils.data.Dataset):
            self.dataset = data

    def load(self) -> "Source":
        if self.dataset is None:
            self.tensors = self.given
        else:
            self.read()
            self.is_random = self.is_random or (self.tensors is None and self.has_changed())
        return self

    @property
    def plain(self) -> Any:
        """The Dataset, if a loader only batches it; else what was given."""
        return self.dataset if self.dataset is not None and self.loader is None else self.given

    @property
    def data(self) -> Any:
        """As a pair of the inputs and the targets, if there are both."""
        if len(self.arrays) < 2:
            return self.arrays[0] if self.arrays else self.given
        *inputs, target = self.arrays
        return tuple(inputs) if len(inputs) > 1 else inputs[0], target

    @property
    def class_names(self) -> list[str]:
        """As torchvision's data sets have them."""
        dataset = self.dataset
        while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):
            dataset = dataset.dataset
        classes = getattr(dataset, "classes", ())
        return [str(name) for name in classes] if isinstance(classes, list | tuple) else []

    def batches(self, sampler: Iterable[int] | None = None) -> Any:
        torch = sys.modules["torch"]
        # Without a generator, a loader draws a seed for its workers from PyTorch's own.
        options = self.workers if sampler is None else {}
        options = options or {"generator": torch.Generator()}
        return torch.utils.data.DataLoader(self.dataset, 64, sampler=sampler, **options)

    def gather(self, batches: Any) -> tuple[list[Any], list[int]]:
        """The arrays, and the sizes of the batches."""
        try:
            parts = [parts_of(batch) for batch in batches]
            arrays = [np.concatenate(column) for column in zip(*parts, strict=True)]
        except (TypeError, ValueError, RuntimeError) as error:
            message = f"the samples of {self.name} must be tuples of tensors of one shape"
            raise Error(f"{message}: {error}") from error
        if not arrays:
            raise Error(f"{self.name} has no samples")
        return arrays, [len(part[0]) for part in parts]

    def read(self) -> None:
        data = sys.modules["torch"].utils.data
        if type(self.dataset) is data.TensorDataset and self.loader is None:
            self.tensors = self.dataset.tensors
            self.arrays = [to_numpy(tensor) for tensor in self.dataset.tensors]
            return
        self.arrays, before = [], generator_states()
        self.arrays, sizes = self.gather(self.batches() if self.loader is None else self.loader)
        has_no_order = self.loader is not None or isinstance(self.dataset, data.IterableDataset)
        has_drawn = not self.workers and before != generator_states()
        self.is_random |= has_no_order or has_drawn
        if self.loader is not None:
            self.batch = sizes[0] if self.passes == 0 else self.batch
            if set(sizes[:-1]) - {self.batch} or sizes[-1] > sizes[0]:
                raise Error(f"only the last batch of {self.name} may have another size")

    def has_changed(self) -> bool:
        """Reads a few samples from all over the set again, and other ones each time."""
        self.passes += 1
        count = len(self.arrays[0])
        stride = max(count // PROBED_SAMPLES, 1)
        chosen, before = list(range(self.passes % stride, count, stride)), generator_states()
        if len(self.dataset) != count:
            return True
        again, _ = self.gather(self.batches(chosen))
        pairs = zip(self.arrays, again, strict=True)
        return before != generator_states() or any(
            old[chosen].tobytes() != new.tobytes() for old, new in pairs
        )

    def watch(self) -> None:
        """Is called before the user's code may change the samples."""
        self.seen = self.seen or fingerprint(getattr(self.dataset, "tensors", self.tensors))

    def redraw(self, may_have_changed: bool) -> bool:
        """Reads the samples of another epoch, if they differ. Returns whether it did."""
        if self.tensors is not None and may_have_changed:
            before, self.seen = self.seen, None
            self.watch()
            if self.seen == before:
                return False
        elif not (self.is_random or (self.arrays and may_have_changed and self.has_changed())):
            return False
        self.passes += 1
        if self.dataset is not None:
            self.read()
        return True
