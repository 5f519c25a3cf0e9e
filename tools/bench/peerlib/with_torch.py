"""The module of `fusec export`: eager, in a CUDA graph, compiled, or with Triton kernels."""

import contextlib
import functools
import importlib.util
import sys
import time
from pathlib import Path
from typing import Any

import torch

from .worker import SCHEDULED_RATE, Job, Setting, count_lines, load_split

torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")


@functools.cache
def resident(folder: str, split: str, device: str) -> tuple[Any, Any]:
    images, labels = load_split(folder, split)
    return torch.tensor(images, device=device), torch.tensor(labels, device=device).long()


def export(job: Job, setting: Setting) -> tuple[Any, str]:
    """The module and its source."""
    name = f"{job.peer}_{job.mode}_{job.batch}_{job.channels}"
    path, form = Path(setting.folder, f"{name}.py"), "triton" if job.peer == "triton" else "torch"
    setting.ask_fusec("export", setting.model, *job.arguments, f"--to={form}", "-o", str(path))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module: Any = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    module.augment = lambda images, shift, flip: images
    return module, path.read_text(encoding="utf-8")


class Network:
    def __init__(self, job: Job, setting: Setting) -> None:
        self.job, self.on_gpu = job, setting.on_gpu
        device = "cuda" if setting.on_gpu else "cpu"
        self.module, source = export(job, setting)
        self.data, self.tests = (
            (images.view(-1, *self.module.INPUT_SHAPE), labels)
            for images, labels in (resident(setting.folder, s, device) for s in ("train", "test"))
        )
        torch.manual_seed(0)
        self.model, self.classes = self.module.Model().to(device), self.module.CLASSES
        self.optimizer = self.make_optimizer()
        self.loss: Any = lambda images, labels: self.module.loss_of(self.model(images), labels)
        if job.peer == "compile":
            # All networks of this process share the code of that lambda.
            torch._dynamo.config.cache_size_limit = 256
            mode = "max-autotune-no-cudagraphs" if self.on_gpu else None
            self.loss = torch.compile(self.loss, mode=mode, fullgraph=True, dynamic=False)

        recorded = self.on_gpu and job.peer != "eager"
        usual = 234 if recorded and len(self.weights()) <= 6 else 48 if self.on_gpu else 18
        self.steps, self.position = setting.steps_per_round(job, usual), 0
        # A graph reads fixed addresses, so each round's samples are copied here before it is timed.
        self.window = [part[: self.steps * job.batch].clone() for part in self.data]

        start = time.perf_counter()
        self.warm_up()
        self.facts = {
            "compile_s": time.perf_counter() - start,
            "peak_bytes": self.peak_bytes(),
            "lines": count_lines(source.split("\nSAVED_NAMES")[1].split("\ndef loss_of")[0]) - 1,
            "version": f"PyTorch {torch.__version__}",
        }
        self.train = self.take_steps
        if recorded:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.take_steps()
            self.train = self.graph.replay

    def make_optimizer(self) -> Any:
        # A schedule shows by changing the rate.
        trial, rate = self.module.make_optimizer(self.model), self.module.LEARNING_RATE
        schedule = self.module.make_schedule(trial, 100)
        trial.step()
        schedule.step()
        rate *= 1 if trial.param_groups[0]["lr"] == rate else SCHEDULED_RATE
        extra = {"capturable": True} if self.on_gpu and "betas" in trial.defaults else {}
        return self.module.make_optimizer(self.model, rate, fused=True, **extra)

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def step(self, index: int) -> None:
        batch = slice(index * self.job.batch, (index + 1) * self.job.batch)
        self.optimizer.zero_grad()
        self.loss(self.window[0][batch], self.window[1][batch]).backward()
        self.optimizer.step()

    def take_steps(self) -> None:
        for index in range(self.steps):
            self.step(index)

    def warm_up(self) -> None:
        """On a stream of its own, as recording a graph requires."""
        self.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if self.on_gpu else contextlib.nullcontext():
            for index in range(3):
                self.step(index % self.steps)
        self.wait()

    def peak_bytes(self) -> int:
        """Without the samples and the libraries' standing workspaces. The CPU keeps no count."""
        if not self.on_gpu:
            return 0
        with torch.cuda.stream(torch.cuda.Stream()):
            self.step(0)
            self.optimizer.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.step(0)
        self.wait()
        held = list(self.model.state_dict().values())
        held += [value for state in self.optimizer.state.values() for value in state.values()]
        standing = sum(value.nbytes for value in held if torch.is_tensor(value))
        return torch.cuda.max_memory_allocated() - before + standing

    def run(self) -> float:
        size, samples = len(self.window[1]), len(self.data[1])
        chosen = (torch.arange(size, device=self.data[1].device) + self.position) % samples
        self.position += size
        for part, whole in zip(self.window, self.data, strict=True):
            part.copy_(whole[chosen])
        self.wait()
        start = time.perf_counter()
        self.train()
        self.wait()
        return time.perf_counter() - start

    def weights(self) -> dict[str, Any]:
        layers = [(name, value) for name, value in self.model.named_parameters() if value.dim() > 1]
        return {name: value.detach().cpu().numpy().copy() for name, value in layers}

    def accuracy(self) -> float:
        return self.module.evaluate(self.model, *self.tests, self.job.batch)["test_accuracy"]

    def profile(self) -> dict[str, float]:
        if self.job.peer != "triton" or not self.on_gpu:
            return {}
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self.train()
            self.wait()
        # A Triton kernel has the name of its function.
        events = [event for event in profiler.key_averages() if hasattr(self.module, event.key)]
        return {"normalization_us": sum(event.device_time_total for event in events) / self.steps}
