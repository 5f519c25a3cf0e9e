"""A program written against release 0.1 of the package. It must go on running as it is."""

import json

import pytest

np = pytest.importorskip("numpy")
fusec = pytest.importorskip("fusec")


@pytest.fixture(scope="module")
def released(root):
    return root / "test/data/saved/0.1"


@pytest.fixture(scope="module")
def data(root):
    return fusec.load_data(root / "test/data/sets/keras.npz", shape=(1, 4, 6), classes=3, seed=0)


def test_trains_saves_and_predicts_a_file(released, data, tmp_path):
    train, test = data
    assert isinstance(train, fusec.Samples) and train.images.shape == (12, 1, 4, 6)
    model, seen = released / "names.cnn", []
    shared = {"batch": 5, "constants": {"warmup": 4}, "mode": None, "rules": (), "fuse": "all"}
    shared |= {"precision": "f32", "device": "cpu"}
    result = fusec.train(
        model,
        train,
        test,
        optimizer="sgd(momentum=0.9, weight_decay=0.01, nesterov=true)",
        lr=0.05,
        schedule="onecycle()",
        label_smoothing=0,
        epochs=3,
        steps=None,
        seed=3,
        shuffle=True,
        weights=None,
        on_epoch=seen.append,
        **shared,
    )
    assert isinstance(result, fusec.Result) and seen == result.epochs
    assert min(result.compile_s, result.launches_per_step, result.step_us) > 0
    assert result.device and result.class_names == []
    report = json.loads((released / "names.json").read_bytes())
    for epoch, expected in zip(result.epochs, report["epochs"], strict=True):
        assert isinstance(epoch, fusec.Epoch) and epoch.seconds > 0
        for key in ("epoch", "steps", "loss", "test_loss", "test_accuracy"):
            assert getattr(epoch, key) == pytest.approx(expected[key], abs=1e-3)

    result.save(tmp_path / "weights")
    logits = [
        fusec.predict(model, weights, test.images, **shared)
        for weights in (released / "names.safetensors", tmp_path / "weights", result.weights)
    ]
    np.testing.assert_allclose(logits[1:], [logits[0]] * 2, atol=2e-3)
    assert (logits[0].argmax(1) == test.labels).mean() == result.test_accuracy == 0.5

    with pytest.raises(fusec.Error, match="mode"):
        fusec.train(fusec.MODELS / "mnist.cnn", train, mode=9)
    assert fusec.__version__


def test_trains_a_module_with_an_operator_of_the_users(data):
    torch = pytest.importorskip("torch")
    from fusec.torch import ConversionError, Operator, to_cnn

    torch.manual_seed(0)
    own = Operator("mish", 24, "def mish(x) {\n param gain[c] = 2\n return x * gain\n}")
    x = torch.rand(3, 24)
    torch.testing.assert_close(own(x), 2 * x)

    net = torch.nn.Sequential(torch.nn.Flatten(), own, torch.nn.Linear(24, 3))
    assert "linear(" in to_cnn(net, (1, 4, 6))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.03)
    settings = {"epochs": 20, "batch": 4, "mean": 0.5, "std": 0.25, "device": "cpu"}
    result = fusec.train(net, *data, optimizer=optimizer, **settings)
    images, labels = map(torch.from_numpy, data[1])
    loss = torch.nn.functional.cross_entropy(net((images / 255 - 0.5) / 0.25), labels)
    assert loss.item() == pytest.approx(result.test_loss, abs=1e-3)
    assert result.epochs[-1].loss < result.epochs[0].loss / 2

    with pytest.raises(ConversionError):
        to_cnn(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LSTM(24, 3)), (1, 4, 6))
