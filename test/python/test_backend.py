"""torch.compile(backend="fusec") against eager PyTorch, on the CPU and on a GPU if there is one."""

import copy
import warnings

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")

import torch.nn.functional as F  # noqa: E402
from fusec._options import ModelOptions  # noqa: E402
from fusec.torch import FallbackWarning, Operator, explain  # noqa: E402
from fusec.torch._convert import convert  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
pytestmark = pytest.mark.filterwarnings("error::fusec.torch.FallbackWarning")


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def inductors(monkeypatch):
    """The graphs that Inductor is given. They run as they are, since it takes seconds for each."""
    graphs, compile = [], torch.compile

    def spy(function, **options):
        if "backend" not in options:
            graphs.append(function)
        return compile(function, **{"backend": "aot_eager"} | options | {"mode": None})

    monkeypatch.setattr(torch, "compile", spy)
    return graphs


class Residual(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width))
        self.conv, self.fc = nn.Conv2d(width, width, 3, padding=1), nn.Linear(width, 3)

    def forward(self, x):
        x = self.stem(x).relu_()
        y = self.conv(x)
        y += x
        return self.fc(y.tanh().mean((2, 3)))


def assert_alike(ours, theirs, tolerance=1e-4):
    def state(net):
        return net.state_dict() | {f"{name}.grad": p.grad for name, p in net.named_parameters()}

    torch.testing.assert_close(state(ours), state(theirs), rtol=tolerance, atol=tolerance)


def differentiate(function, *inputs):
    """The outputs, and the gradients of the inputs for a mixture of them."""
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    sum((y * y.detach().cos()).sum() for y in outputs if y.requires_grad).backward()
    return outputs, [y.requires_grad for y in outputs], [x.grad for x in inputs]


