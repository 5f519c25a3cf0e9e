"""Following a run of fusec.train: the weights in on_epoch, and the line of progress."""

import copy
import sys
import types

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")

from torch import nn  # noqa: E402

DATA = torch.arange(32.0).view(8, 4).sin(), torch.arange(8) % 2
SETTINGS = {"lr": 0.1, "batch": 4, "device": "cpu"}


def normed():
    return nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "model.cnn"
    path.write_text("x = input(shape=[4])\nfc = linear(x, 2)\noutput softmax(fc)\n")
    return path


def test_on_epoch_sees_a_files_weights(model):
    seen = []
    result = fusec.train(
        model, DATA, epochs=2, on_epoch=lambda e: seen.append(e.weights), **SETTINGS
    )
    first = fusec.train(model, DATA, epochs=1, **SETTINGS)
    torch.testing.assert_close(seen, [first.weights, result.weights], rtol=0, atol=0)
    with pytest.raises(fusec.Error, match="read them within `on_epoch`"):
        _ = result.epochs[0].weights


def test_on_epoch_sees_a_module_that_an_error_puts_back():
    net, seen = normed(), []
    before, twin = copy.deepcopy(net.state_dict()), copy.deepcopy(net)

    def look(epoch):
        seen.append((copy.deepcopy(net.state_dict()), epoch.weights))
        return 1 / (3 - epoch.epoch)

    with pytest.raises(ZeroDivisionError):
        fusec.train(net, DATA, epochs=4, on_epoch=look, check=False, **SETTINGS)
    result = fusec.train(twin, DATA, epochs=2, check=False, **SETTINGS)
    torch.testing.assert_close(seen[1], (twin.state_dict(), result.weights), rtol=0, atol=0)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("notebook", "progress", "shown"),
    [(False, None, False), (False, True, True), (True, None, True), (True, False, False)],
)
def test_progress(model, capsys, monkeypatch, notebook, progress, shown):
    monkeypatch.setattr(fusec._progress, "SECONDS_BEFORE", 0)
    if notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    fusec.train(model, DATA, epochs=3, progress=progress, **SETTINGS)
    written = capsys.readouterr().err
    assert written.startswith("\repoch 1  step 1 of 6  loss ") if shown else not written
    assert written.endswith("  \r") == shown
