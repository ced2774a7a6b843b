"""Carries a mask from a view back to the memory that it shows."""

import math

from csrun.compiler.ir.buffers import contiguous_strides
from csrun.compiler.liveness.digits import by_axis
from csrun.compiler.liveness.masks import Mask, remembered


@remembered
def in_memory(mask: Mask, strides: tuple[int, ...], offset: int, size: int, row: int = 1) -> Mask:
    """A mask of `size` elements that is true at least wherever the view shows a true element of `mask`.

    Gaps inside runs of `row` elements are filled in, since kernels skip whole rows only. For a view that
    shows each element once, the result is exact.
    """
    everything = mask.ops.full((size,), True)
    if mask.values is False:
        return ~everything
    mask = mask.any(*(axis for axis, stride in enumerate(strides) if stride == 0))
    # Each axis is taken apart into the mask's digits, and these are put in the order of memory.
    pieces = []
    own = by_axis(mask.digits, mask.shape)
    assert own is not None  # `any` has seen to that
    for digits, stride in zip(own, strides, strict=True):
        spans = contiguous_strides([digit.length for digit in digits])
        pieces += [(stride * span, *digit) for span, digit in zip(spans, digits, strict=True)]
    pieces.sort(reverse=True)
    if not pieces or pieces[-1][0] > 1:
        pieces.append((1, 1, 0))
    taken: list[tuple[int, int]] = []  # the digits of what the view shows
    before, shape, outer = [], [], size
    for stride, length, mask_stride in pieces:
        whole, start = outer // stride, offset % outer // stride
        if outer % stride or start + length > whole:
            return everything
        if not mask_stride and outer <= row:
            length, start = whole, 0
        shared = 1 if mask_stride else math.gcd(length, whole, start)
        taken += [(length // shared, mask_stride), (shared, 0)]
        before += [start // shared, 0]
        shape += [whole // shared, shared]
        outer = stride
    shown = mask.with_digits(taken)
    return (shown if shown.shape == tuple(shape) else shown.padded(before, tuple(shape))).reshape(size)
