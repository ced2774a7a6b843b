"""Where each element of a tensor finds its byte of a mask.

An element's position is written in mixed radix, and each digit moves through the mask by its own stride. A
mask of 8 tokens, over a tensor of 8 rows of 64, is [(8, 1), (64, 0)]. So the 64 columns share one byte, and
that stays so through any reshape or transpose.
"""

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from csrun.compiler.ir.buffers import contiguous_strides


class Digit(NamedTuple):
    length: int
    stride: int


Digits = tuple[Digit, ...]  # the most significant first


def merged(digits: Iterable[tuple[int, int]]) -> Digits:
    """The shortest way to write them, which is the same for equal layouts."""
    result: list[Digit] = []
    for length, stride in digits:
        if length == 1:
            continue
        if result and result[-1].stride == length * stride:
            length *= result.pop().length
        result.append(Digit(length, stride))
    return tuple(result)


@lru_cache(maxsize=4096)
def by_axis(digits: Digits, shape: tuple[int, ...]) -> tuple[Digits, ...] | None:
    """The digits of each axis. None if one would straddle two axes."""
    waiting, axes = list(digits), []
    for left in shape:
        own = []
        while left > 1:
            length, stride = waiting.pop(0)
            if length % left == 0 and length > left:
                waiting.insert(0, Digit(length // left, stride))
                length, stride = left, stride * length // left
            if left % length:
                return None
            own.append(Digit(length, stride))
            left //= length
        axes.append(tuple(own))
    return tuple(axes)


def common_shape(first: Digits, second: Digits) -> tuple[int, ...] | None:
    """A shape in which each axis is one digit of both."""
    spans = {1}
    for digits in (first, second):
        spans |= {math.prod(digit.length for digit in digits[index:]) for index in range(len(digits))}
    ordered = sorted(spans, reverse=True)
    pairs = list(itertools.pairwise(ordered))
    return None if any(outer % inner for outer, inner in pairs) else tuple(a // b for a, b in pairs)


@lru_cache(maxsize=4096)
def composed(
    digits: Digits, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> tuple[Digits, int] | None:
    """The digits and offset of a strided view of the tensor. None if the view carries between digits."""
    spans = contiguous_strides([digit.length for digit in digits])
    reach = [offset // span % digit.length for span, digit in zip(spans, digits, strict=True)]
    start = sum(value * digit.stride for value, digit in zip(reach, digits, strict=True))
    result: list[tuple[int, int]] = []
    for length, stride in zip(shape, strides, strict=True):
        own = []
        while length > 1 and stride:
            place = next(index for index, span in enumerate(spans) if span <= stride)
            step, digit = stride // spans[place], digits[place]
            taken = length if (length - 1) * step < digit.length else digit.length // step
            if stride % spans[place] or taken < 2 or length % taken:
                return None
            reach[place] += (taken - 1) * step
            own.append((taken, step * digit.stride))
            length, stride = length // taken, stride * taken
        result += [(length, 0), *reversed(own)]
    fits = all(value < digit.length for value, digit in zip(reach, digits, strict=True))
    return (merged(result), start) if fits else None
