"""torchvision's ImageFolder with the usual transforms, as files to read and moves on the device."""

import math
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fusec import _core
from fusec._core import Error
from fusec.torch._check import SAMPLES

# torchvision's Resize(256) and CenterCrop(224), for validation where no test set says otherwise.
USUAL_FRACTION = 0.875
# How much larger than a random crop a photo is kept, so that small crops keep their detail.
SPARE_SIZE = 10 / 7


@dataclass
class Pipeline:
    """What a set's transforms do."""

    size: list[int] = field(default_factory=list)  # Of the result.
    crop: dict[str, Any] | None = None  # The settings of a random one.
    fraction: float | None = None  # That a crop of the centre takes. With neither, it is squashed.
    flip: float = 0
    erasing: str = ""
    is_tensor: bool = False
    scale: tuple[list[float], list[float]] | None = None  # The mean and the std.

    def add_geometry(self, kind: str, step: Any, shorter: list[int]) -> bool:
        """`shorter` holds the side that a Resize has just given the shorter one."""
        size = np.ravel(step.size).tolist()
        mode = getattr(step, "interpolation", None)
        is_bilinear = getattr(mode, "value", mode) == "bilinear"
        if self.size or self.is_tensor or None in size or getattr(step, "max_size", None):
            return False
        if kind == "CenterCrop" and shorter and max(size) <= shorter[0]:
            self.size, self.fraction = size, max(size) / shorter.pop()
            return size[0] == size[1]
        if kind == "CenterCrop" or shorter or not is_bilinear:
            return False
        if kind == "RandomResizedCrop":
            self.crop = {"scale": list(step.scale), "ratio": list(step.ratio)}
        (self.size if len(size) == 2 else shorter).extend(size)
        return True

    def add(self, kind: str, step: Any) -> bool:
        if self.erasing:
            return False
        if kind == "RandomHorizontalFlip" and not self.flip:
            self.flip = step.p
        elif kind == "ToTensor" or (
            kind == "ToDtype" and step.scale and step.dtype == torch.float32
        ):
            self.is_tensor = True
        elif kind == "Normalize" and self.is_tensor and not self.scale:
            self.scale = np.ravel(step.mean).tolist(), np.ravel(step.std).tolist()
        elif kind == "RandomErasing" and self.is_tensor and np.ravel(step.value).tolist() == [0]:
            self.erasing = f"p={step.p}, scale={list(step.scale)}, ratio={list(step.ratio)}"
        else:
            return kind == "ToImage"
        return True


def pipeline_of(transform: Any) -> Pipeline | None:
    pipeline, shorter = Pipeline(), list[int]()
    is_composed = type(transform).__name__ == "Compose"
    for step in [transform, *transform.transforms] if is_composed else [None]:
        kind = type(step).__name__
        if not type(step).__module__.startswith("torchvision.transforms"):
            return None
        if kind in ("Resize", "CenterCrop", "RandomResizedCrop"):
            is_known = pipeline.add_geometry(kind, step, shorter)
        else:
            is_known = step is transform or pipeline.add(kind, step)
        if not is_known:
            return None
    return pipeline if pipeline.size and pipeline.is_tensor else None


@dataclass
class Folder:
    dataset: Any
    paths: list[str]
    labels: list[int]
    classes: list[str]
    pipeline: Pipeline


def folder_of(dataset: Any) -> Folder | None:
    whole, rows = dataset, None
    while type(whole) is torch.utils.data.Subset:
        whole, rows = whole.dataset, [int(whole.indices[k]) for k in rows or range(len(whole))]
    folders = sys.modules.get("torchvision.datasets.folder")
    if not folders or type(whole) is not folders.ImageFolder or whole.target_transform:
        return None
    samples = whole.samples if rows is None else [whole.samples[row] for row in rows]
    paths, pipeline = [str(path) for path, _ in samples], pipeline_of(whole.transform)
    is_read = all(path.lower().endswith((".jpg", ".jpeg", ".png")) for path in paths)
    if not (pipeline and paths and is_read and whole.loader is folders.default_loader):
        return None
    return Folder(dataset, paths, [label for _, label in samples], whole.classes, pipeline)


@dataclass
class Photos:
    splits: list[Folder]
    stored: list[int]  # The shape in which a photo is kept.
    augment: str

    def examples(self) -> tuple[Any, Any]:
        """A few training samples, by the set's own transforms but for Normalize."""
        folder = self.splits[0]
        order = np.argsort(folder.labels, kind="stable")
        rows = order[np.linspace(0, len(order) - 1, SAMPLES).astype(int)].tolist()
        with torch.random.fork_rng(devices=[]):
            try:
                images = torch.stack([folder.dataset[row][0] for row in rows]).numpy()
            except OSError as error:
                raise Error(f"a photo cannot be read: {error}") from error
        mean, std = (np.reshape(each, (-1, 1, 1)) for each in folder.pipeline.scale or (0, 1))
        return images * std + mean, np.array(folder.labels)[rows]

    def fill(self, dataset: _core.Dataset, model: _core.Model) -> None:
        for is_test, folder in enumerate(self.splits):
            dataset.set_files(bool(is_test), model, folder.paths, folder.labels)


def find_photos(train: Any, test: Any) -> Photos | None:
    """None unless the sets are such that one model can move the photos of both."""
    splits = [folder_of(dataset) for dataset in (train, test) if dataset is not None]
    if not splits or not all(splits):
        return None
    folders = list(filter(None, splits))
    own, tested = folders[0].pipeline, folders[-1].pipeline
    if folders[0].classes != folders[-1].classes:
        odd = sorted(set(folders[0].classes) ^ set(folders[-1].classes))
        raise Error(f"only one of data and test has the class '{odd[0]}', so their numbers differ")
    fraction = USUAL_FRACTION if own.crop and test is None else tested.fraction
    if test is not None and (
        tested.crop
        or tested.flip
        or tested.erasing
        or (tested.size, tested.scale) != (own.size, own.scale)
    ):
        return None
    if (fraction is None) if own.crop else fraction != own.fraction:
        return None
    text, stored = "x", own.size
    if fraction:
        side = max(own.size) * max(SPARE_SIZE * bool(own.crop), 1 / fraction)
        stored = [math.ceil(side - 1e-6)] * 2
        settings = "".join(f", {key}={value}" for key, value in (own.crop or {}).items())
        callee = "random_resized_crop" if own.crop else "center_crop"
        text = f"{callee}(x, {own.size}{settings}, fraction={fraction})"
    text = f"random_flip({text}, p={own.flip})" if own.flip else text
    text = f"random_erasing({text}, {own.erasing})" if own.erasing else text
    return Photos(folders, [3, *stored], text)
