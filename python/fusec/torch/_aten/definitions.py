"""Operators in terms of others, where PyTorch has no such definition, or one with another gradient.

None of these may compute with the size of the batch. They see no values, only shapes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusec.torch._aten.registry import defines

aten = torch.ops.aten


def counting(size: int, like: Tensor, dim: int = -1) -> Tensor:
    """0, 1, 2... along a dimension of `like`."""
    shape = [size, *[1] * (like.ndim - 1 - dim % like.ndim)]
    return torch.arange(size, device=like.device).view(shape)


def checked(ids: Tensor, size: int, wraps: bool = False) -> Tensor:
    """Subscripts from 0, with bounds that let them be computed with."""
    least = -size * wraps
    holds = ((ids >= least) & (ids < size)).all()
    torch._assert_async(holds, f"an index is out of range for {size} elements")
    ids = ids.clamp(least, size - 1)
    return torch.where(ids < 0, ids + size, ids).clamp(0, size - 1) if wraps else ids


def cast(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """As a sum or a product casts its terms."""
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


def padded(x: Tensor, dim: int, before: int, after: int, fill: float) -> Tensor:
    return F.pad(x, [0, 0] * (x.ndim - 1 - dim % x.ndim) + [before, after], value=fill)


@defines("stack")
def stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """PyTorch's joins them along a dimension that they have, which may be the batch."""
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


# Reductions and scans


for _name, _reduce in ("sum", torch.sum), ("amax", torch.amax), ("amin", torch.amin):
    defines(f"prims::{_name}")(lambda x, dims, *_, f=_reduce: f(x, dims) if dims else x.clone())
defines("prims::var")(lambda x, dims, correction, *_: x.var(dims, correction=correction))


@defines("std_mean.correction")
def std_mean(x: Tensor, dims: Any, correction: Any, keep: bool) -> tuple[Tensor, Tensor]:
    return x.std(dims, correction=correction, keepdim=keep), x.mean(dims, keep)


@defines("prod.dim_int")
def product(x: Tensor, dim: int, keep: bool, dtype: Any) -> Tensor:
    """Halves the factors until one is left, which has the right gradient at zeros too."""
    x = cast(x, dtype)
    if not x.ndim:
        return x.clone()
    while (size := x.size(dim)) > 1:
        x = torch.mul(*padded(x, dim, 0, size % 2, 1).chunk(2, dim))
    return x.clone() if keep else x.squeeze(dim).clone()


defines("prod.default")(lambda x, dtype: product(x.flatten(), 0, False, dtype))


def scan(x: Tensor, dim: int, dtype: Any, combine: Callable[..., Tensor], unit: int) -> Tensor:
    """By the method of Hillis and Steele."""
    x, reach = cast(x, dtype).clone(), 1
    while x.ndim and reach < x.size(dim):
        x, reach = combine(x, padded(x, dim, reach, -reach, unit)), 2 * reach
    return x


defines("cumsum")(functools.partial(scan, combine=torch.add, unit=0))
defines("cumprod")(functools.partial(scan, combine=torch.mul, unit=1))


def ranked(x: Tensor, dim: int, descending: bool, count: int) -> tuple[Tensor, Tensor]:
    """The first of the elements in stable order, where NaN is the largest, and their places."""
    x = x.movedim(dim, -1)
    own, other = x.unsqueeze(-1), x.unsqueeze(-2)
    less, more = (other, own)[:: -1 if descending else 1]
    is_before = (less < more) | (more.isnan() & ~less.isnan())
    is_tied = (own == other) | (own.isnan() & other.isnan())
    places = counting(x.size(-1), own, -2)
    ranks = (is_before | (is_tied & (places > places.T))).sum(-1, keepdim=True)
    is_at = ranks == counting(count, own)
    values = torch.where(is_at, own, 0).sum(-2).to(x.dtype)
    return values.movedim(-1, dim), torch.where(is_at, places, 0).amax(-2).movedim(-1, dim)


