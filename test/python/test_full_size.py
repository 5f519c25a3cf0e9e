"""Plans that only large tensors get, through the back end on a GPU."""

import copy

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("fusec.torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def errors(found, right):
    return torch.stack(
        [(a.double() - b).norm() / b.norm() for a, b in zip(found, right, strict=True)]
    )


def peak_of(run):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return run(), torch.cuda.max_memory_allocated() - before


def test_attention_in_float32_on_cuda_is_exact_and_stores_no_scores():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm_90 has chains of floats")
    *given, slope = (torch.randn(4, 4, 2000, 64, device="cuda") for _ in range(4))

    def plain(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    def results(attend, dtype=torch.float32):
        own = [each.to(dtype).requires_grad_() for each in map(torch.clone, given)]
        y = attend(*own)
        return y, *torch.autograd.grad(y, own, slope.to(dtype))

    right = results(plain, torch.float64)
    ours, peak = peak_of(lambda: results(torch.compile(plain, backend="fusec")))
    assert (errors(ours, right) < 1.5 * errors(results(plain), right)).all()
    assert peak < 4 * 4 * 2000 * 2000 * 4


def test_passes_that_run_again_on_cuda_give_the_same_gradients():
    # The 17 tokens fill 24 lanes, so normalizations run again in the backward pass.
    layer = nn.TransformerEncoderLayer(512, 8, 1024, 0, "gelu", batch_first=True, norm_first=True)
    net = nn.Sequential(*(copy.deepcopy(layer) for _ in range(3))).cuda()
    x, slope = (torch.randn(256, 17, 512, device="cuda") for _ in range(2))

    def gradients(run, module, dtype=torch.float32):
        return torch.autograd.grad(run(x.to(dtype)), [*module.parameters()], slope.to(dtype))

    exact = copy.deepcopy(net).double()
    ours = gradients(torch.compile(net, backend="fusec"), net)
    assert errors(ours, gradients(exact, exact, torch.float64)).max() < 1e-5


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_folded_gradients_on_cuda_are_as_close_as_autocasts(precision):
    def layer(inputs, channels, kernel):
        return nn.Conv2d(inputs, channels, kernel, bias=False), nn.BatchNorm2d(channels), nn.ReLU()

    net = nn.Sequential(*layer(3, 32, 3), nn.MaxPool2d(3, 2, 1), *layer(32, 192, 1))
    net = nn.Sequential(*net, nn.Conv2d(192, 10, 1)).cuda()
    x, labels = torch.rand(64, 3, 130, 130).cuda() + 2, torch.randint(10, (64, 64, 64)).cuda()

    def gradients(run, module, count, dtype=torch.float32):
        with torch.autocast("cuda", precision):
            loss = F.cross_entropy(run(x[:count].to(dtype)), labels[:count])
        return torch.autograd.grad(loss * 4096, [*module.parameters()])

    exact, compiled = (
        copy.deepcopy(net).double(),
        torch.compile(net, backend="fusec", dynamic=False),
    )
    for count in 64, 51:  # The smaller batch takes the same kernels.
        right = gradients(exact, exact, count, torch.float64)
        ours, theirs = (errors(gradients(run, net, count), right) for run in (compiled, net))
        assert (ours < 2 * theirs).all()
