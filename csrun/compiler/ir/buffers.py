"""How the compiler sees tensors: buffers of memory, and strided views of them.

A reshape, slice or transpose is no op, only another view.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch


@dataclass(frozen=True)
class Symbolic:
    """A number that depends on tensors' values: a Python expression with `{i}` for each of `scalars`."""

    template: str
    scalars: tuple["Buffer", ...]


Dim = Any  # an int, or Symbolic where `is_static` is false


@dataclass(eq=False, frozen=True)
class Buffer:
    """Memory without gaps. The shape and strides are those of the tensor that filled it."""

    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    dtype: torch.dtype

    @cached_property
    def whole(self) -> "View":
        return View(self, self.shape, self.strides)

    @property
    def size(self) -> int:
        return self.whole.size

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @classmethod
    def contiguous(cls, shape: Iterable[int], dtype: torch.dtype) -> "Buffer":
        shape = tuple(shape)
        return cls(shape, contiguous_strides(shape), dtype)


@dataclass(frozen=True)
class View:
    buffer: Buffer
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    offset: Dim = 0
    step: int = 0  # added to the offset for each micro-batch

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def is_static(self) -> bool:
        numbers = (*self.shape, *self.strides, self.offset, *self.buffer.shape)
        return Symbolic not in map(type, numbers)

    @cached_property
    def size(self) -> int:
        """The number of elements, with 1 for a dimension that is not known yet."""
        return math.prod(dim for dim in self.shape if isinstance(dim, int))

    @property
    def covers_buffer(self) -> bool:
        """Whether it shows every element of its buffer exactly once."""
        if not self.is_static or self.size != self.buffer.size:
            return self == self.buffer.whole
        span = 1
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride != span:
                return False
            span *= length
        return True

    @property
    def is_contiguous(self) -> bool:
        return self.has_strides(Buffer.contiguous(self.shape, self.dtype).strides)

    @property
    def innermost_axis(self) -> int:
        """The one whose elements lie closest together, counted from the end."""
        return min(range(-self.rank, 0), key=lambda axis: (self.shape[axis] == 1, self.strides[axis]))

    def has_strides(self, strides: Iterable[Dim]) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, strides, strict=True))

    def expanded(self, shape: tuple[int, ...]) -> "View":
        """Broadcast to `shape`. Every axis that is repeated, or has length 1, gets the stride 0."""
        own = (stride if length > 1 else 0 for length, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - self.rank) + tuple(own))

    def narrowed(self, axis: int, start: int, length: int) -> "View":
        shape = list(self.shape)
        shape[axis] = length
        return replace(self, shape=tuple(shape), offset=self.offset + start * self.strides[axis])

    def spread(self, parts: int) -> "View":
        """Of a setup tensor: what all the micro-batches see, under a new first axis."""
        return replace(self, shape=(parts, *self.shape), strides=(self.step, *self.strides), step=0)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def buffers_of(value: Any) -> list[Buffer]:
    """The buffers that nested views and symbolic numbers depend on, each once."""
    found: list[Buffer] = []
    for leaf in leaves_of([value]):
        if isinstance(leaf, Symbolic):
            found += leaf.scalars
        else:
            found.append(leaf.buffer)
            if not leaf.is_static:
                found += buffers_of([leaf.shape, leaf.strides, leaf.offset])
    return list(dict.fromkeys(found))


def leaves_of(values: Iterable[Any]) -> list[Any]:
    """The views and symbolic numbers in nested lists."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += leaves_of(value)
        elif isinstance(value, View | Symbolic):
            found.append(value)
    return found
