"""fusec.torch.Operator against PyTorch, on the CPU and, where there is one, on a GPU."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")

import torch.nn.functional as F  # noqa: E402
from fusec.torch import Operator  # noqa: E402
from torch import nn  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
SHAPE = (6, 5, 7, 7)

# Its backward pass reads the running statistic, which forward overwrites.
RENORM = """
def renorm(x) {
  param gain = 2
  state scale[c] = 1
  state offset[c] = 0
  update scale = 0.5 * scale + mean(x * x, over=[n, h, w])
  return tanh(x / scale + offset) * gain
}
"""


class Renorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))
        self.register_buffer("scale", torch.ones(channels))
        self.register_buffer("offset", torch.zeros(channels))

    def forward(self, x):
        y = torch.tanh(x / self.scale.clone() + self.offset) * self.gain
        if self.training:
            self.scale.mul_(0.5).add_(x.detach().square().mean(0))
        return y


class EvoNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.weight, self.bias, self.v = (nn.Parameter(torch.ones(channels)) for _ in range(3))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x):
        var = self.running_var
        if self.training:
            self.running_var.lerp_(x.detach().var((0, 2, 3)), 0.1)
            var = x.var((0, 2, 3), correction=0)
        var, weight, bias, v = (t[:, None, None] for t in (var, self.weight, self.bias, self.v))
        instance = (x.var((2, 3), correction=0, keepdim=True) + 1e-5).sqrt()
        return x / torch.maximum((var + 1e-5).sqrt(), v * x + instance) * weight + bias


class GeluNorm(nn.GroupNorm):
    def forward(self, x):
        return super().forward(F.gelu(x, approximate="tanh"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def twins(layer, reference, device):
    """Gives both the same random parameters. The reference computes in float64."""
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    assert not reference.load_state_dict(layer.state_dict(), strict=False).unexpected_keys
    return layer.to(device), reference.to(device, torch.float64)


def evonorms(device):
    return twins(Operator("evonorm_b0", SHAPE[1]), EvoNorm(SHAPE[1]), device)


def results(layer, x, gradient=None, call=None):
    x = x.detach().requires_grad_()
    y = (layer if call is None else call)(x)
    names, parameters = zip(("x", x), *layer.named_parameters(), strict=True)
    gradients = torch.autograd.grad(
        y, parameters, y.detach().cos() if gradient is None else gradient
    )
    return {
        "y": y.detach(),
        **dict(zip(names, gradients, strict=True)),
        **dict(layer.named_buffers()),
    }


def assert_matches(found, reference, x, gradient=None):
    expected = results(reference, x.double(), gradient)
    expected.pop("num_batches_tracked", None)
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4, check_dtype=False)


@pytest.mark.parametrize(
    ("expression", "reference", "shape"),
    [
        ("evonorm_b0", EvoNorm(5), SHAPE),
        ("layernorm(gelu(x))", GeluNorm(1, 33), (9, 33)),
        ("batchnorm(x, momentum=0.3)", nn.BatchNorm1d(4, momentum=0.3), (3, 4, 10)),
        ("conv2d(x, channels=4, kernel=3, stride=2)", nn.Conv2d(5, 4, 3, 2), SHAPE),
        ("renorm", Renorm(3), (4, 3)),
    ],
)
def test_training_and_evaluation(device, expression, reference, shape):
    layer, reference = twins(
        Operator(expression, shape[1], RENORM), copy.deepcopy(reference), device
    )
    for training in (True, True, False):
        x = torch.randn(shape, device=device)
        assert_matches(results(layer.train(training), x), reference.train(training), x)


def test_changing_batch_sizes(device):
    layer, reference = evonorms(device)
    for batch in (6, 1, 6):
        x = torch.randn(batch, *SHAPE[1:], device=device)
        assert_matches(results(layer, x), reference, x)


@pytest.mark.parametrize("layout", ["channels_last", "sliced", "misaligned", "expanded"])
def test_any_layout(device, layout):
    def tensor():
        flat = torch.randn(2 * torch.Size(SHAPE).numel(), device=device)
        return {
            "channels_last": flat[::2].reshape(SHAPE).contiguous(memory_format=torch.channels_last),
            "sliced": flat[::2].view(SHAPE),
            "misaligned": flat[1 : 1 + len(flat) // 2].view(SHAPE),
            "expanded": flat[:49].view(7, 7).expand(SHAPE),
        }[layout]

    layer, reference = evonorms(device)
    x, gradient = tensor(), tensor()
    assert_matches(results(layer, x, gradient), reference, x, gradient.double())


def test_nothing_of_the_size_of_x_is_copied_or_saved(device):
    layer, _ = evonorms(device)
    x = torch.randn(SHAPE, device=device, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x)
    assert [t.data_ptr() for t in saved if t.numel() >= x.numel()] == [x.data_ptr()]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(layer(x), x, y)
    names = [event.name for event in profile.events()]
    assert "fusec::backward" in names and "aten::clone" not in names
    assert names.count("aten::copy_") == 1  # Into running_var.


def test_calls_do_not_disturb_each_other(device):
    layer, reference = evonorms(device)
    x = torch.randn(SHAPE, device=device, requires_grad=True)
    loss = layer(layer(x)).sin().sum()
    (expected,) = torch.autograd.grad(reference(reference(x.double())).sin().sum(), x)
    for _ in range(2):
        (found,) = torch.autograd.grad(loss, x, retain_graph=True)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_copies_and_autocast(device):
    layer, _ = evonorms(device)
    x = torch.randn(SHAPE, device=device).bfloat16()
    with torch.inference_mode():
        expected = copy.deepcopy(layer)(x.float())
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(pickle.loads(pickle.dumps(layer))(x), expected)


def test_torch_compile(device):
    # On the CPU, Inductor would spend most of a minute on compiling C++ for one small copy.
    backend = "inductor" if device == "cuda" else "aot_eager"
    renorms = twins(Operator("renorm", 3, RENORM), Renorm(3), device)
    for (layer, reference), shapes in [
        (evonorms(device), [SHAPE, SHAPE, (4, *SHAPE[1:]), (3, *SHAPE[1:])]),
        (renorms, [(4, 3), (4, 3)]),
    ]:
        torch.compiler.reset()
        compiled = torch.compile(layer, fullgraph=True, backend=backend)
        for shape in shapes:
            x = torch.randn(shape, device=device)
            assert_matches(results(layer, x, call=compiled), reference, x)
        assert_matches(results(layer.eval(), x, call=compiled), reference.eval(), x)


@needs_gpu
def test_the_current_stream():
    layer, reference = evonorms("cuda")
    source = torch.randn(SHAPE, device="cuda")
    x = torch.zeros_like(source)
    results(copy.deepcopy(layer), x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # On any other stream, the kernels would read zeros.
        found = results(layer, x.copy_(source))
    torch.cuda.synchronize()
    assert_matches(found, reference, source)


@needs_gpu
def test_cuda_graph():
    layer, reference = evonorms("cuda")
    x = torch.randn(SHAPE, device="cuda")
    results(copy.deepcopy(layer), x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = results(layer, x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_matches(found, reference, x)


def test_definitions_from_a_file(tmp_path):
    (tmp_path / "own.cnn").write_text("const k = 1\ndef times(x) {\n  return x * k\n}\n")
    layer = Operator("times", 3, tmp_path / "own.cnn", constants={"k": 2.5})
    assert torch.equal(layer(torch.ones(2, 3)), torch.full((2, 3), 2.5))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Operator("evonorm_bo(x)", 5), "did you mean 'evonorm_b0'"),
        (lambda: Operator("relu", 5, "missing.cnn"), "cannot read the definitions"),
        (lambda: Operator("dropout(x, 0.5)", 5)(torch.ones(2, 5)), "run's random numbers"),
        (lambda: Operator("evonorm_b0", 4)(torch.ones(SHAPE)), r"shape \[4\], but .* needs \[5\]"),
        (lambda: Operator("evonorm_b0", 5)(torch.ones(SHAPE).half()), "'x' is torch.float16"),
        (lambda: Operator("relu", 5)(torch.ones(5)), "has 1 axes"),
        (lambda: Operator("relu", 5)(torch.ones(0, 5)), "empty axis"),
    ],
)
def test_errors(action, message):
    with pytest.raises(fusec.Error, match=message):
        action()


def test_loads_the_state_dict_of_a_batchnorm():
    theirs, x = torch.nn.Sequential(torch.nn.BatchNorm2d(3)), torch.randn(4, 3, 2, 2)
    theirs(x * 2 + 1)
    ours = torch.nn.Sequential(Operator("batchnorm", 3))
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.eval()(x), theirs.eval()(x))


def test_refuses_forward_mode_derivatives():
    x = torch.randn(4, 3)
    with pytest.raises(fusec.Error, match="forward-mode"):
        torch.func.jvp(Operator("gelu", 3), (x,), (x,))
