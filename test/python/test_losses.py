"""The library's focal and Dice losses, and top-k accuracy, against their formulas in PyTorch."""

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

MODEL = """
x = input(shape=[2, 3, 4])
labels = target(shape=[3, 4], classes=5)
mask = target(shape=[5, 3, 4])
scores = conv2d(x, 5, 1)
output scores
loss (focal_loss(scores, labels, gamma=0.5) + 2 * dice_loss(scores, labels)
      + 3 * binary_focal_loss(scores, mask) + 4 * binary_dice_loss(scores, mask, smooth=2))
metric top = top_k_accuracy(scores, labels, k=2)
train optimizer=sgd(lr=0.5), batch=6
"""


def dice(chances, wanted, smooth):
    overlap, total = (chances * wanted).sum((2, 3)), (chances + wanted).sum((2, 3))
    return 1 - ((2 * overlap + smooth) / (total + smooth)).mean()


def loss(scores, labels, mask):
    entropy = F.cross_entropy(scores, labels, reduction="none")
    focal = (entropy * (1 - (-entropy).exp()) ** 0.5).mean()
    entropy = F.binary_cross_entropy_with_logits(scores, mask, reduction="none")
    binary = (entropy * (1 - (-entropy).exp()) ** 2 * (0.75 - 0.5 * mask)).mean()
    several = dice(scores.softmax(1), F.one_hot(labels, 5).movedim(-1, 1), 1)
    return focal + 2 * several + 3 * binary + 4 * dice(scores.sigmoid(), mask, 2)


@pytest.mark.parametrize("trained", ["cpu"], indirect=True)
def test_losses_and_top_k_are_their_formulas(trained):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(2, 5, 1)
    x, labels = torch.randn(6, 2, 3, 4), torch.randint(5, (6, 3, 4))
    mask = torch.randint(2, (6, 5, 3, 4)).float()
    fields = {"x": x, "labels": labels, "mask": mask}
    arrays = {f"{key}_{split}": fields[key] for key in fields for split in ("train", "test")}
    got, report = trained(MODEL, arrays, conv.state_dict(prefix="scores."))

    loss(conv(x), labels, mask).backward()
    torch.optim.SGD(conv.parameters(), 0.5).step()
    torch.testing.assert_close(got["scores.weight"].float(), conv.weight)
    assert report["test_loss"] == pytest.approx(loss(conv(x), labels, mask).item(), rel=1e-5)
    right = (conv(x).topk(2, 1).indices == labels[:, None]).any(1)
    assert report["test_top"] == pytest.approx(right.float().mean().item())


@pytest.mark.parametrize("trained", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("written", "gamma", "over_all"),
    [
        ("cross_entropy(scores, labels)", 0, False),
        ("own(scores, labels)", 0, False),
        ("focal_loss(scores, labels)", 2, False),
        ("cross_entropy(scores, labels, normalize=false)", 0, True),
    ],
)
def test_ignored_places_are_left_out_of_the_mean(trained, written, gamma, over_all):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(2, 5, 1)
    x, labels = torch.randn(6, 2, 3, 4), torch.randint(7, (6, 3, 4)).clamp(max=5)
    text = f"""
        def own(a, b) {{ return cross_entropy(a, b * 1) }}
        x = input(shape=[2, 3, 4])
        labels = target(shape=[3, 4], classes=5, ignore=5)
        scores = conv2d(x, 5, 1)
        output scores
        loss {written}
        train optimizer=sgd(lr=0.5), batch=6
    """
    arrays = {"x_train": x, "x_test": x, "labels_train": labels, "labels_test": labels}
    got, _ = trained(text, arrays, conv.state_dict(prefix="scores."))

    entropy = F.cross_entropy(conv(x), labels, reduction="none", ignore_index=5)
    count = labels.numel() if over_all else (labels != 5).sum()
    ((entropy * (1 - (-entropy).exp()) ** gamma).sum() / count).backward()
    torch.optim.SGD(conv.parameters(), 0.5).step()
    torch.testing.assert_close(got["scores.weight"].float(), conv.weight)
