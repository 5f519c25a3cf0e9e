"""Hands a sweep's waves to Ray, which schedules them and runs again what a lost worker held.

The sweep starts this module with a socket as its standard input: see runtime/sweep/RayPool.cpp.

usage: python -m fusec._ray ADDRESS|local auto|cuda|cpu
"""

import contextlib
import json
import os
import select
import site
import socket
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fusec import _core

LOST_WORKERS_PER_WAVE = 5
workers: dict[str, _core.Worker] = {}
"""In a process of the cluster: the one for the sweep that it served last."""


def train(sweep: str, data: Any, on_gpu: bool, wave: bytes) -> bytes:
    try:
        if sweep not in workers:
            workers.clear()
            workers[sweep] = _core.Worker(data, on_gpu)
        return workers[sweep].train(wave)
    except _core.Error as error:
        return failure(f"on {socket.gethostname()}: {error}")


def failure(message: str) -> bytes:
    return json.dumps({"error": message}).encode()


class Sweep:
    """The other end of the socket. Its methods raise EOFError once it has gone."""

    def __init__(self) -> None:
        # Ray's processes must not inherit it, or they would keep it open.
        self.socket = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def read(self, size: int) -> bytes:
        content = bytearray()
        while len(content) < size:
            if not (piece := self.socket.recv(min(size - len(content), 1 << 24))):
                raise EOFError
            content += piece
        return bytes(content)

    def receive(self) -> bytes:
        return self.read(int.from_bytes(self.read(8), sys.byteorder))

    def send(self, message: bytes) -> None:
        self.socket.sendall(len(message).to_bytes(8, sys.byteorder) + message)

    def check_waiting(self) -> None:
        if select.select([self.socket], [], [], 0)[0]:
            raise EOFError


def private_environment(home: Path) -> dict[str, str]:
    """Keeps a new Ray on the loopback interface. Even with its statistics off, it would ask
    cloud providers' servers where it runs, unless its home folder describes the cluster, and
    may report that they are off."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    }


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as home:
        local: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
        if local:
            os.environ.update(private_environment(Path(home)))
        try:
            import ray
        except ImportError:
            raise _core.Error("a sweep on Ray needs the extra: pip install 'fusec[ray]'") from None
        ray.init(address, logging_level="ERROR", **local)
        try:
            yield ray
        finally:
            ray.shutdown()


def serve(sweep: Sweep, ray: Any, device: str) -> None:
    resources = ray.cluster_resources()
    on_gpu = device == "cuda" or (device == "auto" and "GPU" in resources)
    unit = "GPU" if on_gpu else "CPU"
    if (count := int(resources.get(unit, 0))) < 1:
        raise _core.Error(f"the Ray cluster has no {unit}")
    nodes = sum(node["Alive"] and unit in node["Resources"] for node in ray.nodes())
    description = f"Ray, with {count} {unit}{'s' * (count > 1)} on {nodes} node{'s' * (nodes > 1)}"
    greeting = {"kind": "cuda" if on_gpu else "cpu", "workers": count, "description": description}
    sweep.send(json.dumps(greeting).encode())

    # Ray copies an object to each node once, where all workers read it from shared memory.
    data, name = ray.put(np.frombuffer(sweep.receive(), np.uint8)), uuid.uuid4().hex
    needs = {"num_gpus": 1, "num_cpus": 0} if on_gpu else {"num_cpus": 1}
    task = ray.remote(max_retries=LOST_WORKERS_PER_WAVE, **needs)(train)
    while True:
        waves = [sweep.receive() for _ in range(int(sweep.receive()))]
        pending = [task.remote(name, data, on_gpu, wave) for wave in waves]
        while pending:
            sweep.check_waiting()
            done, pending = ray.wait(pending, timeout=0.5)
            for delivery in done:
                sweep.send(ray.get(delivery))


def main(address: str, device: str) -> None:
    sweep = Sweep()
    try:
        with connected(address) as ray, contextlib.suppress(EOFError, ConnectionResetError):
            serve(sweep, ray, device)
    except KeyboardInterrupt:
        pass  # The sweep has had it too.
    except Exception as error:
        cause = str(error) if isinstance(error, _core.Error) else f"Ray at {address}: {error}"
        with contextlib.suppress(OSError):
            sweep.send(failure(cause))


if __name__ == "__main__":
    # By its own name, so that workers import `train` with their `workers`, and get no copies.
    from fusec import _ray

    _ray.main(*sys.argv[1:])
