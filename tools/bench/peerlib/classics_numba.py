"""The classic kernels in Numba's CUDA. Each writes into an array that it is given."""

import math
from functools import cache, partial
from typing import Any

import numpy as np

# numba-cuda 0.30 refers to this alias, which NumPy 2.5 has dropped.
vars(np).setdefault("row_stack", np.vstack)

from numba import cuda, float32  # noqa: E402
from numba.cuda.random import (  # noqa: E402
    create_xoroshiro128p_states,
    xoroshiro128p_uniform_float32,
)

from .classics import Loaded, Problem  # noqa: E402

THREADS = 128
TILE = 16


def tiles(y: Any) -> tuple[int, int]:
    return math.ceil(y.shape[1] / TILE), math.ceil(y.shape[0] / TILE)


@cuda.jit
def clear(y: Any) -> None:
    i = cuda.grid(1)
    if i < y.size:
        y[i] = 0


@cache
def generators(darts: int) -> Any:
    return create_xoroshiro128p_states(THREADS * min(math.ceil(darts / THREADS), 1024), seed=0)


@cuda.jit
def throw_darts(states: Any, darts: int, y: Any) -> None:
    block_hits = cuda.shared.array(1, np.int32)
    if cuda.threadIdx.x == 0:
        block_hits[0] = 0
    cuda.syncthreads()
    thread, hits = cuda.grid(1), 0
    for _ in range(thread, darts, cuda.gridsize(1)):
        u = xoroshiro128p_uniform_float32(states, thread)
        v = xoroshiro128p_uniform_float32(states, thread)
        hits += u * u + v * v < float32(1)
    cuda.atomic.add(block_hits, 0, hits)
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        cuda.atomic.add(y, 0, float32(4 * block_hits[0] / darts))


def monte_carlo_pi(darts: int, y: Any) -> None:
    states = generators(darts)
    clear[1, 1](y)
    throw_darts[len(states) // THREADS, THREADS](states, darts, y)


@cuda.jit(fastmath=True)
def pull(x: Any, y: Any) -> None:
    others = cuda.shared.array((3, THREADS), float32)
    count, lane = x.shape[1], cuda.threadIdx.x
    i = min(cuda.grid(1), count - 1)
    px, py, pz = x[0, i], x[1, i], x[2, i]
    fx = fy = fz = float32(0)
    for first in range(0, count, THREADS):
        for axis in range(3):
            others[axis, lane] = x[axis, min(first + lane, count - 1)]
        cuda.syncthreads()
        for j in range(min(THREADS, count - first)):
            dx, dy, dz = others[0, j] - px, others[1, j] - py, others[2, j] - pz
            inverse = float32(1) / math.sqrt(dx * dx + dy * dy + dz * dz + float32(0.01))
            cube = inverse * inverse * inverse
            fx, fy, fz = fx + dx * cube, fy + dy * cube, fz + dz * cube
        cuda.syncthreads()
    y[0, i], y[1, i], y[2, i] = fx, fy, fz


def forces(x: Any, y: Any) -> None:
    pull[math.ceil(x.shape[1] / THREADS), THREADS](x, y)


@cuda.jit
def laplacian(x: Any, y: Any) -> None:
    j, i = cuda.grid(2)
    if i < y.shape[0] and j < y.shape[1]:
        around = x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2]
        y[i, j] = around - float32(4) * x[i + 1, j + 1]


def stencil(x: Any, y: Any) -> None:
    laplacian[tiles(y), (TILE, TILE)](x, y)


@cuda.jit(device=True)
def tiled_dot(a: Any, b: Any, i: int, j: int) -> Any:
    a_tile = cuda.shared.array((TILE, TILE), float32)
    b_tile = cuda.shared.array((TILE, TILE), float32)
    row, column, total = cuda.threadIdx.y, cuda.threadIdx.x, float32(0)
    for first in range(0, a.shape[1], TILE):
        in_a = i < a.shape[0] and first + column < a.shape[1]
        in_b = j < b.shape[1] and first + row < b.shape[0]
        a_tile[row, column] = a[i, first + column] if in_a else float32(0)
        b_tile[row, column] = b[first + row, j] if in_b else float32(0)
        cuda.syncthreads()
        for k in range(TILE):
            total += a_tile[row, k] * b_tile[k, column]
        cuda.syncthreads()
    return total


@cuda.jit
def multiply(a: Any, b: Any, y: Any) -> None:
    j, i = cuda.grid(2)
    total = tiled_dot(a, b, i, j)
    if i < y.shape[0] and j < y.shape[1]:
        y[i, j] = total


def matrix_product(a: Any, b: Any, y: Any) -> None:
    multiply[tiles(y), (TILE, TILE)](a, b, y)


@cuda.jit
def multiply_pairs(a: Any, b: Any, y: Any) -> None:
    j, i = cuda.grid(2)
    if i < y.shape[0] and j < y.shape[1]:
        y[i, j] = a[i] * b[j]


def outer_product(a: Any, b: Any, y: Any) -> None:
    multiply_pairs[tiles(y), (TILE, TILE)](a, b, y)


@cuda.jit
def contract(a: Any, b: Any, y: Any) -> None:
    j, i, k = cuda.grid(3)
    total = tiled_dot(a[k], b[:, k], i, j)
    if i < y.shape[0] and j < y.shape[1]:
        cuda.atomic.add(y, (i, j), total)


def contraction(a: Any, b: Any, y: Any) -> None:
    clear[math.ceil(y.size / THREADS), THREADS](y.ravel())
    contract[(*tiles(y), a.shape[0]), (TILE, TILE)](a, b, y)


def load(problem: Problem, device: str) -> Loaded:
    function, shape, x = globals()[problem.kernel], problem.shapes()[1], problem.input()
    arguments = problem.arguments(cuda.to_device(x) if x.size else None)
    y = cuda.device_array(shape or 1, np.float32)
    launch = partial(function, *arguments, y)
    launch()
    working = y.nbytes + (generators(*arguments).nbytes if function is monte_carlo_pi else 0)
    return Loaded(launch, cuda.synchronize, y.copy_to_host().reshape(shape), working)
