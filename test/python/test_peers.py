"""tools/bench, on the CPU."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pytest

np = pytest.importorskip("numpy")
TOOLS = Path(__file__).resolve().parents[2] / "tools/bench"
sys.path.insert(0, str(TOOLS))
worker = pytest.importorskip("peerlib.worker")
classics = pytest.importorskip("peerlib.classics")
sys.path.remove(str(TOOLS))  # Its kernels.py would hide the package that transformers looks for.


@pytest.fixture(autouse=True)
def tools_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)


SMALL = """
image = input(shape=[1, 8, 8], mean=0.5, std=0.25)
conv = conv2d(image, channels=4, kernel=3)
norm = layernorm(relu(conv))
fc = linear(dropout(flatten(maxpool2d(norm, kernel=2)), p=0.1), features=4)
output softmax(fc)
train optimizer=sgd(lr=0.02, momentum=0.9), batch=8, epochs=1
"""

VARIED = """
def gate(x) {
  param alpha = 0.5
  return x * sigmoid(alpha * mean(x, over=[h, w])) + min(softplus(-x), abs(tanh(x)))
}
image = input(shape=[1, 8, 8], mean=0.5, std=0.25)
conv1 = conv2d(image, channels=4, kernel=3, padding=1, bias=false)
norm1 = gelu(batchnorm(conv1))
gated = gate(norm1)
norm2 = layernorm(swish(gated))
conv2 = conv2d(norm2, channels=4, kernel=3, stride=2, padding=1, groups=2)
norm3 = groupnorm(conv2, groups=2)
norm4 = evonorm_b0(norm3 + maxpool2d(norm2, kernel=3, stride=2, padding=1))
fc = linear(flatten(avgpool2d(norm4, kernel=2)), features=4)
output softmax(fc)
train optimizer={}, batch=7, epochs=1, label_smoothing=0.1
"""


@pytest.mark.parametrize(
    "optimizer",
    [
        "sgd(lr=0.05, momentum=0.9, nesterov=true, weight_decay=0.01)",
        "adamw(lr=0.01, eps=1e-3, weight_decay=0.1)",
    ],
)
def test_jax_trains_the_same_network(fusec, noise_data, tmp_path, optimizer):
    pytest.importorskip("jax")
    from peerlib.with_jax import Network
    from safetensors.numpy import load_file

    model = tmp_path / "model.cnn"
    model.write_text(VARIED.replace("{}", optimizer))
    common = [model, "--data", noise_data, "--device=cpu"]
    program = fusec("bench", *common, "--save-data", tmp_path).args[0]
    fusec(*common, "--steps=0", "--save", tmp_path / "start")
    fusec(*common, "--no-shuffle", "--save", tmp_path / "end")

    setting = worker.Setting(str(program), str(model), str(tmp_path), False, None, 1)
    network = Network(worker.Job("jax", "model", 7, 0, [], 0, 0), setting)
    for name, value in load_file(tmp_path / "start").items():
        tensors = network.state[0 if name in network.state[0] else 1]
        tensors[name] = value.reshape(tensors[name].shape)
    network.run()
    trained = network.state[0] | network.state[1]
    for name, value in load_file(tmp_path / "end").items():
        np.testing.assert_allclose(np.ravel(trained[name]), value.ravel(), atol=2e-4, err_msg=name)


class Pretender:
    steps, classes, facts = 1, 10, {}

    def __init__(self, change, accuracy):
        self.value, self.change, self.accuracy = 0.0, change, lambda: accuracy

    def run(self):
        self.value += self.change
        return 1e-6

    def weights(self):
        return {"conv.weight": np.array([self.value])}


@pytest.mark.parametrize(
    ("change", "accuracy", "error"),
    [
        (1, 0.55, ""),
        (1, 0.45, "45.0% is right, below 50.0%"),
        (0, 0.9, "conv.weight did not change"),
        (float("nan"), 0.9, "not finite"),
    ],
)
def test_a_time_counts_only_if_the_peer_learns(change, accuracy, error):
    job = worker.Job("jax", "0", 8, 0, [], epochs=1, accuracy=0.9)
    result = worker.measure(job, Pretender(change, accuracy), samples=8)
    assert error in result["error"]
    assert ("step_rounds_us" in result) == (not error)


def test_one_command_adds_the_peers_to_the_report(fusec, tmp_path):
    pytest.importorskip("jax")
    pytest.importorskip("torch")
    model, study, page = (tmp_path / name for name in ("model.cnn", "study.json", "study.html"))
    model.write_text(SMALL)
    command = [
        sys.executable,
        TOOLS / "compare.py",
        "study",
        model,
        "--fusec",
        fusec("--version").args[0],
    ]
    command += ["--json", study, "--html", page, "--peers=jax,eager", "--mode=2", "--batch=8"]
    command += ["--fuse=all", "--device=cpu", "--synthetic", "--no-roofline"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    peers = json.loads(study.read_text())["peers"]
    assert [peer["system"] for peer in peers] == ["jax", "eager"]
    assert all(peer["test_accuracy"] > 0.9 and peer["lines"] > 5 for peer in peers)
    assert "PyTorch eager" in page.read_text()


def test_the_ladder_times_systems_that_learn(fusec, tmp_path):
    pytest.importorskip("jax")
    pytest.importorskip("torch")
    labels = np.arange(256) % 10
    images = np.zeros((256, 28, 28), np.uint8)
    images[np.arange(256), 2 * labels + 4] = 255
    np.savez(tmp_path / "rows.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    command = [sys.executable, TOOLS / "compare.py", "ladder", "mode1", "--device=cpu"]
    command += ["--data", tmp_path / "rows.npz", "--fusec", fusec("--version").args[0]]
    command += ["--systems=fusec:tf32,graph:tf32,matmul:tf32", "--json", tmp_path / "times.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    cases = json.loads((tmp_path / "times.json").read_text())["cases"]
    assert len(cases) == 3 and all(case["loss"] < 1 and case["step_us"] > 0 for case in cases)
    assert cases[0]["flops"] == 64 * (4 * 16 * 28 * 28 * 9 + 6 * 3136 * 10)
    assert "mode1: fusec is" in done.stdout


@pytest.mark.parametrize("kernel", classics.SIZES)
def test_classic_kernels_are_checked(kernel):
    pytest.importorskip("torch")
    from peerlib.classics_torch import load

    problem = classics.Problem(kernel, 40)
    result = load(problem, "cpu").result
    problem.check(result)
    with pytest.raises(ValueError, match="is off by"):
        problem.check(result * np.float32(1.2 if kernel == "monte_carlo_pi" else 1.0002))


def test_a_call_takes_the_time_of_its_kernels():
    pytest.importorskip("torch")
    from peerlib.kernel_timer import times_of_calls

    events = [("set-up", 100)] + [("add", 1), ("sum", 10), ("add", 2)] * 5
    assert times_of_calls(events, 5) == [13] * 5
    assert times_of_calls(events[2:], 5) == [13] * 4
    with pytest.raises(RuntimeError, match="no kernels"):
        times_of_calls([], 5)


def test_lines_include_the_definitions_that_are_used(tmp_path):
    from peerlib.source_lines import lines_of

    python, model = tmp_path / "a.py", tmp_path / "a.cnn"
    python.write_text("A = 1\nB = 2\n@jit\ndef g():\n  # Not B.\n  return A\ndef f():\n  g(g())\n")
    model.write_text("def f(x) {\n  return g(x)\n}\ndef g(x) {\n\n  return x\n}\ndef h(x) {\n}\n")
    assert (lines_of("f", python), lines_of("f", model)) == (6, 6)


def test_the_examples_modules_have_their_models_parameters(fusec):
    pytest.importorskip("torch")
    from examples import describe
    from peerlib.example_modules import MODULES

    options = argparse.Namespace(fusec=fusec("--version").args[0], batch=None)
    for name, module in MODULES.items():
        assert sum(one.numel() for one in module().parameters()) == describe(options, name)[1], name


def test_pytorchs_resnet20_is_the_models(fusec, tmp_path):
    torch = pytest.importorskip("torch")
    from accuracy import MODEL, RECORD_BYTES
    from peerlib.resnet20_torch import Run, Split
    from safetensors.torch import load_file

    records = np.random.default_rng(0).integers(256, size=(8, RECORD_BYTES), dtype="u1")
    x, y = records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0] % 10
    records[:, 0] = y
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    model, weights, report = (tmp_path / name for name in ("m.cnn", "w.safetensors", "r.json"))
    model.write_text(MODEL.read_text().replace(", shift=4, flip=true", ""))
    words = [model, "--data", tmp_path / "data.npz", "--device=cpu", "--batch=8", "--epochs=1"]
    fusec(*words, "--save", weights, "--json", report)

    split = Split.of(records, "cpu")
    run, saved = Run(0, split, torch.zeros(1)), load_file(weights)
    names = {"0.0": "conv", "0.1": "norm", "13": "fc"}
    layers = {"first": ("conv1", "norm1"), "second": ("conv2", "norm2")}
    for block in range(1, 10):
        for part, pair in (layers | {"skip": ("skip_conv", "skip_norm")}).items():
            names |= {f"{block + 1}.{part}.{i}": f"block{block}.{pair[i]}" for i in (0, 1)}
    for key, tensor in run.network.state_dict().items():
        layer, _, own = key.rpartition(".")
        if own != "num_batches_tracked":
            tensor.copy_(saved.pop(f"{names[layer]}.{own}"))
    assert not saved
    wanted = json.loads(report.read_text())["test_loss"]
    assert run.result(split)["test_loss"] == pytest.approx(wanted, rel=2e-3)
