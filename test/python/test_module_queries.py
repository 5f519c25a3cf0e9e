"""Tensors that a module repeats for each sample and then computes with, such as learned queries."""

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")

from fusec.torch import ConversionError, to_cnn  # noqa: E402
from test_module import Net, assert_trains_alike  # noqa: E402
from torch import nn  # noqa: E402


def decoder(net, x):
    return net.decoder(net.queries.expand(len(x), -1, -1), x)


def batch_second(net, x):
    places = net.queries[:, None].repeat(1, len(x), 1)
    queries = net.norm(torch.zeros_like(places).add(1).cumsum(2) + places)
    return (queries.transpose(0, 1) @ x.mT) @ x


def constant(net, x):
    table = torch.arange(40.0).view(5, 8).sin().expand(len(x), -1, -1)
    return torch.cat([net.norm(table).softmax(2)[:, 1:], x], 1)


def position_ids(net, x):
    ids = torch.tensor([3, 0, 2, 2, 1]).expand(len(x), -1)
    hidden = (ids == 0)[:, :, None]
    return (x + net.norm(nn.functional.embedding(ids, net.queries))).masked_fill(hidden, 0)


def make(body, dropout=0.0):
    torch.manual_seed(0)
    net = Net(
        lambda net, x: net.head(body(net, x).mean(1)),
        decoder=nn.TransformerDecoderLayer(8, 2, 16, dropout, batch_first=True),
        norm=nn.LayerNorm(8),
        head=nn.Linear(8, 3),
    )
    net.queries = nn.Parameter(torch.randn(4, 8))
    return net


@pytest.mark.parametrize("body", [decoder, batch_second, constant, position_ids])
def test_they_train_as_in_pytorch(body):
    assert_trains_alike(make(body), torch.randn(8, 5, 8), torch.arange(8) % 3)


def test_they_may_have_dropout():
    net, x = make(decoder, dropout=0.2), torch.randn(7, 5, 8)
    before = net.queries.detach().clone()
    fusec.train(net, (x, torch.arange(7) % 3), epochs=1)
    assert not torch.equal(net.queries, before)
    torch.testing.assert_close(torch.from_numpy(fusec.predict(net, x)), net.eval()(x))


@pytest.mark.parametrize(
    "body",
    [
        lambda net, x: x + net.norm(net.queries[: len(x)])[:, None],
        lambda net, x: x + net.queries[0].expand(len(x), -1).cumsum(0)[:, None],
    ],
)
def test_what_differs_by_a_samples_place_is_refused(body):
    with pytest.raises(ConversionError, match="samples of a batch"):
        to_cnn(make(body), (5, 8))
