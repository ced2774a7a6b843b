"""The few functions, besides torch's operators, that stage programs call."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from csrun.data.batch_source import derive_seed
from csrun.system import torch_private


def storage(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def view(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def conform(result: Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """Give a kernel's result the layout that the program's views count on. It mostly has it."""
    if result.stride() == strides or result.shape != shape:  # only a kernel's workspace has another shape
        return result
    if all(n == 1 or a == b for n, a, b in zip(shape, strides, result.stride(), strict=True)):
        return result
    return torch.empty_strided(shape, strides, dtype=result.dtype).copy_(result)


def put(place: Tensor, result: Tensor) -> None:
    if result.shape == place.shape:
        place.copy_(result)
    else:  # a kernel's workspace
        place.data = result


def bind(library: ctypes.CDLL, pointers: int, script: Sequence[int | str]) -> Callable[..., int]:
    """A segment of generated code, as a function of the micro-batch's index and that many pointers."""
    words = [
        (ctypes.cast(library[w], ctypes.c_void_p).value or 0) if isinstance(w, str) else w for w in script
    ]
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_long, *[ctypes.c_void_p] * pointers)
    return partial(kind(("run_segment", library)), (ctypes.c_long * len(words))(*words))


def check(status: int) -> None:
    """A generated kernel can fail in one way."""
    if status:
        raise IndexError("A target is outside the loss's range of classes.")


def reseed(*parts: int) -> None:
    torch.default_generator.manual_seed(derive_seed(*parts))


def overwrite(
    base: Tensor, value: Tensor, layout: list[int], shape: list[int], strides: list[int], offset: int
) -> Tensor:
    """A copy of `base`, with the strides `layout`, that has `value` in a part of it."""
    result = torch.empty_strided(base.shape, layout, dtype=base.dtype).copy_(base)
    result.as_strided(shape, strides, offset).copy_(value)
    return result


def accumulate(total: Tensor, index: int, part: Tensor) -> None:
    """Add micro-batch `index`'s part of a sum."""
    (total.add_ if index else total.copy_)(part)


def accumulate_matmul(total: Tensor, index: int, left: Tensor, right: Tensor, continues: bool) -> None:
    """`continues` says that the micro-batch has added to the total already."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=1 if index or continues else 0)
    else:  # a float32 total of bfloat16 products
        accumulate(total, index or continues, left @ right)


def collect(whole: Tensor, index: int, part: Tensor, chunk: int) -> None:
    """Put micro-batch `index`'s rows where they lie in the whole batch's buffer."""
    runs = part.numel() // chunk
    rows = view(part, (runs, chunk), (chunk, 1), 0)
    view(whole, (runs, chunk), (whole.numel() // runs, 1), index * chunk).copy_(rows)


def add_all(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors).sum(0)


def add_rows(table: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return table.index_add(0, indices.flatten(), rows.reshape(-1, table.shape[1]))


def cross_entropy(logits: Tensor, target: Tensor, grad: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the logits' gradient given `grad`, that of those losses."""
    scores = logits.log_softmax(1)
    losses = torch.nn.functional.nll_loss(scores, target, reduction="none", ignore_index=ignored)
    weights = torch.where(target == ignored, 0, grad)[:, None]
    classes = torch.where(target == ignored, 0, target).long()[:, None]
    return losses, scores.exp_().mul_(weights).scatter_add_(1, classes, -weights)


def onednn_addmm(self: Tensor | None, mat1: Tensor, mat2: Tensor, beta: int = 1, alpha: int = 1) -> Tensor:
    return torch_private.onednn_linear(mat1, mat2.t(), self)


def onednn_mm(self: Tensor, mat2: Tensor) -> Tensor:
    return onednn_addmm(None, self, mat2)


def onednn_accumulate_matmul(total: Tensor, index: int, left: Tensor, right: Tensor, continues: bool) -> None:
    accumulate(total, index or continues, onednn_mm(left, right))


ONEDNN: dict[str, Callable[..., Tensor | None]] = {
    "mm": onednn_mm,
    "addmm": onednn_addmm,
    "accumulate_matmul": onednn_accumulate_matmul,
}
