"""Boolean tensors whose values are not known until the batch is.

Masks combine like tensors. Each operation that needs values adds an op to the batch's setup, once however
often it is asked for, and over only those axes along which its operands vary.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch

from csrun.compiler.ir.buffers import Buffer, View, contiguous_strides
from csrun.compiler.ir.graph import Op, Origin, Phase
from csrun.compiler.liveness.digits import (
    Digits,
    by_axis,
    common_shape,
    composed,
    merged,
)
from csrun.runtime.ops import masked

aten = torch.ops.aten
AND, OR = aten.logical_and.default, aten.logical_or.default
MAX_PROOF_DEPTH = 5  # an implication that is missed costs one more small op
Function = TypeVar("Function", bound=Callable[..., Any])


class MaskOps:
    """The ops that the masks of one graph add to its setup."""

    def __init__(self, origin: Origin) -> None:
        self.ops: list[Op] = []
        self.operands: dict[Buffer, tuple[Any, Mask, Mask]] = {}  # of each AND and OR
        self.implications: dict[tuple[Mask, Mask], bool] = {}
        self.answers: dict[tuple, Any] = {}
        self._origin = origin
        self._results: dict[tuple, Buffer] = {}
        self._ages: dict[Buffer, int] = {}

    def call(self, target: Any, shape: Sequence[int], /, **args: Any) -> Buffer:
        if (key := (target, tuple(shape), *args.values())) not in self._results:
            self._results[key] = result = Buffer.contiguous(shape, torch.bool)
            self.ops.append(Op(target, args, (result,), self._origin, Phase.SETUP))
        return self._results[key]

    def age(self, buffer: Buffer) -> int:
        """An order of buffers that is the same in every compile."""
        return self._ages.setdefault(buffer, len(self._ages))

    def full(self, shape: Sequence[int], value: bool) -> "Mask":
        return Mask(self, tuple(shape), value, merged([(math.prod(shape), 0)]))

    def of(self, view: View) -> "Mask":
        """A boolean tensor of the setup."""
        digits = merged(zip(view.shape, view.strides, strict=True))
        return Mask(self, view.shape, view.buffer, digits, view.offset)

    def compare(self, target: Any, view: View, other: float) -> "Mask":
        """A comparison of a tensor of the setup with a number."""
        digits = merged(zip(view.shape, view.strides, strict=True))
        source = _view(view.buffer, merged(digit for digit in digits if digit.stride), view.offset)
        result = self.call(target, source.shape, self=source, other=other)
        return Mask(self, view.shape, result, _packed(digits))


def remembered(function: Function) -> Function:
    """Equal layers ask the same of equal masks, and each new sequence length repeats the analysis."""

    @wraps(function)
    def look_up(mask: "Mask", *args: Any) -> Any:
        if (result := mask.ops.answers.get(key := (function, mask, args))) is None:
            result = mask.ops.answers[key] = function(mask, *args)
        return result

    return cast(Function, look_up)


class Mask(NamedTuple):
    ops: MaskOps
    shape: tuple[int, ...]
    values: Buffer | bool  # a bool if every element has that value in every batch
    digits: Digits
    offset: int = 0

    @property
    def is_full(self) -> bool:
        return self.values is True

    @property
    def distinct(self) -> int:
        """How many elements can differ from one another."""
        return math.prod(digit.length for digit in self.digits if digit.stride)

    def varies(self, axis: int) -> bool:
        axes = by_axis(self.digits, self.shape)
        return axes is None or any(digit.stride for digit in axes[axis])

    def reshape(self, *shape: int) -> "Mask":
        return Mask(self.ops, shape, self.values, self.digits, self.offset)

    def with_digits(self, digits: Sequence[tuple[int, int]]) -> "Mask":
        """Another view of the same values, with an axis for each digit."""
        return Mask(self.ops, tuple(length for length, _ in digits), self.values, merged(digits), self.offset)

    @remembered
    def as_strided(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> "Mask":
        if isinstance(self.values, bool):
            return self.ops.full(shape, self.values)
        if layout := composed(self.digits, shape, strides, offset):
            return Mask(self.ops, shape, self.values, layout[0], self.offset + layout[1])
        return self._copied().as_strided(shape, strides, offset)

    @remembered
    def expand(self, shape: tuple[int, ...]) -> "Mask":
        if shape == self.shape:
            return self
        strides = (s if n > 1 else 0 for n, s in zip(self.shape, contiguous_strides(self.shape), strict=True))
        return self.as_strided(shape, tuple(strides))

    def permute(self, order: Sequence[int]) -> "Mask":
        strides = contiguous_strides(self.shape)
        return self.as_strided(tuple(self.shape[a] for a in order), tuple(strides[a] for a in order))

    @property
    def transposed(self) -> "Mask":
        return self.permute([*range(len(self.shape) - 2), -1, -2])

    def __and__(self, other: "Mask") -> "Mask":
        return self._combine(AND, other)

    def __or__(self, other: "Mask") -> "Mask":
        return self._combine(OR, other)

    def __invert__(self) -> "Mask":
        if isinstance(self.values, bool):
            return self._replace(values=not self.values)
        source = self._view(merged(digit for digit in self.digits if digit.stride))
        result = self.ops.call(aten.logical_not.default, source.shape, self=source)
        return Mask(self.ops, self.shape, result, _packed(self.digits))

    @remembered
    def any(self, *axes: int) -> "Mask":
        """The axes stay, with length 1."""
        reduced = {axis % len(self.shape) for axis in axes}
        shape = tuple(1 if axis in reduced else length for axis, length in enumerate(self.shape))
        if (own := by_axis(self.digits, self.shape)) is None:
            return self._copied().any(*axes)
        kept = merged(digit for axis, digits in enumerate(own) if axis not in reduced for digit in digits)
        gone = merged(digit for axis in sorted(reduced) for digit in own[axis] if digit.stride)
        if not gone:
            return Mask(self.ops, shape, self.values, kept, self.offset)
        varying = merged(digit for digit in kept if digit.stride)
        source = self._view(varying + gone)
        result = self.ops.call(masked.any_of_last, source.shape[: len(varying)], mask=source, axes=len(gone))
        return Mask(self.ops, shape, result, _packed(kept))

    def implies(self, other: "Mask", depth: int = MAX_PROOF_DEPTH) -> bool:
        """Whether `other` is sure to be true wherever this is. Both have one shape."""
        if self == other or self.values is False or other.values is True:
            return True
        if depth and (self, other) not in self.ops.implications:
            self.ops.implications[self, other] = (
                any(part.implies(other, depth - 1) for part in self._operands(AND))
                or any(self.implies(part, depth - 1) for part in other._operands(OR))
                or _all_of([part.implies(other, depth - 1) for part in self._operands(OR)])
                or _all_of([self.implies(part, depth - 1) for part in other._operands(AND)])
            )
        return self.ops.implications.get((self, other), False)

    def padded(self, before: Sequence[int], shape: tuple[int, ...]) -> "Mask":
        """A mask of `shape` that is false but for this one, which starts at the index `before`."""
        own = [digits[0].stride if digits else 0 for digits in self._one_digit_to_an_axis()]
        axes = [axis for axis, stride in enumerate(own) if stride or self.shape[axis] < shape[axis]]
        widths = (n for a in reversed(axes) for n in (before[a], shape[a] - self.shape[a] - before[a]))
        source = self._view([(self.shape[axis], own[axis]) for axis in axes])
        padded_shape = [shape[axis] for axis in axes]
        result = self.ops.call(aten.constant_pad_nd.default, padded_shape, self=source, pad=tuple(widths))
        return Mask(self.ops, shape, result, _packed([(n, axis in axes) for axis, n in enumerate(shape)]))

    @remembered
    def operand(self) -> View:
        """What a kernel reads: for each index of the first axis, the micro-batch, a contiguous tensor."""
        shape, size = self.shape[1:], math.prod(self.shape[1:])
        own = by_axis(self.digits, (self.shape[0], size))
        if own and len(own[0]) <= 1 and own[1] == merged([(size, 1)]):
            step = own[0][0].stride if own[0] else 0
            return replace(self._view(list(zip(shape, contiguous_strides(shape), strict=True))), step=step)
        if self.varies(0):
            return self._copied().operand()
        return self.any(0)._copied().operand()

    @remembered
    def _combine(self, target: Any, other: "Mask") -> "Mask":
        shape = tuple(map(max, self.shape, other.shape))
        first, second = self.expand(shape), other.expand(shape)
        for smaller, larger in ((first, second), (second, first)):
            if smaller.implies(larger):
                return smaller if target is AND else larger
        if (lengths := common_shape(first.digits, second.digits)) is None:
            return first._copied()._combine(target, second)
        # The result is laid out like the larger operand, so it is the same whichever views are combined.
        pair = sorted((first, second), key=lambda mask: (-mask.distinct, self.ops.age(mask._buffer)))
        strides = [[own[0].stride for own in m.reshape(*lengths)._one_digit_to_an_axis()] for m in pair]
        order = [axis for axis in range(len(lengths)) if strides[0][axis] or strides[1][axis]]
        order.sort(key=lambda axis: (-strides[0][axis], -strides[1][axis]))
        size = math.prod(lengths[axis] for axis in order)
        left, right = (
            Mask(self.ops, (size,), mask.values, merged((lengths[a], own[a]) for a in order), mask.offset)
            for mask, own in zip(pair, strides, strict=True)
        )
        compact = common_shape(left.digits, right.digits) or ()
        views = [
            m._view([own[0] for own in m.reshape(*compact)._one_digit_to_an_axis()]) for m in (left, right)
        ]
        result = self.ops.call(target, compact, self=views[0], other=views[1])
        self.ops.operands[result] = (target, left, right)
        steps = dict(zip(order, contiguous_strides([lengths[axis] for axis in order]), strict=True))
        return Mask(self.ops, shape, result, merged((n, steps.get(a, 0)) for a, n in enumerate(lengths)))

    @remembered
    def _operands(self, target: Any) -> list["Mask"]:
        """The two masks that this one is the AND or the OR of, if it is."""
        if isinstance(self.values, bool) or self.values not in self.ops.operands:
            return []
        made_by, *operands = self.ops.operands[self.values]
        view = self._view(self.digits)
        seen = (mask.as_strided(view.shape, view.strides, view.offset) for mask in operands)
        return [mask.reshape(*self.shape) for mask in seen] if made_by is target else []

    def _one_digit_to_an_axis(self) -> tuple[Digits, ...]:
        own = by_axis(self.digits, self.shape)
        assert own is not None and all(len(digits) <= 1 for digits in own)
        return own

    def _copied(self) -> "Mask":
        """With a byte of its own for every element, so that it takes any shape."""
        source = self._view(self.digits)
        result = self.ops.call(aten.clone.default, source.shape, self=source)
        return Mask(self.ops, self.shape, result, merged([(result.size, 1)]))

    @property
    def _buffer(self) -> Buffer:
        if isinstance(self.values, Buffer):
            return self.values
        return self.ops.call(aten.scalar_tensor.default, (), s=self.values, dtype=torch.bool)

    def _view(self, digits: Sequence[tuple[int, int]]) -> View:
        return _view(self._buffer, digits, self.offset)


def _view(buffer: Buffer, digits: Sequence[tuple[int, int]], offset: int) -> View:
    return View(buffer, tuple(length for length, _ in digits), tuple(stride for _, stride in digits), offset)


def _packed(digits: Sequence[tuple[int, int]]) -> Digits:
    """The digits into a contiguous tensor that has only those of `digits` that vary."""
    strides = contiguous_strides([length if stride else 1 for length, stride in digits])
    return merged(
        (length, own if stride else 0) for (length, stride), own in zip(digits, strides, strict=True)
    )


def _all_of(facts: list[bool]) -> bool:
    return bool(facts) and all(facts)
