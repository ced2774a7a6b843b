"""Helpers of the stage programs: views, calls into generated C++, sums over micro-batches and fused ops."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from csrun.data.batch_source import derive_seed
from csrun.system import torch_private


def storage(tensor: Tensor) -> Tensor:
    """Return the tensor's whole storage as a flat tensor."""
    return tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def view(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def conform(result: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """Return `result` with the strides that the compiler assumed, copying it only if they differ."""
    if result.stride() == strides or result.shape != shape:  # only a kernel's workspace has another shape
        return result
    if all(n == 1 or a == b for n, a, b in zip(shape, strides, result.stride(), strict=True)):
        return result
    return torch.empty_strided(shape, strides, dtype=result.dtype).copy_(result)


def put(destination: Tensor, result: Tensor) -> None:
    """Copy `result` into memory that the runtime provided."""
    if result.shape == destination.shape:
        destination.copy_(result)
    else:  # a kernel's workspace
        destination.data = result


def bind(library: ctypes.CDLL, pointers: int, script: Sequence[int | str]) -> Callable[..., int]:
    """Return a segment of generated code as a function of a micro-batch index and `pointers` addresses."""

    def address(function: str) -> int:
        return ctypes.cast(library[function], ctypes.c_void_p).value or 0

    words = [address(word) if isinstance(word, str) else word for word in script]
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_long, *[ctypes.c_void_p] * pointers)
    return partial(signature(("run_segment", library)), (ctypes.c_long * len(words))(*words))


def check(status: int) -> None:
    """Raise the error for a generated kernel's status. Only the cross-entropy kernel can fail."""
    if status:
        raise IndexError("A target is outside the loss's range of classes.")


def reseed(*keys: int) -> None:
    torch.default_generator.manual_seed(derive_seed(*keys))


def overwrite(
    base: Tensor, value: Tensor, layout: list[int], shape: list[int], strides: list[int], offset: int
) -> Tensor:
    """Return a copy of `base` with the strides `layout`, and with `value` written to the given view."""
    result = torch.empty_strided(base.shape, layout, dtype=base.dtype).copy_(base)
    result.as_strided(shape, strides, offset).copy_(value)
    return result


def accumulate(total: Tensor, micro_batch: int, part: Tensor) -> None:
    """Add one micro-batch's term to a sum. Micro-batch 0 overwrites the previous batch's sum."""
    if micro_batch:
        total.add_(part)
    else:
        total.copy_(part)


def accumulate_matmul(total: Tensor, micro_batch: int, left: Tensor, right: Tensor, continues: bool) -> None:
    """Accumulate `left @ right`. With `continues`, micro-batch 0 also adds instead of overwriting."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=1 if micro_batch or continues else 0)
    else:  # a float32 sum of bfloat16 matmuls
        accumulate(total, micro_batch or continues, left @ right)


def collect(whole: Tensor, micro_batch: int, part: Tensor, chunk: int) -> None:
    """Copy one micro-batch's rows to their positions in the whole batch's tensor."""
    runs = part.numel() // chunk
    rows = view(part, (runs, chunk), (chunk, 1), 0)
    view(whole, (runs, chunk), (whole.numel() // runs, 1), micro_batch * chunk).copy_(rows)


def add_all(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors).sum(0)


def add_rows(table: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return table.index_add(0, indices.flatten(), rows.reshape(-1, table.shape[1]))


def cross_entropy(logits: Tensor, target: Tensor, grad: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Return each row's loss and the gradient of the logits. `grad` is the gradient of those losses."""
    scores = logits.log_softmax(1)
    losses = torch.nn.functional.nll_loss(scores, target, reduction="none", ignore_index=ignored)
    weights = torch.where(target == ignored, 0, grad)[:, None]
    classes = torch.where(target == ignored, 0, target).long()[:, None]
    return losses, scores.exp_().mul_(weights).scatter_add_(1, classes, -weights)


def onednn_addmm(self: Tensor | None, mat1: Tensor, mat2: Tensor, beta: int = 1, alpha: int = 1) -> Tensor:
    return torch_private.onednn_linear(mat1, mat2.t(), self)


def onednn_mm(self: Tensor, mat2: Tensor) -> Tensor:
    return onednn_addmm(None, self, mat2)


def onednn_accumulate_matmul(
    total: Tensor, micro_batch: int, left: Tensor, right: Tensor, continues: bool
) -> None:
    accumulate(total, micro_batch or continues, onednn_mm(left, right))


ONEDNN: dict[str, Callable[..., Tensor | None]] = {
    "mm": onednn_mm,
    "addmm": onednn_addmm,
    "accumulate_matmul": onednn_accumulate_matmul,
}
