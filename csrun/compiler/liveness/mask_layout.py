"""The layout of a mask: where each element of a tensor finds its value in the mask's memory.

A layout is a list of (length, stride) pairs, like a tensor's shape and strides, except that one axis of the
tensor may span several of these sub-axes. A mask of 8 tokens, over a tensor of 8 rows of 64, has the layout
[(8, 1), (64, 0)]. So the 64 columns share one byte, and that stays so through any reshape or transpose.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from csrun.compiler.ir.buffers import contiguous_strides


class SubAxis(NamedTuple):
    length: int
    stride: int  # 0 if the mask does not vary along it


MaskLayout = tuple[SubAxis, ...]  # the outermost first


def coalesce(sub_axes: Iterable[tuple[int, int]]) -> MaskLayout:
    """Merge adjacent sub-axes wherever possible, so that equal layouts compare equal."""
    result: list[SubAxis] = []
    for length, stride in sub_axes:
        if length == 1:
            continue
        if result and result[-1].stride == length * stride:
            length *= result.pop().length
        result.append(SubAxis(length, stride))
    return tuple(result)


def varying(layout: Iterable[SubAxis]) -> MaskLayout:
    """Drop the sub-axes along which the mask does not vary."""
    return coalesce(sub for sub in layout if sub.stride)


def packed(layout: Sequence[tuple[int, int]]) -> MaskLayout:
    """Return the layout that the mask has once its `varying` values are copied to contiguous memory."""
    strides = contiguous_strides([length if stride else 1 for length, stride in layout])
    return coalesce((length, new if old else 0) for (length, old), new in zip(layout, strides, strict=True))


@lru_cache(maxsize=4096)
def by_axis(layout: MaskLayout, shape: tuple[int, ...]) -> tuple[MaskLayout, ...] | None:
    """Return the sub-axes of each axis of `shape`, or None if they do not line up with the axes."""
    waiting, axes = list(layout), []
    for remaining in shape:
        own = []
        while remaining > 1:
            length, stride = waiting.pop(0)
            if length % remaining == 0 and length > remaining:  # its inner part belongs to the next axis
                waiting.insert(0, SubAxis(length // remaining, stride))
                length, stride = remaining, stride * length // remaining
            if remaining % length:
                return None
            own.append(SubAxis(length, stride))
            remaining //= length
        axes.append(tuple(own))
    return tuple(axes)


def common_shape(first: MaskLayout, second: MaskLayout) -> tuple[int, ...] | None:
    """Return a shape in which each axis is a single sub-axis of both layouts, if there is one."""
    spans = {1}
    for layout in (first, second):
        spans |= {math.prod(sub.length for sub in layout[index:]) for index in range(len(layout))}
    pairs = list(itertools.pairwise(sorted(spans, reverse=True)))
    if any(outer % inner for outer, inner in pairs):
        return None
    return tuple(outer // inner for outer, inner in pairs)


@lru_cache(maxsize=4096)
def strided_layout(
    layout: MaskLayout, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> tuple[MaskLayout, int] | None:
    """Return the layout and offset of an `as_strided` view, or None if it runs over the end of a sub-axis."""
    spans = contiguous_strides([sub.length for sub in layout])
    last_index = [offset // span % sub.length for span, sub in zip(spans, layout, strict=True)]
    start = sum(index * sub.stride for index, sub in zip(last_index, layout, strict=True))
    result: list[tuple[int, int]] = []
    for length, stride in zip(shape, strides, strict=True):
        own = []
        while length > 1 and stride:
            place = next(index for index, span in enumerate(spans) if span <= stride)
            step, sub = stride // spans[place], layout[place]
            taken = length if (length - 1) * step < sub.length else sub.length // step
            if stride % spans[place] or taken < 2 or length % taken:
                return None
            last_index[place] += (taken - 1) * step
            own.append((taken, step * sub.stride))
            length, stride = length // taken, stride * taken
        result += [(length, 0), *reversed(own)]
    fits = all(index < sub.length for index, sub in zip(last_index, layout, strict=True))
    return (coalesce(result), start) if fits else None
