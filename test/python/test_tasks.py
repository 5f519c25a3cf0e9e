"""Inputs, targets, losses, metrics and outputs, against PyTorch in float64."""

import csv
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

SAMPLES, TESTS, BATCH = 11, 6, 4


def splits(**arrays):
    parts = {"train": slice(SAMPLES), "test": slice(SAMPLES, None)}
    return {f"{name}_{split}": arrays[name][parts[split]] for name in arrays for split in parts}


def fit(network, arrays, lr, epochs=2):
    """The network gives a dictionary with its loss. Returns that of the test samples."""

    def on(split, part=...):
        named = {key.removesuffix(split): arrays[key] for key in arrays if key.endswith(split)}
        return network(**{name: torch.tensor(array[part]) for name, array in named.items()})

    optimizer = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], lr)
    for _ in range(epochs):
        for first in range(0, SAMPLES, BATCH):
            optimizer.zero_grad()
            on("_train", slice(first, first + BATCH))["loss"].backward()
            optimizer.step()
    network.eval()
    with torch.no_grad():
        return on("_test")


LOSSES = """
image = input(shape=[2, 3, 4], mean=[0.4, 0.6], std=[0.2, 0.5])
extra = input(shape=[3])
label = target(classes=3)
soft = target(shape=[3])
tags = target(shape=[3])
size = target()
mask = target(shape=[3, 4], classes=3, ignore=255)
other = target(shape=[3, 3, 4])

pixels = conv2d(image, 3, 3, padding=1)
scores = linear(mean(tanh(pixels)) * extra, 3)
estimate = linear(tanh(scores), 1)
output scores
output estimate

classes = cross_entropy(scores, label, smoothing=0.1, weight=[1, 2.5, 0.5])
places = cross_entropy(pixels, mask)
loss (classes + 0.5 * cross_entropy(scores, soft) + binary_cross_entropy(scores, tags, [1, 2, 3])
      + huber(estimate, size, delta=0.5) + places + mse(pixels, other) + mae(scores, soft))
metric accuracy(scores, label)
metric tagged = binary_accuracy(scores, tags)
metric placed = accuracy(pixels, mask)
metric error = abs(estimate - size)
train optimizer=sgd(lr=0.1), batch=4, epochs=2
"""


class Losses(nn.Module):
    def __init__(self):
        super().__init__()
        self.pixels = nn.Conv2d(2, 3, 3, padding=1)
        self.scores, self.estimate = nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, image, extra, label, soft, tags, size, mask, other):
        like = extra.new_tensor
        image = image.permute(0, 3, 1, 2).double() / 255
        pixels = self.pixels((image - like([[[0.4]], [[0.6]]])) / like([[[0.2]], [[0.5]]]))
        scores = self.scores(pixels.tanh().mean((2, 3)) * extra)
        estimate, tags, mask = self.estimate(scores.tanh()), tags.double(), mask.long()
        loss = (
            F.cross_entropy(scores, label, like([1, 2.5, 0.5]), label_smoothing=0.1)
            + 0.5 * F.cross_entropy(scores, soft)
            + F.binary_cross_entropy_with_logits(scores, tags, pos_weight=like([1, 2, 3]))
            + F.huber_loss(estimate[:, 0], size, delta=0.5)
            + F.cross_entropy(pixels, mask, ignore_index=255)
            + F.mse_loss(pixels, other)
            + F.l1_loss(scores, soft)
        )
        placed = (pixels.argmax(1) == mask).sum() / (mask != 255).sum()
        return {
            "loss": loss,
            "scores": scores,
            "estimate": estimate,
            "accuracy": (scores.argmax(1) == label).double().mean(),
            "tagged": ((scores > 0) == tags).double().mean(),
            "placed": placed,
            "error": (estimate[:, 0] - size).abs().mean(),
        }


