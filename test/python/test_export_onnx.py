"""ONNX Runtime gives the scores of the exported PyTorch module."""

import sys

import pytest

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

EVERYTHING = "test/python/everything.cnn"


@pytest.mark.parametrize(
    "name, options",
    [
        (EVERYTHING, []),
        ("models/mnist.cnn", ["--mode", "1"]),
        ("models/mnist.cnn", ["--mode", "2"]),
        ("models/resnet20.cnn", ["--set", "width=4"]),
    ],
)
def test_same_outputs(fusec, exported, root, tmp_path, name, options):
    torch.manual_seed(0)
    script, weights, path = (
        exported(root / name, *options),
        tmp_path / "saved",
        tmp_path / "net.onnx",
    )
    model, images = script.Model(), torch.rand(3, *script.INPUT_SHAPE)
    model(images)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    script.save_weights(model, weights)
    fusec("export", root / name, *options, "--load", weights, "--to", "onnx", "-o", path)

    onnx.checker.check_model(path, full_check=True)
    logits, probabilities = onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()})
    expected = model.eval()(images).detach()
    torch.testing.assert_close(torch.tensor(logits), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(torch.tensor(probabilities), expected.softmax(1), rtol=0, atol=1e-4)

    if name != EVERYTHING:
        fusec("import", path, "-o", tmp_path / "back.cnn")
        back = exported(tmp_path / "back.cnn", "--load", tmp_path / "back.safetensors")
        back.load_weights(again := back.Model().eval())
        torch.testing.assert_close(again(images), expected, rtol=1e-4, atol=1e-4)


def test_several_inputs_and_outputs(fusec, root, tmp_path, task_data):
    np = pytest.importorskip("numpy")
    model, weights, path = root / "test/python/task.cnn", tmp_path / "saved", tmp_path / "net.onnx"
    refusal = fusec("export", model, "--to", "onnx", "-o", path, status=1).stderr
    assert "task.cnn:5:13: error: this export cannot take first values from the data" in refusal
    fusec(model, "--data", task_data, "--save", weights)
    fusec("export", model, "--load", weights, "--to", "onnx", "-o", path)
    fusec("predict", model, "--load", weights, task_data, "-o", tmp_path / "out.npz")
    data, expected = np.load(task_data), np.load(tmp_path / "out.npz")
    inputs = {"image": data["image_test"].astype("f4") / 255, "extra": data["extra_test"]}
    kind, size = onnxruntime.InferenceSession(path).run(["kind", "size"], inputs)
    np.testing.assert_allclose(kind, expected["kind"], atol=1e-5)
    np.testing.assert_allclose(size, expected["size"], atol=1e-5)


def test_a_missing_python_or_package_is_explained(fusec, root, tmp_path):
    command = "export", root / "models/mnist.cnn", "--to", "onnx", "-o", tmp_path / "net.onnx"
    assert "was not found" in fusec(*command, status=1, FUSEC_PYTHON="/nowhere/python").stderr
    bare = tmp_path / "python"
    bare.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S -E "$@"\n')
    bare.chmod(0o755)
    assert "pip install onnx" in fusec(*command, status=1, FUSEC_PYTHON=str(bare)).stderr
    assert not (tmp_path / "net.onnx").exists()
