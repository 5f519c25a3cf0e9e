"""Optimizers, schedules, groups, clipping and the average, against PyTorch in float64."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

BATCH, SAMPLES, EPOCHS, STEPS = 4, 11, 3, 9


@pytest.fixture
def arrays():
    random = np.random.default_rng(0)
    images = random.integers(256, size=(SAMPLES + 5, 2, 4, 4), dtype=np.uint8)
    labels = np.arange(len(images)) % 3
    parts = {"train": slice(SAMPLES), "test": slice(SAMPLES, None)}
    return {
        f"{name}_{split}": array[part]
        for name, array in (("x", images), ("y", labels))
        for split, part in parts.items()
    }


def loss_on(network, arrays, split, part=...):
    images = torch.tensor(arrays[f"x_{split}"][part]).double() / 255
    return F.cross_entropy(network(images), torch.tensor(arrays[f"y_{split}"][part]))


def gradients(network, arrays):
    """Yields after each backward pass."""
    for _ in range(EPOCHS):
        for first in range(0, SAMPLES, BATCH):
            network.zero_grad()
            loss_on(network, arrays, "train", slice(first, first + BATCH)).backward()
            yield


def floats(network):
    state = network.state_dict()
    return {name: value.clone() for name, value in state.items() if value.is_floating_point()}


class Lion(optim.Optimizer):
    """Algorithm 2 of the paper: PyTorch has none."""

    def __init__(self, parameters, lr, weight_decay):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                m = self.state[p].setdefault("m", torch.zeros_like(p))
                p -= group["lr"] * (m.lerp(p.grad, 0.1).sign() + group["weight_decay"] * p)
                m.lerp_(p.grad, 0.01)


class Muon(optim.Optimizer):
    """torch.optim.Muon, but in the parameters' precision where that rounds to bfloat16."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                m = self.state[p].setdefault("m", torch.zeros_like(p)).lerp_(p.grad, 0.05)
                x = p.grad.lerp(m, 0.95).flatten(1)
                x = x / x.norm().clamp(min=1e-7)
                for _ in range(5):
                    gram = x @ x.T
                    x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
                p *= 1 - group["lr"] * 0.1
                p -= group["lr"] * max(1, len(x) / x.shape[1]) ** 0.5 * x.view_as(p)


def chained(*makers):
    return lambda o: lr_scheduler.ChainedScheduler([make(o) for make in makers])


# A group's settings, and the same in PyTorch.
GROUPS = [
    (
        "optimizer=sgd(lr=0.1, momentum=0.9, weight_decay=0.1, nesterov=true), schedule=onecycle()",
        lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, STEPS, cycle_momentum=False),
    ),
    (
        "optimizer=adam(lr=0.02, beta1=0.8, weight_decay=0.1), schedule=cosine(end=0.1)",
        lambda p: optim.Adam(p, 0.02, (0.8, 0.999), weight_decay=0.1),
        lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS, 0.002),
    ),
    (
        "optimizer=adamw(lr=0.02, weight_decay=0.5), schedule=linear_decay(end=0.25)",
        lambda p: optim.AdamW(p, 0.02, weight_decay=0.5),
        lambda o: lr_scheduler.LinearLR(o, 1, 0.25, STEPS),
    ),
    (
        "optimizer=rmsprop(), schedule=warmup(4, start=0.1) * step_decay(steps_per_epoch, 0.5)",
        optim.RMSprop,
        chained(
            lambda o: lr_scheduler.LinearLR(o, 0.1, 1, 4), lambda o: lr_scheduler.StepLR(o, 3, 0.5)
        ),
    ),
    (
        "optimizer=rmsprop(lr=1e-3, alpha=0.9, momentum=0.5, centered=true, weight_decay=0.1)",
        lambda p: optim.RMSprop(p, 1e-3, 0.9, momentum=0.5, centered=True, weight_decay=0.1),
        None,
    ),
    (
        "optimizer=adadelta(weight_decay=0.1), schedule=drop(2) * drop(7, 0.5)",
        lambda p: optim.Adadelta(p, weight_decay=0.1),
        chained(
            lambda o: lr_scheduler.MultiStepLR(o, [2]),
            lambda o: lr_scheduler.MultiStepLR(o, [7], 0.5),
        ),
    ),
    ("optimizer=lion(lr=0.01, weight_decay=0.3)", lambda p: Lion(p, 0.01, 0.3), None),
    (
        "optimizer=adagrad(lr=0.05, lr_decay=0.2), schedule=1 / (1 + step)",
        lambda p: optim.Adagrad(p, 0.05, 0.2, initial_accumulator_value=0.125),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    ),
    ("lr_scale=0.5", lambda p: optim.SGD(p, 0.1), None),
]

ADAGRAD = """
def adagrad(p, g, step, lr=0.01, lr_decay=0, eps=1e-10): optimizer {
  state sum = 0.125
  total = sum + g * g
  update sum = total
  return p - lr / (1 + (step - 1) * lr_decay) * g / (sqrt(total) + eps)
}
"""


