"""What a run saves, how that is used again, and what long or wide runs cost."""

import csv
import json
import signal
import subprocess
import sys
import time

import pytest

np = pytest.importorskip("numpy")
package = pytest.importorskip("fusec")

pytestmark = pytest.mark.filterwarnings("ignore:.*set.npz")
MODEL = """
const slope = 0.1
def leaky(x): activation { return max(x, slope * x) }
x = input(shape=[4])
hidden = linear(x, features=5)
norm = layernorm(leaky(hidden))
fc = linear(norm, features=3)
output softmax(fc)
train optimizer=adam(lr=0.3), batch=4, epochs=3
"""
X = np.random.default_rng(0).normal(size=(24, 4)).astype("f")
Y = np.arange(24) % 3
DATA = (X[:16], Y[:16]), (X[16:], Y[16:])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.cnn").write_text(MODEL)
    np.savez("set.npz", x_train=X[:16], y_train=Y[:16], x_test=X[16:], y_test=Y[16:])


@pytest.fixture
def report(fusec, tmp_path):
    def run(*words):
        fusec(*words, "--json", "report.json")
        return json.loads((tmp_path / "report.json").read_text())

    return run


def test_python_and_the_command_go_on_from_each_other(fusec, tmp_path):
    fusec("m.cnn", "--data=set.npz", "--save=whole", "--csv=whole.csv")
    package.train("m.cnn", "set.npz", epochs=3, steps=4, checkpoint="run", csv="run.csv")
    fusec("m.cnn", "--data=set.npz", "--steps=8", "--checkpoint=run", "--csv=run.csv")
    result = package.train("m.cnn", "set.npz", checkpoint="run", csv="run.csv", html="run.html")
    result.save("resumed")
    assert [epoch.epoch for epoch in result.epochs] == [3]
    for whole, resumed in ("whole", "resumed"), ("whole.csv", "run.csv"):
        assert (tmp_path / whole).read_bytes() == (tmp_path / resumed).read_bytes()
    assert "<svg" in (tmp_path / "run.html").read_text()
    assert (
        "definitions:"
        in fusec("m.cnn", "--data=set.npz", "--checkpoint=run", "--set=slope=0.9", status=1).stderr
    )
    with pytest.raises(package.Error, match="`csv` would overwrite"):
        package.train("m.cnn", "set.npz", csv="./set.npz")


def test_python_takes_the_settings_of_the_train_statement(tmp_path):
    settings = {"clip_norm": 0.5, "clip_value": 0.1, "average": 0.5, "evaluate": "end"}
    written = ", ".join(f"{name}={json.dumps(value)}" for name, value in settings.items())
    (tmp_path / "other.cnn").write_text(f"{MODEL.rstrip()}, {written}\n")
    given = package.train("m.cnn", *DATA, **settings)
    assert [epoch.test_loss for epoch in given.epochs[:2]] == [None, None]
    assert given.test_loss == package.train("other.cnn", *DATA).test_loss


def test_tensorboard_gets_every_step():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = package.train("m.cnn", *DATA, tensorboard="board")
    read = events.EventAccumulator("board", {"tensors": 0}).Reload()
    assert [event.step for event in read.Tensors("test_loss")] == [4, 8, 12]
    losses = [
        np.ravel(e.tensor_proto.float_val or np.frombuffer(e.tensor_proto.tensor_content, "f"))[0]
        for e in read.Tensors("loss")
    ]
    assert losses == [loss for epoch in result.epochs for loss in epoch.losses]


def test_weights_run_as_they_were_trained(report, fusec, tmp_path):
    (tmp_path / "own.rules").write_text("replace own: layernorm(x) => groupnorm(tanh(x), 1)\n")
    options = {"rules": "own.rules", "constants": {"slope": 0.5}}
    result = package.train("m.cnn", *DATA, **options)
    right = package.predict("m.cnn", dict(result.weights), X, **options)
    result.save("weights")
    (tmp_path / "own.rules").unlink()
    for weights in result.weights, "weights":
        assert np.array_equal(package.predict("m.cnn", weights, X), right)
    assert not np.allclose(package.predict("m.cnn", "weights", X, force=True), right)
    with pytest.raises(package.Error, match="trained as another network"):
        package.predict("m.cnn", result.weights, X, constants={"slope": 0.2})
    tested = report("m.cnn", "--data=set.npz", "--load=weights", "--steps=0")
    assert tested["test_loss"] == result.test_loss


def test_weights_know_their_formulas_but_not_their_augmentation(tmp_path):
    text = MODEL.replace("leaky(hidden)", "scaled").replace(
        "norm =", "scaled[n, c] = hidden[n, c] * hidden[n, 0] + slope\nnorm =", 1
    )
    (tmp_path / "m.cnn").write_text(text)
    weights = package.train("m.cnn", *DATA).weights
    right = package.predict("m.cnn", weights, X)
    (tmp_path / "m.cnn").write_text(text.replace("linear(norm", "linear(dropout(norm, 0.5)"))
    assert np.array_equal(package.predict("m.cnn", weights, X), right)
    with pytest.raises(package.Error, match=r"which has formula\("):
        package.predict("m.cnn", weights, X, constants={"slope": 2})


