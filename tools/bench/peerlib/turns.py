"""Cases compile side by side, in processes of their own, and are then timed one at a time."""

import atexit
import contextlib
import fcntl
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

Figures = dict[str, Any]
Case = Callable[[], Callable[[], Figures]]
"""Compiles and warms up, and returns the function that measures. It has to be picklable."""
Key = TypeVar("Key")


@contextlib.contextmanager
def alone(folder: Path) -> Iterator[None]:
    """A peer that times its own kernels to choose among them needs the device to itself."""
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def serve(case: Case, parent: Connection) -> None:
    start = time.perf_counter()
    measure = case()
    parent.send({"setup_s": round(time.perf_counter() - start, 1)})
    parent.recv()
    parent.send(measure())
    # The next case waits for this process to end, and unloading a framework takes a second.
    atexit.register(os._exit, 0)


def receive(child: Connection) -> Figures:
    try:
        return child.recv()
    except EOFError:
        return {"failed": "see its error above"}


def take_turns(cases: Mapping[Key, Case], patience: float) -> Iterator[tuple[Key, Figures]]:
    """`patience` is the seconds that they may compile for, and that each may be timed for."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + patience
    children = {}
    for key, case in cases.items():
        pipe, end = context.Pipe()
        children[key] = context.Process(target=serve, args=(case, end)), pipe
        children[key][0].start()
        end.close()
    try:
        rows = {}
        for key, (process, pipe) in children.items():
            if pipe.poll(max(deadline - time.monotonic(), 0)):
                rows[key] = receive(pipe)
            else:
                process.kill()
                rows[key] = {"failed": "not compiled in time"}
        for key, (process, pipe) in children.items():
            if "failed" not in rows[key]:
                pipe.send("measure")
                if pipe.poll(patience):
                    rows[key] |= receive(pipe)
                else:
                    process.kill()
                    rows[key] = {"failed": "not measured in time"}
            process.join(10)
            yield key, rows[key]
    finally:
        for process, _ in children.values():
            process.kill()
