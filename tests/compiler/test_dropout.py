"""Dropout from keys: its statistics, its gradients, and one mask however the batch is run."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from csrun.compiler.planning import planner
from csrun.model_api.host_calls import call_on_host
from csrun.runtime.ops import dropout
from tests.compiler.liveness import blocks
from tests.models import Custom
from tests.parity import assert_close, sgd, start_pipeline


@pytest.fixture(autouse=True)
def all_generated(monkeypatch):
    monkeypatch.setattr(planner, "time_units", lambda *_: {})


def train(model, batches, folder, steps=3, **settings):
    with start_pipeline(model, batches, folder, optimizer=sgd(model.parameters()), **settings) as pipeline:
        return [result.loss for result in pipeline.run(range(steps))], list(model.parameters())


@pytest.mark.parametrize("codegen", [False, True])
def test_masks_have_the_rate_and_are_independent(tmp_path, codegen):
    seen = []

    def loss(m, ones):
        first, second = (F.dropout(ones * m.one, 0.25) / m.one for _ in range(2))
        call_on_host(seen.extend, [first, second])
        return (first + second).mean()

    train(
        Custom(loss, one=nn.Parameter(torch.ones(()))),
        [torch.ones(4, 128, 256)],
        tmp_path,
        2,
        codegen=codegen,
    )
    noise = torch.stack(seen).flatten(1, 2)  # by call and step, row and column
    torch.testing.assert_close(noise[noise != 0], torch.tensor(4 / 3).expand(noise.count_nonzero()))
    centred = (noise - 1) * 3**0.5  # its variance is 1
    products = [centred, *(centred * centred.roll(1, axis) for axis in range(3))]
    products.append(products[2] * products[2].roll(1, 2))  # the corners of a square share their keys
    assert all(abs(product.mean()) < 4 / noise.numel() ** 0.5 for product in products)
    assert centred.mean(1).std() == pytest.approx(512**-0.5, rel=0.1)
    assert centred.mean(2).std() == pytest.approx(256**-0.5, rel=0.1)


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_is_plain_attention_with_that_mask(is_causal):
    torch.manual_seed(0)
    query, key, value, grad = (torch.randn(2, 3, 7, 4, requires_grad=True) for _ in range(4))
    bias = None if is_causal else torch.randn(2, 1, 7, 7).masked_fill(torch.rand(7, 7) < 0.3, -torch.inf)
    keys = [torch.randint(2**31, shape, dtype=torch.int32) for shape in ([2, 3, 7, 1], [7])]
    weights = F.scaled_dot_product_attention(query, key, torch.eye(7), bias, is_causal=is_causal, scale=0.3)
    expected = weights * dropout.kept(*keys, 0.6) / 0.6 @ value
    settings = (is_causal, bias, 0.3, *keys, 0.6)
    with torch.no_grad():
        results = dropout.dropout_attention(query, key, value, *settings)
        gradients = dropout.dropout_attention_backward(grad, query, key, value, *results, *settings)
    torch.testing.assert_close(results[0], expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, (query, key, value), grad))


def model_with_dropout(wrap=lambda block, *args: block(*args)):
    attentions = [
        blocks.fused(lambda m, b: blocks.seen(b), dropout_p=0.2),
        blocks.fused(lambda m, b: blocks.bias(b, blocks.LOWEST, causal=True), dropout_p=0.3),
        blocks.fused(lambda m, b: None, dropout_p=0.1, is_causal=True),
        blocks.fused(lambda m, b: m.relative + blocks.bias(b, blocks.LOWEST), dropout_p=0.2),
    ]

    def loss(m, batch):
        x = m.first(batch["features"])
        for attend, own in zip(attentions, m.blocks, strict=True):
            x = wrap(lambda x, attend=attend, own=own: F.dropout(attend(own, x, batch), 0.1), x)
        return blocks.token_losses(m.head, x, batch)

    model = blocks.model_of(attentions, "labels")
    model.loss = loss
    return model


WAYS = {
    "skipping": {},
    "skipping in generated code": {"codegen": True, "micro_batch_size": 2},
    "generated code": {"codegen": True, "skip_dead_tokens": False},
    "stages and micro-batches": {"num_stages": 3, "micro_batch_size": 1},
    "systems": {"num_systems": 2},
}


@pytest.mark.parametrize("way", WAYS)
def test_one_result_however_the_batch_is_run(tmp_path, way):
    batches = [blocks.padded_batch(seed) for seed in range(2)]
    plain = {"skip_dead_tokens": False, "num_stages": 1, "micro_batch_size": blocks.SIZE}
    losses, weights = train(model_with_dropout(), batches, tmp_path / "plain", **plain)
    other_losses, other_weights = train(model_with_dropout(), batches, tmp_path / "other", **WAYS[way])
    assert other_losses == pytest.approx(losses, rel=1e-5)
    for one, other in zip(weights, other_weights, strict=True):
        assert_close(other, one, "a weight")
    program = next(tmp_path.glob("plain/cs_*/programs/*/stage_0.py")).read_text()
    assert program.count("= dropout_attention(") == 3 and "bernoulli" not in program


def test_a_checkpointed_block_repeats_its_masks(tmp_path):
    batches = [blocks.padded_batch(0)]
    losses, _ = train(model_with_dropout(), batches, tmp_path / "kept")
    again = model_with_dropout(lambda block, x: checkpoint(block, x, use_reentrant=False))
    assert train(again, batches, tmp_path / "again")[0] == pytest.approx(losses, rel=1e-5)