def test_the_checkpoint_of_a_released_segmenter_opens(fusec, root, tmp_path):
    saved, x = root / "test/data/saved", np.arange(128, dtype="u1").reshape(8, 1, 4, 4)
    np.savez("set.npz", x_train=x, mask_train=x[:, 0] % 2, x_test=x, mask_test=x[:, 0] % 2)
    (tmp_path / "run").write_bytes((saved / "segmenter.checkpoint").read_bytes())
    assert package.predict(saved / "segmenter.cnn", "run", x).shape == (8, 2, 4, 4)
    words = [saved / "segmenter.cnn", "--data=set.npz", "--checkpoint=run", "--epochs=2"]
    assert "after step 2 of 4" in fusec(*words).stdout


def test_a_segmenters_masks_are_images(fusec, root, tmp_path):
    image = pytest.importorskip("PIL.Image")
    model, x = (
        root / "test/data/saved/segmenter.cnn",
        np.arange(0, 256, 16, dtype="u1").reshape(4, 4),
    )
    result = package.train(model, (x[None, None], x[None] > 100), lr=5, epochs=50)
    result.save("weights")
    image.fromarray(x).save("scan.png")
    fusec("predict", model, "--load=weights", "scan.png", "--masks=out")
    best = package.predict(model, result.weights, x[None, None]).argmax(1)[0]
    assert 0 < best.sum() < 16 and np.array_equal(image.open("out/scan.png"), best)
    refused = fusec("predict", model, "--load=weights", "scan.png", "--masks=.", status=1)
    assert "would overwrite the data" in refused.stderr


def test_a_resumed_page_has_the_earlier_epochs(tmp_path):
    package.train("m.cnn", *DATA, html="whole.html")
    for epochs in 1, 3:
        package.train("m.cnn", *DATA, epochs=epochs, html="run.html", checkpoint="run")
    assert (
        (tmp_path / "run.html").read_text().count("<tr>")
        == (tmp_path / "whole.html").read_text().count("<tr>")
        == 4
    )


def test_a_checkpoint_predicts_with_its_best_epoch(report):
    run = report(
        "m.cnn",
        "--data=set.npz",
        "--epochs=30",
        "--validation=0.25",
        "--patience=2",
        "--checkpoint=run",
    )
    assert run["best_epoch"] < len(run["epochs"])
    assert report("predict", "m.cnn", "--load=run", "set.npz")["loss"] == pytest.approx(
        run["test_loss"]
    )
    scores = package.predict("m.cnn", "run", "set.npz")
    chances = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    assert -np.log(chances[np.arange(8), Y[16:]]).mean() == pytest.approx(run["test_loss"], 1e-5)


def test_accuracy_is_of_the_places_that_have_a_class(tmp_path):
    (tmp_path / "m.cnn").write_text(
        "x = input(shape=[2, 2])\ny = target(shape=[2], classes=2, ignore=-1)\n"
        "scores = conv1d(x, 2, 1)\noutput scores\nloss cross_entropy(scores, y)\ntrain batch=2\n"
    )
    x, y = X.reshape(-1, 2, 2), np.arange(48).reshape(-1, 2) % 2
    y[:5], y[5:12, 0] = -1, -1
    result = package.train("m.cnn", (x, y), (x, y))
    right = package.predict("m.cnn", result.weights, x).argmax(1) == y
    assert result.metrics["test_accuracy"] == pytest.approx(right[y >= 0].mean())


def test_bytes_and_floats_are_not_mixed(tmp_path):
    (tmp_path / "m.cnn").write_text(
        "x = input(shape=[2, 2])\ny = target()\nfc = linear(flatten(x), 1)\n"
        "output fc\nloss mse(fc, y)\n"
    )
    x = np.arange(96, dtype="u1").reshape(-1, 2, 2)
    result = package.train("m.cnn", (x, Y), (x, Y))
    assert package.train("m.cnn", (x, Y), (x.astype("f"), Y)).test_loss == pytest.approx(
        result.test_loss
    )
    outputs = [package.predict("m.cnn", result.weights, given) for given in (x, x.astype("f"))]
    np.testing.assert_allclose(*outputs, atol=1e-6)


