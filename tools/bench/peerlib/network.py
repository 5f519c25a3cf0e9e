"""A network of the ladder as a list of layers, which each peer runs with its own functions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

RATE, MOMENTUM = 0.01, 0.9
NORMALIZATIONS = {"batchnorm": "w", "layernorm": "w", "evonorm_b0": "wv"}
"""With the parameters that start at 1. Each has a bias, b, too."""


@dataclass(frozen=True)
class Network:
    layers: list[dict[str, Any]]
    """The nodes of `fusec export --to json`, from the input to the logits."""
    data: Path

    @property
    def batch(self) -> int:
        return self.layers[0]["sizes"][0]

    def batches(self, steps: int) -> tuple[Any, Any]:
        """At most so many, normalized ahead of time: [step, n, c, h, w] and [step, n]."""
        arrays, source = np.load(self.data), self.layers[0]["attributes"]
        count = min(steps, len(arrays["y_train"]) // self.batch) * self.batch
        images = (arrays["x_train"][:count] / np.float32(255) - source["mean"]) / source["std"]
        labels = arrays["y_train"][:count].astype(np.int64)
        return images.reshape(-1, *self.layers[0]["sizes"]), labels.reshape(-1, self.batch)

    def first_weights(self) -> dict[str, Any]:
        random, weights = np.random.default_rng(0), dict[str, Any]()
        for i, layer in enumerate(self.layers):
            given, channels = layer["attributes"], layer["sizes"][1]
            if layer["op"] in ("conv2d", "linear"):
                inputs = self.layers[layer["inputs"][0]]["sizes"][1] // int(given.get("groups", 1))
                shape = (inputs, *[int(given["kernel"])] * 2) if "kernel" in given else (inputs,)
                weights[f"w{i}"] = (
                    random.uniform(-1, 1, (channels, *shape)) / math.prod(shape) ** 0.5
                )
            for name in NORMALIZATIONS.get(layer["op"], ""):
                weights[f"{name}{i}"] = np.ones(channels)
            if f"w{i}" in weights and given.get("bias", True):
                weights[f"b{i}"] = np.zeros(channels)
        return {name: value.astype(np.float32) for name, value in weights.items()}

    def flops(self) -> int:
        """Of a step's products. The images need no gradient."""
        weights = self.first_weights()
        return sum(
            (4 if i <= self.first_product else 6)
            * math.prod(layer["sizes"])
            * weights[f"w{i}"][0].size
            for i, layer in enumerate(self.layers)
            if layer["op"] in ("conv2d", "linear")
        )

    @property
    def first_product(self) -> int:
        return next(i for i, one in enumerate(self.layers) if one["op"] in ("conv2d", "linear"))

    def forward(
        self, functions: Mapping[str, Callable[..., Any]], weights: Any, images: Any
    ) -> Any:
        values = [images]
        for i, layer in enumerate(self.layers[1:], 1):
            own = {name: weights[f"{name}{i}"] for name in "wbv" if f"{name}{i}" in weights}
            for name in ("kernel", "stride", "padding", "groups"):
                if name in layer["attributes"] and layer["op"] != "mean":
                    own[name] = int(layer["attributes"][name])
            values.append(functions[layer["op"]](*[values[j] for j in layer["inputs"]], **own))
        return values[-1]
