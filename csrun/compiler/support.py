"""The few functions, besides torch's operators, that stage programs call."""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from csrun.state.batches import derive_seed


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


def bind(library: ctypes.CDLL, name: str, pointers: int) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long, *[ctypes.c_void_p] * pointers)((name, library))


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


def accumulate_product(total: Tensor, index: int, left: Tensor, right: Tensor) -> None:
    total.addmm_(left, right, beta=1 if index else 0)


def collect(whole: Tensor, index: int, part: Tensor, chunk: int) -> None:
    """Put micro-batch `index`'s rows where they lie in the whole batch's buffer."""
    runs = part.numel() // chunk
    rows = view(part, (runs, chunk), (chunk, 1), 0)
    view(whole, (runs, chunk), (whole.numel() // runs, 1), index * chunk).copy_(rows)


# These fill their first argument a micro-batch at a time.
GATHERERS = (accumulate, accumulate_product, collect)
