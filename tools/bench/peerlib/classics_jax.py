"""The classic kernels in JAX, under jit."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .classics import Loaded, Problem


def monte_carlo_pi(darts: int, key: Any) -> Any:
    u, v = (jax.random.uniform(part, darts) for part in jax.random.split(key))
    return 4 * jnp.mean(u * u + v * v < 1)


def forces(x: Any) -> Any:
    dx, dy, dz = (along - along[:, None] for along in x)
    inverse_cube = jax.lax.rsqrt(dx * dx + dy * dy + dz * dz + 0.01) ** 3
    return jnp.stack([(d * inverse_cube).sum(1) for d in (dx, dy, dz)])


def stencil(x: Any) -> Any:
    return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]


def matrix_product(a: Any, b: Any) -> Any:
    return jnp.matmul(a, b, precision="highest")


def outer_product(a: Any, b: Any) -> Any:
    return jnp.outer(a, b)


def contraction(a: Any, b: Any) -> Any:
    return jnp.einsum("kil,lkj->ij", a, b, precision="highest")


def load(problem: Problem, device: str) -> Loaded:
    function = globals()[problem.kernel]
    arguments = problem.arguments(jnp.asarray(problem.input()))
    if function is monte_carlo_pi:
        function, arguments = partial(function, *arguments), (jax.random.key(0),)
    compiled = jax.jit(function).lower(*arguments).compile()
    last, memory = compiled(*arguments), compiled.memory_analysis()

    def launch() -> None:
        nonlocal last
        last = compiled(*arguments)

    working = memory.output_size_in_bytes + memory.temp_size_in_bytes if memory else 0
    return Loaded(launch, lambda: last.block_until_ready(), np.asarray(last), working)
