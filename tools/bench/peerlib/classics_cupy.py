"""The classic kernels in CuPy."""

from functools import partial
from typing import Any

import cupy as cp

from .classics import Loaded, Problem

hits = cp.ElementwiseKernel("float32 u, float32 v", "float32 hit", "hit = u * u + v * v < 1")


def monte_carlo_pi(darts: int) -> Any:
    u, v = cp.random.rand(2, darts, dtype=cp.float32)
    # A ReductionKernel would add them all in one block.
    return hits(u, v).sum() * cp.float32(4 / darts)


pull = cp.ElementwiseKernel(
    "float32 x, float32 y, float32 z, raw float32 others, int32 count",
    "float32 fx, float32 fy, float32 fz",
    """float sx = 0, sy = 0, sz = 0;
    for (int j = 0; j < count; j++) {
      float dx = others[j] - x, dy = others[count + j] - y, dz = others[2 * count + j] - z;
      float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + 0.01f);
      float cube = inverse * inverse * inverse;
      sx += dx * cube, sy += dy * cube, sz += dz * cube;
    }
    fx = sx, fy = sy, fz = sz;""",
)


def forces(x: Any) -> Any:
    y = cp.empty_like(x)
    pull(*x, x.ravel(), cp.int32(x.shape[1]), *y)
    return y


laplacian = cp.ElementwiseKernel("T a, T b, T c, T d, T e", "T y", "y = a + b + c + d - 4 * e")


def stencil(x: Any) -> Any:
    return laplacian(x[:-2, 1:-1], x[2:, 1:-1], x[1:-1, :-2], x[1:-1, 2:], x[1:-1, 1:-1])


def matrix_product(a: Any, b: Any) -> Any:
    return a @ b


def outer_product(a: Any, b: Any) -> Any:
    return cp.outer(a, b)


def contraction(a: Any, b: Any) -> Any:
    return cp.einsum("kil,lkj->ij", a, b)


def load(problem: Problem, device: str) -> Loaded:
    launch = partial(globals()[problem.kernel], *problem.arguments(cp.asarray(problem.input())))
    result = launch().get()
    pool = cp.cuda.MemoryPool()  # It keeps what is freed, so its size is the peak.
    with cp.cuda.using_allocator(pool.malloc):
        launch().get()
    return Loaded(launch, cp.cuda.Device().synchronize, result, pool.total_bytes())
