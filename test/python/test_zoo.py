"""Networks from torchvision and timm, as they are."""

import copy
import re

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")
timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")


def small_resnet():
    net = torchvision.models.resnet18()
    net.layer1, net.layer2 = net.layer1[0], net.layer2[0]
    net.layer3 = net.layer4 = torch.nn.Identity()
    net.fc = torch.nn.Linear(128, 4)
    return net


def small_convnext():
    return timm.create_model("convnextv2_atto", depths=(1, 0, 0, 0), dims=(8,) * 4, num_classes=4)


@pytest.mark.parametrize("make", [small_resnet, small_convnext])
def test_a_step_is_pytorchs(make):
    torch.manual_seed(0)
    net, x, y = make(), torch.randn(4, 3, 32, 32), torch.arange(4)
    start, twin = copy.deepcopy(net), copy.deepcopy(net)
    torch.nn.functional.cross_entropy(twin(x), y).backward()
    torch.optim.SGD(twin.parameters(), lr=0.01).step()
    fusec.train(net, (x, y), optimizer="sgd(lr=0.01)", batch=4, steps=1, device="cpu", check=False)
    ours, theirs, before = (
        torch.nn.utils.parameters_to_vector(each.parameters()) for each in (net, twin, start)
    )
    assert (ours - theirs).norm() < 0.01 * (before - theirs).norm()
    torch.testing.assert_close(dict(net.named_buffers()), dict(twin.named_buffers()))


def stripes(count):
    """Class 0 has bright rows, and class 1 bright columns."""
    images, labels = (
        torch.randint(60, (count, 3, 32, 32), dtype=torch.uint8),
        torch.arange(count) % 2,
    )
    bright = torch.arange(32) % 8 < 4
    images[0::2, :, bright, :] += 180
    images[1::2, :, :, bright] += 180
    return images, labels


def test_the_manuals_fine_tuning(root):
    try:
        pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict()
    except Exception as error:  # The hub's client has errors of its own, and those of its HTTP.
        pytest.skip(f"the pretrained weights cannot be had: {error}")
    page = (root / "docs/python.md").read_text()
    code = re.search(r"### Fine-tuning.*?```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(code.splitlines()) <= 10
    torch.manual_seed(0)
    scope = {"train": stripes(16), "test": stripes(8)}
    exec(code, scope)
    assert scope["result"].test_accuracy == 1
    assert scope["result"].epochs[-1].loss < 0.5 * scope["result"].epochs[0].loss
    for name, tensor in scope["net"].state_dict().items():
        assert name.startswith("fc.") or torch.equal(tensor, pretrained[name]), name
