"""The examples of docs/training.md, trained at a small size."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file


@pytest.fixture
def run(fusec, root, tmp_path):
    def run_model(name, data, *options):
        files = ("--save", tmp_path / name, "--json", tmp_path / "report")
        fusec(root / f"models/{name}.cnn", "--device", "cpu", "--data", data, *files, *options)
        return json.loads((tmp_path / "report").read_text()), load_file(tmp_path / name)

    return run_model


def bars(path, channels, side, count=60):
    """Images in which the class is the height of a bright bar."""
    labels = np.arange(count) % 10
    images = np.random.default_rng(0).integers(40, size=(count, channels, side, side), dtype="u1")
    for image, label in zip(images, labels, strict=True):
        image[:, 4 + 2 * label : 6 + 2 * label, 4:-4] += 200
    np.savez(path, x_train=images[20:], y_train=labels[20:], x_test=images[:20], y_test=labels[:20])
    return path, images[20:]


def test_unet_takes_noise_out(run, tmp_path):
    data, _ = bars(tmp_path / "bars.npz", 1, 28)
    report, _ = run("unet", data, "--set", "width=4", "--batch", 4, "--epochs", 20, "--lr", 0.01)
    assert report["test_psnr"] > 18  # The noisy images have 8 dB, and black ones 13.


def test_signals(run, root, tmp_path):
    data = tmp_path / "signals.npz"
    script = [sys.executable, root / "models/signals.py", data, "--samples", "1000"]
    subprocess.run(script, check=True)
    report, _ = run("signals", data, "--set", "width=8", "--batch", 16, "--epochs", 5)
    assert report["test_accuracy"] > 0.7
    assert report["test_mae"] < 1.5  # Their mean is off by 3.


def test_finetune_keeps_the_backbone(run, tmp_path):
    data, _ = bars(tmp_path / "bars.npz", 1, 28)
    _, before = run("twoconv", data, "--batch", 8)
    start = ("--load", tmp_path / "twoconv", "--partial")
    report, after = run("finetune", data, *start, "--batch", 8, "--epochs", 20, "--patience", 10)
    assert report["test_accuracy"] >= 0.8  # Guessing gives 0.5.
    for name in set(before) & set(after):
        assert np.array_equal(before[name], after[name]) == name.startswith("conv"), name


def test_cifar10(run, tmp_path):
    data, images = bars(tmp_path / "bars.npz", 3, 32)
    sizes = ("--set", "narrow=8", "--set", "wide=16", "--set", "batch=10", "--no-shuffle")
    report, weights = run("cifar10", data, *sizes, "--set", "epochs=12")
    assert report["epochs"][-1]["loss"] < 0.9 * report["epochs"][0]["loss"]
    assert [epoch["test_loss"] is None for epoch in report["epochs"]] == [True] * 11 + [False]
    assert report["total_s"] > report["train_s"]

    # The frozen filters whiten the patches of the first batch, up to their eps.
    mean, std = np.array([[0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]])[..., None, None]
    windows = np.lib.stride_tricks.sliding_window_view(
        (images[:10] / 255 - mean) / std, (2, 2), (2, 3)
    )
    patches = windows.transpose(0, 2, 3, 1, 4, 5).reshape(-1, 12)
    moments = patches.T @ patches / len(patches) + 5e-4 * np.eye(12)
    filters = weights["whiten.weight"].reshape(24, 12)
    np.testing.assert_allclose(filters[:12] @ moments @ filters[:12].T, np.eye(12), atol=1e-3)
    np.testing.assert_array_equal(filters[12:], -filters[:12])
