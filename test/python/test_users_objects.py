"""The user's module, optimizer and scheduler are the truth: fusec.train against PyTorch's loop."""

import copy
import os
import signal
import types

import pytest

torch = pytest.importorskip("torch")
fusec = pytest.importorskip("fusec")

import torch.nn.functional as F  # noqa: E402
from fusec.torch import ConversionError  # noqa: E402
from torch import nn, optim  # noqa: E402
from torch.optim import lr_scheduler  # noqa: E402

X, Y = torch.arange(40.0).view(10, 4).sin(), torch.arange(10) % 3
SETTINGS = {"batch": 4, "shuffle": False, "device": "cpu"}


def small():
    return nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))


def objects(optimize, schedule=None, make=small, loss=None):
    torch.manual_seed(0)
    own = types.SimpleNamespace(net=make(), share=0.0)
    own.optimizer, own.loss = optimize(own.net), loss and (lambda out, y: loss(own, out, y))
    own.scheduler = schedule and schedule(own.optimizer)
    return own


def in_pytorch(own, epochs, change=None, by_step=False, y=Y):
    for epoch in range(1, epochs + 1):
        total = 0
        for inputs, targets in zip(X.split(4), y.split(4), strict=True):
            own.net.zero_grad()
            loss = (own.loss or F.cross_entropy)(own.net(inputs), targets)
            loss.backward()
            own.optimizer.step()
            total += loss.item() * len(inputs)
            if by_step:
                own.scheduler.step()
        if own.scheduler and not by_step:
            watches = isinstance(own.scheduler, lr_scheduler.ReduceLROnPlateau)
            own.scheduler.step(*[total / len(X)] * watches)
        if change:
            change(own, epoch)


def in_fusec(own, epochs, change=None, y=Y, **more):
    more |= {"optimizer": own.optimizer, "schedule": own.scheduler, "loss": own.loss}
    on_epoch = change and (lambda epoch: change(own, epoch.epoch))
    return fusec.train(own.net, (X, y), epochs=epochs, on_epoch=on_epoch, **SETTINGS, **more)


def assert_alike(ours, theirs, **tolerance):
    def state(own):
        groups = [{k: g[k] for k in ("lr", "weight_decay")} for g in own.optimizer.param_groups]
        last = getattr(own.scheduler, "last_epoch", 0)
        return own.net.state_dict(), own.optimizer.state_dict()["state"], groups, last

    tolerance = tolerance or {"rtol": 1e-3, "atol": 2e-5}
    torch.testing.assert_close(state(ours), state(theirs), **tolerance)


def adam(net):
    return optim.Adam(net.parameters(), 0.05)


def sgd(net):
    return optim.SGD(net.parameters(), 0.1, 0.9)


@pytest.mark.parametrize(
    ("optimize", "schedule"),
    [
        (adam, lambda o: lr_scheduler.LambdaLR(o, lambda epoch: 1 / (1 + epoch))),
        (sgd, lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.9)),
        (lambda net: optim.RMSprop(net.parameters(), momentum=0.5, centered=True), None),
    ],
)
def test_fusec_and_pytorch_take_turns(optimize, schedule):
    ours, theirs = objects(optimize, schedule), objects(optimize, schedule)
    in_fusec(ours, 1)
    in_pytorch(ours, 1)
    in_fusec(ours, 2)
    in_pytorch(theirs, 4)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("optimize", [adam, sgd])
def test_a_cycle_of_rate_and_momentum_outlasts_ctrl_c(optimize, monkeypatch):
    ours, theirs = (objects(optimize, lambda o: lr_scheduler.OneCycleLR(o, 0.1, 6)) for _ in "ab")
    in_pytorch(theirs, 2, by_step=True)
    in_fusec(ours, 2)
    assert_alike(ours, theirs)
    with pytest.raises(fusec.Error, match="OneCycleLR has 0 steps left, but the run takes 3"):
        in_fusec(ours, 1, check=False)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    monkeypatch.setattr(
        fusec._progress.ProgressLine, "show", lambda *_: os.kill(os.getpid(), signal.SIGINT)
    )
    stopped = objects(optimize, lambda o: lr_scheduler.OneCycleLR(o, 0.1, 6))
    with pytest.raises(KeyboardInterrupt):
        in_fusec(stopped, 2, check=False)
    assert stopped.scheduler.last_epoch == stopped.net[1].num_batches_tracked == 1


def numbers(own, epoch):
    own.optimizer.param_groups[0]["lr"] *= 0.5
    own.optimizer.param_groups[0]["weight_decay"] = 0.1 * epoch
    own.net[3].weight.data.clamp_(-0.2, 0.2)
    own.optimizer.state[own.net[3].bias]["exp_avg"].zero_()


def structure(own, epoch):
    if epoch == 1:
        own.optimizer.add_param_group({"params": own.net[0].parameters(), "lr": 0.01})
        own.net[1].eval()
        own.share = 0.5


@pytest.mark.parametrize("change", [numbers, structure])
def test_what_on_epoch_changes_counts(change):
    def loss(own, out, y):
        return F.cross_entropy(out, y) + own.share * out.square().mean()

    ours, theirs = (objects(lambda net: adam(net[1:]), loss=loss) for _ in "ab")
    in_fusec(ours, 3, change)
    in_pytorch(theirs, 3, change)
    assert_alike(ours, theirs)


