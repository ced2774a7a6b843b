"""How one op runs on a micro-batch, given where the rows lie in one of its operands."""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Op, overwrite_args
from csrun.compiler.microbatching.geometry import Cut, divided, find_cut, part_of_buffer, part_of_view
from csrun.compiler.microbatching.rules import SUM, Option, options
from csrun.runtime.ops import basic


class Division(NamedTuple):
    operands: list[Cut | None]  # None for one that every micro-batch needs whole
    results: list[Cut | None]  # None for a sum
    args: dict[str, Any]  # those that change
    row_numbers: int | None = None  # the operand that starts from 0 again in every micro-batch


def divisions(op: Op, leader: int, cut: Cut, parts: int, ranges: Container[Buffer]) -> Iterator[Division]:
    """The ways to run the op with `cut` in its operand `leader`. Each of `ranges` holds 0, 1, 2 and so on."""
    if op.target is basic.overwrite:
        yield from _divide_overwrite(op, leader, cut, parts)
    length = op.operands[leader].shape[cut.axis]
    for option in options(op):
        if option.operands[leader] == cut.axis and _fits(op, option, length, cut.run * parts, ranges):
            yield Division(
                [None if axis is None else Cut(axis, cut.run) for axis in option.operands],
                [None if axis == SUM else Cut(axis, cut.run) for axis in option.results],
                _resized(op, option, parts),
                option.row_numbers,
            )


def is_range(op: Op) -> bool:
    return op.name == "arange" and op.args.get("start", 0) == 0 and op.args.get("step", 1) == 1


def _fits(op: Op, option: Option, length: int, period: int, ranges: Container[Buffer]) -> bool:
    """Axes that line up can still differ in length, as when `gather` takes only the first rows."""
    for tensor, axis in zip([*op.operands, *op.results], option.operands + option.results, strict=True):
        if tensor is None or axis is None or axis == SUM:
            continue
        if 0 in tensor.shape or axis >= len(tensor.shape) or tensor.shape[axis] % period:
            return False
        if tensor.shape[axis] != length and not option.lengths_may_differ:
            return False
    if option.row_numbers is None:
        return True
    view = op.operands[option.row_numbers]
    counting = [int(axis == option.operands[option.row_numbers]) for axis in range(view.rank)]
    return view.buffer in ranges and view.offset == 0 and view.has_strides(counting)


def _resized(op: Op, option: Option, parts: int) -> dict[str, Any]:
    if (name := option.size_argument) is None:
        return {}
    size = op.args[name]
    return {name: size // parts if isinstance(size, int) else divided(size, option.results[0], parts)}


def _divide_overwrite(op: Op, leader: int, cut: Cut, parts: int) -> Iterator[Division]:
    target = View(op.result, *(op.args[name] for name in ("shape", "strides", "offset")))
    if not target.is_static:
        return
    chunk = cut.run * (op.result.whole, target)[leader].strides[cut.axis]
    base_cut, value_cut = (find_cut(view, chunk, parts) for view in (op.result.whole, target))
    if base_cut and value_cut:
        part = part_of_view(target, value_cut, parts, part_of_buffer(op.result, base_cut, parts))
        place = {k: v for k, v in overwrite_args(part, part, part).items() if not isinstance(v, View)}
        yield Division([base_cut, value_cut], [base_cut], place)
