"""A module's large constants, which are in no state dict, such as the masks of shifted windows."""

import copy
import math

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")

import torch.nn.functional as F  # noqa: E402
from fusec.torch import ConversionError, to_cnn  # noqa: E402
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
