"""Ops that the recorder spells with plainer ones, so that the rest of the compiler has fewer to know."""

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

# torch's own overrides. Those of the losses lay bare their sums over the batch.
REWRITES: dict[Any, Callable[..., Any]] = dict(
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
REWRITES |= {
    aten._unsafe_view.default: aten.view.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten._conj.default: aten.conj_physical.default,
    aten._neg_view.default: aten.neg.default,
    aten.zero_.default: lambda x: x.fill_(0),
    aten.sum.default: lambda x, dtype=None: aten.sum.dim_IntList(x, list(range(x.dim())), dtype=dtype),
    # These read only their argument's type.
    aten.new_empty.default: lambda x, size, **options: _filled(x, size, 0, **options),
    aten.new_zeros.default: lambda x, size, **options: _filled(x, size, 0, **options),
    aten.new_ones.default: lambda x, size, **options: _filled(x, size, 1, **options),
    aten.new_full.default: lambda x, size, value, **options: _filled(x, size, value, **options),
}


def _rewrites(*targets: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rewrite: Callable[..., Any]) -> Callable[..., Any]:
        REWRITES.update(dict.fromkeys(targets, rewrite))
        return rewrite

    return register


def _filled(
    like: Tensor, size: Sequence[int], value: float, dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    return torch.full(size, value, dtype=dtype or like.dtype)


@_rewrites(aten.new_empty_strided.default)
def _new_empty_strided(x: Tensor, size: list[int], stride: list[int], dtype: Any = None, **_: Any) -> Tensor:
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    return _filled(x, [span], 0, dtype).as_strided(size, stride)


@_rewrites(aten.zeros_like.default)
def _zeros_like(x: Tensor, **options: Any) -> Tensor:
    return _filled(x, [], 0, **options) if x.dim() == 0 else torch.full_like(x, 0, **options)


@_rewrites(aten.mean.default, aten.mean.dim)
def _mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Any:
    axes = dim if dim and x.dim() else list(range(x.dim()))
    dtype = dtype or x.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        return NotImplemented  # so that it fails as in torch
    total = x.sum(axes, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return (total / math.prod(x.shape[axis] for axis in axes)).to(dtype)


@_rewrites(aten.lift_fresh.default)
def _literal(values: Tensor) -> Any:
    """Shows that the first index of `scores[range(rows), target]` is each row's own number."""
    with disable_dispatch_modes():
        counts = (
            values.dtype == torch.int64 and values.numel() > 1 and values.equal(torch.arange(len(values)))
        )
    return torch.arange(len(values)) if counts else NotImplemented


@_rewrites(aten.cat.default)
def _cat(tensors: list[Tensor], dim: int = 0) -> Any:
    """An empty vector may stand among tensors of any shape, as when a cache starts out."""
    kept = [x for x in tensors if x.dim() != 1 or not guard_or_false(x.size(0) == 0)]
    if len(kept) in (0, len(tensors)):
        return NotImplemented
    return torch.cat(kept, dim).to(functools.reduce(torch.promote_types, (x.dtype for x in tensors)))


@_rewrites(aten.native_batch_norm_backward.default)
def _batch_norm_backward(*args: Any) -> Any:
    """Outside training it is handed the batch's statistics, but reads only the running ones."""
    *tensors, _mean, _inverse_deviation, training, eps, wanted = args
    if training:
        return NotImplemented
    return aten.native_batch_norm_backward(*tensors, None, None, training, eps, wanted)


@_rewrites(aten.stack.default)
def _stack(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@_rewrites(aten.slice_backward.default)
def _slice_backward(grad: Tensor, sizes: list[int], dim: int, start: int, end: int, step: int) -> Any:
    """A concatenation can be divided along its own axis, as `both[:rows]` and `both[rows:]` need."""
    if step != 1 or any(map(depends_on_values, (*sizes, start, end))):
        return NotImplemented
    if grad.shape[dim] == sizes[dim]:  # torch skips such a slice itself, unless the size is symbolic
        return grad
    if dim != 0:
        return NotImplemented
    before = max(start + sizes[0], 0) if start < 0 else min(start, sizes[0])
    after = sizes[0] - before - grad.shape[0]
    zeros = [[grad.new_zeros(()).expand(n, *sizes[1:])] if n else [] for n in (before, after)]
    return torch.cat([*zeros[0], grad, *zeros[1]]).contiguous()


@_rewrites(aten.select_backward.default)
def _select_backward(grad: Tensor, sizes: list[int], dim: int, index: int) -> Tensor:
    start = index % sizes[dim]
    return aten.slice_backward(grad.unsqueeze(dim), sizes, dim, start, start + 1, 1)


@_rewrites(aten.repeat.default)
def _repeat(x: Tensor, repeats: list[int]) -> Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.dim()) + list(x.shape), strict=True))
    spread = x.reshape([n for _, length in pairs for n in (1, length)]).expand([n for p in pairs for n in p])
    return spread.clone(memory_format=torch.contiguous_format).view([count * n for count, n in pairs])


@_rewrites(aten.nll_loss_forward.default)
def _nll_loss(scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """The loss of each row, and apart from it the denominator, which the data alone decides."""
    if reduction == NONE or scores.dim() == 1:
        return NotImplemented
    total = aten.nll_loss_forward(scores, target, weight, NONE, ignored)[0].sum()
    counted = target.long() != ignored
    shares = counted if weight is None else weight[torch.where(counted, target, 0).long()] * counted
    denominator = shares.sum(dtype=scores.dtype)
    return total / denominator if reduction == MEAN else total, denominator


@_rewrites(aten.nll_loss_backward.default)
def _nll_loss_backward(
    grad: Tensor, scores: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, total: Tensor
) -> Any:
    if scores.dim() == 1:
        return NotImplemented
    if reduction != NONE:
        grad = (grad / total if reduction == MEAN else grad).expand(target.shape)
    return aten.nll_loss_backward(grad, scores, target, weight, NONE, ignored, scores.new_zeros(()))


@_rewrites(aten.nll_loss2d_forward.default)
def _nll_loss2d(scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    rows = scores.movedim(1, -1).flatten(0, -2)
    loss, total = aten.nll_loss_forward(rows, target.flatten(), weight, reduction, ignored)
    return loss.view(target.shape) if reduction == NONE else loss, total


@_rewrites(aten.nll_loss2d_backward.default)
def _nll_loss2d_backward(grad: Tensor, scores: Tensor, target: Tensor, *rest: Any) -> Tensor:
    moved = scores.movedim(1, -1)
    grad = grad.flatten() if grad.dim() else grad
    rows = aten.nll_loss_backward(grad, moved.flatten(0, -2), target.flatten(), *rest)
    return rows.view(moved.shape).movedim(-1, 1).contiguous()
