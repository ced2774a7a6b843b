"""Every way in which a rule says that an op splits is tried on the real operator."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Op, Origin
from csrun.compiler.microbatching.geometry import BatchAxis
from csrun.compiler.microbatching.op_split import find_splits
from csrun.compiler.microbatching.rules import RULES, _pointwise, splittable_axes
from tests.compiler.microbatching.samples import by_schema, recorded

PARTS = 2


def samples(name):
    calls = [call for call in recorded() if call[0]._schema.name in (name, f"aten::{name}")]
    torch.manual_seed(0)
    return [*by_schema(name), *calls[:20]] if RULES[name] is _pointwise else calls


def describe(target, args, results):
    """The call as the compiler would see it, and those of its buffers that count 0, 1, 2 and so on."""
    aranges = set()

    def view(x):
        buffer = Buffer.contiguous(x.shape, x.dtype)
        if x.dtype == torch.int64 and x.flatten().tolist() == list(range(x.numel())):
            aranges.add(buffer)
        return buffer.whole

    named = {a.name: args.get(a.name, a.default_value) for a in target._schema.arguments}
    buffers = tuple(None if x is None else Buffer.contiguous(x.shape, x.dtype) for x in results)
    return Op(target, tree_map_only(torch.Tensor, view, named), buffers, Origin("", 0, "")), named, aranges


def part(x, batch, index):
    own = torch.arange(x.shape[batch.axis]) // batch.run % PARTS == index
    return x.index_select(batch.axis, own.nonzero()[:, 0])


def run_part(target, named, split, index):
    positions = itertools.count()

    def take(x):
        batch = split.operands[position := next(positions)]
        if position == split.arange_operand:
            return x.narrow(batch.axis, 0, x.shape[batch.axis] // PARTS)
        return part(x, batch, index) if batch else x

    return tree_leaves(target(**tree_map_only(torch.Tensor, take, named) | split.changed_args))


def check(target, named, results, split):
    pieces = zip(*(run_part(target, named, split, index) for index in range(PARTS)), strict=True)
    is_arbitrary = torch.Tag.nondeterministic_seeded in target.tags and "attention" not in str(target)
    for whole, batch, actual in zip(results, split.results, pieces, strict=True):
        if whole is None:
            continue
        expected = [part(whole, batch, index) for index in range(PARTS)] if batch else [whole]
        actual = list(actual) if batch else [sum(actual)]
        if is_arbitrary or target is torch.ops.aten.empty_like.default:
            assert [x.shape for x in actual] == [x.shape for x in expected]
        else:
            torch.testing.assert_close(
                actual, expected, equal_nan=True, msg=lambda text: f"{target}, {split}: {text}"
            )


# Attention with dropout is no operator of torch's. test_dropout.py splits it.
@pytest.mark.parametrize("name", [name for name in RULES if not name.startswith("dropout_attention")])
def test_parts_give_the_whole_result(name):
    tried = 0
    for target, args in samples(name):
        results = tree_leaves(target(**args))
        op, named, aranges = describe(target, args, results)
        first_axes = {
            next(((i, a) for i, a in enumerate(o.operands) if a is not None), None)
            for o in splittable_axes(op)
        }
        for operand, axis in filter(None, first_axes):
            if op.operands[operand].size == 0:
                continue
            length = op.operands[operand].shape[axis]
            for run in {1, length // PARTS} if length % PARTS == 0 else ():  # interleaved rows, and halves
                for split in find_splits(op, operand, BatchAxis(axis, run), PARTS, aranges):
                    check(target, named, results, split)
                    tried += 1
    assert tried, f"samples.py has no call of {name} that splits"
