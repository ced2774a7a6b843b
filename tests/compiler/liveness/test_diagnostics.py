"""What a user is told of skipping, and that it can be turned off."""

import logging

import pytest
import torch

from tests.compiler.liveness import blocks
from tests.parity import sgd, start_pipeline


def train(model, batches, folder, **settings):
    with start_pipeline(model, batches, folder, optimizer=sgd(model.parameters()), **settings) as pipeline:
        list(pipeline.run(range(len(batches))))
        return pipeline.measurements().details, next(folder.glob("cs_*/compile_report.txt")).read_text()


def test_the_share_is_that_of_the_dead_tokens(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    batches = [blocks.padded_batch(seed) for seed in range(3)]
    details, report = train(blocks.model_of(["linear"], "labels"), batches, tmp_path, micro_batch_size=2)
    dead = [(batch["labels"] < 0).float().mean().item() for batch in batches]
    assert details["skipped_token_share"] == pytest.approx(sum(dead) / 3)
    assert details["skip_obstacle"] is None
    assert f"{dead[0]:.0%} of the first batches' arithmetic" in report
    assert f"saves {dead[0]:.0%} of the arithmetic" in caplog.text


@pytest.mark.parametrize(
    ("block", "loss", "named"),
    [
        ("boolean mask", "mean", "`sum`"),
        ("no mask", "first token", "`attention`"),
        ("mask of -10000", "first token", "the attention mask"),
        ("filled with -1e9", "first token", "`bmm`"),
    ],
)
def test_the_line_that_needs_every_token_is_named(tmp_path, caplog, block, loss, named):
    caplog.set_level(logging.INFO)
    model = blocks.model_of(["boolean mask", block], loss)
    details, report = train(model, [blocks.padded_batch(0)], tmp_path)
    obstacle = details["skip_obstacle"]
    assert obstacle.startswith(named) and f"{blocks.__file__}:" in obstacle
    assert obstacle in report and obstacle in caplog.text


def test_turned_off_it_computes_even_a_nan_in_the_padding(tmp_path):
    batch = blocks.padded_batch(0)
    batch["features"][batch["mask"] == 0], batch["labels"][batch["mask"] == 0] = torch.nan, -100
    for skips in (True, False):
        model = blocks.model_of(["boolean mask"], "labels")
        details, _ = train(model, [batch], tmp_path / str(skips), skip_dead_tokens=skips)
        assert (details["skipped_token_share"] > 0) == skips
        assert model.first.weight.isfinite().all() == skips


@pytest.mark.parametrize("codegen", [False, True])
def test_evaluation_skips_too(tmp_path, codegen):
    model = blocks.model_of(["boolean mask", "rms norm", "added mask"], "labels")
    batches = [blocks.padded_batch(seed) for seed in range(2)]
    with start_pipeline(model, batches, tmp_path, num_stages=2, codegen=codegen) as pipeline:
        losses = [result.loss for result in pipeline.run(range(2))]
        assert pipeline.measurements().details["skipped_token_share"] > 0.2
    assert losses == pytest.approx([model(batch).item() for batch in batches], rel=1e-5)
