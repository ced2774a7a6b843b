"""Tensors that are read only when needed, so that a checkpoint never has to fit in memory whole."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """Tied weights are one object. Nothing is kept between two reads."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


AnyTensor = torch.Tensor | LazyTensor


def read(value: Any) -> Any:
    """The value itself, unless it is lazy."""
    return value.read() if isinstance(value, LazyTensor) else value


def read_all(state: Any, done: dict[LazyTensor, torch.Tensor] | None = None) -> Any:
    """The same nested state, with ordinary tensors that are tied as the lazy ones were."""
    done = {} if done is None else done
    if isinstance(state, LazyTensor):
        if state not in done:
            done[state] = state.read()
        return done[state]
    if isinstance(state, dict):
        return type(state)({key: read_all(value, done) for key, value in state.items()})
    if type(state) in (list, tuple):
        return type(state)(read_all(value, done) for value in state)
    return state


def shape_of(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, AnyTensor) else None


def identity(tensor: Any) -> Hashable:
    """Equal for tied weights, which `state_dict` hands out as separate objects over the same memory."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided or not tensor.data_ptr():
        return id(tensor)
    memory = (tensor.device, tensor.data_ptr())
    return memory, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def same_values(first: AnyTensor, second: AnyTensor) -> bool:
    return identity(first) == identity(second) or torch.equal(read(first), read(second))