class Branches(nn.Module):
    def __init__(self, count):
        super().__init__()
        for i in range(count):
            self.add_module(f"fc{i}", nn.Linear(32, 3, bias=False))

    def forward(self, x):
        return sum(layer(x.flatten(1)).tanh() for layer in self.children())


def test_each_optimizer_and_schedule(trained, arrays):
    torch.manual_seed(0)
    network = Branches(len(GROUPS) + 1).double()
    names = [name for name, _ in network.named_children()]
    lines = [ADAGRAD, "x = flatten(input(shape=[2, 4, 4]))"]
    lines += [f"{name} = tanh(linear(x, 3, bias=false))" for name in names]
    lines += [f"output softmax({' + '.join(names)})"]
    lines += [f"train optimizer=sgd(lr=0.2), batch={BATCH}, epochs={EPOCHS}"]
    lines += [f'train "fc{i}", {group[0]}' for i, group in enumerate(GROUPS)]
    weights, _ = trained("\n".join(lines), arrays, floats(network))

    groups = [*GROUPS, ("", lambda p: optim.SGD(p, 0.2), None)]
    pairs = list(zip(groups, network.children(), strict=True))
    optimizers = [group[1](layer.parameters()) for group, layer in pairs]
    schedules = [group[2](o) for group, o in zip(groups, optimizers, strict=True) if group[2]]
    for _ in gradients(network, arrays):
        for stepper in optimizers + schedules:
            stepper.step()
    torch.testing.assert_close(weights, floats(network), rtol=0, atol=5e-6)


class TwoBlocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3)
        self.conv2, self.norm2 = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4)
        self.fc = nn.Linear(16, 3)

    def forward(self, x):
        x = self.norm1(self.conv1(x)).tanh()
        return self.fc(self.norm2(self.conv2(x)).tanh().flatten(1))


def test_frozen_clipped_and_averaged(trained, arrays):
    treatment = "clip_value=0.15, clip_norm=1, average=0.7"
    text = f"""
    x = input(shape=[2, 4, 4])
    conv1 = conv2d(x, 3, 3, padding=1)
    norm1 = tanh(batchnorm(conv1))
    conv2 = conv2d(norm1, 4, 3, bias=false)
    norm2 = tanh(batchnorm(conv2))
    fc = linear(flatten(norm2), 3)
    output softmax(fc)
    train optimizer=sgd(lr=0.3, momentum=0.5), batch={BATCH}, epochs={EPOCHS}, {treatment}
    train "*1", "norm2.weight", frozen=true
    """
    torch.manual_seed(0)
    network = TwoBlocks().double()
    network.norm1.running_mean.uniform_(-0.2, 0.2)
    weights, report = trained(text, arrays, floats(network))

    for frozen in (network.conv1, network.norm1.eval(), network.norm2.weight):
        frozen.requires_grad_(False)
    optimizer = optim.SGD(network.parameters(), 0.3, 0.5)
    average = swa_utils.AveragedModel(network, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7))
    norms = []
    for _ in gradients(network, arrays):
        nn.utils.clip_grad_value_(network.parameters(), 0.15)
        norms.append(nn.utils.clip_grad_norm_(network.parameters(), 1))
        optimizer.step()
        average.update_parameters(network)
    assert min(norms) < 1 < max(norms)
    torch.testing.assert_close(weights, floats(average.module), rtol=0, atol=5e-6)
    assert report["test_loss"] == pytest.approx(
        loss_on(average.eval(), arrays, "test").item(), 1e-5
    )


def test_muon_on_filters_and_on_tall_and_wide_matrices(trained, arrays):
    text = f"""
    conv = tanh(conv2d(input(shape=[2, 4, 4]), 3, 3))
    tall = tanh(linear(mean(conv), 5))
    wide = linear(tall, 3)
    output softmax(wide)
    train optimizer=sgd(lr=0.1), batch={BATCH}, epochs={EPOCHS}
    train "*.weight", optimizer=muon(lr=0.02)
    """
    torch.manual_seed(0)
    layers = {"conv": nn.Conv2d(2, 3, 3), "a": nn.Tanh(), "pool": nn.AvgPool2d(2)}
    layers |= {"flat": nn.Flatten(), "tall": nn.Linear(3, 5), "b": nn.Tanh()}
    network = nn.Sequential(OrderedDict(layers, wide=nn.Linear(5, 3))).double()
    weights, _ = trained(text, arrays, floats(network))

    muon = Muon([p for p in network.parameters() if p.dim() > 1], 0.02)
    sgd = optim.SGD([p for p in network.parameters() if p.dim() == 1], 0.1)
    for _ in gradients(network, arrays):
        muon.step()
        sgd.step()
    torch.testing.assert_close(weights, floats(network), rtol=0, atol=2e-5)
