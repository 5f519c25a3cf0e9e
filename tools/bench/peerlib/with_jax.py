"""JAX at its best: a whole pass over resident data as one jitted, unrolled scan."""

import json
import math
import os
import threading
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .jax_source import Translation
from .worker import SCHEDULED_RATE, Job, Setting, count_lines, load_split

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
TEST_SAMPLES, TEST_BATCH = 2000, 250
resident: dict[Any, Any] = {}  # Networks with one batch size share their samples.
resident_lock = threading.Lock()


def conv(x: Any, weight: Any, stride: int, padding: int, groups: int) -> Any:
    return jax.lax.conv_general_dilated(
        x, weight, (stride, stride), [(padding, padding)] * 2, feature_group_count=groups
    )


def linear(x: Any, weight: Any) -> Any:
    return (x.reshape(len(x), -1) @ weight.T)[:, :, None, None]


def pool(x: Any, kernel: int, stride: int, padding: int, kind: str) -> Any:
    if kernel == stride and padding == 0:  # XLA's gradient of a window's maximum is slow.
        (n, c), rows, columns = x.shape[:2], x.shape[2] // kernel, x.shape[3] // kernel
        tiles = x[:, :, : rows * kernel, : columns * kernel]
        return getattr(tiles.reshape(n, c, rows, kernel, columns, kernel), kind)((3, 5))
    start, combine = (-math.inf, jax.lax.max) if kind == "max" else (0.0, jax.lax.add)
    pads = [(0, 0)] * 2 + [(padding, padding)] * 2
    window, strides = (1, 1, kernel, kernel), (1, 1, stride, stride)
    return jax.lax.reduce_window(x, start, combine, window, strides, pads)


