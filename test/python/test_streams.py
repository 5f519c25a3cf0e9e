"""Datasets that feed the step batch by batch, crops of masks, and paths for a module."""

import contextlib
import copy
import gc
import os
import signal
import subprocess
import sys
import threading

import pytest

fusec = pytest.importorskip("fusec")
torch = pytest.importorskip("torch")

import numpy as np  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, Dataset, IterableDataset  # noqa: E402

X, Y = torch.randn(21, 4, generator=torch.Generator().manual_seed(0)), torch.arange(21) % 3


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr("fusec._sources.MOST_REDRAWN_BYTES", 1)
    monkeypatch.setattr("fusec._sources.PROBED_SAMPLES", 2)
    monkeypatch.setattr("fusec._core.most_held_bytes", lambda: 1)


class Rows(Dataset):
    def __init__(self, *columns):
        self.columns, self.reads = columns or (X, Y), []

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        self.reads.append(index)
        return tuple(column[index] for column in self.columns)


class Flowing(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def trained(data, test=None, **options):
    torch.manual_seed(0)
    result = fusec.train(net := nn.Linear(4, 3), data, test, lr=0.5, epochs=2, **options)
    return net.weight.tolist(), result.metrics


def test_a_stream_trains_as_its_arrays_do(everything_is_large):
    shuffled, rows = trained((X, Y), (X, Y), batch=5), Rows()
    assert trained(rows, Rows(), batch=5) == shuffled
    assert sorted(rows.reads[-21:]) == list(range(21)) != rows.reads[-21:]
    assert trained(DataLoader(Rows(), 5, True, num_workers=2), Flowing()) == shuffled
    in_order = trained((X, Y), batch=5, shuffle=False)
    for data in Flowing(), DataLoader(Flowing(), 5), DataLoader(Rows(), 5, sampler=range(21)):
        assert trained(data, batch=5) == in_order

    net = nn.Linear(4, 3)
    for data in Rows(), Flowing():
        torch.testing.assert_close(torch.from_numpy(fusec.predict(net, data)), net(X))


def test_the_workers_draw_anew_for_each_epoch(monkeypatch):
    class Noisy(Rows):
        def __getitem__(self, index):
            is_here = os.getpid() == parent
            self.reads.append(index)
            return X[index] + torch.randn(4) + 1000 * is_here, torch.randint(3, ())

    monkeypatch.setattr("fusec._sources.MOST_REDRAWN_BYTES", 200)
    parent, noisy = os.getpid(), Noisy()
    loader = DataLoader(noisy, 5, num_workers=2, persistent_workers=True)
    losses = [epoch.loss for epoch in fusec.train(nn.Linear(4, 3), loader, lr=0, epochs=3).epochs]
    assert len(set(losses)) == 3 and max(losses) < 10 and len(noisy.reads) <= 16


def test_a_worker_may_collect_the_garbage_of_an_earlier_run():
    def collect(_):
        signal.alarm(30)
        # These take the places of the threads that the fork left behind.
        for _ in range(4):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        garbage.clear()
        gc.collect()

    garbage = [nn.Linear(4, 3)]
    garbage.append(fusec.train(garbage[0], (X, Y), epochs=1, device="cpu"))
    fusec.predict(garbage[0], X, device="cpu")
    loader = DataLoader(Rows(), 21, num_workers=1, worker_init_fn=collect)
    torch.testing.assert_close(next(iter(loader)), [X, Y])


def test_ctrl_c_keeps_the_steps_of_a_stream(everything_is_large):
    class Interrupted(Rows):
        def __getitem__(self, index):
            if index == 20:  # A terminal sends it to all.
                os.kill(parent, signal.SIGINT)
                os.kill(os.getpid(), signal.SIGINT)
            return super().__getitem__(index)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    parent, net = os.getpid(), nn.Linear(4, 3)
    loader = DataLoader(Interrupted(), 1, sampler=range(21), num_workers=1, persistent_workers=True)
    before = net.weight.clone()
    with pytest.raises(KeyboardInterrupt):
        fusec.train(net, loader, epochs=1000)
    assert not torch.equal(net.weight, before)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_interrupted_read_leaves_weights_and_step_count_together(
    everything_is_large, tmp_path, accumulate
):
    class Interrupted(Rows):
        def __getitem__(self, index):
            if index == 15 and interrupts and epochs:
                raise KeyboardInterrupt  # As a second Ctrl-C does.
            return super().__getitem__(index)

    def train(**options):
        epochs.clear()
        torch.manual_seed(0)
        net = nn.Linear(4, 3)
        optimizer = torch.optim.Adam(net.parameters(), 0.1)
        options |= {"batch": 1, "shuffle": False, "accumulate": accumulate, "epochs": 2}
        with contextlib.suppress(KeyboardInterrupt):
            fusec.train(net, Interrupted(), optimizer=optimizer, on_epoch=epochs.append, **options)
        return int(optimizer.state[net.weight]["step"]), net.weight.tolist()

    interrupts, epochs, first = True, [], -(-21 // accumulate)
    steps, weights = train(checkpoint=tmp_path / "run", csv=tmp_path / "curves")
    interrupts = False
    assert first < steps <= first + 15 // accumulate and train(steps=steps) == (steps, weights)
    assert train(checkpoint=tmp_path / "run", csv=tmp_path / "curves") == train()


def test_arrays_beyond_the_memory_limit_are_read_in_place(tmp_path):
    shape = 6000, 2**18
    images = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, shape)  # Sparse.
    images[:, 0] = np.arange(6000) % 2 * 255
    (model := tmp_path / "m.cnn").write_text(
        "x = input(shape=[1, 512, 512])\nfirst[n, c] = x[n, c, 0, 0]\nfc = linear(first, 2)\n"
        "output softmax(fc)\ntrain optimizer=sgd(lr=1), batch=20"
    )
    program = (
        "import fusec, resource, numpy as np\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (350 << 20, 350 << 20))\n"
        "x = np.load('x.npy', 'r').reshape(-1, 512, 512)\n"
        f"run = fusec.train('{model}', (x, np.arange(6000) % 2), steps=30, device='cpu')\n"
        "assert run.epochs[0].losses[-1] < 0.2"
    )
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=variables, check=True)