def test_every_loss_on_several_inputs_and_targets(trained, fusec, tmp_path):
    random, count = np.random.default_rng(0), SAMPLES + TESTS
    arrays = splits(
        image=random.integers(256, size=(count, 3, 4, 2), dtype=np.uint8),
        extra=random.normal(size=(count, 3)),
        label=random.integers(3, size=count),
        soft=random.dirichlet([1, 1, 1], count),
        tags=random.random((count, 3)) < 0.5,
        size=random.normal(size=count),
        mask=random.choice(np.array([0, 1, 2, 255], np.uint8), (count, 3, 4)),
        other=random.normal(size=(count, 3, 3, 4)),
    )
    torch.manual_seed(0)
    network = Losses().double()
    weights, report = trained(LOSSES, arrays, network.state_dict())
    test = fit(network, arrays, 0.1)
    torch.testing.assert_close(weights, dict(network.state_dict()), rtol=0, atol=2e-6)
    for name in ("accuracy", "tagged", "placed", "error"):
        assert report[f"test_{name}"] == pytest.approx(test[name].item(), 1e-5)

    # Without targets, and in one batch, over which the weighted losses are normalized.
    np.savez(tmp_path / "new.npz", image=arrays["image_test"], extra=arrays["extra_test"])
    predict = ("predict", tmp_path / "model.cnn", "--load", tmp_path / "end", "--batch", TESTS)
    fusec(*predict, tmp_path / "new.npz", "-o", tmp_path / "out.npz", "--csv", tmp_path / "out.csv")
    outputs = np.load(tmp_path / "out.npz")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    for name in ("scores", "estimate"):
        np.testing.assert_allclose(outputs[name], test[name], atol=1e-5)
    np.testing.assert_allclose([float(row["scores2"]) for row in rows], test["scores"][:, 2], 1e-4)
    fusec(*predict, tmp_path / "data.npz", "--json", tmp_path / "out.json")
    loss = json.loads((tmp_path / "out.json").read_text())["loss"]
    assert loss == pytest.approx(test["loss"].item(), 1e-5)


VIEWS = """
def scaled(x) {
  param scale[c] = 1
  return x * start_from(scale, rsqrt(var(x, over=[n, h, w])))
}
image = input(shape=[2, 3, 4])
first = scaled(mirror(image, view()))
second = scaled(first * first)
fc = linear(flatten(second), 3)
output softmax(fc)
train optimizer=sgd(lr=0.01), batch=4, epochs=2, views=2
train "first", frozen=true
"""


class Views(nn.Module):
    def __init__(self, batch):
        super().__init__()
        self.fc, self.first, self.second = nn.Linear(24, 3), nn.Module(), nn.Module()
        first = batch.var((0, 2, 3), correction=0).rsqrt()
        second = (batch * first[:, None, None]).square().var((0, 2, 3), correction=0).rsqrt()
        self.first.scale = nn.Parameter(first, requires_grad=False)
        self.second.scale = nn.Parameter(second)

    def forward(self, x, y):
        def scores(image):
            squares = (image.double() / 255 * self.first.scale[:, None, None]).square()
            return self.fc((squares * self.second.scale[:, None, None]).flatten(1))

        mean = scores(x) if self.training else (scores(x) + scores(x.flip(3))) / 2
        return {"loss": F.cross_entropy(mean, y)}


def test_first_values_from_the_data_and_test_time_views(trained):
    random, count = np.random.default_rng(0), SAMPLES + TESTS
    images = random.integers(256, size=(count, 2, 3, 4), dtype=np.uint8)
    arrays = splits(x=images, y=np.arange(count) % 3)
    torch.manual_seed(0)
    network = Views(torch.tensor(images[:BATCH]).double() / 255).double()
    weights, report = trained(VIEWS, arrays, network.fc.state_dict(prefix="fc."), "--partial")
    test = fit(network, arrays, 0.01)
    torch.testing.assert_close(weights, dict(network.state_dict()), rtol=0, atol=2e-6)
    assert report["test_loss"] == pytest.approx(test["loss"].item(), 1e-5)
