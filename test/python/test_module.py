"""Training an nn.Module: fusec's steps against PyTorch's, and what is refused."""

import copy
import re

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")

import torch.nn.functional as F  # noqa: E402
from fusec.torch import ConversionError, Operator, to_cnn  # noqa: E402
from torch import nn  # noqa: E402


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


def test_every_problem_is_named():
    net = nn.Sequential(
        *(nn.Conv2d(1, 2, 3, dilation=2), nn.Dropout2d(), nn.Conv2d(2, 2, (1, 2))),
        *(nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3)),
    )
    net[4].eval()
    net[5].register_forward_hook(lambda *_: None)
    net[6].bias.requires_grad_(False)
    with pytest.raises(ConversionError) as caught:
        to_cnn(net, (1, 8, 8))
    assert caught.value.problems == [
        "4 is in evaluation mode, but every layer is trained",
        "5 has hooks, which would not run",
        "6.bias is frozen, but every parameter is trained",
        "0 (Conv2d): dilation=(2, 2) is not supported",
        "1 (Dropout2d): there is no such operator",
        "2 (Conv2d): kernel_size=(1, 2) is not square",
        "3 (MaxPool2d): ceil_mode=True is not supported",
    ]


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda net, x: torch.cat([x, x], 1), "cat in forward: there is no such operator"),
        (lambda net, x: net.fc(net.fc(x)), "called more than once"),
        (lambda net, x: x * net.fc.bias, "fc.bias in forward: a tensor is read outside"),
        (lambda net, x: F.dropout(x), "also drops in evaluation"),
        (lambda net, x: x if net.training else x * 2, "depends on self.training"),
        (lambda net, x: x / x.size(0), "or on the batch size"),
        (lambda net, x: x if x.sum() > 0 else -x, "torch.fx cannot trace it"),
        (lambda net, x: net.fc(x.softmax(1)), "can only be the last step"),
        (lambda net, x: torch.add(x, x, alpha=2), "unexpected keyword argument 'alpha'"),
        (lambda net, x: x.view(-1, 1, 2, 2).flatten(1), "not go from [4] to [1, 2, 2]"),
        (lambda net, x: (x.view(-1, 4, 1, 1).relu_(), net.fc(x))[1], "in place through a view"),
        (lambda net, x: (x, x), "one tensor of scores"),
        (lambda net, x: net.fc(x.view(-1, 5)), "view in forward fails on float32 images"),
    ],
)
def test_refused_forward(forward, message):
    with pytest.raises(ConversionError, match=re.escape(message)):
        to_cnn(Net(forward, fc=nn.Linear(4, 4)), (4,))


@pytest.mark.parametrize(
    ("optimize", "message"),
    [
        (lambda net: torch.optim.Adadelta(net.parameters()), "cannot convert Adadelta"),
        (lambda net: torch.optim.Adam(net.parameters(), amsgrad=True), "it has amsgrad"),
        (lambda net: torch.optim.SGD([net[0].weight]), "it lacks 0.bias"),
    ],
)
def test_refused_optimizer(optimize, message):
    net = nn.Sequential(nn.Linear(4, 2))
    with pytest.raises(ConversionError, match=message):
        fusec.train(net, (torch.ones(2, 4), [0, 1]), optimizer=optimize(net))
