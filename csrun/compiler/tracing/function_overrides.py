"""Replacements for torch's Python-level functions during tracing.

The recorder sees only the calls that reach torch's dispatcher. Some functions bypass it, such as `tolist`.
Others reach it in a form that the compiler cannot use well, such as `torch.cond` and attention with dropout.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as plain_attention
from torch.overrides import TorchFunctionMode

from csrun.compiler.tracing.ctc import ctc_loss
from csrun.errors import UserError
from csrun.system import interrupts
from csrun.system.threads import patched_in_this_thread
from csrun.system.torch_private import (
    TorchDispatchMode,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)


class FunctionOverrides(TorchFunctionMode):
    """Intercepts the functions that read or replace a tensor's data without going through the dispatcher.

    The model keeps its real weights during tracing, so an unrecorded read would freeze their current values
    into the graph. Any active function mode also turns off the inference fast paths of torch.nn.
    """

    def __init__(self, set_data: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self._set_data = set_data

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._set_data(*args)
        if func is Tensor.tolist:
            return _to_list(args[0])
        if func in (Tensor.numpy, Tensor.__array__):
            raise UserError("It hands a tensor to NumPy, which is not compiled. Use torch's ops.")
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and _is_list_of_tensors(args[-1:]):
            dtype = kwargs.get("dtype") or (args[0].dtype if func is Tensor.new_tensor else None)
            return _stacked(args[-1]).to(dtype=dtype)
        if func is nn.functional.embedding:
            kwargs["sparse"] = False
        if func is nn.functional.batch_norm and isinstance(kwargs["momentum"], Tensor):
            return _batch_norm_with_tensor_momentum(*args, **kwargs)
        if func is nn.functional.ctc_loss:
            func = ctc_loss
        if func in (nn.functional.cross_entropy, nn.functional.nll_loss) and args[1].dtype == torch.int32:
            args = (args[0], args[1].long(), *args[2:])  # Cerebras's loaders give int32 labels
        # Torch aborts the process if a signal handler raises inside some of its callbacks into Python.
        with interrupts.deferred():
            return func(*args, **kwargs)


def _to_list(tensor: Tensor) -> Any:
    return list(map(_to_list, tensor.unbind())) if tensor.dim() else tensor.item()


def _is_list_of_tensors(args: Sequence[Any]) -> bool:
    """Whether the data is a list with tensors in it, as in `torch.tensor([x.mean(), 2.0])`."""
    return any(isinstance(arg, list | tuple) for arg in args) and any(map(torch.is_tensor, tree_leaves(args)))


def _stacked(nested: Any) -> Tensor:
    if isinstance(nested, list | tuple):
        return torch.stack(list(map(_stacked, nested)))
    return nested.detach().reshape(()) if isinstance(nested, Tensor) else torch.full((), nested)


def cumulative_batch_norm() -> AbstractContextManager[Any]:
    """Keep the batch count of `BatchNorm(momentum=None)` in a tensor, where torch calls `float` on it."""
    return patch.object(torch.nn.modules.batchnorm, "float", Tensor.float, create=True)


def _batch_norm_with_tensor_momentum(
    x: Tensor, mean: Tensor, variance: Tensor, *, momentum: Tensor, **options: Any
) -> Tensor:
    batch_mean, batch_variance = torch.zeros_like(mean), torch.ones_like(variance)
    result = nn.functional.batch_norm(x, batch_mean, batch_variance, momentum=1.0, **options)
    mean.add_((batch_mean - mean) * momentum)
    variance.add_((batch_variance - variance) * momentum)
    return result


def traceable_cond(choice: Any, if_true: Any, if_false: Any, operands: Any = ()) -> Any:
    """A replacement for `torch.cond` that runs both branches, and selects the result with `torch.where`."""
    if not isinstance(choice, Tensor):
        return (if_true if choice else if_false)(*operands)
    choice = choice.reshape(()).bool()
    with _GradientsOnlyIf(choice):
        results, spec = tree_flatten(if_true(*operands))
    with _GradientsOnlyIf(~choice):
        others = tree_leaves(if_false(*operands))
    return tree_unflatten([torch.where(choice, *pair) for pair in zip(results, others, strict=True)], spec)


class _GradientsOnlyIf(TorchFunctionMode):
    """Blocks the gradients of a branch's inputs unless it is taken, so that its NaNs cannot reach them."""

    def __init__(self, taken: Tensor) -> None:
        super().__init__()
        self._taken = taken
        self._own = set[Any]()  # the tensors that the branch computed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def guarded(x: Tensor) -> Tensor:
            return torch.where(self._taken, x, x.detach()) if x.requires_grad and x not in self._own else x

        args, kwargs = tree_map_only(Tensor, guarded, (args, kwargs or {}))
        result = func(*args, **kwargs)
        self._own.update(filter(torch.is_tensor, tree_leaves(result)))
        return result


def fused_attention() -> AbstractContextManager[Any]:
    """Keep attention as one fused op with dropout or grouped-query heads, where torch would decompose it.

    This patches the function, because a function mode does not see the blocks that activation checkpointing
    recomputes in the backward pass.
    """
    return patched_in_this_thread(torch.nn.functional, "scaled_dot_product_attention", _attention)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa and query.dim() == key.dim() == value.dim() == 4 and query.shape[1] % key.shape[1] == 0:
        key, value = (_repeat_heads(tensor, query.shape[1] // key.shape[1]) for tensor in (key, value))

    def attend(dropout_p: float) -> Tensor:
        return plain_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )

    if 0 < dropout_p < 1 and not (attn_mask is not None and attn_mask.requires_grad):
        # Torch picks the fused CPU op only without dropout. So ask for none, and put it back into that op.
        with _RestoringDropout(dropout_p) as restoring:
            result = attend(0.0)
        if restoring.was_fused:
            return result
    return attend(dropout_p)


def _repeat_heads(tensor: Tensor, times: int) -> Tensor:
    return tensor[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


class _RestoringDropout(TorchDispatchMode):
    def __init__(self, dropout_p: float) -> None:
        super().__init__()
        self._dropout_p, self.was_fused = dropout_p, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.was_fused, args = True, (*args[:3], self._dropout_p, *args[4:])
        return func(*args, **(kwargs or {}))