def reduce(kind: str, x: Any, axes: tuple[int, ...], groups: int) -> Any:
    if kind == "count":
        return float(math.prod(x.shape[axis] for axis in axes) // max(groups, 1))
    if not groups:
        return getattr(x, kind)(axes, keepdims=True)
    grouped = x.reshape(len(x), groups, -1, *x.shape[2:])
    result = getattr(grouped, kind)(tuple(axis + (axis > 0) for axis in axes), keepdims=True)
    return jnp.repeat(result[:, :, 0], grouped.shape[2], axis=1)


def dropout(x: Any, p: float, training: bool, step: Any, stream: int) -> Any:
    if not training or p in (0, 1):
        return x * (1 - p) if training else x
    key = jax.random.fold_in(jax.random.key(stream), step)
    return jnp.where(jax.random.bernoulli(key, 1 - p, x.shape), x / (1 - p), 0)


HELPERS = {
    **{helper.__name__: helper for helper in (conv, linear, reduce, dropout)},
    "max_pool": lambda x, *window: pool(x, window[0], window[1], window[2], "max"),
    "mean_pool": lambda x, k, stride, padding: pool(x, k, stride, padding, "sum") / k**2,
    "jax": jax,
    "jnp": jnp,
}


def count_moments(model: Translation) -> int:
    return 2 if model.optimizer != "sgd" else 1 if model.recipe["momentum"] else 0


def update(model: Translation, value: Any, grad: Any, moments: Any, step: Any) -> tuple[Any, Any]:
    """One tensor's, as PyTorch's optimizers make it."""
    recipe = model.recipe
    rate, decay = recipe["lr"] * (SCHEDULED_RATE if model.scheduled else 1), recipe["weight_decay"]
    if model.optimizer == "adamw":
        value = value * (1 - rate * decay)
    elif decay:
        grad = grad + decay * value
    if model.optimizer == "sgd":
        if moments:
            moments = [recipe["momentum"] * moments[0] + grad]
            grad = grad + recipe["momentum"] * moments[0] if recipe["nesterov"] else moments[0]
        return value - rate * grad, moments
    beta1, beta2 = float(recipe["beta1"]), float(recipe["beta2"])
    first = beta1 * moments[0] + (1 - beta1) * grad
    second = beta2 * moments[1] + (1 - beta2) * grad * grad
    root = jnp.sqrt(second / (1 - beta2**step)) + recipe["eps"]
    return value - rate / (1 - beta1**step) * first / root, [first, second]


class Network:
    def __init__(self, job: Job, setting: Setting) -> None:
        self.device = jax.devices("gpu" if setting.on_gpu else "cpu")[0]
        self.setting = setting
        path = Path(setting.folder, f"jax_{job.mode}_{job.batch}_{job.channels}.json")
        setting.ask_fusec("export", setting.model, *job.arguments, "--to=json", "-o", str(path))
        self.model = model = Translation(json.loads(path.read_bytes()))
        source, functions = model.source(), dict[str, Any](HELPERS)
        exec(source, functions)
        self.forward, self.classes = functions["forward"], model.nodes[model.output].shape["c"]

        # Unrolling hides the loop's overhead, which only a short step would notice.
        short = setting.on_gpu and model.layers <= 6
        self.steps = setting.steps_per_round(job, 936 if short else 128 if setting.on_gpu else 18)
        unroll = min(9, self.steps) if short else 1
        self.steps -= self.steps % unroll
        self.data = self.batches("train", self.steps, job.batch)
        self.state = jax.device_put(self.first_state(functions["init"]), self.device)

        def train(state: Any, data: Any) -> Any:
            return jax.lax.scan(self.step, state, data, unroll=unroll)[0]

        start = time.perf_counter()
        self.train = jax.jit(train).lower(self.state, self.data).compile()
        seconds, memory = time.perf_counter() - start, self.train.memory_analysis()
        held = sum(leaf.nbytes for leaf in jax.tree.leaves(self.state))
        self.facts = {
            "compile_s": seconds,
            "peak_bytes": held + memory.temp_size_in_bytes if memory else 0,
            "lines": count_lines(source),
            "version": f"JAX {jax.__version__}",
        }
        tests = min(len(load_split(setting.folder, "test")[1]), TEST_SAMPLES)
        self.tests = self.batches("test", max(tests // TEST_BATCH, 1), min(tests, TEST_BATCH))
        self.score = jax.jit(self.right_share).lower(self.state, self.tests).compile()

    def batches(self, split: str, count: int, batch: int) -> Any:
        """Normalized ahead of time."""
        key, node = (split, count, batch), self.model.input
        with resident_lock:
            if key not in resident:
                images, labels = (
                    array[: count * batch] for array in load_split(self.setting.folder, split)
                )
                images = (images - np.float32(node.attributes["mean"])) / node.attributes["std"]
                arrays = images.reshape(count, batch, *images.shape[1:]), labels.reshape(count, -1)
                resident[key] = jax.device_put(arrays, self.device)
            return resident[key]

    def first_state(self, init: Any) -> Any:
        random = np.random.default_rng(0)

        def uniform(shape: tuple[int, ...], fill: float, bound: float) -> Any:
            return (fill + random.uniform(-bound, bound, shape)).astype(np.float32)

        parameters: dict[str, Any] = {}
        statistics: dict[str, Any] = {}
        init(uniform, parameters, statistics)
        count = count_moments(self.model)
        moments = {name: [np.zeros_like(value)] * count for name, value in parameters.items()}
        return parameters, statistics, moments, np.int32(1)

    def step(self, state: Any, batch: Any) -> tuple[Any, None]:
        parameters, statistics, moments, step = state
        images, labels = batch
        smoothing = self.model.recipe["label_smoothing"]
        targets = jax.nn.one_hot(labels, self.classes) * (1 - smoothing) + smoothing / self.classes

        def loss(trained: Any) -> tuple[Any, Any]:
            logits, updates = self.forward(trained | statistics, images, True, step)
            return -(jax.nn.log_softmax(logits) * targets).sum() / len(labels), updates

        grads, updates = jax.grad(loss, has_aux=True)(parameters)
        stepped = {
            name: update(self.model, value, grads[name], moments[name], step.astype(np.float32))
            for name, value in parameters.items()
        }
        parameters, moments = ({name: pair[i] for name, pair in stepped.items()} for i in (0, 1))
        statistics = {
            name: jnp.zeros_like(old) + updates.get(name, old) for name, old in statistics.items()
        }
        return (parameters, statistics, moments, step + 1), None

    def right_share(self, state: Any, tests: Any) -> Any:
        def classify(images: Any) -> Any:
            return self.forward(state[0] | state[1], images, False, 0)[0].argmax(1)

        return (jax.lax.map(classify, tests[0]) == tests[1]).mean()

    def run(self) -> float:
        start = time.perf_counter()
        self.state = jax.block_until_ready(self.train(self.state, self.data))
        return time.perf_counter() - start

    def weights(self) -> dict[str, Any]:
        layers = {name for name in self.state[0] if "o" in self.model.nodes[name].shape}
        return {name: np.array(self.state[0][name]) for name in layers}

    def accuracy(self) -> float:
        return float(self.score(self.state, self.tests))

    def profile(self) -> dict[str, float]:
        return {}
