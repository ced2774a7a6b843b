"""Symbolic boolean tensors, whose values are not known until the batch is.

Masks combine like tensors. Each operation that needs values adds an op to the batch's setup. It does so once,
however often it is asked for, and over only those axes along which its operands vary.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch

from csrun.compiler.ir.buffers import Buffer, View, contiguous_strides
from csrun.compiler.ir.graph import Op, Origin, Phase
from csrun.compiler.liveness.mask_layout import (
    MaskLayout,
    by_axis,
    coalesce,
    common_shape,
    packed,
    strided_layout,
    varying,
)
from csrun.runtime.ops import masked

aten = torch.ops.aten
AND, OR = aten.logical_and.default, aten.logical_or.default
MAX_PROOF_DEPTH = 5  # an implication that is missed costs one more small op
Method = TypeVar("Method", bound=Callable[..., Any])


class MaskBuilder:
    """Creates the masks of one graph, and collects in `ops` the setup ops that compute them."""

    def __init__(self, origin: Origin) -> None:
        self.ops: list[Op] = []
        self.combinations: dict[Buffer, tuple[Any, Mask, Mask]] = {}  # AND or OR, and its two operands
        self.implications: dict[tuple[Mask, Mask], bool] = {}
        self.cache: dict[tuple, Any] = {}
        self._origin = origin
        self._results: dict[tuple, Buffer] = {}
        self._numbers: dict[Buffer, int] = {}

    def add_op(self, target: Any, shape: Sequence[int], /, **args: Any) -> Buffer:
        """Add an op with a boolean result of this shape, unless an equal op exists. Return the result."""
        if (key := (target, tuple(shape), *args.values())) not in self._results:
            self._results[key] = result = Buffer.contiguous(shape, torch.bool)
            self.ops.append(Op(target, args, (result,), self._origin, Phase.SETUP))
        return self._results[key]

    def number(self, buffer: Buffer) -> int:
        """Return a sort key for buffers that is the same in every compile."""
        return self._numbers.setdefault(buffer, len(self._numbers))

    def full(self, shape: Sequence[int], value: bool) -> "Mask":
        return Mask(self, tuple(shape), value, coalesce([(math.prod(shape), 0)]))

    def from_view(self, view: View) -> "Mask":
        """Wrap a boolean tensor of the setup."""
        layout = coalesce(zip(view.shape, view.strides, strict=True))
        return Mask(self, view.shape, view.buffer, layout, view.offset)

    def compare(self, target: Any, view: View, other: float) -> "Mask":
        """Compare a tensor of the setup with a number."""
        return self.from_view(view)._pointwise(target, other=other)


def _cached(method: Method) -> Method:
    """Cache a method for one graph. Equal layers make equal calls, and every new shape is analysed again."""

    @wraps(method)
    def look_up(mask: "Mask", *args: Any) -> Any:
        key = (method, mask, args)
        if (result := mask.builder.cache.get(key)) is None:
            result = mask.builder.cache[key] = method(mask, *args)
        return result

    return cast(Method, look_up)


class Mask(NamedTuple):
    """A boolean tensor that each batch's setup will compute. Its methods mirror those of a torch tensor.

    Example:
        counted = builder.compare(aten.ne.Scalar, labels, -100)  # adds an op, and has the shape (8,)
        live = counted.reshape(8, 1).expand((8, 64)).transposed  # adds none
        counted.implies(counted | other)  # True, whatever the batch
    """

    builder: MaskBuilder
    shape: tuple[int, ...]
    values: Buffer | bool  # a bool if every element has that value in every batch
    layout: MaskLayout
    offset: int = 0

    @property
    def is_full(self) -> bool:
        return self.values is True

    @property
    def num_values(self) -> int:
        """How many elements can differ from one another."""
        return math.prod(sub.length for sub in self.layout if sub.stride)

    def varies(self, axis: int) -> bool:
        axes = by_axis(self.layout, self.shape)
        return axes is None or any(sub.stride for sub in axes[axis])

    def reshape(self, *shape: int) -> "Mask":
        return Mask(self.builder, shape, self.values, self.layout, self.offset)

    def flat(self) -> "Mask":
        """Flatten all axes but the first, which is the micro-batch."""
        return self.reshape(self.shape[0], math.prod(self.shape[1:]))

    def if_varying(self, axis: int) -> "Mask":
        """Return this mask if it varies along `axis`, and otherwise an all-true one, which costs nothing."""
        return self if self.varies(axis) else self.builder.full(self.shape, True)

    @_cached
    def as_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> "Mask":
        if isinstance(self.values, bool):
            return self.builder.full(shape, self.values)
        if found := strided_layout(self.layout, shape, strides, offset):
            layout, start = found
            return Mask(self.builder, shape, self.values, layout, self.offset + start)
        return self._contiguous().as_strided(shape, strides, offset)

    @_cached
    def scatter(self, strides: tuple[int, ...], offset: int, size: int, row: int = 1) -> "Mask":
        """Map this mask from a strided view back to its buffer of `size` elements. It may gain true ones.

        Gaps inside runs of `row` elements are filled in, since kernels skip whole rows only. For a view that
        shows each element once, the result is exact.
        """
        if self.values is False:
            return self.builder.full((size,), False)
        mask = self.any(*(axis for axis, stride in enumerate(strides) if stride == 0))
        axes = by_axis(mask.layout, mask.shape)
        assert axes is not None  # always so for a result of `any`
        sub_axes = []  # the stride in the result, the length, and the stride in the mask
        for own, stride in zip(axes, strides, strict=True):
            spans = contiguous_strides([sub.length for sub in own])
            sub_axes += [(stride * span, *sub) for span, sub in zip(spans, own, strict=True)]
        sub_axes.sort(reverse=True)
        if not sub_axes or sub_axes[-1][0] > 1:
            sub_axes.append((1, 1, 0))
        # In this order the view is a slice of a contiguous tensor, so padding it gives the result.
        sliced: list[tuple[int, int]] = []
        before, shape, outer = [], [], size
        for stride, length, mask_stride in sub_axes:
            whole, start = outer // stride, offset % outer // stride
            if outer % stride or start + length > whole:
                return self.builder.full((size,), True)
            if not mask_stride and outer <= row:
                length, start = whole, 0
            shared = 1 if mask_stride else math.gcd(length, whole, start)  # elements that keep one value
            sliced += [(length // shared, mask_stride), (shared, 0)]
            before += [start // shared, 0]
            shape += [whole // shared, shared]
            outer = stride
        mask = mask._replace(shape=tuple(length for length, _ in sliced), layout=coalesce(sliced))
        if mask.shape != tuple(shape):
            mask = mask._padded(before, tuple(shape))
        return mask.reshape(size)

    @_cached
    def expand(self, shape: tuple[int, ...]) -> "Mask":
        if shape == self.shape:
            return self
        strides = (s if n > 1 else 0 for n, s in zip(self.shape, contiguous_strides(self.shape), strict=True))
        return self.as_strided(shape, tuple(strides))

    @property
    def transposed(self) -> "Mask":
        """With the last two axes swapped."""
        *shape, rows, columns = self.shape
        return self.as_strided((*shape, columns, rows), (*contiguous_strides(self.shape)[:-2], 1, columns))

    def __and__(self, other: "Mask") -> "Mask":
        return self._combine(AND, other)

    def __or__(self, other: "Mask") -> "Mask":
        return self._combine(OR, other)

    def __invert__(self) -> "Mask":
        if isinstance(self.values, bool):
            return self._replace(values=not self.values)
        return self._pointwise(aten.logical_not.default)

    @_cached
    def any(self, *axes: int) -> "Mask":
        """Reduce these axes, as with `keepdim=True`."""
        reduced = {axis % len(self.shape) for axis in axes}
        shape = tuple(1 if axis in reduced else length for axis, length in enumerate(self.shape))
        if (own := by_axis(self.layout, self.shape)) is None:
            return self._contiguous().any(*axes)
        kept = coalesce(sub for axis in range(len(shape)) if axis not in reduced for sub in own[axis])
        inner = varying(sub for axis in sorted(reduced) for sub in own[axis])
        if not inner:
            return Mask(self.builder, shape, self.values, kept, self.offset)
        source = self._view(varying(kept) + inner)
        lengths = source.shape[: -len(inner)]
        result = self.builder.add_op(masked.any_of_last, lengths, mask=source, axes=len(inner))
        return Mask(self.builder, shape, result, packed(kept))

    def implies(self, other: "Mask", depth: int = MAX_PROOF_DEPTH) -> bool:
        """Whether `other`, which has the same shape, is sure to be true wherever this is."""
        if self == other or self.values is False or other.values is True:
            return True
        if depth and (self, other) not in self.builder.implications:
            self.builder.implications[self, other] = (
                any(term.implies(other, depth - 1) for term in self._terms(AND))
                or any(self.implies(term, depth - 1) for term in other._terms(OR))
                or [term.implies(other, depth - 1) for term in self._terms(OR)] == [True, True]
                or [self.implies(term, depth - 1) for term in other._terms(AND)] == [True, True]
            )
        return self.builder.implications.get((self, other), False)

    @_cached
    def operand(self) -> View:
        """Return the mask as a kernel's operand: a contiguous slice of axis 0 for each micro-batch."""
        shape, size = self.shape[1:], math.prod(self.shape[1:])
        own = by_axis(self.layout, (self.shape[0], size))
        if own and len(own[0]) <= 1 and own[1] == coalesce([(size, 1)]):
            step = own[0][0].stride if own[0] else 0
            return replace(self._view(list(zip(shape, contiguous_strides(shape), strict=True))), step=step)
        source = self if self.varies(0) else self.any(0)  # one copy can serve all micro-batches
        return source._contiguous().operand()

    def _pointwise(self, target: Any, **args: Any) -> "Mask":
        source = self._view(varying(self.layout))
        result = self.builder.add_op(target, source.shape, self=source, **args)
        return Mask(self.builder, self.shape, result, packed(self.layout))

    def _padded(self, before: Sequence[int], shape: tuple[int, ...]) -> "Mask":
        """Pad with false up to `shape`, so that this mask starts at the index `before`."""
        strides = self._strides(self.shape)
        axes = [axis for axis, stride in enumerate(strides) if stride or self.shape[axis] < shape[axis]]
        pad = tuple(n for a in reversed(axes) for n in (before[a], shape[a] - self.shape[a] - before[a]))
        source = self._view([(self.shape[axis], strides[axis]) for axis in axes])
        lengths = [shape[axis] for axis in axes]
        result = self.builder.add_op(aten.constant_pad_nd.default, lengths, self=source, pad=pad)
        return Mask(self.builder, shape, result, packed([(n, axis in axes) for axis, n in enumerate(shape)]))

    @_cached
    def _combine(self, target: Any, other: "Mask") -> "Mask":
        builder, shape = self.builder, tuple(map(max, self.shape, other.shape))
        first, second = self.expand(shape), other.expand(shape)
        for smaller, larger in ((first, second), (second, first)):
            if smaller.implies(larger):
                return smaller if target is AND else larger
        if (lengths := common_shape(first.layout, second.layout)) is None:
            return first._contiguous()._combine(target, second)
        # The result is laid out like the larger operand, so it is the same whichever views are combined.
        pair = sorted((first, second), key=lambda mask: (-mask.num_values, builder.number(mask._buffer)))
        strides = [mask._strides(lengths) for mask in pair]
        order = [axis for axis in range(len(lengths)) if strides[0][axis] or strides[1][axis]]
        order.sort(key=lambda axis: (-strides[0][axis], -strides[1][axis]))
        size = math.prod(lengths[axis] for axis in order)
        left, right = (
            Mask(builder, (size,), mask.values, coalesce((lengths[a], own[a]) for a in order), mask.offset)
            for mask, own in zip(pair, strides, strict=True)
        )
        compact = common_shape(left.layout, right.layout) or ()
        views = [View(mask._buffer, compact, mask._strides(compact), mask.offset) for mask in (left, right)]
        result = builder.add_op(target, compact, self=views[0], other=views[1])
        builder.combinations[result] = (target, left, right)
        steps = dict(zip(order, contiguous_strides([lengths[axis] for axis in order]), strict=True))
        return Mask(builder, shape, result, coalesce((n, steps.get(a, 0)) for a, n in enumerate(lengths)))

    @_cached
    def _terms(self, target: Any) -> list["Mask"]:
        """Return the two masks that this one is the AND or the OR of, or none if it is not."""
        if isinstance(self.values, bool) or self.values not in self.builder.combinations:
            return []
        made_by, *terms = self.builder.combinations[self.values]
        if made_by is not target:
            return []
        view = self._view(self.layout)
        return [term.as_strided(view.shape, view.strides, view.offset).reshape(*self.shape) for term in terms]

    def _strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return ordinary strides for a shape in which no axis spans several sub-axes."""
        axes = by_axis(self.layout, shape)
        assert axes is not None and all(len(own) <= 1 for own in axes)
        return tuple(own[0].stride if own else 0 for own in axes)

    def _contiguous(self) -> "Mask":
        """Return a copy with a byte for every element, which can take any shape."""
        source = self._view(self.layout)
        result = self.builder.add_op(aten.clone.default, source.shape, self=source)
        return Mask(self.builder, self.shape, result, coalesce([(result.size, 1)]))

    @property
    def _buffer(self) -> Buffer:
        if isinstance(self.values, Buffer):
            return self.values
        return self.builder.add_op(aten.scalar_tensor.default, (), s=self.values, dtype=torch.bool)

    def _view(self, layout: Sequence[tuple[int, int]]) -> View:
        shape, strides = tuple(length for length, _ in layout), tuple(stride for _, stride in layout)
        return View(self._buffer, shape, strides, self.offset)
