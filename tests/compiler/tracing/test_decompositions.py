"""Each decomposition against the operator that it replaces."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from csrun.compiler.tracing.decompositions import DECOMPOSITIONS
from tests.compiler.microbatching.samples import recorded


def call(function, target, given):
    """Pass the arguments as the dispatcher does: by position wherever they may be."""
    given = tree_map_only(torch.Tensor, torch.clone, given)
    by_name = {
        a.name: given.pop(a.name) for a in target._schema.arguments if a.kwarg_only and a.name in given
    }
    return function(*given.values(), **by_name)


@pytest.mark.parametrize("target", DECOMPOSITIONS, ids=str)
def test_a_decomposition_gives_the_operators_result(target):
    tried = 0
    for given in [given for called, given in recorded() if called is target][:100]:
        actual, expected = call(DECOMPOSITIONS[target], target, given), call(target, target, given)
        if actual is NotImplemented:
            continue
        tried += 1
        for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            if "empty" in str(target):
                theirs.zero_()
            torch.testing.assert_close(ours, theirs, equal_nan=True)
            assert not torch.is_tensor(theirs) or ours.is_contiguous() or not theirs.is_contiguous()
    assert tried, f"samples.py has no call of {target} that is decomposed"


def test_a_mean_of_integers_is_left_to_fail_as_in_torch():
    assert DECOMPOSITIONS[torch.ops.aten.mean.default](torch.arange(4)) is NotImplemented
