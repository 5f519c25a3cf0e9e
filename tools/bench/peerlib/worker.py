"""What every peer has in common: a process that compiles its networks, then times them."""

import functools
import importlib
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

ROUNDS = 6
# The peers follow no schedule: a model that has one trains at this part of its peak rate.
SCHEDULED_RATE = 0.25


@dataclass
class Job:
    peer: str
    mode: str
    batch: int
    channels: int
    arguments: list[str]
    epochs: float  # That fusec trained this mode for, or 0.
    accuracy: float  # That fusec reached.

    def result(self, **values: Any) -> dict[str, Any]:
        place = {"mode": self.mode, "batch": self.batch, "channels": self.channels}
        return {"system": self.peer, **place, "error": "", **values}


@dataclass(frozen=True)
class Setting:
    fusec: str
    model: str
    folder: str  # Holds the data set, and may hold more.
    on_gpu: bool
    steps: int | None
    threads: int

    def ask_fusec(self, *words: str) -> str:
        done = subprocess.run([self.fusec, *words], capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(done.stderr)
        return done.stdout

    def steps_per_round(self, job: Job, usual: int) -> int:
        steps = min(self.steps or usual, len(load_split(self.folder, "train")[1]) // job.batch)
        if steps < 1:
            raise RuntimeError("the data set is smaller than a batch")
        return steps


class Trainee(Protocol):
    """A network that a peer has compiled."""

    steps: int
    classes: int
    facts: dict[str, Any]  # compile_s, peak_bytes, lines and version.

    def run(self) -> float:
        """Trains for `steps` steps with no wait between them, and returns the seconds."""

    def weights(self) -> dict[str, Any]:
        """A copy of those of the convolutions and linear layers."""

    def accuracy(self) -> float: ...

    def profile(self) -> dict[str, float]:
        """More facts, for which a profiler has to be attached."""


@functools.cache
def load_split(folder: str, split: str) -> tuple[Any, Any]:
    """Images in 0..1, and labels."""
    images = np.load(Path(folder, f"{split}_images.npy"))
    scale = np.float32(255 if images.dtype == np.uint8 else 1)
    return images.astype(np.float32) / scale, np.load(Path(folder, f"{split}_labels.npy"))


def framework_of(peer: str) -> str:
    return "jax" if peer == "jax" else "torch"


def count_lines(source: str) -> int:
    lines = [line.strip() for line in source.splitlines()]
    return sum(1 for line in lines if line and not line.startswith(("#", '"""')))


def measure(job: Job, trainee: Trainee, samples: int) -> dict[str, Any]:
    """A step that skipped a kernel would be fast, so a time only counts if the network learns."""
    trainee.run()
    before = trainee.weights()
    rounds = [trainee.run() * 1e6 / trainee.steps for _ in range(ROUNDS)]
    for name, values in trainee.weights().items():
        if not np.isfinite(values).all() or np.array_equal(values, before[name]):
            return job.result(error=f"it does not learn: {name} did not change, or is not finite")

    # It goes on for as many epochs as fusec had, if that is quick.
    per_round = trainee.steps * job.batch / samples
    epochs, deadline = (ROUNDS + 1) * per_round, time.perf_counter() + 2
    while epochs < job.epochs and time.perf_counter() < deadline:
        trainee.run()
        epochs += per_round
    accuracy, chance = trainee.accuracy(), 1 / trainee.classes
    needed = (chance + (job.accuracy if job.accuracy > chance else (1 + chance) / 2)) / 2
    if accuracy < needed:
        return job.result(error=f"it does not learn: {accuracy:.1%} is right, below {needed:.1%}")
    return job.result(step_rounds_us=rounds, epochs=epochs, test_accuracy=accuracy, **trainee.facts)


def failure(job: Job, error: Exception) -> dict[str, Any]:
    return job.result(error=" ".join(f"{type(error).__name__}: {error}".split())[:600])


def serve(pipe: Any, jobs: list[Job], setting: Setting) -> None:
    """Says "ready", waits for "go", and sends each job with its result, perhaps more than once."""

    module = importlib.import_module("peerlib.with_" + framework_of(jobs[0].peer))

    def prepare(job: Job) -> Any:
        try:
            return module.Network(job, setting)
        except Exception as error:
            return error

    samples = len(load_split(setting.folder, "train")[1])
    if setting.threads > 1:
        with ThreadPoolExecutor(setting.threads) as pool:
            trainees = list(pool.map(prepare, jobs))
    else:
        trainees = [prepare(job) for job in jobs]
    pipe.send("ready")
    pipe.recv()

    timed = []
    for job, trainee in zip(jobs, trainees, strict=True):
        try:
            if isinstance(trainee, Exception):
                raise trainee
            timed.append((job, trainee, result := measure(job, trainee, samples)))
        except Exception as error:
            result = failure(job, error)
        pipe.send((job, result))
    for job, trainee, result in timed:
        if not result["error"] and (facts := trainee.profile()):
            pipe.send((job, result | facts))
    pipe.close()
