"""Runs the user's own module and loss, and leaves them as they were."""

import contextlib
import copy
import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

COUNTER = "num_batches_tracked"
# Up to so many elements, computing is faster than importing what PyTorch needs to infer shapes.
MOST_COMPUTED = 1 << 22


usual_threads: list[int] = []  # What few_threads() will go back to.


@contextlib.contextmanager
def few_threads() -> Iterator[None]:
    """PyTorch's threads spin while they wait for each other. With one on every core, as soon as
    anything else runs there, such as a compiler, each small operator takes a slice of time."""
    usual, few = torch.get_num_threads(), max(len(os.sched_getaffinity(0)) // 4, 1)
    if usual <= few:
        yield
        return
    usual_threads.append(usual)
    torch.set_num_threads(few)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
        usual_threads.pop()


@torch.inference_mode(False)
def replace_inference_tensors(module: nn.Module) -> None:
    """Those that were made under inference_mode can hold no other values, nor be traced."""
    copies: dict[Tensor, Any] = {}
    for part in module.modules():
        for own in part._buffers, part._parameters:
            for name, tensor in own.items():
                if (
                    tensor is not None
                    and not nn.parameter.is_lazy(tensor)
                    and tensor.is_inference()
                ):
                    own[name] = copies.setdefault(tensor, copy.deepcopy(tensor))


@contextlib.contextmanager
def borrowed(module: nn.Module, on_cpu: bool = True) -> Iterator[None]:
    """Meanwhile its tensors hold copies of their values, on the CPU, and are still the objects that
    a loss or an optimizer refers to. Unless `on_cpu`, only buffers are copied, where they are."""
    parts = [
        (part, {**vars(part)}, {**part._buffers}, {**part._parameters}) for part in module.modules()
    ]
    replace_inference_tensors(module)
    tensors = [*module.buffers(), *(module.parameters() if on_cpu else ())]
    kept = [
        (t, t.data, t.grad if t.is_leaf else None) for t in tensors if not nn.parameter.is_lazy(t)
    ]
    devices = [] if on_cpu else list({t.device for t in module.parameters() if t.is_cuda})
    try:
        with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            for tensor, data, _ in kept:
                kind = torch.float32 if data.is_floating_point() else data.dtype
                tensor.grad = None
                tensor.data = data.to("cpu", kind, copy=True) if on_cpu else data.clone()
            yield
    finally:
        for tensor, data, gradient in kept:
            tensor.grad = None
            tensor.data = data
            tensor.grad = gradient
        for part, *saved in parts:
            for own, before in zip(
                [vars(part), part._buffers, part._parameters], saved, strict=True
            ):
                own.clear()
                own.update(before)


def memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def blank_like(meta: Tensor) -> Tensor:
    """Zeros, which take neither time nor memory until they are read."""
    memory = np.zeros(max(meta.untyped_storage().nbytes(), 1), np.uint8)
    blank = torch.empty(0, dtype=meta.dtype, device="cpu")
    return blank.set_(torch.from_numpy(memory).untyped_storage(), 0, meta.shape, meta.stride())


def without_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a call, with blanks in place of its new tensors."""
    originals: dict[int, Tensor] = {}

    def to_meta(tensor: Tensor) -> Tensor:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(meta)] = tensor
        return meta

    meta_args, meta_kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
    result = op(*meta_args, **meta_kwargs)
    return tree_map_only(
        Tensor, lambda x: originals[id(x)] if id(x) in originals else blank_like(x), result
    )


class Recorder(TorchDispatchMode):
    """Lists each call with its operands: a tensor by where it came from, or else by its values.

    No module that converts depends on the values of what follows from the `given` tensors. So once
    such a tensor is large, the CPU computes nothing more from it."""

    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self.numbers: dict[int, int] = {}  # By the address of the memory.
        self.alive: list[Any] = []  # So that no address is used twice.
        self.learn(given)
        self.from_given = set(self.numbers)
        self.blanks: set[int] = set()

    def learn(self, result: Any) -> None:
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor):
                self.alive.append(memory := tensor.untyped_storage())
                self.numbers.setdefault(memory._cdata, len(self.numbers))

    def describe(self, operand: Any) -> Any:
        if isinstance(operand, tuple | list):
            return [self.describe(item) for item in operand]
        if not isinstance(operand, Tensor):
            return repr(operand)
        number = self.numbers.get(memory_of(operand))
        if number is None:
            values = operand.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return operand.shape, operand.dtype, hashlib.sha1(values).digest()
        return number, operand.shape, operand.dtype, operand.storage_offset()

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        read = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        unknown = [x for x in read if memory_of(x) in self.from_given]
        is_left_out = any(
            x.is_cpu and (memory_of(x) in self.blanks or x.numel() > MOST_COMPUTED) for x in unknown
        )
        result = NotImplemented
        if is_left_out and not op.is_view and torch.Tag.inplace_view not in op.tags:
            with contextlib.suppress(RuntimeError):  # It needs values, and so gets the zeros.
                result = without_values(op, args, kwargs)
        if result is NotImplemented:
            result = op(*args, **kwargs)
        made = {memory_of(x) for x in tree_leaves(result) if isinstance(x, Tensor)}
        self.from_given |= made if unknown else set()
        self.blanks |= made if is_left_out else set()
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = self.describe([*args, *(kwargs or {}).items()])
        self.calls.append((op, operands, torch.is_grad_enabled()))
        result = self.run(op, args, kwargs or {})
        shared = {memory_of(x) for x in args if isinstance(x, Tensor)}
        results = result if isinstance(result, tuple | list) else [result]
        # A view of a constant is still a constant.
        self.learn([x for x in results if isinstance(x, Tensor) and memory_of(x) not in shared])
        return result


def stored_floats(net: nn.Module) -> dict[str, Tensor]:
    """The tensors whose values are no part of a conversion."""
    state = net.state_dict(keep_vars=True).items()
    return {name: t for name, t in state if t.is_floating_point() or name.endswith(COUNTER)}


def behaviour(task: nn.Module, net: nn.Module, inputs: Sequence[Tensor], trains: bool) -> list[Any]:
    """Is equal for calls that compute the same from the inputs and the weights, whatever attribute,
    hook or global variable that depends on. It runs on the module's device."""
    with borrowed(task, on_cpu=False), torch.set_grad_enabled(trains):
        if not trains:
            task.eval()
        stored = stored_floats(net)
        device = next((tensor.device for tensor in stored.values()), "cpu")
        given = [x.to(device, copy=True) for x in inputs]
        with Recorder([*given, *stored.values()]) as recorder:
            results = task(*given)
        signature = [(name, t.shape, t.dtype, t.requires_grad) for name, t in stored.items()]
        return [signature, recorder.calls, recorder.describe(results)]
