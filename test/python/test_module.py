"""Training an nn.Module: fusec's steps against PyTorch's, and what is refused."""

import copy
import math
import random
import re

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")

import torch.nn.functional as F  # noqa: E402
from fusec.torch import ConversionError, Operator, to_cnn  # noqa: E402
from torch import nn  # noqa: E402
from torch.optim import lr_scheduler  # noqa: E402


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)


def residual(net, x):
    x = net.stem(x)
    skip = x
    out = net.norm(net.conv(x))
    out += skip
    F.relu(out, inplace=True)
    gate = torch.sigmoid(net.gate(out.mean((2, 3)))).view(out.size(0), -1, 1, 1)
    out = F.max_pool2d(out * gate - F.adaptive_avg_pool2d(out, 1) / 2, 2)
    return F.log_softmax(net.output(out.view(-1, 16)), dim=1)


def residual_net():
    return Net(
        residual,
        stem=nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.ReLU(inplace=True), nn.Dropout(0)),
        conv=nn.Conv2d(4, 4, 3, padding="same", groups=2, bias=False),
        norm=nn.BatchNorm2d(4, momentum=0.3),
        gate=nn.Linear(4, 4),
        output=nn.Linear(16, 3),
    )


def every_layer_net():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, bias=False), nn.InstanceNorm2d(4, affine=True), nn.PReLU(4)),
        *(nn.AvgPool2d(2), nn.LayerNorm([4, 3, 3]), nn.GELU(), nn.GroupNorm(2, 4), nn.ELU(0.5)),
        Operator("halved(evonorm_b0(x))", 4, "def halved(x) {\n  return x / 2\n}"),
        *(nn.Flatten(), nn.Linear(36, 8), nn.LayerNorm(8), nn.Hardswish(), nn.LeakyReLU(0.2)),
        *(nn.Mish(), nn.SiLU(), nn.ReLU6(), nn.Softplus(), nn.Hardsigmoid(), nn.Linear(8, 3)),
    )


@pytest.mark.parametrize(
    ("make", "optimize"),
    [
        (residual_net, lambda p: torch.optim.AdamW(p, 0.01, (0.8, 0.9), 1e-3, 0.1)),
        (every_layer_net, lambda p: torch.optim.SGD(p, 0.5, 0.9, weight_decay=0.01, nesterov=True)),
    ],
)
def test_steps_equal_pytorchs(make, optimize):
    torch.manual_seed(0)
    net = make()
    reference = copy.deepcopy(net)
    images, labels = torch.randint(256, (12, 2, 8, 8), dtype=torch.uint8), torch.randint(3, (12,))
    scaled = (images / 255 - 0.5) / 0.25
    optimizer = optimize(reference.parameters())
    for x, y in zip(scaled.split(4), labels.split(4), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(reference(x), y, label_smoothing=0.1).backward()
        optimizer.step()

    data = (images, labels)
    settings = {"mean": 0.5, "std": 0.25, "batch": 4, "shuffle": False, "label_smoothing": 0.1}
    result = fusec.train(net, data, data, optimizer=optimize(net.parameters()), **settings)
    torch.testing.assert_close(net.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)
    assert result.weights.keys() == {k for k in net.state_dict() if "num_batches" not in k}
    loss = F.cross_entropy(reference.eval()(scaled), labels).item()
    assert result.test_loss == pytest.approx(loss, rel=1e-3)


def test_the_mnist_example():
    def forward(net, x):
        x = F.relu(net.conv2(F.relu(net.conv1(x))))
        x = torch.flatten(net.dropout1(F.max_pool2d(x, 2)), 1)
        x = F.dropout(F.relu(net.fc1(x)), training=net.training)
        return F.log_softmax(net.fc2(x), dim=1)

    layers = {"conv1": nn.Conv2d(1, 32, 3), "conv2": nn.Conv2d(32, 64, 3)}
    layers |= {"dropout1": nn.Dropout(0.25), "fc1": nn.Linear(9216, 128), "fc2": nn.Linear(128, 10)}
    assert to_cnn(Net(forward, **layers), (1, 28, 28)).splitlines() == [
        "image = input(shape=[1, 28, 28], mean=0.0, std=1.0)",
        "conv1 = conv2d(image, channels=32, kernel=3)",
        "relu = relu(conv1)",
        "conv2 = conv2d(relu, channels=64, kernel=3)",
        "relu_1 = relu(conv2)",
        "max_pool2d = maxpool2d(relu_1, kernel=2)",
        "dropout1 = dropout(max_pool2d, p=0.25)",
        "flatten = flatten(dropout1)",
        "fc1 = linear(flatten, features=128)",
        "relu_2 = relu(fc1)",
        "dropout = dropout(relu_2, p=0.5)",
        "fc2 = linear(dropout, features=10)",
        "output softmax(fc2)",
    ]


def test_ctrl_c_keeps_the_weights():
    def interrupt(epoch):
        raise KeyboardInterrupt

    net = nn.Sequential(nn.Linear(4, 2))
    twin = copy.deepcopy(net)
    data = torch.randn(8, 4), torch.randint(2, (8,))
    with pytest.raises(KeyboardInterrupt):
        fusec.train(net, data, epochs=5, lr=0.1, on_epoch=interrupt)
    fusec.train(twin, data, epochs=1, lr=0.1)
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=0)