@defines("sort.default")
def sort(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    return ranked(x, dim, descending, x.size(dim))


defines("sort.stable")(lambda x, _, dim, descending: sort(x, dim, descending))


@defines("topk")
def topk(x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> Any:
    # PyTorch takes equal elements in an order of its own, and whole numbers are often equal.
    return ranked(x, dim, largest, k) if is_sorted and x.is_floating_point() else NotImplemented


@defines("kthvalue.default")
def kth_value(x: Tensor, k: int, dim: int, keep: bool) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    found = (each.narrow(dim, k - 1, 1) for each in ranked(x, dim, False, k))
    return [each.clone() if keep else each.squeeze(dim) for each in found]


@defines("addbmm")
def addbmm(x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    product = alpha * (a @ b).sum(0)
    return product + beta * x if beta else product


@defines("bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = F.linear((a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2), weight.flatten(1))
    return product if bias is None else product + bias


@defines("_cdist_forward")
def distances(a: Tensor, b: Tensor, p: float, mode: Any) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


defines("cdist")(distances)


@defines("_pdist_forward")
def pairwise_distances(x: Tensor, p: float) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


# Writing at subscripts. Each element of the result looks for those that are written to it.


@defines("slice_scatter")
def slice_scatter(x: Tensor, part: Tensor, dim: int, start: Any, end: Any, step: int) -> Tensor:
    taken, size, dim = range(x.size(dim))[start:end:step], x.size(dim), dim % x.ndim
    if len(taken) == size:
        return part.to(x.dtype, copy=True)
    if step > 1:
        part = padded(part.unsqueeze(dim + 1), dim + 1, 0, step - 1, 0).flatten(dim, dim + 1)
    places = counting(size, x, dim) - taken.start
    is_taken = (places >= 0) & (places < len(taken) * step) & (places % step == 0)
    part = padded(part, dim, taken.start, size - taken.start - part.size(dim), 0)
    return torch.where(is_taken, part.to(x.dtype), x)


@defines("select_scatter")
def select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    is_taken = counting(x.size(dim), x, dim) == index % x.size(dim)
    return torch.where(is_taken, part.unsqueeze(dim).to(x.dtype), x)


@defines("diagonal_scatter")
def diagonal_scatter(x: Tensor, part: Tensor, offset: int, a: int, b: int) -> Tensor:
    x = x.movedim((a, b), (-2, -1))
    is_taken = counting(x.size(-1), x) - counting(x.size(-2), x, -2) == offset
    before = max(offset, 0)
    part = padded(part, -1, before, x.size(-1) - before - part.size(-1), 0).unsqueeze(-2)
    return torch.where(is_taken, part.to(x.dtype), x).movedim((-2, -1), (a, b))


@defines("scatter_reduce.two")
def scatter_reduce(
    x: Tensor, dim: int, ids: Tensor, source: Tensor, kind: str, own: bool
) -> Tensor:
    """The kind "last" is plain scatter(). `own` includes the element that is written to."""
    dim = dim % x.ndim
    source, ids = source[tuple(map(slice, ids.shape))], checked(ids, x.size(dim))
    for d in {*range(x.ndim)} - {dim}:
        missing = x.size(d) - ids.size(d)
        source, ids = padded(source, d, 0, missing, 0), padded(ids, d, 0, missing, -1)
    x, ids, source = (each.movedim(dim, -1).unsqueeze(-1) for each in (x, ids, source))
    hits, source = ids.mT == counting(x.size(-2), x, -2), source.mT
    count = hits.sum(-1, keepdim=True)
    if kind in ("amax", "amin"):
        worst = -math.inf if kind == "amax" else math.inf
        kept = x if own else torch.where(count > 0, worst, x)
        found = getattr(torch, kind)(torch.cat([kept, torch.where(hits, source, worst)], -1), -1)
        return found.to(x.dtype).movedim(-1, dim)
    if kind == "prod":
        found = torch.where(hits, source, 1).prod(-1, keepdim=True)
        found = found * x if own else found
    else:
        found = torch.where(hits, source, 0).sum(-1, keepdim=True)
        found = found + x if own else found
    if kind == "mean":
        found = found / (count + own).clamp(min=1) if x.is_floating_point() else NotImplemented
    if kind == "last":
        # Of several writes to one element the last stays, but PyTorch gives each the gradient.
        order = counting(hits.size(-1), hits)
        is_last = order == torch.where(hits, order, -1).amax(-1, keepdim=True)
        last = torch.where(is_last, source, 0).sum(-1, keepdim=True).detach()
        slope = torch.where(found.isfinite(), found - found.detach(), 0)
        found = torch.where(count > 1, last + slope, found)
    return torch.where(count > 0, found.to(x.dtype), x).squeeze(-1).movedim(-1, dim)


@defines("scatter")
def scatter(x: Tensor, dim: int, ids: Tensor, source: Any, kind: str = "last") -> Tensor:
    source = source if isinstance(source, Tensor) else torch.full_like(ids, source, dtype=x.dtype)
    kind = {"add": "sum", "multiply": "prod"}.get(kind, kind)
    return scatter_reduce(x, dim, ids, source, kind, kind != "last")


defines("scatter_add")(functools.partial(scatter, kind="add"))


@defines("index_put", "_unsafe_index_put")
def index_put(x: Tensor, subscripts: Sequence[Any], values: Tensor, adds: bool) -> Any:
    given = {dim: ids for dim, ids in enumerate(subscripts) if ids is not None}
    dims, mask = [*given], next(iter(given.values()))
    if any(ids.dtype.itemsize == 1 for ids in given.values()):
        if len(given) > 1 or values.numel() > 1:
            return NotImplemented
        mask = mask.bool().view(*mask.shape, *[1] * (x.ndim - dims[0] - mask.ndim))
        return torch.where(mask, values.squeeze() + x if adds else values.squeeze(), x)
    ids = checked(mask, x.size(dims[0]), True)
    for dim in dims[1:]:
        ids = ids * x.size(dim) + checked(given[dim], x.size(dim), True)
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    joined = x.movedim(dims, [*range(first, first + len(dims))])
    flat = joined.flatten(first, first + len(dims) - 1)
    before, after = flat.shape[:first], flat.shape[first + 1 :]
    values = values.expand(*before, *ids.shape, *after).reshape(*before, -1, *after)
    ids = ids.view(-1, *[1] * len(after)).expand_as(values)
    found = (flat.scatter_add if adds else flat.scatter)(first, ids.long(), values.to(x.dtype))
    return found.reshape(joined.shape).movedim([*range(first, first + len(dims))], dims)


@defines("index_fill")
def index_fill(x: Tensor, dim: int, ids: Tensor, value: Any) -> Tensor:
    """An index that is given twice counts once in the gradient of the value."""
    places = counting(x.size(dim), x, dim).unsqueeze(-1)
    return x.masked_fill((checked(ids, x.size(dim), True) == places).any(-1), value)


@defines("one_hot")
def one_hot(ids: Tensor, classes: int) -> Any:
    if classes < 0:
        return NotImplemented
    ids = checked(ids, classes).unsqueeze(-1)
    return (ids == counting(classes, ids)).long()


# Losses


def reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == 1 else losses.sum() if reduction else losses


def by_class(logs: Tensor, weight: Tensor | None) -> tuple[int, Any]:
    dim = min(logs.ndim - 1, 1)
    return dim, 1 if weight is None else weight.view(-1, *[1] * (logs.ndim - 1 - dim))


@defines("nll_loss_nd", "nll_loss", "nll_loss2d")
def nll_loss(
    logs: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float = 0
) -> Tensor:
    """It selects and does not multiply: a log may be minus infinity, and all may be ignored."""
    dim, weight = by_class(logs, weight)
    labels = labels.long().reshape_as(logs.select(dim, 0)).unsqueeze(dim)
    classes, counts = logs.size(dim), labels != ignored
    holds = (~counts | (labels >= 0) & (labels < classes)).all()
    torch._assert_async(holds, f"a label is out of range for {classes} classes")
    is_label = counts & (labels == counting(classes, logs, dim))
    terms = torch.where(is_label, logs, 0)
    if smoothing:
        terms = terms * (1 - smoothing) + torch.where(counts, logs, 0) * (smoothing / classes)
    losses = -(terms * weight).sum(dim)
    if reduction != 1:
        return reduced(losses, reduction)
    return losses.sum() / (counts.float() if isinstance(weight, int) else is_label * weight).sum()


@defines("cross_entropy_loss")
def cross_entropy(scores: Tensor, target: Tensor, weight: Any, *more: Any) -> Tensor:
    (reduction, _, smoothing), (dim, factor) = more, by_class(scores, weight)
    logs = scores.log_softmax(dim)
    if not target.is_floating_point():
        return nll_loss(logs, target, weight, *more)
    target = target * (1 - smoothing) + smoothing / scores.size(dim) if smoothing else target
    return reduced(-(logs * target * factor).sum(dim), reduction)


@defines("binary_cross_entropy")
def binary_cross_entropy(p: Tensor, target: Tensor, weight: Any, reduction: int) -> Tensor:
    """PyTorch bounds the logs and, in the gradient, p (1 - p)."""
    torch._assert_async(((p >= 0) & (p <= 1)).all(), "a probability is not between 0 and 1")
    fixed = p.detach()
    losses = (target - 1) * (-fixed).log1p().clamp(min=-100) - target * fixed.log().clamp(min=-100)
    slope = (fixed - target.detach()) / (fixed * (1 - fixed)).clamp(min=1e-12)
    losses = losses + slope * (p - fixed)
    return reduced(losses if weight is None else losses * weight, reduction)


@defines("binary_cross_entropy_with_logits")
def on_logits(scores: Tensor, target: Tensor, weight: Any, positive: Any, reduction: int) -> Tensor:
    wanted = target if positive is None else target * positive
    losses = wanted * F.softplus(-scores) + (1 - target) * F.softplus(scores)
    return reduced(losses if weight is None else losses * weight, reduction)


# Padding and pools


defines("pad")(lambda x, amounts, _, fill: aten.constant_pad_nd(x, amounts, fill or 0))


def windows_of(x: Tensor, dims: int, fill: float, ceil: bool, *settings: Sequence[int]) -> Tensor:
    """The windows along the last dimensions, with their elements in a new one. `settings` are the
    kernel, the stride, the padding, the dilation, and the padding that x already has."""
    for k in range(dims):
        size, stride, pad, dilation, own = (setting[k % len(setting)] for setting in settings)
        span, length = dilation * (size - 1) + 1, x.size(-dims) - 2 * own
        last = (length + 2 * pad - span + ceil * (stride - 1)) // stride * stride
        last -= stride * (ceil and last >= length + pad)
        x = padded(x, -dims, pad - own, last + span - pad - length - own, fill)
        x = x.unfold(-dims, span, stride)[..., ::dilation]
    return x.flatten(-dims)


@defines("im2col")
def patches(x: Tensor, kernel: Any, dilation: Any, pad: Any, stride: Any) -> Tensor:
    found = windows_of(x, 2, 0, False, kernel, stride, pad, dilation, [0])
    return found.flatten(-3, -2).mT.flatten(-3, -2).clone()


@defines("col2im")
def overlaid(x: Tensor, sizes: Any, kernel: Any, dilation: Any, pad: Any, stride: Any) -> Tensor:
    """Along each dimension, the taps are spread to their places and added."""
    kernel, dilation, pad, stride = ([*s, *s][:2] for s in (kernel, dilation, pad, stride))
    counts = [
        (sizes[k] + 2 * pad[k] - dilation[k] * (kernel[k] - 1) - 1) // stride[k] + 1 for k in (0, 1)
    ]
    x = x.unflatten(-1, counts).unflatten(-3, (-1, *kernel))
    for k, dim in (1, -1), (0, -2):
        x = padded(x.unsqueeze(dim), dim, 0, stride[k] - 1, 0).flatten(dim - 1, dim)
        starts = (tap * dilation[k] - pad[k] for tap in range(kernel[k]))
        x = sum(
            padded(part, dim, start, sizes[k] - start - part.size(dim), 0)
            for part, start in zip(x.unbind(-3), starts, strict=True)
        )
    return x


def numbered(x: Tensor, dims: int) -> Tensor:
    """The places within the last dimensions, as pools report them."""
    return torch.arange(math.prod(x.shape[-dims:]), device=x.device).view(x.shape[-dims:])


def first_maximum(values: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    best, at = values.max(-1, keepdim=True)
    return best.squeeze(-1), torch.where(at == counting(values.size(-1), at), places, 0).amax(-1)


def add_pools(dims: int) -> None:
    @defines(f"max_pool{dims}d_with_indices")
    def max_pool(x: Tensor, kernel: Any, stride: Any, pad: Any, dilation: Any, ceil: bool) -> Any:
        settings = kernel, stride or kernel, pad, dilation, [0]
        places = windows_of(numbered(x, dims), dims, 0, ceil, *settings)
        return first_maximum(windows_of(x, dims, -math.inf, ceil, *settings), places)

    defines(f"max_pool{dims}d")(lambda *arguments: max_pool(*arguments)[0])

    @defines(f"avg_pool{dims}d")
    def avg_pool(x: Tensor, kernel: Any, stride: Any, pad: Any, ceil: bool, *more: Any) -> Tensor:
        settings = kernel, stride or kernel, pad, [1]
        totals = windows_of(x, dims, 0, ceil, *settings, [0]).sum(-1)
        if any(more[1:]):
            return totals / more[1]
        counted = torch.ones(x.shape[-dims:], device=x.device)
        for k in range(dims):
            counted = padded(counted, k, pad[k % len(pad)], pad[k % len(pad)], float(more[0]))
        return totals / windows_of(counted, dims, 0, ceil, *settings, pad).sum(-1)

    @defines(f"adaptive_max_pool{dims}d")
    def adaptive_max_pool(x: Tensor, counts: Sequence[int]) -> Any:
        places = numbered(x, dims)
        for k in range(dims):
            size, count = x.size(-dims), counts[k % len(counts)]
            window = torch.arange(count, device=x.device).view(-1, 1)
            first, last = window * size // count, ((window + 1) * size - 1) // count
            taps = torch.minimum(first + counting(-(-size // count) + 1, window), last)
            x, places = (
                t.index_select(-dims, taps.flatten())
                .unflatten(-dims, taps.shape)
                .movedim(-dims, -1)
                for t in (x, places)
            )
        return first_maximum(x.flatten(-dims), places.flatten(-dims))


for _dims in 1, 2, 3:
    add_pools(_dims)


@defines("uniform")
def uniform(x: Tensor, low: float, high: float, generator: Any) -> Any:
    return NotImplemented if generator else torch.rand_like(x) * (high - low) + low


@defines("normal.default")
def normal(x: Tensor, mean: float, std: float, generator: Any) -> Any:
    return NotImplemented if generator else torch.randn_like(x) * std + mean


@defines("bernoulli.default")
def bernoulli(p: Tensor, generator: Any) -> Any:
    return NotImplemented if generator else (torch.rand_like(p) < p).to(p.dtype)
