"""Measures the Python package against torch.compile on a GPU, and prints a JSON line per case.

torch.compile gets TF32, resident data, a fused optimizer and one CUDA graph over many steps.
"""

import argparse
import json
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


CASES: dict[str, tuple[Callable[..., Callable[[], Figures]], str]] = {
    "evonorm-fusec": (evonorm, "fusec"),
    "evonorm-torch": (evonorm, "default"),
    "evonorm-torch-autotune": (evonorm, "max-autotune-no-cudagraphs"),
    "mnist-fusec-f32": (mnist_fusec, "f32"),
    "mnist-fusec-tf32": (mnist_fusec, "tf32"),
    "mnist-torch": (mnist_torch, "default"),
    "mnist-torch-autotune": (mnist_torch, "max-autotune-no-cudagraphs"),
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
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks this script"
    )
    args = parser.parse_args(words)
    cases, failed = {name: partial(prepare, name, args) for name in args.cases}, False
    for name, row in take_turns(cases, args.patience):
        print(json.dumps({"case": name, **row}), flush=True)
        failed |= "failed" in row
    return failed
