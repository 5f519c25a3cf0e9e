"""Small versions of well-known tasks run whole under torch.compile(backend="fusec"), and take the
step that eager PyTorch takes."""

import copy

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")

import torch.nn.functional as F  # noqa: E402
from fusec.torch import explain  # noqa: E402
from torch import nn  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::fusec.torch.FallbackWarning")


def vae():
    encoder = nn.Sequential(nn.Conv2d(3, 4, 4, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64, 6))
    decoder = nn.Sequential(
        nn.Linear(3, 64), nn.Unflatten(1, (4, 4, 4)), nn.ConvTranspose2d(4, 3, 4, 2, 1)
    )

    def loss(net, x):
        mean, log_variance = net[0](x).chunk(2, 1)
        image = net[1](mean + torch.randn_like(mean) * (log_variance / 2).exp()).sigmoid()
        divergence = -0.5 * (1 + log_variance - mean.pow(2) - log_variance.exp()).sum()
        return (F.binary_cross_entropy(image, x, reduction="sum") + divergence) / len(x)

    return nn.ModuleList([encoder, decoder]), loss, 8


def dcgan():
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(5, 4, 4, bias=False), nn.BatchNorm2d(4), nn.ReLU(True)),
        *(nn.ConvTranspose2d(4, 3, 4, 2, 1, bias=False), nn.Tanh()),
    )
    critic = nn.Sequential(
        *(nn.Conv2d(3, 4, 4, 2, 1, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU(0.2, True)),
        *(nn.Conv2d(4, 1, 4, bias=False), nn.Sigmoid()),
    )

    def loss(net, x):
        real, fake = (net[1](each).view(-1) for each in (x, net[0](torch.randn(len(x), 5, 1, 1))))
        ones = torch.ones_like(real)
        return F.binary_cross_entropy(real, ones) + F.binary_cross_entropy(fake, 0 * ones)

    return nn.ModuleList([generator, critic]), loss, 8


def simclr():
    encoder = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(4, 5)),
    )

    def loss(net, x):
        z = F.normalize(torch.cat([net(x), net(x.flip(3) * 0.5)]), dim=1)
        scores = (z @ z.T / 0.5).masked_fill(torch.eye(len(z), dtype=torch.bool), -torch.inf)
        return F.cross_entropy(scores, torch.arange(len(z)).roll(len(x)))

    return encoder, loss, 8


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", torch.linspace(0.999, 0.98, 50).cumprod(0))
        self.time = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 4))
        self.stem, self.down = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, 2, 1)
        self.norm, self.qkv = nn.GroupNorm(2, 4), nn.Conv2d(4, 12, 1)
        self.head = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 3, 3, padding=1))

    def forward(self, x, t):
        angles = t[:, None].float() * torch.exp(-torch.arange(4) / 2)
        top = self.stem(x) + self.time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None]
        low = self.down(top)
        q, k, v = self.qkv(self.norm(low)).flatten(2).chunk(3, 1)
        shares = torch.einsum("bct,bcs->bts", q, k).softmax(-1)
        low = low + torch.einsum("bts,bcs->bct", shares, v).view_as(low)
        return self.head(torch.cat([top, F.interpolate(low, scale_factor=2)], 1))


def diffusion():
    def loss(net, x):
        t, noise = torch.randint(50, (len(x),)), torch.randn_like(x)
        kept = net.kept.gather(0, t).view(-1, 1, 1, 1)
        return F.mse_loss(net(kept.sqrt() * x + (1 - kept).sqrt() * noise, t), noise)

    return Denoiser(), loss, 8


def deeplab():
    segmentation = pytest.importorskip("torchvision.models.segmentation.deeplabv3")
    layers = nn.Conv2d(3, 4, 3, 4, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU()
    backbone = segmentation.IntermediateLayerGetter(nn.Sequential(*layers), {"2": "out"})
    head = nn.Sequential(segmentation.ASPP(4, [1, 2], 4), nn.Conv2d(4, 3, 1))
    head[0].project[-1].p = 0

    def loss(net, x):
        labels = torch.where(x[:, 0] < 0.1, 255, x.argmax(1))
        return F.cross_entropy(net(x)["out"], labels, ignore_index=255)

    return segmentation.DeepLabV3(backbone, head), loss, 17


def swin():
    transformers = pytest.importorskip("transformers")
    sizes = {"image_size": 8, "patch_size": 2, "embed_dim": 4, "window_size": 2, "num_labels": 3}
    config = transformers.SwinConfig(**sizes, depths=[2], num_heads=[2], drop_path_rate=0)

    def loss(net, x):
        return net(x, labels=torch.arange(len(x)) % 3).loss

    return transformers.SwinForImageClassification(config), loss, 8


@pytest.mark.parametrize("make", [vae, dcgan, simclr, diffusion, deeplab, swin])
def test_a_step_is_pytorchs(make):
    torch.manual_seed(0)
    torch.compiler.reset()
    theirs, loss, size = make()
    ours, x, losses = copy.deepcopy(theirs), torch.rand(4, 3, size, size), []
    compiled = torch.compile(loss, backend="fusec")
    for net, step in (ours, compiled), (theirs, loss):
        torch.manual_seed(1)
        losses.append(step(net, x))
        losses[-1].backward()
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    largest = max(p.grad.norm() for p in theirs.parameters())
    for (name, a), b in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert (a.grad - b.grad).norm() <= 1e-3 * b.grad.norm() + 1e-6 * largest, name
    assert explain(compiled, ours, x).share() == 1
