"""Describes `cat` and `slice_backward` as lists of copies, for the liveness rules and the C++ kernels."""

from typing import NamedTuple

from csrun.compiler.ir.buffers import View
from csrun.compiler.ir.graph import Op


class Piece(NamedTuple):
    place: View  # the part of the result that is written
    source: View | None  # None for zeros


def pieces_of(op: Op) -> list[Piece] | None:
    """Return the pieces that make up the op's result, or None for a slice with a step."""
    whole, axis = op.result.whole, op.args["dim"]
    sized: list[tuple[int, View | None]] = [(view.shape[axis], view) for view in op.operands]
    if op.name == "slice_backward":
        if op.args["step"] != 1:
            return None
        taken = range(whole.shape[axis])[op.args["start"] : op.args["end"]]
        sized = [(taken.start, None), *sized, (whole.shape[axis] - taken.start - len(taken), None)]
    pieces, start = [], 0
    for length, source in sized:
        if length:
            pieces.append(Piece(whole.narrowed(axis, start, length), source))
        start += length
    return pieces