def assert_trains_alike(net, x, y, optimize=None, loss=None, schedule=None, **settings):
    """Two epochs of two steps, the second with a smaller batch."""
    optimize = optimize or (lambda net: torch.optim.SGD(net.parameters(), 0.1, weight_decay=0.1))
    reference = copy.deepcopy(net)
    optimizer = optimize(reference)
    scheduler = schedule and schedule(optimizer)
    for _ in range(2):
        for images, targets in zip(x.split(5), y.split(5), strict=True):
            optimizer.zero_grad()
            (loss or F.cross_entropy)(reference(images), targets).backward()
            optimizer.step()
        if scheduler:
            scheduler.step()
    optimizer = optimize(net)
    settings |= {"optimizer": optimizer, "schedule": schedule and schedule(optimizer)}
    fusec.train(net, (x, y), loss=loss, batch=5, epochs=2, shuffle=False, **settings)
    torch.testing.assert_close(net.state_dict(), reference.state_dict(), rtol=1e-3, atol=1e-4)


def image_tricks():
    def forward(net, x):
        x = net.conv((x - net.centre) * torch.tensor([2.0, 3.0]).view(2, 1, 1))
        a, b = x.chunk(2, 1)
        x = torch.cat([a, F.conv2d(b, net.filter.tanh(), padding=1), a * b], 1)
        x = x.view(len(x), 3, 2, 4, 4).transpose(1, 2).reshape(len(x), 6, 4, 4)
        x = F.pad(net.up(F.max_pool2d(x, 3, 2, ceil_mode=True)), (1, 0, 0, -1), value=0.5)
        x = net.mix(net.norm(x.roll(1, 2).permute(0, 2, 3, 1))) * net.gain
        flat = x.flatten(1)
        x.relu_()
        return net.head(net.twice(net.twice(flat[:, 1::5]).amax(1, True) + flat[:, :6]))

    net = Net(
        forward,
        conv=nn.Conv2d(2, 4, (3, 2), padding="same", dilation=(1, 2), padding_mode="reflect"),
        up=nn.ConvTranspose2d(6, 3, 2, 2),
        norm=nn.LayerNorm(3),
        mix=nn.Linear(3, 2),
        twice=nn.Linear(6, 6),
        head=nn.Linear(6, 3),
    )
    net.register_buffer("centre", torch.rand(1, 2, 1, 1))
    net.filter, net.gain = nn.Parameter(torch.randn(2, 2, 3, 3)), nn.Parameter(torch.ones(2))
    return net


