"""fusec.torch.apply_rules: modes and rule files on PyTorch modules."""

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")

import torch.nn.functional as F  # noqa: E402
from fusec.torch import ConversionError, Operator, apply_rules, to_cnn  # noqa: E402
from torch import nn  # noqa: E402


class Block(nn.Module):
    """With a shared activation and a function, as torchvision's and older networks have."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3, eps=1e-3)
        self.conv2, self.bn2 = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = F.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))
        return self.relu(x + y)


@pytest.fixture
def net():
    torch.manual_seed(0)
    net = nn.Sequential(Block(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2))
    net(torch.randn(8, 3, 4, 4))
    nn.init.uniform_(net[0].bn1.weight)
    return net


@pytest.mark.parametrize("mode", [1, 2])
def test_the_module_computes_what_the_model_does_in_that_mode(net, mode, tmp_path):
    before = str(net)
    changed, x = apply_rules(net, (3, 4, 4), mode), torch.randn(5, 3, 4, 4)
    assert str(net) == before and changed.training
    old, new = net.state_dict(), changed.state_dict()
    assert {*new} - {*old} == ({"0.bn1.v", "0.bn2.v"} if mode == 2 else set())
    assert all(torch.equal(new[name], old[name]) for name in {*new} & {*old})
    (tmp_path / "net.cnn").write_text(to_cnn(net, (3, 4, 4)))
    expected = fusec.predict(tmp_path / "net.cnn", new, x, mode=mode)
    torch.testing.assert_close(changed.eval()(x), torch.from_numpy(expected))
    assert not torch.allclose(changed(x), net.eval()(x))


def test_a_users_layer_goes_into_a_timm_model(tmp_path):
    timm = pytest.importorskip("timm")
    (tmp_path / "frn.rules").write_text("""
        const eps = 1e-6
        def frn(x) {
          param weight[c] = 1
          return x * rsqrt(mean(x * x, over=[h, w]) + eps) * weight
        }
        replace frn: activation(batchnorm(x)) => max(frn(x), -0.5 * 2)
    """)
    net = timm.create_model("test_efficientnet", num_classes=2)
    changed = apply_rules(net, (3, 32, 32), rules=tmp_path / "frn.rules")
    assert type(changed) is type(net) and isinstance(changed.bn1, Operator)
    assert torch.equal(changed.conv_stem.weight, net.conv_stem.weight)
    x = torch.randn(2, changed.bn1.weight.numel(), 4, 4)
    expected = (x * (x.square().mean((2, 3), True) + 1e-6).rsqrt()).clamp(min=-1)
    torch.testing.assert_close(changed.bn1(x), expected)


def test_layers_beside_the_match_stay():
    unit = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout())
    changed = apply_rules(nn.Sequential(unit, nn.Linear(4, 2)), (4,), mode=2)
    assert [type(layer) for layer in changed[0]] == [Operator, nn.Identity, nn.Dropout]


def test_a_rule_that_joins_two_tensors_is_refused(net, tmp_path):
    (tmp_path / "join.rules").write_text("replace join: relu(x + y) => max(x, y)")
    with pytest.raises(ConversionError, match="(?s)the rule join .*only a chain"):
        apply_rules(net, (3, 4, 4), rules=tmp_path / "join.rules")
