"""Each rule by experiment: which tokens autograd finds to matter, and training with NaN in all the others."""

import pytest
import torch

from csrun.compiler.passes.lowering import lower
from csrun.compiler.planning.live_tokens import batch_tensors, typical_masks
from csrun.compiler.request import CompileRequest, PipelineSettings
from csrun.compiler.tracing.trace import trace
from csrun.data.batch_layout import take_apart
from csrun.model_api.model_state import named_state
from tests.compiler.liveness import blocks
from tests.parity import assert_parity, sgd

CASES = [(block, "labels") for block in blocks.BLOCKS] + [("linear", loss) for loss in blocks.LOSSES]


def computed_tokens(model, batch, folder):
    """Those for which the first layer runs."""
    layout, tensors = take_apart(batch)
    traced = trace(model, layout, CompileRequest(PipelineSettings(folder), sgd(model.parameters())))
    graph = lower(traced.graph, blocks.SIZE, 1)
    masks = typical_masks(graph, 1, *batch_tensors(graph, [tensors], traced.constants, named_state(model)))
    rows = next(op for op in graph.ops if op.name == "addmm").masks.get("rows")
    return masks[rows].view_as(batch["mask"]) if rows else torch.ones_like(batch["mask"]).bool()


def tokens_that_matter(model, batch):
    features = batch["features"].clone().requires_grad_()
    return torch.autograd.grad(model(batch | {"features": features}), features)[0].any(-1)


@pytest.mark.parametrize(("block", "loss"), CASES)
def test_a_rule(tmp_path, block, loss):
    model, batches = blocks.model_of([block], loss), [blocks.padded_batch(seed) for seed in range(2)]
    computed, matter = computed_tokens(model, batches[0], tmp_path), tokens_that_matter(model, batches[0])
    assert computed[matter].all()
    if block in blocks.EXACT and loss in blocks.EXACT_LOSSES:
        assert torch.equal(computed, matter)
        assert not computed.all()
    assert_parity(model, batches, tmp_path, steps=2, num_stages=1, micro_batch_size=2)