def transformer():
    def forward(net, x):
        x = torch.cat([net.token.expand(len(x), -1, -1), net.patch(x).flatten(2).mT], 1)
        return net.head(net.block(x + net.places[torch.tensor([0, 1, 2, 1, 0])])[:, 0])

    block = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    net = Net(forward, patch=nn.Conv2d(2, 4, 2, 2), block=block, head=nn.Linear(4, 3))
    net.token, net.places = nn.Parameter(torch.randn(1, 1, 4)), nn.Parameter(torch.randn(3, 4))
    return net


def windows_and_positions():
    def forward(net, x):
        table = torch.arange(160.0).view(1, 4, 5, 8).sin()
        places = net.places(table.repeat(len(x), 1, 1, 1)).reshape(len(x), 2, 16)
        x = x * net.places(table).repeat(len(x), 1, 1, 1)
        with torch.autocast("cpu", enabled=False):
            x = (x.flatten(2) + places).unfold(2, 4, 3).repeat(1, 1, 1, 2)
        x = net.rows(x.flatten(0, 1)).view(len(x), 10, 8).tanh()
        return net.head(net.tokens(x.flatten(0, 1)).view_as(x).tanh().flatten(1))

    places = nn.Conv2d(4, 2, (2, 3), (1, 2), (0, 2), (1, 2), groups=2)
    norms = {"rows": nn.BatchNorm1d(5), "tokens": nn.BatchNorm1d(8)}
    return Net(forward, places=places, head=nn.Linear(80, 3), **norms)


def stacked_heads():
    def forward(net, x):
        x = x.flatten(1)
        return torch.stack([net.first(x), net.second(x).tanh(), x[:, :3]]).logsumexp(0)

    return Net(forward, first=nn.Linear(32, 3), second=nn.Linear(32, 3))


def partly_frozen():
    def forward(net, x):
        with torch.no_grad():
            fixed = net.fixed(x)
        return net.head(net.body(x + fixed).mean((2, 3)))

    body = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.BatchNorm2d(3, affine=False))
    body[0].bias.requires_grad_(False)
    body[1].eval().running_mean.fill_(0.5)
    return Net(forward, fixed=nn.Conv2d(2, 2, 1), body=body, head=nn.Linear(3, 3))


@pytest.mark.parametrize(
    "make", [image_tricks, transformer, windows_and_positions, stacked_heads, partly_frozen]
)
def test_ordinary_pytorch_trains_alike_and_its_state_dict_loads(make, tmp_path):
    torch.manual_seed(0)
    net, x = make(), torch.randn(8, 2, 4, 4)
    assert_trains_alike(net, x, torch.arange(8) % 3)
    (tmp_path / "net.cnn").write_text(to_cnn(net, (2, 4, 4)))
    scores = fusec.predict(tmp_path / "net.cnn", net.state_dict(), x, batch=8)
    torch.testing.assert_close(torch.from_numpy(scores), net.eval()(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (nn.SmoothL1Loss(), torch.linspace(-2, 2, 24).view(8, 3)),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3])), torch.eye(8, 3)),
        (
            nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), label_smoothing=0.1),
            torch.tensor([0, 1, -100, 2, 1, 0, 2, 2]),
        ),
        (lambda out, y: (out[:, 0] - y).square().sum() + out.abs().mean(), torch.arange(8.0)),
    ],
)
def test_losses(loss, y):
    torch.manual_seed(0)
    assert_trains_alike(nn.Linear(4, 3), torch.randn(8, 4), y, loss=loss)


def test_a_label_that_is_no_class_stops_the_run():
    data = torch.randn(12, 4), torch.tensor([0] * 11 + [3])
    with pytest.raises(fusec.Error, match="Target 3 is out of bounds"):
        fusec.train(nn.Linear(4, 3), data, loss=F.cross_entropy)


