"""The installed package on NumPy arrays, and the command that comes with it."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

np = pytest.importorskip("numpy")
fusec = pytest.importorskip("fusec")

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
REFERENCE = fusec.MODELS / "mnist.cnn"
SETTINGS = {"constants": {"channels": 4}, "batch": 16}


@pytest.fixture(scope="module")
def data():
    """Noise, with a bright row whose height is the class."""
    random = np.random.default_rng(0)
    labels = random.integers(10, size=200)
    images = random.integers(64, size=(200, 28, 28), dtype=np.uint8)
    images[np.arange(200), 2 * labels + 4] = 255
    return (images[:150], labels[:150]), (images[150:], labels[150:])


@pytest.fixture(scope="module")
def trained(data):
    return fusec.train(REFERENCE, *data, **SETTINGS)


def test_training(trained):
    assert [(epoch.epoch, epoch.steps) for epoch in trained.epochs] == [(1, 10), (2, 10), (3, 10)]
    assert trained.test_accuracy == 1
    assert trained.weights["conv.weight"].shape == (4, 1, 3, 3)


def test_the_command_gives_the_same_weights(data, trained, tmp_path):
    command = Path(sys.executable).with_name("fusec")
    if not command.exists():
        pytest.skip("the package was not installed from its wheel")
    (x, y), (test_x, test_y) = data
    np.savez(tmp_path / "set.npz", x_train=x, y_train=y, x_test=test_x, y_test=test_y)
    options = "--data set.npz --set channels=4 --batch 16 --save command.st --json run.json"
    subprocess.run([command, REFERENCE, *options.split()], cwd=tmp_path, check=True)
    trained.save(tmp_path / "python.st")
    # The files differ in their metadata: the command records how it read the data.
    load = pytest.importorskip("safetensors.numpy").load_file
    np.testing.assert_equal(load(tmp_path / "python.st"), load(tmp_path / "command.st"))
    assert json.loads((tmp_path / "run.json").read_text())["test_loss"] == trained.test_loss


def test_a_data_set_by_path(data, trained, tmp_path):
    (x, y), (test_x, test_y) = data
    np.savez(tmp_path / "set.npz", x_train=x, y_train=y, x_test=test_x, y_test=test_y)
    assert fusec.train(REFERENCE, tmp_path / "set.npz", **SETTINGS).test_loss == trained.test_loss
    _, test = fusec.load_data(tmp_path / "set.npz", (1, 28, 28), 10)
    assert np.array_equal(test.images[:, 0], test_x) and np.array_equal(test.labels, test_y)


def test_floats_in_any_layout(data, trained):
    floats = [(np.asfortranarray(images / 255), labels.tolist()) for images, labels in data]
    result = fusec.train(REFERENCE, *floats, **SETTINGS)
    assert result.test_loss == pytest.approx(trained.test_loss, rel=1e-2, abs=1e-5)


def test_saved_weights(data, trained, tmp_path):
    path = tmp_path / "weights.safetensors"
    trained.save(path)
    images, labels = data[1]
    logits = fusec.predict(REFERENCE, path, images, **SETTINGS)
    assert np.array_equal(logits.argmax(1), labels)
    resumed = fusec.train(REFERENCE, *data, weights=path, steps=0, **SETTINGS)
    assert resumed.test_loss == trained.test_loss
    with pytest.warns(UserWarning, match="holds 'extra'"):
        fusec.predict(REFERENCE, trained.weights | {"extra": [1.0]}, images, **SETTINGS)


def test_saved_weights_know_their_mode(data, tmp_path):
    result = fusec.train(REFERENCE, data[0], mode=1, steps=1, **SETTINGS)
    result.save(path := tmp_path / "weights")
    right = fusec.predict(REFERENCE, dict(result.weights), data[0][0], mode=1, **SETTINGS)
    np.testing.assert_allclose(fusec.predict(REFERENCE, path, data[0][0]), right, atol=1e-5)


def test_a_precision_that_the_device_lacks(data, trained):
    with pytest.warns(UserWarning, match="precision bf16 needs a GPU .* using f32"):
        result = fusec.train(REFERENCE, *data, device="cpu", precision="bf16", **SETTINGS)
    assert result.test_loss == pytest.approx(trained.test_loss, rel=1e-2)


@pytest.mark.parametrize("last", [2, np.float64(2)])
def test_stopping_early_without_test_samples(data, last):
    result = fusec.train(REFERENCE, data[0], on_epoch=lambda epoch: epoch.epoch < last, **SETTINGS)
    assert len(result.epochs) == 2 and result.test_accuracy is None


def test_ctrl_c(data, trained):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        fusec.train(REFERENCE, data[0], epochs=10**6, **SETTINGS)


IMAGES, LABELS = np.zeros((2, 28, 28), np.uint8), [0, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": (IMAGES.astype(int), LABELS)}, "training images are int64"),
        ({"data": (IMAGES[:, 1:], LABELS)}, r"shape \[2, 27, 28\], but the model takes"),
        ({"data": (IMAGES[:0], [])}, "there are no training images"),
        ({"data": (IMAGES + np.nan, LABELS)}, "sample 0 .* not finite"),
        ({"data": (IMAGES, [0])}, "2 images need 2 class numbers"),
        ({"data": IMAGES}, "must be a pair"),
        ({"test": (IMAGES, [0, 10])}, "sample 1 of the test labels is 10"),
        ({"test": (IMAGES, [0.5, 1])}, "sample 0 of the test labels is 0.5"),
        ({"optimizer": "adamm()"}, "did you mean 'adam'"),
        ({"epochs": 0}, "'epochs' must be a whole number"),
        ({"lr": float("nan")}, "lr must be 0 or more"),
        ({"lr": 1e30}, "training diverged"),
        ({"constants": {"chanels": 4}}, "chanels"),
        ({"mode": 4}, "mode must be one of"),
        ({"device": "gpu"}, "device must be"),
        ({"mean": 0.5}, "has its own mean"),
        ({"weights": {}}, "'conv.weight' of shape .* is missing"),
        ({"model": "missing.cnn"}, "missing.cnn"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises(fusec.Error, match=message):
        fusec.train(**{"model": REFERENCE, "data": (IMAGES, LABELS), **SETTINGS, **arguments})


def test_pytorch_is_not_imported():
    code = "import sys, fusec; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_several_inputs_and_targets(root, task_data, tmp_path):
    model, arrays = root / "test/python/task.cnn", np.load(task_data)
    train, test = (
        {name: arrays[f"{name}_{split}"] for name in ("image", "extra", "kind", "size")}
        for split in ("train", "test")
    )
    options = {"validation": 0.3, "patience": 1, "epochs": 50, "lr": 0.1}
    result = fusec.train(model, train, tuple(test.values()), **options)
    with pytest.warns(UserWarning, match="bytes are scaled"):
        assert fusec.train(model, task_data, **options).metrics == result.metrics
    assert len(result.epochs) == result.best_epoch + 1
    assert result.test_loss == result.epochs[-2].test_loss

    outputs = fusec.predict(model, result.weights, (test["image"], test["extra"]))
    error = abs(outputs["size"][:, 0] - test["size"]).mean()
    assert error == pytest.approx(result.metrics["test_mae"], 1e-5)
    assert (outputs["kind"].argmax(1) == test["kind"]).mean() == pytest.approx(result.test_accuracy)
    with pytest.raises(fusec.Error, match=r"data\['extra'\]: there are 5 samples, but"):
        fusec.train(model, train | {"extra": test["extra"]})
