"""Dead-token skipping at run time: ops that compute masks, and masked versions of torch's kernels.

A mask is true for the live rows. Dead rows hold garbage, possibly NaN, which must never reach a sum.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from csrun.runtime.ops.basic import check, view

Masks = dict[str, Tensor]


def any_of_last(mask: Tensor, axes: int) -> Tensor:
    """Reduce the last `axes` axes with `any`, in NumPy, which is many times faster at this than torch."""
    return torch.from_numpy(numpy.asarray(mask.numpy().any(tuple(range(-axes, 0)))))


def causal(queries: int, keys: int) -> Tensor:
    return torch.from_numpy(numpy.tri(queries, keys, dtype=bool))


def mark(shape: Sequence[int], indices: Sequence[Tensor | None]) -> Tensor:
    """Return a mask that is true at `indices`, which all have one shape.

    An index of None stands for each element's own position along that axis.
    """
    lengths = next(index for index in indices if index is not None).shape
    positions = [torch.arange(n).view(-1, *[1] * (len(lengths) - 1 - a)) for a, n in enumerate(lengths)]
    marks = torch.zeros(shape, dtype=torch.bool)
    marks[tuple(positions[axis] if index is None else index for axis, index in enumerate(indices))] = True
    return marks


def dead_share(masks: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Return the weighted sum of the masks' dead fractions."""
    fractions = (1 - numpy.count_nonzero(mask.numpy()) / mask.numel() for mask in masks)
    return torch.tensor(math.fsum(map(operator.mul, fractions, weights)), dtype=torch.float32)


def clear(result: Tensor, mask: Tensor) -> None:
    """Split the memory of `result` into `len(mask)` equal rows, and zero those where the mask is true."""
    length = result.numel() // len(mask)
    view(result, (len(mask), length), (length, 1), 0).masked_fill_(mask[:, None], 0)


def under_masks(name: str, function: Callable[..., Any], **masks: Tensor) -> Callable[..., Any]:
    """Wrap `function`, which runs the op `name` on whole tensors, so that it respects the masks."""
    with_dead_rows = {key: mask for key, mask in masks.items() if not mask.numpy().all()}
    return partial(MASKED[name], function, with_dead_rows) if with_dead_rows else function


def _zero_dead(tensor: Tensor, mask: Tensor | None) -> Tensor:
    """Return the tensor with its dead rows zeroed. The flat mask covers the tensor's leading axes."""
    if mask is None:
        return tensor
    axes = list(itertools.accumulate(tensor.shape, operator.mul, initial=1)).index(len(mask))
    return tensor.clone().masked_fill_(~mask.view(*tensor.shape[:axes], *[1] * (tensor.dim() - axes)), 0)


def _live_terms(left: Tensor, right: Tensor, inner: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return a matmul's operands without the dead part of the inner axis."""
    if inner is None:
        return left, right
    if not len(live := inner.nonzero()[:, 0]):
        return left.new_zeros(len(left), 1), right.new_zeros(1, right.shape[1])
    return left.t().index_select(0, live).t(), right.index_select(0, live)


def _on_live_rows(
    compute: Callable[[Tensor], Sequence[Tensor]], rows: Tensor, results: list[Tensor]
) -> list[Tensor]:
    """Call `compute` with the live rows' indices, and copy what it returns to those rows of `results`."""
    if len(live := rows.nonzero()[:, 0]):
        for whole, part in zip(results, compute(live), strict=True):
            whole.index_copy_(0, live, part)
    return results


def _matmul(function: Callable[..., Tensor], masks: Masks, *args: Any, **scalars: Any) -> Tensor:
    *biases, left, right = (arg for arg in args if isinstance(arg, Tensor))
    left, right = _live_terms(left, right, masks.get("inner"))
    if "rows" not in masks:
        return function(*biases, left, right, **scalars)
    result = left.new_empty(len(left), right.shape[1])

    def compute(live: Tensor) -> list[Tensor]:
        own = [bias if bias.dim() < 2 else bias.expand_as(result)[live] for bias in biases]
        return [function(*own, left.index_select(0, live), right, **scalars)]

    return _on_live_rows(compute, masks["rows"], [result])[0]


def _accumulate_matmul(function: Callable[..., None], masks: Masks, *args: Any) -> None:
    total, micro_batch, left, right, continues = args
    if not (micro_batch or continues) or masks["inner"].any():
        function(total, micro_batch, *_live_terms(left, right, masks["inner"]), continues)


def _batched_matmul(function: Callable[..., Tensor], masks: Masks, *args: Tensor, **scalars: Any) -> Tensor:
    *biases, left, right = args
    inner = masks.get("inner")
    return function(*biases, _zero_dead(left.mT, inner).mT, _zero_dead(right, inner), **scalars)


def _cross_entropy(
    function: Callable[..., Any], masks: Masks, logits: Tensor, target: Tensor, grad: Tensor, ignored: int
) -> list[Tensor]:
    check(int((((target < 0) | (target >= logits.shape[1])) & (target != ignored)).any()))
    results = [logits.new_empty(len(logits)), logits.new_empty(logits.shape)]
    return _on_live_rows(
        lambda live: function(logits[live], target[live], grad[live], ignored), masks["rows"], results
    )


def _zeroing(*names: str | None) -> Callable[..., Any]:
    """Return a wrapper that zeroes dead rows and then runs the whole op. `names` has each argument's mask."""

    def run(function: Callable[..., Any], masks: Masks, *args: Any, **options: Any) -> Any:
        pairs = itertools.zip_longest(args, names)
        zeroed = [_zero_dead(arg, masks.get(name)) if name else arg for arg, name in pairs]
        return function(*zeroed, **options)

    return run


def _attention_backward(function: Callable[..., Any], masks: Masks, *args: Any, **options: Any) -> Any:
    tensors, logsumexp, settings = args[:5], args[5], args[6:]
    if "queries" in masks:  # an infinite logsumexp gives a dead query zero weights, whatever its bias
        logsumexp = logsumexp.masked_fill(~masks["queries"].view(logsumexp.shape), math.inf)
    run = _zeroing("queries", "queries", "keys", "keys", "queries")
    return run(function, masks, *tensors, logsumexp, *settings, **options)


_ATTENTION = _zeroing("queries", "keys", "keys")

# The ops that must respect their masks. For any other op, a mask only marks work that may be skipped.
MASKED: dict[str, Callable[..., Any]] = {
    "mm": _matmul,
    "addmm": _matmul,
    "accumulate_matmul": _accumulate_matmul,
    "bmm": _batched_matmul,
    "baddbmm": _batched_matmul,
    "cross_entropy": _cross_entropy,
    "sum": _zeroing("inner"),
    "native_layer_norm_backward": _zeroing("inner", "inner", None, "inner", "inner"),
    "_scaled_dot_product_flash_attention_for_cpu": _ATTENTION,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "dropout_attention": _ATTENTION,
    "dropout_attention_backward": _attention_backward,
}