def test_groups_and_a_scheduler_on_signals():
    def optimize(net):
        groups = [{"params": [net[0].weight], "lr": 0.05}, {"params": net[2].parameters()}]
        return torch.optim.RMSprop(groups, 0.01, momentum=0.5)

    def schedule(optimizer):
        return lr_scheduler.CosineAnnealingLR(optimizer, 3, eta_min=0.005)

    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Flatten(), nn.Linear(6, 3))
    assert_trains_alike(net, torch.randn(8, 2, 5), torch.arange(8) % 3, optimize, None, schedule)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda sgd: lr_scheduler.StepLR(sgd, 3, 0.5),
        lambda sgd: lr_scheduler.MultiStepLR(sgd, [2, 2, 5], 0.5),
        lambda sgd: lr_scheduler.PolynomialLR(sgd, 6, 2),
        lambda sgd: lr_scheduler.CosineAnnealingWarmRestarts(sgd, 3, eta_min=0.01),
        lambda sgd: lr_scheduler.OneCycleLR(sgd, 0.5, 9, cycle_momentum=False),
        lambda sgd: lr_scheduler.SequentialLR(
            sgd,
            [
                lr_scheduler.LinearLR(sgd, 0.2, total_iters=2),
                lr_scheduler.ConstantLR(sgd, 0.5, 1),
                lr_scheduler.ExponentialLR(sgd, 0.8),
            ],
            [3, 5],
        ),
    ],
)
def test_schedulers_by_step(schedule):
    # The gradient of the bias is 1, so it moves by the sum of the rates.
    net = nn.Linear(1, 1)
    expected, scheduler = net.bias.item(), schedule(torch.optim.SGD(net.parameters(), 0.1))
    for _ in range(8):
        expected -= scheduler.get_last_lr()[0]
        scheduler.optimizer.step()
        scheduler.step()
    fusec.train(
        net,
        (torch.ones(8, 1), torch.zeros(8, 1)),
        loss=lambda out, y: (out - y).mean(),
        schedule=schedule(torch.optim.SGD(net.parameters(), 0.1)),
        **{"schedule_every": "step", "batch": 1, "check": False},
    )
    assert net.bias.item() == pytest.approx(expected, abs=1e-5)


def test_a_dataset_with_validation_and_augmentation():
    torch.manual_seed(0)
    # The label says which side is bright, so flipping leaves nothing to learn.
    y = torch.arange(64) % 2
    data = torch.utils.data.TensorDataset(torch.eye(2)[y].view(64, 1, 1, 2), y)
    losses = []
    for augment in "", "random_flip(x)":
        net = nn.Sequential(nn.Flatten(), nn.Linear(2, 2))
        result = fusec.train(net, data, lr=1, epochs=20, validation=0.25, augment=augment)
        losses.append(result.epochs[-1].metrics["validation_loss"])
    assert losses[0] < 0.2 < 0.4 < losses[1]


def test_predict_gives_the_modules_output():
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Dropout2d(), nn.BatchNorm2d(3), nn.Softmax(1))
    images = torch.randint(256, (5, 2, 3, 3), dtype=torch.uint8)
    output = fusec.predict(net, images, mean=[0.5, 0.25], std=0.5)
    assert net.training
    expected = net.eval()((images / 255 - torch.tensor([0.5, 0.25]).view(2, 1, 1)) / 0.5)
    torch.testing.assert_close(torch.from_numpy(output), expected)


