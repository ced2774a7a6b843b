"""Where a micro-batch's rows lie in a buffer and in any view of it.

A split buffer is dealt out in chunks: element `e` belongs to micro-batch `(e // chunk) % num_micro_batches`.

    batch first, 2 micro-batches     0 0 0 0 1 1 1 1      chunk 4
    time first,  2 micro-batches     0 0 1 1 0 0 1 1      chunk 2

So one piece of arithmetic follows the batch through every reshape, transpose, slice and expand.
"""

from typing import NamedTuple

from csrun.compiler.ir.buffers import Buffer, View


class BatchAxis(NamedTuple):
    """The axis along which a view is split. Index `i` is in micro-batch `(i // run) % num_micro_batches`."""

    axis: int
    run: int


def find_batch_axis(view: View, chunk: int, num_micro_batches: int) -> BatchAxis | None:
    """Return the view's batch axis, or None unless one axis selects the micro-batch and covers them all."""
    if not view.is_static or chunk == 0:
        return None
    period = chunk * num_micro_batches
    # Axes that move by whole periods never change the micro-batch.
    inner = [axis for axis in range(view.rank) if view.shape[axis] > 1 and view.strides[axis] % period]
    if not inner:
        return None
    axis = max(inner, key=view.strides.__getitem__)
    stride = view.strides[axis]
    reach = view.offset % period + sum((view.shape[a] - 1) * view.strides[a] for a in inner if a != axis)
    if chunk % stride or (stride * view.shape[axis]) % period or reach >= stride:
        return None
    return BatchAxis(axis, chunk // stride)


def part_of_buffer(buffer: Buffer, batch: BatchAxis, num_micro_batches: int) -> Buffer:
    """Return a new buffer that holds one micro-batch's chunks, one after another."""
    part = part_of_view(buffer.whole, batch, num_micro_batches, buffer)
    return Buffer(part.shape, part.strides, buffer.dtype)


def part_of_view(view: View, batch: BatchAxis, num_micro_batches: int, part: Buffer) -> View:
    """Return one micro-batch's share of `view`, as a view of that micro-batch's buffer `part`."""
    chunk = batch.run * view.strides[batch.axis]
    period = chunk * num_micro_batches
    periods, within = divmod(view.offset, period)
    strides = tuple(stride if stride % period else stride // num_micro_batches for stride in view.strides)
    return View(part, divided(view.shape, batch.axis, num_micro_batches), strides, periods * chunk + within)


def divided(shape: tuple[int, ...], axis: int, divisor: int) -> tuple[int, ...]:
    return (*shape[:axis], shape[axis] // divisor, *shape[axis + 1 :])


def by_micro_batch(view: View, batch: BatchAxis, num_micro_batches: int) -> View:
    """Return the same elements with the micro-batch as a new first axis. `batch` becomes (runs, run)."""
    axis, run = batch
    stride, period = view.strides[axis], run * num_micro_batches
    shape = (num_micro_batches, *view.shape[:axis], view.shape[axis] // period, run, *view.shape[axis + 1 :])
    strides = (run * stride, *view.strides[:axis], period * stride, *view.strides[axis:])
    return View(view.buffer, shape, strides, view.offset)
