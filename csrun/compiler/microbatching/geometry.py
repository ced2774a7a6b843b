"""Where a micro-batch's rows lie in a buffer and in any view of it.

A split buffer is dealt out in chunks: element `e` belongs to micro-batch `(e // chunk) % parts`.

    batch first, 2 parts     0 0 0 0 1 1 1 1      chunk 4
    time first,  2 parts     0 0 1 1 0 0 1 1      chunk 2

So one piece of arithmetic follows the batch through every reshape, transpose, slice and expand.
"""

from typing import NamedTuple

from csrun.compiler.ir.buffers import Buffer, View


class Cut(NamedTuple):
    """Index `i` of `axis` belongs to micro-batch `(i // run) % parts`."""

    axis: int
    run: int


def find_cut(view: View, chunk: int, parts: int) -> Cut | None:
    """The one axis whose index decides the micro-batch, if the view has one and shows all of it."""
    if not view.is_static or chunk == 0:
        return None
    period = chunk * parts
    # Axes that move by whole periods never change the micro-batch.
    inner = [axis for axis in range(view.rank) if view.shape[axis] > 1 and view.strides[axis] % period]
    if not inner:
        return None
    axis = max(inner, key=view.strides.__getitem__)
    stride = view.strides[axis]
    reach = view.offset % period + sum((view.shape[a] - 1) * view.strides[a] for a in inner if a != axis)
    if chunk % stride or (stride * view.shape[axis]) % period or reach >= stride:
        return None
    return Cut(axis, chunk // stride)


def part_of_buffer(buffer: Buffer, cut: Cut, parts: int) -> Buffer:
    """The buffer that holds one micro-batch's chunks, one after another."""
    part = part_of_view(buffer.whole, cut, parts, buffer)
    return Buffer(part.shape, part.strides, buffer.dtype)


def part_of_view(view: View, cut: Cut, parts: int, part: Buffer) -> View:
    chunk = cut.run * view.strides[cut.axis]
    periods, within = divmod(view.offset, chunk * parts)
    strides = tuple(stride if stride % (chunk * parts) else stride // parts for stride in view.strides)
    return View(part, divided(view.shape, cut.axis, parts), strides, periods * chunk + within)


def divided(shape: tuple[int, ...], axis: int, parts: int) -> tuple[int, ...]:
    return (*shape[:axis], shape[axis] // parts, *shape[axis + 1 :])


def by_part(view: View, cut: Cut, parts: int) -> View:
    """The same elements under a new first axis, the micro-batch. The cut axis becomes (runs, run)."""
    axis, run = cut
    stride, runs = view.strides[axis], view.shape[axis] // (run * parts)
    return View(
        view.buffer,
        (parts, *view.shape[:axis], runs, run, *view.shape[axis + 1 :]),
        (run * stride, *view.strides[:axis], parts * run * stride, stride, *view.strides[axis + 1 :]),
        view.offset,
    )
