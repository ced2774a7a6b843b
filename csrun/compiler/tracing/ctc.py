"""CTC loss as one op with fixed shapes. Torch's own op returns a table whose size depends on the data."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


@torch.library.custom_op("csrun::ctc", mutates_args=())
def _ctc(
    log_probs: Tensor,
    targets: Tensor,
    lengths: Tensor,
    target_lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> tuple[Tensor, Tensor]:
    """Return each sample's loss, and its gradient."""
    inputs = log_probs, targets, lengths.tolist(), target_lengths.tolist()
    losses, table = aten._ctc_loss(*inputs, blank, zero_infinity)
    gradient = aten._ctc_loss_backward(torch.ones_like(losses), *inputs, losses, table, blank, zero_infinity)
    return losses, gradient.contiguous()


@_ctc.register_fake
def _shapes(log_probs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return log_probs.new_empty(log_probs.shape[1]), log_probs.new_empty(log_probs.shape)


def _save_gradient(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return ctx.saved_tensors[0] * grad[None, :, None], *[None] * 5


_ctc.register_autograd(_backward, setup_context=_save_gradient)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """A replacement for `torch.nn.functional.ctc_loss`."""
    is_batched = log_probs.dim() == 3
    if not is_batched:
        log_probs = log_probs[:, None]
    log_probs = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))  # as autocast does
    lengths, target_lengths = (torch.as_tensor(each).reshape(-1) for each in (input_lengths, target_lengths))
    losses, _ = _ctc(log_probs, targets, lengths, target_lengths, blank, zero_infinity)
    if zero_infinity:
        losses = torch.where(losses == torch.inf, 0, losses)
    if reduction == "mean":
        return (losses / target_lengths.clamp(min=1)).mean()
    return losses if reduction == "none" and is_batched else losses.sum()
