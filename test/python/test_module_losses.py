"""fusec.train with losses and layers that only the core operators can express."""

import copy

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

LABELS, SHARES = torch.arange(7) % 3, torch.eye(7, 3).add(torch.tensor([0, 0.5, 1])) / 2.5


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (lambda out, y: F.kl_div(out.log_softmax(1), y, reduction="batchmean"), SHARES),
        (lambda out, y: F.binary_cross_entropy(out.sigmoid(), y), SHARES),
        (
            lambda out, y: -out.log_softmax(1)[torch.arange(out.size(0)), y].sum() / y.size(0),
            LABELS,
        ),
        (lambda out, y: F.nll_loss(out.cumsum(1), y, torch.tensor([0.5, 1, 2])), LABELS),
    ],
)
def test_a_loss_trains_as_in_pytorch_on_a_smaller_last_batch(loss, y):
    torch.manual_seed(0)
    net, x = nn.Linear(4, 3), torch.randn(7, 4)
    twin = copy.deepcopy(net)
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    for inputs, targets in zip(x.split(4), y.split(4), strict=True):
        optimizer.zero_grad()
        loss(twin(inputs), targets).backward()
        optimizer.step()
    fusec.train(net, (x, y), loss=loss, optimizer="sgd(lr=0.5)", batch=4, shuffle=False)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(64))

    def forward(self, x):
        return self.scale * torch.randn_like(x) + x


def test_noise_is_drawn_anew_and_has_its_variance():
    zeros = torch.zeros(64, 64)
    result = fusec.train(Noisy(), (zeros, zeros), loss=F.mse_loss, lr=0, epochs=2)
    first, second = (epoch.loss for epoch in result.epochs)
    assert first != second and first == pytest.approx(1, abs=0.1)