def test_dropout_that_is_written_out():
    def forward(net, x):
        branch = net.fc(x)
        if net.training:
            branch = F.dropout(branch, 0.5) * x.new_empty(len(x), 1).bernoulli_(0.8).div_(0.8)
        return x + branch

    net = Net(forward, fc=nn.Linear(4, 4))
    assert "mul = stochastic_depth(dropout, p=0.2)" in to_cnn(net, (4,))
    before = net.fc.weight.clone()
    fusec.train(net, (torch.randn(8, 4), torch.arange(8) % 4), lr=0.1)
    assert not torch.equal(net.fc.weight, before)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("relu({}) + 0.5", "2.running_mean differs"),
        ("relu({0}) + ({0} - detach({0}))", "the step of 0.weight differs"),
    ],
)
def test_a_wrong_conversion_is_caught(monkeypatch, written, message):
    from fusec._builder.arithmetic import combine
    from fusec.torch._aten.registry import CONVERTERS

    monkeypatch.setitem(CONVERTERS, "relu", lambda model, x: combine(model, written, x))
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.BatchNorm1d(4))
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(ConversionError, match=message):
        fusec.train(net, (torch.randn(8, 4), torch.arange(8) % 4))
    torch.testing.assert_close(net.state_dict(), before)


def test_every_problem_is_named_with_its_line():
    def forward(net, x):
        x = x.lgamma()
        return net.fc(net.pool(x).flatten(1))

    net = Net(forward, pool=nn.InstanceNorm2d(1, track_running_stats=True), fc=nn.Linear(16, 3))
    net.fc.register_forward_hook(lambda *_: None)
    with pytest.raises(ConversionError) as caught:
        to_cnn(net, (1, 4, 4))
    line = forward.__code__.co_firstlineno
    assert caught.value.problems == [
        "fc has hooks, which would not run",
        f"lgamma at {__file__}:{line + 1}: `x = x.lgamma()`: there is no such operator",
        f"instance_norm in pool (InstanceNorm2d) at {__file__}:{line + 2}: "
        "`return net.fc(net.pool(x).flatten(1))`: it tracks running statistics",
    ]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def counts_calls(net, x):
    net.calls = getattr(net, "calls", 0) + 1
    return x * min(net.calls // 100, 1)


def in_half_precision(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = net.fc(x)
    return y.float()


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda net, x: F.dropout(x), "also drops in evaluation"),
        (lambda net, x: x if net.training else x * 2, "depends on self.training"),
        (lambda net, x: x + torch.poisson(x), "there is no such operator"),
        (lambda net, x: x * math.log(len(x)), "or on the batch size"),
        (lambda net, x: x.flip(0), "across the samples"),
        (lambda net, x: x @ x.T @ x, "mixes them"),
        (lambda net, x: x if x.sum() > 0 else -x, "torch.export cannot follow it"),
        (lambda net, x: x if random.random() > 0.01 else -x, "the state of `random`"),
        (counts_calls, "forward changes self.calls"),
        (lambda net, x: x * net.count.add_(1), "it changes count"),
        (lambda net, x: Reversed.apply(net.fc(x)), "the gradient of fc.bias is not"),
        (lambda net, x: (x.long() * 3).float(), "too large for float32"),
        (lambda net, x: x.half().float(), "computes in torch.float16"),
        (lambda net, x: (x, x), "one tensor of scores"),
        (in_half_precision, "`: it is under autocast to torch.bfloat16"),
        (lambda net, x: net.fc(x.view(-1, 5)), "forward fails on float32 samples"),
    ],
)
def test_refused_forward(forward, message):
    net = Net(forward, fc=nn.Linear(4, 4))
    net.register_buffer("count", torch.zeros(()))
    with pytest.raises(ConversionError, match=re.escape(message)):
        to_cnn(net, (4,))


@pytest.mark.parametrize(
    ("optimize", "message"),
    [
        (lambda net: torch.optim.Adagrad(net.parameters()), "cannot convert Adagrad"),
        (lambda net: torch.optim.Adam(net.parameters(), amsgrad=True), "it has amsgrad"),
        (lambda net: torch.optim.SGD(nn.Linear(4, 2).parameters()), "not the module's"),
    ],
)
def test_refused_optimizer(optimize, message):
    net = nn.Sequential(nn.Linear(4, 2))
    with pytest.raises(ConversionError, match=message):
        fusec.train(net, (torch.ones(2, 4), [0, 1]), optimizer=optimize(net))
