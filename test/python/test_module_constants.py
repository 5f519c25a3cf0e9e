"""A module's large constants, which are in no state dict, such as the masks of shifted windows."""

import copy
import math

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")

import torch.nn.functional as F  # noqa: E402
from fusec.torch import ConversionError, to_cnn  # noqa: E402
from fusec.torch._borrowing import behaviour  # noqa: E402
from torch import nn  # noqa: E402


class Masked(nn.Module):
    def __init__(self, side=260):
        super().__init__()
        mask = torch.randn(side, side).masked_fill(torch.rand(side, side) < 0.3, -math.inf)
        self.register_buffer("mask", mask, persistent=False)
        self.first, self.last = nn.Linear(5, side), nn.Linear(side, 3)

    def forward(self, x):
        x = self.first(x)
        return self.last(((x[:, None] + self.mask).softmax(2) * x[:, None]).sum(2))


@pytest.fixture
def data():
    torch.manual_seed(0)
    return torch.randn(8, 5), torch.randint(3, (8,))


def stepped(net, data):
    net = copy.deepcopy(net)
    F.cross_entropy(net(data[0]), data[1]).backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    return net.state_dict()


def test_each_module_trains_and_predicts_with_its_own(data):
    first = Masked()
    # The second has the first's mask, and so finds its conversion in the cache.
    for net in (first, copy.deepcopy(first), Masked()):
        expected = stepped(net, data)
        result = fusec.train(net, data, optimizer="sgd(lr=0.1)", batch=8, epochs=1)
        torch.testing.assert_close(net.state_dict(), expected, rtol=1e-3, atol=1e-5)
        assert result.weights.keys() == expected.keys()
        predicted = torch.from_numpy(fusec.predict(net, data[0]))
        torch.testing.assert_close(predicted, net(data[0]), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 9, 12), (3, 1, 30), (9, 12, 1), (1, 80, 1)])
def test_one_that_repeats_along_a_dimension(data, shape):
    class Spread(nn.Module):
        def __init__(self):
            super().__init__()
            table = torch.randn(shape).repeat([4 if size == 1 else 1 for size in shape])
            self.register_buffer("table", table, persistent=False)
            self.first, self.last = nn.Linear(5, table.shape[2]), nn.Linear(table.numel(), 3)

        def forward(self, x):
            return self.last((self.first(x)[:, None, None] * self.table).tanh().flatten(1))

    net = Spread()
    expected = stepped(net, data)
    fusec.train(net, data, optimizer="sgd(lr=0.1)", batch=8, epochs=1, check=False)
    torch.testing.assert_close(net.state_dict(), expected, rtol=1e-3, atol=1e-5)


def test_a_change_in_place_counts(data):
    net = Masked(12)
    fusec.predict(net, data[0])
    net.mask.copy_(net.mask.flip(0))
    predicted = torch.from_numpy(fusec.predict(net, data[0]))
    torch.testing.assert_close(predicted, net(data[0]), rtol=1e-3, atol=1e-5)


def test_a_sweep_keeps_them_out_of_the_weights(data, tmp_path):
    net = Masked(12)
    settings = {"optimizer": "sgd(lr=0.1)", "batch": 8, "epochs": 1, "device": "cpu", "seeds": 2}
    run = fusec.sweep(net, data, data, save=tmp_path, **settings).runs[1]
    weights = {name: torch.from_numpy(x) for name, x in run.weights().items()}
    torch.testing.assert_close(weights, dict(stepped(net, data)), rtol=1e-3, atol=1e-5)
    with pytest.raises(fusec.Error, match="another network with seed 1"):
        fusec.sweep(lambda: Masked(12), data, data, **settings)


def test_a_models_text_lists_them_or_says_that_it_cannot():
    net = Masked(12)
    assert f"{net.mask.max().item():.9g}" in to_cnn(net, (5,))
    with pytest.raises(ConversionError, match=r"67600 numbers.*in the state dict"):
        to_cnn(Masked(), (5,))


class Windows(nn.Module):
    """Repeats the masks of its windows for each sample, as Hugging Face's Swin does."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 4 * 3 * 2), nn.Linear(4 * 3 * 2, 3)
        self.bias = nn.Parameter(torch.randn(3, 3))

    def forward(self, x):
        windows = self.first(x).view(-1, 3, 2)
        masks = torch.arange(4 * 3 * 3.0).sin().view(4, 3, 3)
        masks = masks.expand(len(x), -1, -1, -1).reshape(-1, 3, 3)
        mixed = (windows @ windows.mT + (self.bias + masks)).softmax(-1) @ windows
        return self.last(mixed.view(len(x), -1))


def test_one_that_is_repeated_for_the_windows_of_each_sample(data):
    net = Windows()
    expected = stepped(net, data)
    torch.compiler.reset()
    compiled = torch.compile(net, backend="fusec", fullgraph=True)
    torch.testing.assert_close(compiled(data[0]), net(data[0]), rtol=1e-3, atol=1e-5)
    fusec.train(net, data, optimizer="sgd(lr=0.1)", batch=8, epochs=1, check=False)
    torch.testing.assert_close(net.state_dict(), expected, rtol=1e-3, atol=1e-5)


def test_a_large_module_shows_what_it_does_without_computing_it():
    class Large(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.slope, self.seen = nn.Conv2d(1, 64, 3), 0.1, []

        def forward(self, x):
            y = nn.functional.leaky_relu_(self.conv(x) + 1, self.slope)
            self.seen.append(y)
            torch._assert_async(y.isfinite().all())
            return y.flatten(2).amax(2) * torch.ones(1 << 23).sum().item()

    def calls():
        return behaviour(net, net, [torch.randn(2, 1, 200, 200)], True)

    net = Large()
    before = calls()
    assert not net.seen[0].any() and net.seen[0].shape == (2, 64, 198, 198)
    assert repr(float(1 << 23)) in str(before)  # Constants keep their values.
    assert calls() == before
    net.slope = 0.2
    assert calls() != before
