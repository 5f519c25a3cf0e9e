"""Measures the Python package against torch.compile on a GPU, and prints a JSON line per case.

torch.compile gets TF32, resident data, a fused optimizer and one CUDA graph over many steps.
The resnet18 cases are one plain loop under each back end, compiled with empty caches.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import fusec
import fusec.torch
import torch
import torch.nn.functional as F
from peerlib.torch_timer import step_timer
from peerlib.turns import Figures, take_turns
from torch import Tensor, nn

MEAN, STD, BATCH = 0.1307, 0.3081, 64


class MnistNet(nn.Module):
    """The layers of PyTorch's MNIST example."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.dropout1, self.dropout2 = nn.Dropout(0.25), nn.Dropout(0.5)
        self.fc1, self.fc2 = nn.Linear(9216, 128), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        features = F.max_pool2d(F.relu(self.conv2(F.relu(self.conv1(x)))), 2)
        hidden = F.relu(self.fc1(torch.flatten(self.dropout1(features), 1)))
        return F.log_softmax(self.fc2(self.dropout2(hidden)), dim=1)


class EvoNormB0(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(channels, 1, 1))
        self.v = nn.Parameter(torch.ones(channels, 1, 1))
        self.running_var = nn.Buffer(torch.ones(channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        var, count = x.var((0, 2, 3), correction=0)[:, None, None], x.numel() / x.shape[1]
        self.running_var.lerp_(var.detach() * (count / (count - 1)), 0.1)
        instance = (x.var((2, 3), correction=0, keepdim=True) + 1e-5).sqrt()
        return (
            x / torch.maximum((var + 1e-5).sqrt(), self.v * x + instance) * self.weight + self.bias
        )


def compiled(function: Any, mode: str, device: str) -> Any:
    options: Figures = {"mode": mode} if device == "cuda" else {"backend": "aot_eager"}
    return torch.compile(function, fullgraph=True, dynamic=False, **options)


def normalized(samples: fusec.Samples, device: str) -> tuple[Tensor, Tensor]:
    images, labels = (torch.from_numpy(array).to(device) for array in samples)
    return (images / 255 - MEAN) / STD, labels


def mnist_fusec(args: argparse.Namespace, precision: str) -> Callable[[], Figures]:
    train, test = fusec.load_data(args.data, (1, 28, 28), 10)
    settings: Figures = {"optimizer": "adam()", "epochs": args.epochs, "batch": BATCH}
    settings |= {"mean": MEAN, "std": STD, "precision": precision, "device": args.device}
    net = MnistNet()
    compile_s = fusec.train(net, train, test, steps=0, **settings).compile_s

    def measure() -> Figures:
        result = fusec.train(net, train, test, **settings)
        images, labels = normalized(test, args.device)
        with torch.no_grad():
            scores = torch.cat([net.to(args.device).eval()(part) for part in images.split(500)])
        return {
            "step_us": round(result.step_us, 1),
            "compile_s": round(compile_s, 1),
            "launches_per_step": result.launches_per_step,
            "accuracy_by_epoch": [epoch.test_accuracy for epoch in result.epochs],
            "accuracy_in_pytorch": round((scores.argmax(1) == labels).float().mean().item(), 4),
        }

    return measure


def mnist_torch(args: argparse.Namespace, mode: str) -> Callable[[], Figures]:
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    images, labels = normalized(fusec.load_data(args.data, (1, 28, 28), 10)[0], args.device)
    net = MnistNet().to(args.device)
    loss = compiled(lambda x, y: F.nll_loss(net(x), y), mode, args.device)
    optimizer = torch.optim.Adam(net.parameters(), fused=True, capturable=args.device == "cuda")
    batches = list(zip(images.split(BATCH), labels.split(BATCH), strict=True))

    def step(index: int) -> None:
        optimizer.zero_grad()
        loss(*batches[index]).backward()
        optimizer.step()

    timer = step_timer(step, min(len(images) // BATCH, 100), args.device)
    return lambda: {"step_us": timer()}


def evonorm(args: argparse.Namespace, peer: str) -> Callable[[], Figures]:
    x = torch.randn(args.shape, device=args.device, requires_grad=True)
    gradient = torch.randn_like(x)
    reference = EvoNormB0(args.shape[1]).to(args.device)
    if peer == "fusec":
        layer = fusec.torch.Operator("evonorm_b0", args.shape[1]).to(args.device)
    else:
        layer = compiled(reference, peer, args.device)

    def step(module: nn.Module) -> tuple[Tensor, ...]:
        y = module(x)
        return y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], gradient)

    timer = step_timer(lambda _: step(layer), 20, args.device)
    pairs = zip(step(layer), step(reference), strict=True)
    error = max(((a.flatten() - b.flatten()).norm() / b.norm()).item() for a, b in pairs)
    return lambda: {"forward_and_backward_us": timer(), "error_against_eager": error}


def resnet18(args: argparse.Namespace, backend: str) -> Callable[[], Figures]:
    from torchvision import models

    caches = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    for variable in "FUSEC_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
        os.environ[variable] = caches.name
    warnings.simplefilter("error", fusec.torch.FallbackWarning)
    torch.backends.cudnn.benchmark = backend != "fusec"
    # cuDNN is fastest with the channels last, and fusec has a layout of its own.
    layout = torch.contiguous_format if backend == "fusec" else torch.channels_last
    net = models.resnet18(num_classes=10).to(args.device, memory_format=layout)
    images = torch.randn(args.batch, 3, 32, 32).to(args.device, memory_format=layout)
    labels = torch.randint(10, (args.batch,)).to(args.device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    run, wait = (
        torch.compile(net, backend=backend),
        torch.get_device_module(args.device).synchronize,
    )

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(args.device, torch.bfloat16, not args.no_autocast, cache_enabled=False):
            loss = F.cross_entropy(run(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def timed(steps: int) -> tuple[float, list[float]]:
        wait()
        start = time.perf_counter()
        losses = [step() for _ in range(steps)]
        wait()
        return (time.perf_counter() - start) / steps, [round(x.item(), 4) for x in losses]

    compile_s, first = timed(1)

    def measure() -> Figures:
        steps = 50 if args.device == "cuda" else 1
        losses = first + timed(4)[1]  # The back ends should agree on these.
        seconds = statistics.median(timed(steps)[0] for _ in range(5))
        figures: Figures = {"step_us": round(1e6 * seconds, 1), "compile_s": round(compile_s, 1)}
        if args.device == "cuda":
            try:
                figures["step_in_cuda_graph_us"] = step_timer(lambda _: step(), 10, args.device)()
            except RuntimeError as error:
                figures["failed"] = f"in a CUDA graph: {error}"
        caches.cleanup()
        return figures | {"first_losses": losses}

    return measure


CASES: dict[str, tuple[Callable[..., Callable[[], Figures]], str]] = {
    "evonorm-fusec": (evonorm, "fusec"),
    "evonorm-torch": (evonorm, "default"),
    "evonorm-torch-autotune": (evonorm, "max-autotune-no-cudagraphs"),
    "mnist-fusec-f32": (mnist_fusec, "f32"),
    "mnist-fusec-tf32": (mnist_fusec, "tf32"),
    "mnist-torch": (mnist_torch, "default"),
    "mnist-torch-autotune": (mnist_torch, "max-autotune-no-cudagraphs"),
    "resnet18-fusec": (resnet18, "fusec"),
    "resnet18-torch": (resnet18, "inductor"),
    "resnet18-eager": (resnet18, "eager"),
}


def prepare(name: str, args: argparse.Namespace) -> Callable[[], Figures]:
    torch.manual_seed(0)
    case, variant = CASES[name]
    return case(args, variant)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--data", default="mnist", help="the path or name of MNIST")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--patience", type=float, default=600, help="seconds for compiling")
    parser.add_argument("--shape", type=int, nargs=4, default=[128, 256, 28, 28])
    parser.add_argument("--batch", type=int, default=128, help="of resnet18")
    parser.add_argument("--no-autocast", action="store_true", help="resnet18 is not in bf16")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks this script"
    )
    args = parser.parse_args(words)
    cases, failed = {name: partial(prepare, name, args) for name in args.cases}, False
    for name, row in take_turns(cases, args.patience):
        print(json.dumps({"case": name, **row}), flush=True)
        failed |= "failed" in row
    return failed
