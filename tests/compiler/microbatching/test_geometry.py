"""The arithmetic of batch axes against brute force, on tensors that hold their own element numbers."""

import random

import torch

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.microbatching.geometry import (
    BatchAxis,
    by_micro_batch,
    find_batch_axis,
    part_of_buffer,
    part_of_view,
)
from csrun.runtime.ops import basic


def random_view(rng, x):
    for _ in range(rng.randrange(5)):
        axis = rng.randrange(x.dim())
        length = x.shape[axis]
        match rng.randrange(7):
            case 0:
                x = x.transpose(axis, -1)
            case 1:
                start = rng.randrange(length)
                x = torch.ops.aten.slice(x, axis, start, rng.randint(start + 1, length), rng.randint(1, 3))
            case 2:
                x = x.unflatten(axis, (rng.choice([n for n in range(1, 7) if length % n == 0]), -1))
            case 3:
                x = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
            case 4:
                x = x.expand(rng.randint(1, 4), *x.shape)
            case 5:
                x = x.unfold(axis, rng.randint(1, min(length, 4)), rng.randint(1, 4))
            case 6 if x.dim() > 1:
                x = x.diagonal()
    return x


def cases(count):
    """A buffer of element numbers, its batch axis, its chunk, the number of parts, and a view of it."""
    rng = random.Random(0)
    for _ in range(count):
        parts, run = rng.randint(2, 4), rng.randint(1, 3)
        shape = [rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(1, 4))]
        axis = rng.randrange(len(shape))
        shape[axis] = parts * run * rng.randint(1, 3)
        numbers = torch.empty_permuted(shape, rng.sample(range(len(shape)), len(shape)), dtype=torch.int64)
        basic.storage(numbers).copy_(torch.arange(numbers.numel()))
        buffer = Buffer(tuple(shape), numbers.stride(), numbers.dtype)
        shown = random_view(rng, numbers)
        view = View(buffer, tuple(shown.shape), shown.stride(), shown.storage_offset())
        yield numbers, BatchAxis(axis, run), run * numbers.stride(axis), parts, view


def look(tensor, view):
    return tensor.as_strided(view.shape, view.strides, view.offset)


def test_a_batch_axis_gives_each_micro_batch_exactly_its_own_elements():
    found = 0
    for numbers, buffer_batch, chunk, parts, view in cases(3000):
        assert find_batch_axis(view.buffer.whole, chunk, parts) == buffer_batch
        if not (batch := find_batch_axis(view, chunk, parts)):
            continue
        found += 1
        flat, part = basic.storage(numbers), part_of_buffer(view.buffer, buffer_batch, parts)
        assert part.whole.covers_buffer
        for index in range(parts):
            own = torch.arange(view.shape[batch.axis]) // batch.run % parts == index
            expected = look(numbers, view).index_select(batch.axis, own.nonzero()[:, 0])
            held = flat[flat // chunk % parts == index]
            assert torch.equal(look(held, part_of_view(view, batch, parts, part)), expected), view
            spread = look(numbers, by_micro_batch(view, batch, parts))[index]
            assert torch.equal(spread.flatten(batch.axis, batch.axis + 1), expected), view
    assert 1500 < found < 2800


def test_collecting_the_parts_restores_the_buffer():
    for numbers, batch, chunk, parts, view in cases(300):
        flat, whole = basic.storage(numbers), torch.full_like(numbers, -1)
        part = part_of_buffer(view.buffer, batch, parts)
        for index in range(parts):
            basic.collect(whole, index, look(flat[flat // chunk % parts == index], part.whole), chunk)
        assert torch.equal(whole, numbers)
