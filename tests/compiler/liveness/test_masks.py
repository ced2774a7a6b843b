"""Random chains of operations on masks give what they give on boolean tensors."""

import itertools
import math
import random

import pytest
import torch

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Origin
from csrun.compiler.ir.interpreter import run_ops, value_of
from csrun.compiler.liveness.masks import MaskBuilder

SIZE = 72


def random_shape(draw):
    factors = draw.sample([2, 2, 2, 3, 3], 5)
    cuts = [0, *sorted(draw.choices(range(6), k=2)), 5]
    return tuple(math.prod(factors[start:end]) for start, end in itertools.pairwise(cuts))


def random_view(draw):
    """Of SIZE elements: reshaped, permuted, sliced and broadcast."""
    x = torch.empty(random_shape(draw)).permute(draw.sample(range(3), 3))
    for axis, length in enumerate(x.shape):
        if draw.random() < 0.4:
            start = draw.randrange(length)
            x = x[
                (slice(None),) * axis + (slice(start, draw.randint(start + 1, length), draw.randint(1, 2)),)
            ]
    x = x[:, None].expand(-1, draw.randint(1, 2), -1, -1)
    return tuple(x.shape), x.stride(), x.storage_offset()


@pytest.mark.parametrize("seed", range(40))
def test_masks_are_boolean_tensors(seed):
    draw, builder, tensors = random.Random(seed), MaskBuilder(Origin("", 0, "")), {}
    torch.manual_seed(seed)

    def value(mask):
        view = mask.reshape(1, *mask.shape).operand()
        run_ops([op for op in builder.ops if op.result not in tensors], tensors)
        return value_of(tensors, view)

    def source():
        shape = random_shape(draw)
        values = torch.rand([draw.choice([1, length]) for length in shape]) < 0.5
        tensors[buffer := Buffer.contiguous(values.shape, torch.bool)] = values
        return builder.from_view(buffer.whole).expand(shape).reshape(SIZE), values.expand(shape).flatten()

    pool = [source(), source(), source(), (builder.full([SIZE], True), torch.ones(SIZE, dtype=torch.bool))]
    for _ in range(25):
        (one, x), (other, y) = draw.choices(pool, k=2)
        shape, axis = random_shape(draw), draw.randrange(3)
        reduced = one.reshape(*shape).any(axis).expand(shape), x.view(shape).any(axis, True).expand(shape)
        turned = one.reshape(*shape).transposed, x.view(shape).mT
        mask, expected = draw.choice(
            [(one & other, x & y), (one | other, x | y), (~one, ~x), reduced, turned]
        )
        assert torch.equal(value(mask), expected)
        assert not one.implies(other) or y[x].all()
        pool.append((mask.reshape(SIZE), expected.flatten().contiguous()))

        view = random_view(draw)
        seen = one.as_strided(*view)
        assert torch.equal(value(seen), x.contiguous().as_strided(*view))
        shown = torch.arange(SIZE).as_strided(*view)[value(seen)]
        assert value(seen.scatter(*view[1:], SIZE, draw.choice([1, 6])))[shown].all()
