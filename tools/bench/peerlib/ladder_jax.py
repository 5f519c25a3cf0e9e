"""A network of the ladder in JAX, channels last, as a jitted scan, and under vmap if many."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .network import MOMENTUM, RATE, Network
from .turns import Figures


def conv2d(x: Any, w: Any, kernel: int, stride: int, padding: int, groups: int, b: Any = 0) -> Any:
    window = (stride, stride), [(padding, padding)] * 2
    layouts = "NHWC", "OHWI", "NHWC"
    y = jax.lax.conv_general_dilated(
        x, w, *window, feature_group_count=groups, dimension_numbers=layouts
    )
    return y + b


def conv2d_of_patches(
    x: Any, w: Any, kernel: int, stride: int, padding: int, groups: int, b: Any = 0
) -> Any:
    """Under vmap a convolution becomes a grouped one, which may be slower than this product."""
    if groups > 1:
        return conv2d(x, w, kernel, stride, padding, groups, b)
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    taps = [slice(i, i + x.shape[1] - kernel + 1, stride) for i in range(kernel)]
    patches = jnp.concatenate([x[:, rows, columns] for rows in taps for columns in taps], -1)
    return patches @ w.reshape(len(w), -1).T + b


def maxpool2d(x: Any, kernel: int, stride: int, padding: int) -> Any:
    """As a reshape, since XLA's gradient of a window's maximum is slow."""
    assert (stride, padding) == (kernel, 0)
    size = x.shape[1] // kernel
    whole = x[:, : size * kernel, : size * kernel]
    return whole.reshape(len(x), size, kernel, size, kernel, -1).max((2, 4))


def normalization(*axes: int) -> Callable[..., Any]:
    return lambda x, w, b: (jax.nn.standardize(x.astype(jnp.float32), axes) * w + b).astype(x.dtype)


def evonorm_b0(x: Any, w: Any, b: Any, v: Any) -> Any:
    def std(*axes: int) -> Any:
        return (x.var(axes, keepdims=True) + 1e-5) ** 0.5

    return x / jnp.maximum(std(0, 1, 2), v * x + std(1, 2)) * w + b


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "conv2d": conv2d,
    "linear": lambda x, w, b=0: x @ w.T + b,
    "maxpool2d": maxpool2d,
    "batchnorm": normalization(0, 1, 2),
    "layernorm": normalization(1, 2, 3),
    "evonorm_b0": evonorm_b0,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "add": jnp.add,
    "flatten": lambda x: x.reshape(len(x), -1),
    "mean": lambda x: x.mean((1, 2)),
}


def prepare(
    network: Network, system: str, half: bool, models: int, alone: AbstractContextManager[Any]
) -> Callable[[], Figures]:
    kind = jnp.bfloat16 if half else jnp.float32
    functions = FUNCTIONS | ({"conv2d": conv2d_of_patches} if system == "matmul" else {})

    def loss_of(weights: Any, images: Any, labels: Any) -> Any:
        rounded = jax.tree.map(lambda one: one.astype(kind), weights)
        logits = network.forward(functions, rounded, images).astype(jnp.float32)
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 10)).sum() / len(labels)

    def step(state: Any, batch: Any) -> Any:
        weights, velocity = state
        loss, gradient = jax.value_and_grad(loss_of)(weights, *batch)
        velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradient)
        return (jax.tree.map(lambda w, v: w - RATE * v, weights, velocity), velocity), loss

    # Unrolling hides the loop's overhead, which only a short step would notice.
    short = network.flops() * models < 5e9 and jax.default_backend() != "cpu"
    images, labels = network.batches(450 if short else 24)
    data = jnp.asarray(np.moveaxis(images, 2, -1), kind), jnp.asarray(labels)
    weights = network.first_weights()
    weights = {name: np.moveaxis(w, 1, -1) if w.ndim == 4 else w for name, w in weights.items()}
    state = weights, jax.tree.map(np.zeros_like, weights)

    def scan(state: Any, data: Any) -> Any:
        return jax.lax.scan(step, state, data, unroll=9 if short else 1)

    if models > 1:  # They even share their batches.
        state = jax.tree.map(lambda one: np.stack([one] * models), state)
    train, state = jax.jit(jax.vmap(scan, (0, None)) if models > 1 else scan), jax.device_put(state)

    def once() -> tuple[float, float]:
        nonlocal state
        start = time.perf_counter()
        state, losses = train(state, data)
        loss = float(np.asarray(losses)[..., -1].mean())
        return (time.perf_counter() - start) * 1e6 / len(labels) / models, loss

    def measure() -> Figures:
        times, losses = zip(*(once() for _ in range(7)), strict=True)
        return {"step_us": statistics.median(times), "loss": losses[-1]}

    with alone:  # XLA tunes its kernels while it compiles.
        once()
    return measure
