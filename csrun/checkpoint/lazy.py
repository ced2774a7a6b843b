"""Tensors that are read only when needed, so that a checkpoint never has to fit in memory whole."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import torch

from csrun.system.torch_private import tree_leaves, tree_map_only


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor in a file. `read()` reads it anew on each call. Tied weights share one LazyTensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


AnyTensor = torch.Tensor | LazyTensor


def read(value: Any) -> Any:
    """Read a LazyTensor, and return any other value as it is."""
    return value.read() if isinstance(value, LazyTensor) else value


def read_all(state: Any) -> Any:
    """Read every LazyTensor in a nested state. Tied weights stay tied."""
    lazy = dict.fromkeys(leaf for leaf in tree_leaves(state) if isinstance(leaf, LazyTensor))
    require_memory(sum(tensor.nbytes for tensor in lazy))
    values = {tensor: tensor.read() for tensor in lazy}
    return tree_map_only(LazyTensor, values.get, state)


def require_memory(size: int) -> None:
    """Raise MemoryError if `size` bytes cannot fit. Linux might grant them and kill the process later."""
    if size > _total_memory():
        raise MemoryError


@cache
def _total_memory() -> int:
    return psutil.virtual_memory().total + psutil.swap_memory().total


def shape_of(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, AnyTensor) else None


def identity(tensor: Any) -> Hashable:
    """A key that is equal for tied weights, which `state_dict` returns as separate views of one memory."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided or not tensor.data_ptr():
        return id(tensor)
    memory = (tensor.device, tensor.data_ptr())
    return memory, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def same_values(first: AnyTensor, second: AnyTensor) -> bool:
    return identity(first) == identity(second) or torch.equal(read(first), read(second))


def can_fill(tensor: Any, value: Any) -> bool:
    """Whether `value` can be copied into `tensor`. A torch.save file may hold sparse or meta tensors."""
    if not isinstance(value, torch.Tensor):
        return True
    return not value.is_meta and (value.layout, value.is_quantized) == (tensor.layout, tensor.is_quantized)
