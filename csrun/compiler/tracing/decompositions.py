"""Decompositions: operators that are recorded as simpler ones, so that later passes need fewer rules.

A decomposition takes its operator's arguments. It returns NotImplemented to have the call recorded unchanged.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from csrun.compiler.tracing.symbols import depends_on_values
from csrun.system.torch_private import disable_dispatch_modes, get_decompositions

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)  # a loss's `reduction`

# These are torch's own. A decomposed loss has an explicit sum over the batch, which micro-batching can split.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = dict(
    get_decompositions(
        [
            aten.binary_cross_entropy.default,
            aten.binary_cross_entropy_backward.default,
            aten.binary_cross_entropy_with_logits.default,
            aten.dot.default,
            aten.huber_loss.default,
            aten.huber_loss_backward.default,
            aten.mse_loss.default,
            aten.mse_loss_backward.default,
            aten.mv.default,
            aten.smooth_l1_loss.default,
            aten.smooth_l1_loss_backward.default,
            aten.soft_margin_loss.default,
            aten.soft_margin_loss_backward.default,
        ]
    )
)
DECOMPOSITIONS |= {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten._conj.default: aten.conj_physical.default,
    aten._neg_view.default: aten.neg.default,
    aten.zero_.default: lambda x: x.fill_(0),
    aten.sum.default: lambda x, dtype=None: aten.sum.dim_IntList(x, list(range(x.dim())), dtype=dtype),
    # These use only the dtype of `x`, so the graph should not depend on its values.
    aten.new_empty.default: lambda x, size, **options: _filled(x, size, 0, **options),
    aten.new_zeros.default: lambda x, size, **options: _filled(x, size, 0, **options),
    aten.new_ones.default: lambda x, size, **options: _filled(x, size, 1, **options),
    aten.new_full.default: lambda x, size, value, **options: _filled(x, size, value, **options),
}


def _decomposes(*targets: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(targets, function))
        return function

    return register


def _filled(
    like: Tensor, size: Sequence[int], value: float, dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    return torch.full(size, value, dtype=dtype or like.dtype)


@_decomposes(aten.new_empty_strided.default)
def _new_empty_strided(x: Tensor, size: list[int], stride: list[int], dtype: Any = None, **_: Any) -> Tensor:
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    return _filled(x, [span], 0, dtype).as_strided(size, stride)


@_decomposes(aten.zeros_like.default)
def _zeros_like(x: Tensor, **options: Any) -> Tensor:
    return _filled(x, [], 0, **options) if x.dim() == 0 else torch.full_like(x, 0, **options)


@_decomposes(aten.mean.default, aten.mean.dim)
def _mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Any:
    axes = dim if dim and x.dim() else list(range(x.dim()))
    dtype = dtype or x.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        return NotImplemented  # let torch raise its own error
    total = x.sum(axes, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return (total / math.prod(x.shape[axis] for axis in axes)).to(dtype)


@_decomposes(aten.lift_fresh.default)
def _literal(values: Tensor) -> Any:
    """Record the literal [0, 1, 2, ...] as `arange`, so that `scores[range(n), target]` can be split."""
    if values.dtype != torch.int64 or values.numel() <= 1:
        return NotImplemented
    with disable_dispatch_modes():
        is_arange = values.equal(torch.arange(len(values)))
    return torch.arange(len(values)) if is_arange else NotImplemented


@_decomposes(aten.cat.default)
def _cat(tensors: list[Tensor], dim: int = 0) -> Any:
    """Drop the tensors that add nothing, such as an empty KV cache. An empty 1-D one fits any shape."""
    kept = [x for x in tensors if not guard_or_false(x.size(dim if x.dim() > 1 else 0) == 0)]
    if len(kept) in (0, len(tensors)):
        return NotImplemented
    return torch.cat(kept, dim).to(functools.reduce(torch.promote_types, (x.dtype for x in tensors)))


@_decomposes(aten.unbind.int)
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    """Torch's own shape rule keeps the axis if its length depends on the data."""
    return [x.select(dim, index) for index in range(x.size(dim))]