def test_labels_that_on_epoch_changes_count():
    y, ours, theirs = [Y.clone(), Y.clone()], objects(sgd), objects(sgd)
    in_fusec(ours, 3, lambda _, epoch: y[0].numpy().fill(epoch % 3), y[0])
    in_pytorch(theirs, 3, lambda _, epoch: y[1].fill_(epoch % 3), y=y[1])
    assert_alike(ours, theirs)


def test_on_epoch_may_leave_the_module_in_evaluation():
    ours, theirs = objects(sgd), objects(sgd)
    in_fusec(ours, 2, lambda own, _: own.net.eval())
    in_pytorch(theirs, 2)
    assert_alike(ours, theirs)
    with pytest.raises(fusec.Error, match=r"call its train\(\) first"):
        in_fusec(ours, 1)


def test_a_checkpoint_holds_the_optimizer_and_the_scheduler(tmp_path):
    def make():
        return objects(adam, lambda o: lr_scheduler.MultiStepLR(o, [1, 3]))

    whole, resumed, files = make(), make(), {"csv": tmp_path / "curves", "check": False}
    in_fusec(whole, 4, **files)
    curves = (tmp_path / "curves").read_text()
    in_fusec(make(), 4, steps=7, checkpoint=tmp_path / "run", **files)
    result = in_fusec(resumed, 4, checkpoint=tmp_path / "run", **files)
    assert [epoch.steps for epoch in result.epochs] == [2, 3]
    assert_alike(resumed, whole, rtol=0, atol=0)
    assert (tmp_path / "curves").read_text().splitlines()[8:] == curves.splitlines()[8:]

    other = objects(sgd)
    with pytest.raises(fusec.Error, match=r"has Adam over groups of \[5\] parameters with Multi"):
        in_fusec(other, 4, checkpoint=tmp_path / "run")
    assert_alike(other, objects(sgd), rtol=0, atol=0)


def test_a_checkpoint_of_version_1_opens(root, tmp_path):
    (tmp_path / "run").write_bytes((root / "test/data/saved/module1.checkpoint").read_bytes())
    ours, theirs = (objects(adam, lambda o: lr_scheduler.StepLR(o, 2)) for _ in "ab")
    assert len(in_fusec(ours, 3, checkpoint=tmp_path / "run").epochs) == 2
    in_pytorch(theirs, 3)
    assert_alike(ours, theirs)


class Keeps(nn.Sequential):
    def forward(self, x):
        self.hidden = self[0](x).tanh()
        return self[1](self.hidden)


def probe():
    net = small().eval().requires_grad_(False)
    net[1].running_var.fill_(3)
    net[3].requires_grad_()
    return net


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (probe, None),
        (lambda: Keeps(nn.utils.weight_norm(nn.Linear(4, 3)), nn.Linear(3, 3)), None),
        (
            small,
            lambda own, out, y: F.cross_entropy(out, y)
            + 0.1 * sum(p.abs().sum() for p in own.net.parameters()),
        ),
        (
            lambda: nn.Linear(4, 3),
            lambda own, out, y: (out[:, 0] - (y == 1).float()).square().mean(),
        ),
    ],
)
def test_modules_and_losses_that_a_copy_would_betray(make, loss):
    ours, theirs = objects(sgd, None, make, loss), objects(sgd, None, make, loss)
    in_fusec(ours, 1, y=Y.byte())
    in_pytorch(theirs, 1)
    assert_alike(ours, theirs)


def test_a_conversion_is_kept_until_the_module_does_otherwise(monkeypatch):
    from fusec.torch import _samples

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, gradient: gradient * slope)

    class Net(nn.Linear):
        def forward(self, x):
            return Scaled.apply(super().forward(x))

    slope = 1
    ours, theirs = (objects(sgd, make=lambda: Net(4, 3)) for _ in "ab")
    in_fusec(ours, 1)
    with monkeypatch.context() as patch:
        patch.delattr(_samples, "convert")
        in_fusec(ours, 1)
    in_pytorch(theirs, 2)
    assert_alike(ours, theirs)
    slope = 2
    with pytest.raises(ConversionError, match="its own backward"):
        in_fusec(ours, 1)


def test_what_would_not_run_is_refused(tmp_path):
    hooked, patched, tied = objects(sgd), objects(sgd), objects(sgd)
    hooked.optimizer.register_step_post_hook(lambda *_: None)
    patched.optimizer.step = lambda: None
    tied.net[3].bias.data = tied.net[0].weight.data[:, 0]
    for own, message in (
        (hooked, "has hooks"),
        (patched, "was replaced"),
        (tied, "share their memory"),
    ):
        with pytest.raises(ConversionError, match=message):
            in_fusec(own, 1)
    (tmp_path / "evo.rules").write_text("replace evo: tanh(batchnorm(x)) => evonorm_b0(x)\n")
    with pytest.raises(fusec.Error, match="the rule 'evo' makes another network"):
        in_fusec(objects(sgd), 1, rules=tmp_path / "evo.rules", check=False)


@pytest.mark.parametrize("optimize", [adam, sgd])
def test_the_check_takes_the_optimizers_own_step(optimize, monkeypatch):
    own = objects(optimize)
    before, step = copy.deepcopy(own), type(own.optimizer).step

    def clipped(optimizer):
        nn.utils.clip_grad_norm_(own.net.parameters(), 0.01)
        step(optimizer)

    monkeypatch.setattr(type(own.optimizer), "step", clipped)
    with pytest.raises(ConversionError, match="3.bias differs from PyTorch's"):
        in_fusec(own, 1)
    assert_alike(own, before, rtol=0, atol=0)
