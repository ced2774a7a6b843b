"""The IR's tensors: buffers of memory, and strided views of them.

A reshape, slice or transpose is not an op. It only creates another view of the same buffer.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch


@dataclass(frozen=True)
class Symbolic:
    """A data-dependent number, written as a Python expression in which `{i}` stands for `scalars[i]`."""

    template: str
    scalars: tuple["Buffer", ...]


Dim = Any  # an int, or Symbolic where `is_static` is false


@dataclass(eq=False, frozen=True)
class Buffer:
    """A dense block of memory, with the shape and strides of the tensor that was written to it."""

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
    """A strided view of a buffer, as `torch.as_strided` makes. Strides and offset count elements."""

    buffer: Buffer
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    offset: Dim = 0
    step: int = 0  # micro-batch j starts at `offset + j * step`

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
        """The number of elements, counting a data-dependent dimension as 1."""
        return math.prod(dim for dim in self.shape if isinstance(dim, int))

    @property
    def covers_buffer(self) -> bool:
        """Whether the view contains every element of its buffer exactly once."""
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
        return self.has_strides(contiguous_strides(self.shape))

    @property
    def innermost_axis(self) -> int:
        """The axis with the smallest stride, as a negative index. Axes of length 1 come last."""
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

    def spread(self, num_micro_batches: int) -> "View":
        """Return this view of a setup tensor for all micro-batches at once, along a new first axis."""
        return View(self.buffer, (num_micro_batches, *self.shape), (self.step, *self.strides), self.offset)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def buffers_of(value: Any) -> list[Buffer]:
    """Return the distinct buffers that nested views and symbolic numbers depend on."""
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
    """Return the views and symbolic numbers in nested lists."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += leaves_of(value)
        elif isinstance(value, View | Symbolic):
            found.append(value)
    return found