def test_a_stream_resumes_within_an_epoch(everything_is_large, tmp_path):
    for k, make in enumerate([Rows, Flowing]):
        trained(make(), batch=5, steps=7, checkpoint=tmp_path / str(k))
        assert trained(make(), batch=5, checkpoint=tmp_path / str(k)) == trained(make(), batch=5)


def test_a_model_file_takes_a_stream_of_masks(everything_is_large, tmp_path):
    (model := tmp_path / "m.cnn").write_text("""
        image = input(shape=[1, 2, 2])
        mask = target(shape=[2, 2], classes=2, ignore=-1)
        scores = conv2d(image, 2, 1)
        output scores
        loss cross_entropy(scores, mask)
        train batch=5, epochs=2
    """)
    images, masks = (X * 40 + 128).byte().view(-1, 1, 2, 2), (X > 0).long().view(-1, 2, 2)
    masks[7] = -1
    held, streamed = (fusec.train(model, d, d) for d in ((images, masks), Rows(images, masks)))
    assert streamed.metrics == held.metrics
    outputs = (fusec.predict(model, held.weights, d) for d in (images, Rows(images, masks)))
    assert np.array_equal(*outputs)


def test_faults_of_later_batches_are_named(everything_is_large):
    x, y, tokens = X.clone(), Y.clone(), torch.ones(21, 2, dtype=torch.long)
    x[7], y[7] = torch.nan, 3
    options = {"batch": 5, "shuffle": False}
    with pytest.raises(fusec.Error, match="samples 5, 6, 7...: sample 2 of .* not finite"):
        trained(Rows(x, Y), **options)
    with pytest.raises(fusec.Error, match="is 3, but the model's classes are 0 to 2"):
        trained(Rows(X, y), **options)
    growing = Rows()
    with pytest.raises(fusec.Error, match="had 21 samples at first"):
        trained(growing, on_epoch=lambda _: setattr(growing, "columns", (X[:9], Y)), **options)

    tokens[7], net = 8, nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(4, 3))
    held = fusec.train(copy.deepcopy(net), (tokens, Y), **options).epochs[0].loss
    assert fusec.train(net, Rows(tokens, Y), **options).epochs[0].loss == held
    tokens[7] = 9
    with pytest.raises(fusec.Error, match="index out of range"):
        fusec.train(net, Rows(tokens, Y), **options)


