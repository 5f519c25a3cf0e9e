"""The examples in models/ as PyTorch modules. Each takes a batch and returns its loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class Example(nn.Module):
    mean, std = 0.1307, 0.3081
    clip_norm: float | None = None

    def optimizer(self, **options: Any) -> torch.optim.Optimizer:
        raise NotImplementedError


def activated(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU()]


class DenseLayer(nn.Sequential):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__(
            *activated(inputs),
            nn.Conv2d(inputs, 4 * growth, 1, bias=False),
            *activated(4 * growth),
            nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False),
        )

    def forward(self, x: Any) -> Any:
        return torch.cat([x, super().forward(x)], 1)


class DenseNet(Example):
    def __init__(self, growth: int = 16) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 2 * growth, 3, stride=2, padding=1, bias=False),
            *(DenseLayer(times * growth, growth) for times in (2, 3, 4)),
            *activated(5 * growth),
            nn.Conv2d(5 * growth, 3 * growth, 1, bias=False),
            nn.AvgPool2d(2),
            *(DenseLayer(times * growth, growth) for times in (3, 4, 5)),
            *activated(6 * growth),
        )
        self.fc = nn.Linear(6 * growth, 10)

    def forward(self, image: Any, digit: Any) -> Any:
        return F.cross_entropy(self.fc(self.features(image).mean((2, 3))), digit)

    def optimizer(self, **options: Any) -> torch.optim.Optimizer:
        # SGD keeps no count of steps, so it can always be captured.
        options.pop("capturable")
        return torch.optim.SGD(
            self.parameters(), 0.1, momentum=0.9, weight_decay=1e-4, nesterov=True, **options
        )


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project_out = nn.Linear(width, width)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU("tanh"),
            nn.Linear(2 * width, width),
        )

    def forward(self, x: Any) -> Any:
        query, key, value = (
            self.project_in(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(query, key, value)
        x = x + self.project_out(mixed.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


class VisionTransformer(Example):
    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        self.patches = nn.Conv2d(1, width, 7, stride=7)
        self.blocks = nn.Sequential(
            TransformerBlock(width, heads), TransformerBlock(width, heads), nn.LayerNorm(width)
        )
        self.fc = nn.Linear(width, 10)

    def forward(self, image: Any, digit: Any) -> Any:
        tokens = self.patches(image).flatten(2).transpose(1, 2) + self.positions
        return F.cross_entropy(self.fc(self.blocks(tokens).mean(1)), digit)

    def optimizer(self, **options: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3, weight_decay=0.05, **options)


def two_convolutions(inputs: int, middle: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, middle, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(middle, outputs, 3, padding=1),
        nn.ReLU(),
    )


class Up(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.grow = nn.ConvTranspose2d(2 * channels, channels, 2, stride=2)
        self.mix = two_convolutions(2 * channels, channels, channels)

    def forward(self, x: Any, skip: Any) -> Any:
        return self.mix(torch.cat([self.grow(x), skip], 1))


class UNet(Example):
    mean, std = 0, 1

    def __init__(self, width: int = 16, noise: float = 0.4) -> None:
        super().__init__()
        self.noise = noise
        self.down1 = two_convolutions(1, width, width)
        self.down2 = two_convolutions(width, 2 * width, 2 * width)
        self.middle = two_convolutions(2 * width, 4 * width, 4 * width)
        self.up2, self.up1 = Up(2 * width), Up(width)
        self.clean = nn.Conv2d(width, 1, 1)

    def forward(self, image: Any, _digit: Any) -> Any:
        down1 = self.down1(image + self.noise * torch.randn_like(image))
        down2 = self.down2(F.max_pool2d(down1, 2))
        middle = self.middle(F.max_pool2d(down2, 2))
        return F.mse_loss(self.clean(self.up1(self.up2(middle, down2), down1)), image)

    def optimizer(self, **options: Any) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 2e-3, **options)


class Signals(Example):
    """Its waves are images of one row, because Conv1d has no channels-last form."""

    clip_norm = 1

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.stages = nn.Sequential()
        for inputs, outputs in ((1, width), (width, 2 * width), (2 * width, 4 * width)):
            convolution = nn.Conv2d(inputs, outputs, (1, 7), padding=(0, 3), bias=False)
            self.stages.extend([convolution, *activated(outputs), nn.MaxPool2d((1, 2))])
        self.scores, self.estimate = nn.Linear(4 * width, 4), nn.Linear(4 * width, 1)

    def forward(self, wave: Any, form: Any, cycles: Any) -> Any:
        features = self.stages(wave[:, :, None]).mean((2, 3))
        estimate = 4 * self.estimate(features)[:, 0].float() + 10
        return F.cross_entropy(self.scores(features), form) + 0.2 * F.huber_loss(estimate, cycles)

    def optimizer(self, **options: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2, **options)


class FineTune(Example):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = two_convolutions(1, 32, 64).requires_grad_(False)
        self.fc1, self.head = nn.Linear(64 * 7 * 7, 128), nn.Linear(128, 1)

    def forward(self, image: Any, digit: Any) -> Any:
        pool = F.max_pool2d(F.max_pool2d(self.backbone(image), 2), 2)
        scores = self.head(self.fc1(pool.flatten(1)).relu())
        return F.binary_cross_entropy_with_logits(scores[:, 0], (digit % 2).float())

    def optimizer(self, **options: Any) -> torch.optim.Optimizer:
        groups = [{"params": self.fc1.parameters(), "lr": 3e-4}, {"params": self.head.parameters()}]
        return torch.optim.Adam(groups, 3e-3, **options)


MODULES: dict[str, type[Example]] = {
    "densenet": DenseNet,
    "vit": VisionTransformer,
    "unet": UNet,
    "signals": Signals,
    "finetune": FineTune,
}
