"""Times a training step of full-size networks, through both of fusec's interfaces and under
torch.compile, and prints a table.

All but fusec.train run on resident data, with a fused optimizer, in a CUDA graph, and torch.compile
runs channels last. Each system fits the same few random batches from the same weights, so the
losses must agree. A name may end in :BATCH or :BATCH:SIZE.
"""

import argparse
import os
import statistics
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import fusec
import fusec.torch
import timm
import torch
import torch.nn.functional as F
from peerlib.markdown import print_table
from peerlib.torch_timer import step_timer
from peerlib.turns import Figures, alone, take_turns
from torch import Tensor, nn

CLASSES, BATCHES, EPOCHS, RATE = 10, 4, 6, 1e-3
SYSTEMS = ("train", "backend", "inductor")
# The name in timm, or the dimensions of a U-Net; the batch; and the side of a sample.
NETWORKS: dict[str, tuple[str | int, int, int]] = {
    "resnet18": ("resnet18", 64, 224),
    "resnet50": ("resnet50", 128, 224),
    "efficientnet": ("efficientnet_b0", 64, 224),
    "convnext": ("convnext_tiny", 64, 224),
    "vit": ("vit_small_patch16_224", 64, 224),
    "swin": ("swin_tiny_patch4_window7_224", 64, 224),
    "unet": (2, 4, 256),
    "unet3d": (3, 2, 96),
}


class UNet(nn.Module):
    """As diffusion models build it for images, and nnU-Net for volumes."""

    def __init__(self, is_flat: bool) -> None:
        super().__init__()
        conv, up = (nn.Conv2d, nn.ConvTranspose2d) if is_flat else (nn.Conv3d, nn.ConvTranspose3d)

        def layer(inputs: int, outputs: int, stride: int) -> nn.Module:
            norm = nn.GroupNorm(8, outputs) if is_flat else nn.InstanceNorm3d(outputs, affine=True)
            activation = nn.SiLU() if is_flat else nn.LeakyReLU()
            return nn.Sequential(conv(inputs, outputs, 3, stride, 1), norm, activation)

        def pair(inputs: int, outputs: int, stride: int) -> nn.Module:
            return nn.Sequential(layer(inputs, outputs, stride), layer(outputs, outputs, 1))

        widths = (32, 64, 128)
        self.first = pair(3 if is_flat else 1, widths[0], 1)
        self.down = nn.ModuleList(pair(width, 2 * width, 2) for width in widths)
        self.up = nn.ModuleList(up(2 * width, width, 2, 2) for width in reversed(widths))
        self.join = nn.ModuleList(pair(2 * width, width, 1) for width in reversed(widths))
        self.head = conv(widths[0], CLASSES, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.first(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for level, up in enumerate(self.up):
            x = self.join[level](torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def problem(name: str) -> tuple[nn.Module, Tensor, Tensor, int]:
    network, *given = name.split(":")
    kind, *usual = NETWORKS[network]
    batch, size = (*map(int, given), *usual[len(given) :])
    torch.manual_seed(0)
    count = BATCHES * batch
    if isinstance(kind, str):
        net = timm.create_model(kind, num_classes=CLASSES)
        return net, torch.randn(count, 3, size, size), torch.randint(CLASSES, (count,)), batch
    net, sides = UNet(kind == 2), [size] * kind
    x = torch.randn(count, 3 if kind == 2 else 1, *sides)
    return net, x, torch.randint(CLASSES, (count, *sides)), batch


def with_train(name: str, precision: Any) -> Callable[[], Figures]:
    net, x, y, batch = problem(name)
    train = partial(
        fusec.train,
        net,
        (x, y),
        loss=nn.CrossEntropyLoss() if y.dim() > 1 else None,
        optimizer=f"sgd(lr={RATE}, momentum=0.9)",
        batch=batch,
        shuffle=False,
        precision=None if precision == "default" else precision,
        device="cuda",
        check=False,
    )
    first = train(epochs=1).epochs[0].loss

    def measure() -> Figures:
        epochs = train(epochs=EPOCHS).epochs[1:]
        return {"ms": 1e3 * statistics.median(e.seconds / e.steps for e in epochs), "loss": first}

    return measure


def with_compile(name: str, precision: str, backend: str, lock: Path) -> Callable[[], Figures]:
    warnings.simplefilter("error", fusec.torch.FallbackWarning)
    net, x, y, batch = problem(name)
    is_peer = torch.backends.cudnn.benchmark = backend != "fusec"
    net, x = net.cuda(), x.cuda()
    if is_peer:
        layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
        net, x = net.to(memory_format=layout), x.contiguous(memory_format=layout)
    batches = list(zip(x.split(batch), y.cuda().split(batch), strict=True))
    optimizer = torch.optim.SGD(net.parameters(), RATE, 0.9, fused=True)
    dtype = torch.float16 if precision == "f16" else torch.bfloat16

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(net(x), y)

    def gradients(function: Callable[[Tensor, Tensor], Tensor], index: int) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, precision != "default", cache_enabled=False):
            value = function(*batches[index])
        value.backward()
        return value.detach()

    compiled = torch.compile(loss, backend=backend, dynamic=False)

    def step(index: int) -> Tensor:
        value = gradients(compiled, index)
        optimizer.step()
        return value

    if is_peer:
        with alone(lock):  # cuDNN chooses its algorithms here.
            gradients(loss, 0)
    first = statistics.mean(float(step(index)) for index in range(BATCHES))
    torch.cuda.empty_cache()

    def measure() -> Figures:
        torch.cuda.reset_peak_memory_stats()
        step(0)
        mib = torch.cuda.max_memory_allocated() >> 20
        return {"ms": step_timer(step, BATCHES, "cuda")() / 1e3, "loss": first, "mib": mib}

    return measure


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("names", nargs="*", help=f"of {', '.join(NETWORKS)}")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--precision", choices=["bf16", "f16", "default"], default="bf16")
    parser.add_argument("--patience", type=float, default=600, help="seconds for compiling")
    options = parser.parse_args(words)
    names = options.names or list(NETWORKS)
    if unknown := [name for name in names if name.split(":")[0] not in NETWORKS]:
        parser.error(f"there is no network '{unknown[0]}'")
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            (name, system): partial(with_train, name, options.precision)
            if system == "train"
            else partial(
                with_compile,
                name,
                options.precision,
                "fusec" if system == "backend" else system,
                Path(folder),
            )
            for name in names
            for system in options.systems
        }
        for key, row in take_turns(cases, options.patience):
            time = row.get("failed") or f"{row['ms']:.2f}"
            rows.append([*key, time, str(row.get("mib", "")), f"{row.get('loss', 0):.3f}"])
            print(*rows[-1], flush=True)
    print_table(["Network", "System", "ms", "MiB", "First epoch's loss"], rows)
    return any(not row[2][0].isdigit() for row in rows)
