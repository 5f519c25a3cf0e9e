"""An operator of the model language as a layer."""

import os
import pathlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusec import _core
from fusec._constants import Constants, constant_texts
from fusec._core import Error
from fusec.torch import _kernels


def read_definitions(definitions: str | os.PathLike[str]) -> tuple[str, str]:
    """The path that messages and imports go by, and the text."""
    if isinstance(definitions, str) and (not definitions or "{" in definitions):
        return "<definitions>", definitions
    path = pathlib.Path(definitions).absolute()
    try:
        data = path.read_bytes()
        return str(path), data.decode(
            "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
        )
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot read the definitions in {path}: {error}") from None


def example_graph(spec: str, shape: int | Sequence[int]) -> _core.OperatorGraph:
    """The operator at some input, which tells the shapes of its parameters."""
    if not isinstance(shape, int):
        return _kernels.parse(spec, [2, *shape])
    try:
        return _kernels.parse(spec, [2, shape, 32, 32])
    except Error:
        pass
    return _kernels.parse(spec, [2, shape])


def initial_value(storage: _core.Storage) -> Tensor:
    value = torch.full(storage.shape, storage.fill, dtype=torch.float32)
    if storage.initializer:
        seed = int(torch.randint(2**31, ()))
        value.view(-1).copy_(torch.tensor(storage.values(value.numel(), seed)))
    elif storage.bound:
        value.uniform_(storage.fill - storage.bound, storage.fill + storage.bound)
    return value


class Operator(nn.Module):
    """An expression of x, such as "evonorm_b0" or "layernorm(gelu(x))", as fused kernels.

    `shape` is the number of channels, or one sample's shape if parameters depend on more than that.
    `definitions` is the text or the path of a .cnn file whose `def`s the expression may call.
    The kernels are compiled at the first input of each shape.
    """

    def __init__(
        self,
        expression: str,
        shape: int | Sequence[int],
        definitions: str | os.PathLike[str] = "",
        *,
        constants: Constants | None = None,
    ) -> None:
        super().__init__()
        self.expression = expression
        self.spec = _kernels.make_spec(
            expression, *read_definitions(definitions), constant_texts(constants)
        )
        graph = example_graph(self.spec, shape)
        self.parameter_paths = [name.split(".")[1:] for name, _ in graph.parameters]
        self.statistic_paths = [name.split(".")[1:] for name, _ in graph.statistics]
        for path, (_, storage) in zip(self.parameter_paths, graph.parameters, strict=True):
            self._owner(path).register_parameter(path[-1], nn.Parameter(initial_value(storage)))
        for path, (_, storage) in zip(self.statistic_paths, graph.statistics, strict=True):
            self._owner(path).register_buffer(path[-1], initial_value(storage))

    def _owner(self, path: list[str]) -> nn.Module:
        """The submodule for a dotted name's last part, which is made on first use."""
        module: nn.Module = self
        for name in path[:-1]:
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = getattr(module, name)
        return module

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32 and torch.is_autocast_enabled(x.device.type):
            x = x.float()
        parameters = [getattr(self._owner(path), path[-1]) for path in self.parameter_paths]
        statistics = [getattr(self._owner(path), path[-1]) for path in self.statistic_paths]
        # Made contiguous here, one copy serves forward and backward.
        inputs = [x.contiguous(), *parameters, *statistics]
        _kernels.refuse_tangents(inputs)
        y, _, *updated = _kernels.forward(self.spec, self.training, inputs)
        for statistic, value in zip(statistics, updated, strict=False):
            statistic.copy_(value)
        return y

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # nn.BatchNorm2d also saves its count of batches, which only momentum=None would read.
        for path in self.statistic_paths:
            state.pop(prefix + ".".join([*path[:-1], "num_batches_tracked"]), None)
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return repr(self.expression)