def test_a_loop_trains_and_evaluates_as_pytorch_does(device):
    theirs = Residual().to(device)
    ours = copy.deepcopy(theirs)
    compiled = torch.compile(ours, backend="fusec")
    optimizers = [torch.optim.SGD(net.parameters(), 0.1, 0.9) for net in (ours, theirs)]
    for _ in range(3):
        x, y = torch.randn(2, 4, 3, 6, 6, device=device), torch.arange(4, device=device) % 3
        for net, optimizer in zip((compiled, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            # Both calls come before either's backward pass.
            sum(F.cross_entropy(net(half), y) for half in x).backward()
            optimizer.step()
        assert_alike(ours, theirs)
    assert "Halves" in compiled(x[0]).grad_fn.name()
    theirs(x[0])
    with torch.inference_mode():
        torch.testing.assert_close(compiled.eval()(x[1]), theirs.eval()(x[1]))
    assert_alike(ours, theirs)


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_weights_that_move_or_change_between_the_passes(device):
    theirs = Residual().to(device)
    ours = copy.deepcopy(theirs)
    compiled, x = torch.compile(ours, backend="fusec"), torch.randn(4, 3, 6, 6, device=device)
    made = []
    ours.conv.weight.register_hook(lambda gradient: made.append(gradient.data_ptr()))
    for net in compiled, theirs:
        net(x).sum().backward()
    assert made == [ours.conv.weight.grad.data_ptr()]
    assert all(p.grad.untyped_storage().nbytes() == p.nbytes for p in ours.parameters())

    for tensor in ours.conv.weight, ours.stem[1].running_var:  # To an address that is not aligned.
        tensor.data = F.pad(tensor.data.flatten(), (1, 0))[1:].view_as(tensor)
    for net in theirs, compiled:
        loss = net(x).square().sum()
        loss.backward(retain_graph=True)
        net.fc.weight.data = net.fc.weight.data.t().contiguous().t()
        loss.backward(retain_graph=True)
    assert_alike(ours, theirs)
    ours.fc.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_frozen_layers_and_an_input_with_a_gradient(device):
    theirs = Residual().to(device, memory_format=torch.channels_last)
    theirs.stem.requires_grad_(False).eval()
    theirs.stem[1].running_var.uniform_(0.5, 2)
    ours = copy.deepcopy(theirs)
    x = torch.randn(2, 6, 6, 3, device=device).permute(0, 3, 1, 2).requires_grad_()
    found = differentiate(torch.compile(ours, backend="fusec"), x)
    torch.testing.assert_close(found, differentiate(theirs, x), rtol=1e-4, atol=1e-5)
    assert_alike(ours, theirs)


def test_a_function_of_several_inputs_and_outputs():
    def step(net, x, scale, labels):
        hidden = net["norm"](x * scale)
        with torch.no_grad():
            target = net["teacher"](x)
        scores = net["student"](hidden)
        loss = F.cross_entropy(scores, labels) + F.mse_loss(scores, target)
        return loss, scores[:, :, None] * hidden[:, None], target, target > 0

    layers = {"student": nn.Linear(5, 3), "teacher": nn.Linear(5, 3)}
    theirs = nn.ModuleDict({"norm": Operator("layernorm", 5), **layers})
    ours, compiled = copy.deepcopy(theirs), torch.compile(step, backend="fusec", fullgraph=True)
    theirs["norm"] = nn.LayerNorm(5)
    x, scale = torch.randn(4, 5, requires_grad=True), torch.randn(5, requires_grad=True)
    torch.testing.assert_close(
        differentiate(lambda *inputs: compiled(ours, *inputs), x, scale, torch.arange(4) % 3),
        differentiate(lambda *inputs: step(theirs, *inputs), x, scale, torch.arange(4) % 3),
    )
    assert_alike(ours, theirs)


def test_each_size_and_number_gets_its_kernels():
    def scaled(x, factor):
        return x.view(len(x), -1).sin() * factor / len(x)

    compiled = torch.compile(scaled, backend="fusec")
    for samples, factor in (2, 0.5), (3, 1.5), (4, 2.5), (3, 1.5):
        x = torch.randn(samples, 2, 2)
        torch.testing.assert_close(compiled(x, factor), scaled(x, factor))


def test_dropout_draws_from_pytorchs_generator(device):
    compiled = torch.compile(lambda x: F.dropout(x, 0.25), backend="fusec")
    x = torch.ones(8, 512, device=device, requires_grad=True)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    assert not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert first.max().item() == pytest.approx(4 / 3)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first)


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_gives_its_types_and_asks_for_bf16(inside, monkeypatch):
    net, x, precisions = nn.Linear(4, 3), torch.randn(2, 4).bfloat16(), []
    make = fusec.torch._backend.function_for
    monkeypatch.setattr(
        fusec.torch._backend,
        "function_for",
        lambda *a: precisions.append(a[0].precision) or make(*a),
    )
    with_autocast = torch.autocast("cpu", torch.bfloat16)
    if inside:
        compiled = torch.compile(with_autocast(net.forward), backend="fusec")
    else:
        compiled = with_autocast(torch.compile(net, backend="fusec"))
    x.requires_grad_()
    expected = differentiate(with_autocast(net), x)
    torch.testing.assert_close(differentiate(compiled, x), expected, rtol=0.03, atol=0.03)
    assert precisions == ["bf16"]


def test_each_product_has_the_precision_that_pytorch_gives_it(monkeypatch):
    def step(net, x):
        with torch.autocast("cpu", torch.float16):
            x = net[0](x)
        x = net[1](x.float().sin())
        with torch.autocast("cpu", torch.bfloat16):
            return net[2](x)

    net, x, precisions = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), torch.randn(2, 4), []
    make = fusec.torch._backend.function_for
    monkeypatch.setattr(
        fusec.torch._backend,
        "function_for",
        lambda *a: precisions.append(a[0].precision) or make(*a),
    )
    found = torch.compile(step, backend="fusec")(net, x)
    torch.testing.assert_close(found, step(net, x), rtol=0.03, atol=0.03)
    assert precisions == ["f16", "f32", "bf16"]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def with_lgamma(x):
    return x.lgamma()


