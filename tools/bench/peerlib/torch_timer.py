"""Times PyTorch as it is fastest: on a GPU, many steps are one CUDA graph."""

import statistics
import time
from collections.abc import Callable

import torch


def step_timer(step: Callable[[int], object], steps: int, device: str) -> Callable[[], float]:
    """Returns a function that measures the median microseconds per step."""

    def run() -> None:
        for index in range(steps):
            step(index)

    replay, wait = run, torch.get_device_module(device).synchronize
    if device == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for index in range(3):
                step(index % steps)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        replay = graph.replay

    def once() -> float:
        wait()
        start = time.perf_counter()
        replay()
        wait()
        return (time.perf_counter() - start) * 1e6 / steps

    once()
    return lambda: round(statistics.median(once() for _ in range(7)), 1)