def test_many_classes_take_little_memory_and_few_lines(fusec, tmp_path):
    (tmp_path / "m.cnn").write_text("fc = linear(input(shape=[4]), 6000)\noutput softmax(fc)\n")
    np.savez("set.npz", x_train=X, y_train=Y, x_test=np.tile(X, (250, 1)), y_test=np.arange(6000))
    program = fusec("m.cnn", "--data=set.npz", "--save=weights").args[0]
    probe = (
        "import os, sys; print(os.wait4(os.spawnv(1, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    )
    for words in (
        ["m.cnn", "--data=set.npz"],
        ["predict", "m.cnn", "--load=weights", "set.npz", "--csv=out"],
    ):
        command = [sys.executable, "-c", probe, program, *words, "--device=cpu"]
        *lines, peak = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
        assert 3 < len(lines) < 40 and int(peak) * 1024 < 6000 * 6000 * 4


def test_curves_grow_in_place(tmp_path):
    files = []
    watch = lambda _: files.extend(path.stat() for path in tmp_path.glob("*.csv"))  # noqa: E731
    package.train("m.cnn", *DATA, epochs=5, checkpoint="run", csv="run.csv", on_epoch=watch)
    assert len({file.st_ino for file in files}) == 1 and len({file.st_size for file in files}) == 4
    with open("run.csv", "a") as file:
        file.write("21,6,0.3")  # As a kill leaves it.
    package.train("m.cnn", *DATA, epochs=6, checkpoint="run", csv="run.csv")
    with open("run.csv") as file:
        assert [int(row["step"]) for row in csv.DictReader(file)] == list(range(1, 25))


def interrupted(fusec, words, is_ready):
    process = subprocess.Popen(
        [fusec("--version").args[0], *words],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not is_ready():
        time.sleep(0.002)
    process.send_signal(signal.SIGINT)
    return process.wait()


def test_ctrl_c_costs_no_epoch_its_figures(fusec, tmp_path):
    words = ["m.cnn", "--data=set.npz", "--batch=16", "--checkpoint=run", "--csv=run.csv"]
    assert interrupted(fusec, [*words, "--epochs=1000000"], (tmp_path / "run").exists) == 130
    with open("run.csv") as file:
        assert all(row["test_loss"] for row in csv.DictReader(file))


def test_ctrl_c_stops_rays_actors_with_their_checkpoints(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("FUSEC_CACHE", str(tmp_path / "cache"))

    def interrupt(_):
        if len(list(tmp_path.glob("cache/compiled/*"))) >= 2:  # The plan and the code.
            time.sleep(2)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        package.sweep(
            "m.cnn",
            DATA[0],
            epochs=10**9,
            checkpoint="runs",
            on_progress=interrupt,
            ray="local",
            device="cpu",
        )
    assert sorted(path.suffix for path in tmp_path.glob("runs/*")) == [".checkpoint", ".json"]


def test_an_interrupted_sweep_goes_on_with_its_unfinished_runs(tmp_path):
    data = np.tile(X, (50, 1)), np.tile(Y, 50)
    settings = {"epochs": 1000, "lr": 1e-3, "device": "cpu"}

    def interrupt(fraction):
        if fraction > 0:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        package.sweep("m.cnn", data, checkpoint="runs", on_progress=interrupt, **settings)
    (checkpoint,) = (tmp_path / "runs").glob("*.checkpoint")
    (record,) = (tmp_path / "runs").glob("*.json")
    before = json.loads(record.read_text())["epochs"]
    resumed = package.sweep("m.cnn", data, checkpoint="runs", **settings).runs[0].report["epochs"]
    assert [epoch["seconds"] for epoch in resumed[: len(before)]] == [e["seconds"] for e in before]
    whole = package.train("m.cnn", data, **settings).epochs
    assert [(e["steps"], e["loss"]) for e in resumed] == [(e.steps, e.loss) for e in whole]
    assert not checkpoint.exists()


def test_a_sweep_does_not_reuse_other_names_of_classes(fusec, tmp_path):
    for names in "abc", "xyz":
        labels = np.array(list(names))[Y]
        np.savez("set.npz", x_train=X, y_train=labels, x_test=X, y_test=labels)
        fusec("sweep", "m.cnn", "--data=set.npz", "--checkpoint=runs", "--save=kept")
    assert b'"class.0":"x"' in (tmp_path / "kept/seed=0.safetensors").read_bytes()


def test_a_variant_that_fails_spoils_no_other(fusec, tmp_path):
    (tmp_path / "shape.rules").write_text("replace a: layernorm(x) => maxpool2d(x, 2)\n")
    (tmp_path / "syntax.rules").write_text("replace a: layernorm(x) =>\n")
    words = ["sweep", "m.cnn", "--data=set.npz", "--checkpoint=runs", "--json=out", "--seeds=2"]
    words += ["--vary=rules=shape.rules,none,syntax.rules", "--vary=schedule=1/(step-5),1"]
    assert "10 of 12 runs failed" in fusec(*words, status=1).stderr
    runs = json.loads((tmp_path / "out").read_text())["runs"]
    assert [run["status"] for run in runs[::2]] == ["failed"] * 3 + ["done"] + ["failed"] * 2
    assert "infinity for step 6" in runs[4]["failure"] and "maxpool2d" in runs[0]["failure"]


def test_a_change_to_any_element_of_a_large_array_is_seen():
    from fusec._sources import Source  # noqa: PLC0415

    images = np.zeros((5, 2**22), np.uint8)
    source = Source((images, np.arange(5)), "train").load()
    source.watch()
    for row in range(5):
        assert not source.redraw(may_have_changed=True)
        images[row, -1] = 1
        assert source.redraw(may_have_changed=True)