def with_own_backward(x):
    return Reversed.apply(x * 2)


def with_hook(x):
    y = x * 2
    y.register_hook(lambda gradient: -gradient)
    return y + 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (with_lgamma, r"lgamma at .*test_backend.py:\d+: `return x.lgamma\(\)`: there is no such"),
        (with_own_backward, r"Reversed.apply"),
        (with_hook, r"hook|autograd_function"),
    ],
)
def test_what_does_not_convert_runs_in_pytorch(function, reason, inductors):
    compiled, x = torch.compile(function, backend="fusec"), torch.randn(2, 3, requires_grad=True)
    with pytest.warns(FallbackWarning, match=reason):
        torch.testing.assert_close(differentiate(compiled, x), differentiate(function, x))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x = torch.randn(2, 3, requires_grad=True)
        torch.testing.assert_close(differentiate(compiled, x), differentiate(function, x))


def test_a_change_to_an_input_is_made_once(inductors):
    def double(x):
        return x.mul_(2) + 1

    x = torch.ones(2, 3, requires_grad=True).clone()
    with pytest.warns(FallbackWarning, match="it changes"):
        y = torch.compile(double, backend="fusec")(x)
    assert (x.unique().item(), y.unique().item()) == (2, 3)


def test_a_second_derivative_is_an_error():
    x = torch.ones(2, 3, requires_grad=True)
    y = torch.compile(lambda x: x.sin(), backend="fusec")(x)
    with pytest.raises(fusec.Error, match="no second derivatives"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_options_and_modes():
    with pytest.raises(Exception, match="one option, 'precision', not 'fuse'"):
        torch.compile(lambda x: x + 1, backend="fusec", options={"fuse": "all"})(torch.ones(2))
    compiled = torch.compile(lambda x: x + 1, backend="fusec", mode="reduce-overhead")
    assert compiled(torch.ones(2)).tolist() == [2, 2]


class WithAGap(Residual):
    def forward(self, x):
        x = self.stem(x).relu_()
        with torch.no_grad():
            offset = x.mean((0, 2, 3), keepdim=True).exp().lgamma()
        y = self.conv((x + offset).digamma().tanh())
        y += x
        return self.fc(y.mean((2, 3)))


def test_inductor_runs_what_is_cut_out(device):
    theirs = WithAGap().to(device)
    ours = copy.deepcopy(theirs)
    compiled, x = torch.compile(ours, backend="fusec"), torch.randn(4, 3, 6, 6, device=device)
    with pytest.warns(FallbackWarning, match=r"(?s)leaves 3 of the 14 .*lgamma.*digamma"):
        found = differentiate(compiled, x)
    torch.testing.assert_close(found, differentiate(theirs, x), rtol=1e-3, atol=1e-4)
    assert_alike(ours, theirs, 1e-3)
    report = explain(compiled, x)
    assert [part.where for part in report.parts] == ["fusec", "Inductor", "fusec"]
    assert report.share() == 11 / 14 and "because of digamma" in str(report)
    assert torch.is_grad_enabled()


def test_a_search_that_would_be_slow_is_left():
    compiled = torch.compile(lambda x: x.index_fill(0, x[:2048].long(), 1), backend="fusec")
    with pytest.warns(FallbackWarning, match="would be slower"):
        assert explain(compiled, torch.rand(30000)).share() == 0


def test_layers_with_long_paths():
    inner = nn.ModuleDict({"a" * 70: nn.Linear(3, 3)})
    net = nn.ModuleDict({start + "b" * 70: copy.deepcopy(inner) for start in "xy"})

    def step(x):
        return sum(part["a" * 70](x) for part in net.values())

    x, compiled = torch.randn(2, 3), torch.compile(step, backend="fusec")
    assert explain(compiled, x).share() == 1
    torch.testing.assert_close(compiled(x), step(x))


def test_a_layer_is_called_twice_and_batches_are_joined():
    def step(net, a, b, scale):
        both = net(torch.cat([a, b]))
        return (net(a) * net(b) * scale).sum(0) + both.view(2, -1, 3).mean(1) @ both[:3].T

    theirs = Residual()
    ours, compiled = copy.deepcopy(theirs), torch.compile(step, backend="fusec", fullgraph=True)
    inputs = *torch.randn(2, 2, 3, 6, 6), torch.tensor(0.5, requires_grad=True)
    torch.testing.assert_close(
        differentiate(lambda *inputs: compiled(ours, *inputs), *inputs),
        differentiate(lambda *inputs: step(theirs, *inputs), *inputs),
        rtol=1e-4,
        atol=1e-5,
    )
    assert_alike(ours, theirs)


@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing(inside):
    def step(block, x):
        return checkpoint(block, x.sin(), use_reentrant=False) * 2

    theirs = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    ours, x = copy.deepcopy(theirs), torch.randn(3, 4, requires_grad=True)
    compiled = torch.compile(step, backend="fusec") if inside else step
    block = ours if inside else torch.compile(ours, backend="fusec")
    found = differentiate(lambda x: compiled(block, x), x)
    torch.testing.assert_close(found, differentiate(lambda x: step(theirs, x), x))
    assert_alike(ours, theirs)
    if inside:  # The body runs again in the backward pass.
        forward = explain(compiled, block, x)
        both = explain(lambda: compiled(block, x).sum().backward())
        assert forward.share() == 1 and len(both.parts) == len(forward.parts) + 1


def test_inputs_and_results_may_change_where_pytorch_allows_it():
    stem, block = nn.Conv2d(1, 2, 1), nn.Sequential(nn.ReLU(), nn.Conv2d(2, 2, 3, padding=1))
    x, gradients = torch.randn(3, 1, 4, 4), []
    for run in block, torch.compile(block, backend="fusec"):
        hidden = stem(x)
        hidden += run(hidden).relu_()
        gradients += torch.autograd.grad(hidden.square().sum(), stem.weight)
    torch.testing.assert_close(*gradients)


def test_outputs_that_are_views_share_their_memory():
    def views(x):
        y = x.sin()
        return y, y.flatten()[1:], x.t(), *(y * 2).chunk(2)

    x = torch.randn(2, 3)
    found = torch.compile(views, backend="fusec")(x)
    torch.testing.assert_close(found, views(x))
    found[0].zero_(), x.zero_()
    assert not found[1].any() and not found[2].any()


def test_backward_within_a_compiled_step():
    def step(net, x):
        loss = net(x).square().mean()
        loss.backward()
        return loss.detach()

    theirs = nn.Linear(4, 2)
    ours, x = copy.deepcopy(theirs), torch.randn(3, 4)
    torch.testing.assert_close(torch.compile(step, backend="fusec")(ours, x), step(theirs, x))
    assert_alike(ours, theirs)


def test_a_module_in_bfloat16():
    exact = Residual().bfloat16()
    ours, x = copy.deepcopy(exact), torch.randn(4, 3, 6, 6).bfloat16()
    (found,), _, _ = differentiate(torch.compile(ours, backend="fusec"), x)
    (expected,), _, _ = differentiate(exact.float(), x.float())
    assert found.dtype == ours.fc.weight.grad.dtype == torch.bfloat16
    torch.testing.assert_close(found.float(), expected, rtol=0.01, atol=0.01)
    assert_alike(ours.float(), exact, 0.03)


@needs_gpu
def test_bf16_on_a_stream_and_in_a_cuda_graph():
    theirs = Residual(64).cuda()
    ours = copy.deepcopy(theirs)
    compiled = torch.compile(ours, backend="fusec")
    x, y = torch.randn(64, 3, 32, 32, device="cuda"), torch.arange(64, device="cuda") % 3

    def step(net, halved):
        net.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=halved, cache_enabled=False):
            F.cross_entropy(net(x), y).backward()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(compiled, True)
    torch.cuda.synchronize()
    step(theirs, False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(compiled, True)
    for _ in range(2):
        x.normal_()
        graph.replay()
        step(theirs, False)
        assert_alike(ours, theirs, 0.02)
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert (a.grad - b.grad).norm() < 0.1 * b.grad.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_near_to_float32_as_pytorchs(device, dtype):
    """Two roundings differ by more than either differs from the truth, so that is the measure."""
    width = 64 if device == "cuda" else 4  # Enough for tensor cores.
    net, x = Residual(width).to(device), torch.randn(32, 3, 16, 16, device=device)
    y, gradients = torch.arange(32, device=device) % 3, []
    for run, is_half in (net, False), (net, True), (torch.compile(net, backend="fusec"), True):
        with torch.autocast(device, dtype, is_half):
            loss = F.cross_entropy(run(x), y)
        found = torch.autograd.grad(loss * 1024, [*net.parameters()])
        gradients.append(torch.cat([each.flatten() for each in found]))
    right, theirs, ours = gradients
    assert (ours - right).norm() <= 1.5 * (theirs - right).norm()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.mix = nn.Conv2d(64, 64, 3, padding=1), nn.Linear(64, 64)

    def forward(self, x):
        tokens = x.flatten(2).mT
        return self.conv(x), self.mix(tokens) @ tokens.mT


def test_only_convolutions_take_tf32_by_default(device):
    torch._C._set_cudnn_allow_tf32(True)
    net, x = Mixed().to(device), torch.randn(32, 64, 16, 16, device=device)
    precision, text = convert(net, x.shape[1:], mean=0, std=1, trains=False).by_switches()
    assert precision == "tf32" and text.count('precision="f32"') == 2
    ModelOptions().request("mixed", text).load()
    if device == "cuda":
        compiled = torch.compile(net, backend="fusec")
        assert len(explain(compiled, x).parts) == 1
        pairs = zip(compiled(x), copy.deepcopy(net).double()(x.double()), strict=True)
        rounded, exact = ((ours - right).norm() / right.norm() for ours, right in pairs)
        assert exact < 1e-6 and 1e-5 < rounded < 1e-3


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])  # Equal signs show a biased rounding.
def test_large_products_of_float32_are_as_exact_as_pytorchs(device, draw):
    if device != "cuda":
        pytest.skip("only a GPU has tensor cores")
    x, weight, slope = (draw(n, 2048, device=device) for n in (4096, 2048, 4096))

    def results(linear, dtype):
        given = [each.to(dtype).requires_grad_() for each in (x.clone(), weight.clone())]
        y = linear(*given)
        return y, *torch.autograd.grad(y, given, slope.to(dtype))

    compiled = torch.compile(lambda x, weight: F.linear(x, weight), backend="fusec")
    runs = (compiled, torch.float32), (F.linear, torch.float32), (F.linear, torch.float64)
    for ours, theirs, right in zip(*(results(*run) for run in runs), strict=True):
        assert (ours - right).norm() <= (theirs - right).norm()

    weight.copy_(torch.eye(2048))
    assert torch.equal(results(compiled, torch.float32)[0], x)

    weight.normal_()
    x[0, 0], x[1, 1], x[2, 2], weight[0, 0] = torch.inf, -torch.inf, torch.nan, torch.inf
    ours, theirs = (results(linear, torch.float32)[0] for linear in (compiled, F.linear))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0, equal_nan=True)


def test_reduce_overhead_replays_cuda_graphs(device, monkeypatch):
    if device != "cuda":
        pytest.skip("only a GPU has graphs")
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replayed.append(replay(g)))
    theirs = Residual(32).cuda()  # Too large for one launch.
    ours, losses = copy.deepcopy(theirs), []
    compiled = torch.compile(ours, backend="fusec", mode="reduce-overhead")
    for net in compiled, theirs:
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        torch.manual_seed(1)
        for _ in range(12):
            optimizer.zero_grad()
            loss = net(torch.randn(64, 3, 32, 32, device="cuda")).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[:12] == pytest.approx(losses[12:], rel=1e-3)
    assert len(replayed) >= 8
