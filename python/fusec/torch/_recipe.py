"""PyTorch's optimizers and schedulers as `train` statements."""

from dataclasses import dataclass
from typing import Any

from torch import optim
from torch.optim import lr_scheduler as schedulers

from fusec.torch._convert import Conversion, group_statement
from fusec.torch._model import Unsupported, require
from fusec.torch._trace import ConversionError

# The library's name, and the settings that it has beside lr and weight_decay.
OPTIMIZERS: dict[type, tuple[str, list[str]]] = {
    optim.SGD: ("sgd", ["momentum", "nesterov"]),
    optim.Adam: ("adam", ["beta1", "beta2", "eps"]),
    optim.AdamW: ("adamw", ["beta1", "beta2", "eps"]),
    optim.RMSprop: ("rmsprop", ["alpha", "eps", "momentum", "centered"]),
    optim.Adadelta: ("adadelta", ["rho", "eps"]),
}


@dataclass
class Recipe:
    optimizer: str | None
    schedule: str | None
    groups: str = ""  # Statements to follow the model.


def optimizer_call(kind: type, group: dict[str, Any]) -> str:
    name, keys = OPTIMIZERS[kind]
    for key in ("dampening", "amsgrad", "maximize"):
        require(not group.get(key), f"it has {key}")
    settings = group | dict(zip(["beta1", "beta2"], group.get("betas", ()), strict=False))
    settings["lr"] = group.get("initial_lr", group["lr"])
    given = ", ".join(f"{key}={float(settings[key])}" for key in ["lr", "weight_decay", *keys])
    return f"{'adamw' if group.get('decoupled_weight_decay') else name}({given})"


def factor(scheduler: Any, group: dict[str, Any], t: str) -> str:
    """On the group's first rate, after the scheduler has stepped `t` times."""
    kind, s = type(scheduler), scheduler
    if kind is schedulers.StepLR:
        return f"pow({s.gamma}, floor({t} / {s.step_size}))"
    if kind is schedulers.MultiStepLR:
        drops = [f"where({t} < {at}, 1, {s.gamma**times})" for at, times in s.milestones.items()]
        return " * ".join(drops) or "1"
    if kind is schedulers.ExponentialLR:
        return f"pow({s.gamma}, {t})"
    if kind is schedulers.ConstantLR:
        return f"where({t} < {s.total_iters}, {s.factor}, 1)"
    if kind is schedulers.LinearLR:
        rise = s.end_factor - s.start_factor
        return f"({s.start_factor} + {rise} * min({t} / {s.total_iters}, 1))"
    if kind is schedulers.PolynomialLR:
        return f"pow(1 - min({t} / {s.total_iters}, 1), {s.power})"
    if kind in (schedulers.CosineAnnealingLR, schedulers.CosineAnnealingWarmRestarts):
        require(getattr(s, "T_mult", 1) == 1, "T_mult must be 1")
        restarts = kind is schedulers.CosineAnnealingWarmRestarts
        progress = f"({t} / {s.T_0} - floor({t} / {s.T_0}))" if restarts else f"{t} / {s.T_max}"
        return anneal(1, s.eta_min and s.eta_min / float(group["initial_lr"]), progress)
    if kind is schedulers.OneCycleLR:
        require(not s.cycle_momentum, "it cycles the momentum: give cycle_momentum=False")
        usual = s._anneal_func_type == "cos" and len(s._schedule_phases) == 2
        require(usual, "it must have two phases, of cosines")
        peak, end = (phase["end_step"] for phase in s._schedule_phases)
        top, last = (group[key] / group["initial_lr"] for key in ("max_lr", "min_lr"))
        falling = anneal(top, last, f"min(({t} - {peak}) / {end - peak}, 1)")
        return f"where({t} <= {peak}, {anneal(1, top, f'{t} / {peak}')}, {falling})"
    if kind is schedulers.SequentialLR:
        text = factor(s._schedulers[0], group, t)
        for at, later in zip(s._milestones, s._schedulers[1:], strict=True):
            text = f"where({t} < {at}, {text}, {factor(later, group, f'max({t} - {at}, 0)')})"
        return text
    raise Unsupported(f"{kind.__name__} is not supported: give `schedule` as text")


def anneal(start: float, end: float, progress: str) -> str:
    return f"({end} + {start - end} * (1 + cos(3.141592653589793 * {progress})) / 2)"


def read_optimizer(
    conversion: Conversion, optimizer: Any, schedule: Any, every: str | None, one_only: bool
) -> Recipe:
    names = ", ".join(kind.__name__ for kind in OPTIMIZERS)
    require(type(optimizer) in OPTIMIZERS, f"the optimizers are {names}")
    require(
        not any(optimizer.state.values()), "it has state from earlier steps, which would be lost"
    )
    groups = optimizer.param_groups
    if isinstance(schedule, str | None):
        require("initial_lr" not in groups[0], "it has a scheduler: give that as `schedule`")
        schedules = [schedule] * len(groups)
    else:
        require(getattr(schedule, "optimizer", None) is optimizer, "the scheduler is another's")
        require(getattr(schedule, "last_epoch", 0) == 0, "its scheduler has already stepped")
        by_step = every == "step" or (not every and isinstance(schedule, schedulers.OneCycleLR))
        t = "step" if by_step else "floor(step / steps_per_epoch)"
        schedules = [factor(schedule, group, t) for group in groups]
        # Two schedulers on one optimizer would both act in PyTorch.
        first = getattr(schedule, "_last_lr", [])
        require(first == [group["lr"] for group in groups], "it has a second scheduler")

    settings: dict[Any, tuple[str, str | None]] = {}
    for group, text in zip(groups, schedules, strict=True):
        settings |= dict.fromkeys(group["params"], (optimizer_call(type(optimizer), group), text))
    own = set(conversion.module.parameters())
    require(own >= settings.keys(), "it has parameters that are not the module's")
    members: dict[tuple[str, str | None] | None, list[str]] = {}
    for name, own_name, tensor in conversion.tensors():
        if tensor in own and own_name not in conversion.frozen:
            members.setdefault(settings.get(tensor), []).append(name)
    left_out = members.pop(None, [])
    require(members, "it has no parameter that gets a gradient")
    main, *others = filter(None, members)
    require(
        not (others and one_only),
        "its groups have different settings, which cannot all be replaced",
    )
    statements = group_statement(left_out, "frozen=true") * bool(left_out)
    for call, text in others:
        written = f"optimizer={call}" + f", schedule={text}" * bool(text)
        statements += group_statement(members[call, text], written)
    return Recipe(*main, statements)


def read_recipe(
    conversion: Conversion, optimizer: Any, schedule: Any, every: str | None, one_only: bool
) -> Recipe:
    """A scheduler steps after `every` epoch or step. With `one_only`, all groups must be alike."""
    if not isinstance(schedule, str | None) and optimizer is None:
        optimizer = getattr(schedule, "optimizer", None)
    if isinstance(optimizer, str | None) and isinstance(schedule, str | None):
        return Recipe(optimizer, schedule)
    try:
        return read_optimizer(conversion, optimizer, schedule, every, one_only)
    except Unsupported as reason:
        raise ConversionError(
            f"cannot convert {type(optimizer).__name__}:", [str(reason)]
        ) from None