@_decomposes(aten.equal.default)
def _equal(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and bool((x == y).all())


@_decomposes(aten.allclose.default)
def _allclose(*args: Any, **options: Any) -> bool:
    return bool(torch.isclose(*args, **options).all())


@_decomposes(aten.native_batch_norm_backward.default)
def _batch_norm_backward(*args: Any) -> Any:
    """In eval mode, drop the batch's statistics: the operator is given them but uses the running ones."""
    *tensors, _mean, _invstd, training, eps, output_mask = args
    if training:
        return NotImplemented
    return aten.native_batch_norm_backward(*tensors, None, None, training, eps, output_mask)


@_decomposes(aten.stack.default)
def _stack(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@_decomposes(aten.slice_backward.default)
def _slice_backward(grad: Tensor, sizes: list[int], dim: int, start: int, end: int, step: int) -> Any:
    """Record the gradient of a slice of the batch, such as `both[:n]`, as a `cat`, which can be split."""
    if step != 1 or any(map(depends_on_values, (*sizes, start, end))):
        return NotImplemented
    if grad.shape[dim] == sizes[dim]:  # a full slice, which torch drops unless the size is symbolic
        return grad
    if guard_or_false(grad.shape[dim] == 0):
        return grad.new_zeros(sizes)
    if dim != 0:
        return NotImplemented
    before = max(start + sizes[0], 0) if start < 0 else min(start, sizes[0])
    after = sizes[0] - before - grad.shape[0]
    pieces = [grad]
    if before:
        pieces.insert(0, grad.new_zeros(()).expand(before, *sizes[1:]))
    if after:
        pieces.append(grad.new_zeros(()).expand(after, *sizes[1:]))
    return torch.cat(pieces).contiguous()


@_decomposes(aten.select_backward.default)
def _select_backward(grad: Tensor, sizes: list[int], dim: int, index: int) -> Tensor:
    start = index % sizes[dim]
    return aten.slice_backward(grad.unsqueeze(dim), sizes, dim, start, start + 1, 1)


@_decomposes(aten.repeat.default)
def _repeat(x: Tensor, repeats: list[int]) -> Tensor:
    """Insert an axis before each axis, expand it to the number of repeats, and merge each pair."""
    pairs = list(zip(repeats, [1] * (len(repeats) - x.dim()) + list(x.shape), strict=True))
    spread = x.reshape([n for _, length in pairs for n in (1, length)]).expand([n for p in pairs for n in p])
    return spread.clone(memory_format=torch.contiguous_format).view([count * n for count, n in pairs])


@_decomposes(aten.nll_loss_forward.default)
def _nll_loss(scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """Separate the per-row losses from the denominator, which depends only on the labels."""
    if reduction == NONE or scores.dim() == 1:
        return NotImplemented
    total = aten.nll_loss_forward(scores, target, weight, NONE, ignored)[0].sum()
    counted = target.long() != ignored
    row_weights = counted if weight is None else weight[torch.where(counted, target, 0).long()] * counted
    denominator = row_weights.sum(dtype=scores.dtype)
    loss = total / denominator if reduction == MEAN else total
    return loss, denominator


@_decomposes(aten.nll_loss_backward.default)
def _nll_loss_backward(
    grad: Tensor, scores: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, total: Tensor
) -> Any:
    if scores.dim() == 1:
        return NotImplemented
    if reduction != NONE:
        grad = (grad / total if reduction == MEAN else grad).expand(target.shape)
    return aten.nll_loss_backward(grad, scores, target, weight, NONE, ignored, scores.new_zeros(()))


@_decomposes(aten.nll_loss2d_forward.default)
def _nll_loss2d(scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    rows = scores.movedim(1, -1).flatten(0, -2)
    loss, total = aten.nll_loss_forward(rows, target.flatten(), weight, reduction, ignored)
    if reduction == NONE:
        loss = loss.view(target.shape)
    return loss, total


@_decomposes(aten.nll_loss2d_backward.default)
def _nll_loss2d_backward(grad: Tensor, scores: Tensor, target: Tensor, *rest: Any) -> Tensor:
    moved = scores.movedim(1, -1)
    grad = grad.flatten() if grad.dim() else grad
    rows = aten.nll_loss_backward(grad, moved.flatten(0, -2), target.flatten(), *rest)
    return rows.view(moved.shape).movedim(-1, 1).contiguous()