def test_a_crop_moves_a_modules_masks():
    torch.manual_seed(0)
    masks, net = torch.randint(3, (6, 9, 9)), nn.Conv2d(3, 3, 1)
    x, loss = torch.rand(6, 3, 9, 9), nn.CrossEntropyLoss()
    result = fusec.train(net, (x, masks.byte()), (x, masks), loss=loss, augment="center_crop(x, 5)")
    expected = loss(net(x[..., 2:7, 2:7]), masks[:, 2:7, 2:7]).item()
    assert result.test_loss == pytest.approx(expected, rel=1e-5)
    with pytest.raises(fusec.Error, match=r"from \[3, 9, 9\] to \[3, 5, 5\].* of \[5, 5\]"):
        fusec.train(net, (x, masks[:, :5, :5]), loss=loss, augment="center_crop(x, 5)")


def test_a_module_finds_its_shape_in_arrays_and_tables(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (21, 4, 4), "u1")
    np.savez(tmp_path / "set.npz", x_train=pixels, y_train=Y, x_test=pixels[:9], y_test=Y[:9])
    for name, count in ("train", 21), ("test", 9):
        rows = np.c_[Y, pixels.reshape(21, 16)][:count]
        header = ",".join(["label", *(f"p{k}" for k in range(16))])
        np.savetxt(tmp_path / f"{name}.csv", rows, "%d", ",", header=header, comments="")
    x = torch.from_numpy(pixels[:9]) / 255
    for net, inputs in [
        (nn.Sequential(nn.Conv2d(1, 3, 4), nn.Flatten()), x[:, None]),
        (nn.Linear(16, 3), x.flatten(1)),
    ]:
        for path, loss in (tmp_path / "set.npz", None), (tmp_path / "train.csv", F.cross_entropy):
            result = fusec.train(net, path, loss=loss)
            assert result.test_loss == pytest.approx(F.cross_entropy(net(inputs), Y[:9]).item())
        predicted = fusec.predict(net, tmp_path / "test.csv")
        torch.testing.assert_close(torch.from_numpy(predicted), net(inputs))
    with pytest.raises(fusec.Error, match="takes no shape that the samples in .*set.npz may have"):
        fusec.train(nn.Linear(5, 3), tmp_path / "set.npz")


def test_a_module_takes_a_folder_of_photos(tmp_path):
    image = pytest.importorskip("PIL.Image")
    for k in range(12):
        (tmp_path / ("blue", "red")[k % 2]).mkdir(exist_ok=True)
        colour = (200 * (k % 2), k, 200 - 200 * (k % 2))
        image.new("RGB", (20 + k, 30), colour).save(tmp_path / ("blue", "red")[k % 2] / f"{k}.png")
    net, crop = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), "random_resized_crop(x, 4)"
    with pytest.raises(fusec.Error, match="differ in size.*give augment="):
        fusec.train(net, tmp_path)
    with pytest.warns(match="held out"):
        result = fusec.train(net, tmp_path, augment=crop, lr=0.1, epochs=10)
    assert result.class_names == ["blue", "red"]
    assert fusec.predict(net, tmp_path, augment=crop).argmax(1).tolist() == [0, 1] * 6


def test_an_image_folder_is_not_turned_by_its_exif_data(tmp_path):
    vision, image = pytest.importorskip("torchvision"), pytest.importorskip("PIL.Image")
    (exif := image.Exif())[0x112] = 6
    for name in "ab":
        (tmp_path / name).mkdir()
        image.linear_gradient("L").convert("RGB").save(tmp_path / name / "1.jpg", exif=exif)
    steps = vision.transforms.Resize((4, 4)), vision.transforms.ToTensor()
    folder = vision.datasets.ImageFolder(tmp_path, vision.transforms.Compose(steps))
    torch.manual_seed(0)
    net, (x, y) = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), next(iter(DataLoader(folder, 2)))
    net[1].weight.data *= 30
    tested = fusec.train(net, folder, folder, lr=0).test_loss
    assert tested == pytest.approx(F.cross_entropy(net(x), y).item(), rel=0.05)
