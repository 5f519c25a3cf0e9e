"""Times a peer's kernels as `fusec time` does its own: by CUPTI's records of their durations.

PyTorch's profiler reads those for every library in the process, and they hold no launch overhead.
"""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from .classics import Loaded

ROUNDS, CALLS = 6, 5


def device_events(work: Callable[[], Any]) -> list[tuple[str, float]]:
    """The name and the microseconds of each kernel, copy and fill, in their order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        # Records at the very ends of the trace can be dropped.
        time.sleep(0.005)
        work()
        time.sleep(0.005)
    return [
        (event.name, event.time_range.elapsed_us())
        for event in sorted(profiler.events(), key=lambda event: event.time_range.start)
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]


@functools.cache
def start_profiler() -> None:
    """Its first use takes seconds."""
    device_events(lambda: torch.ones(1, device="cuda"))


def times_of_calls(events: list[tuple[str, float]], calls: int) -> list[float]:
    """Leaves out what does not happen in each call, and bears the loss of a few records."""
    by_name = defaultdict(list)
    for name, microseconds in events:
        by_name[name].append(microseconds)
    parts = [
        [sum(times[end - each : end]) for end in range(each, len(times) + 1, each)]
        for times in by_name.values()
        if (each := round(len(times) / calls))
    ]
    if not parts:
        raise RuntimeError("the profiler recorded no kernels; try --clock host")
    return [sum(call) for call in zip(*parts, strict=False)]


def run(loaded: Loaded, calls: int) -> None:
    for _ in range(calls):
        loaded.launch()
    loaded.wait()


def device_rounds(loaded: Loaded) -> list[float]:
    times = times_of_calls(device_events(lambda: run(loaded, ROUNDS * CALLS)), ROUNDS * CALLS)
    return [statistics.median(times[at : at + CALLS]) for at in range(0, len(times), CALLS)][
        :ROUNDS
    ]


def host_rounds(loaded: Loaded) -> list[float]:
    def once(calls: int) -> float:
        start = time.perf_counter()
        run(loaded, calls)
        return (time.perf_counter() - start) * 1e6 / calls

    calls = max(round(5000 / once(1)), 1)
    return [once(calls) for _ in range(ROUNDS)]
