"""Weight streaming and data-parallel systems give plain PyTorch's result, alone and together."""

import copy
import logging
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from csrun.model_api.host_calls import call_on_host
from csrun.runtime import weight_store
from csrun.runtime.shared_memory import SharedMemory, is_shared
from csrun.system import host
from tests.models import Custom, TiedLanguageModel, classifier, rows, tokens, with_layers
from tests.parity import assert_parity, assert_same_losses, sgd, start_pipeline
from tests.trainer import toy

PIPELINE, STREAMING = {"strategy": "pipeline", "num_stages": 2}, {"strategy": "weight_streaming"}
both_modes = pytest.mark.parametrize("mode", [PIPELINE, STREAMING], ids=["pipeline", "streaming"])
adamw = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0.1)


@both_modes
@pytest.mark.parametrize("systems", [1, 2, 4])
def test_tied_weights_padding_and_clipping(tmp_path, mode, systems):
    batches = [tokens([1, 7, 0, 16]), tokens([0, 0, 3, 9], seed=1)]
    rule = {"max_gradient_norm": 0.1}
    plan = assert_parity(
        TiedLanguageModel(), batches, tmp_path, rule=rule, make_optimizer=adamw, num_systems=systems, **mode
    )
    assert (plan.num_systems, plan.streams_weights) == (systems, mode is STREAMING)


@both_modes
def test_generated_code_with_accumulation_and_clipped_values(tmp_path, mode):
    batches = [tokens([1, 7, 0, 16]), tokens([5, 5, 3, 9], seed=1), tokens([2, 0, 3, 1], seed=2)]
    rule = {"batches_per_step": 2, "max_gradient_value": 0.01}
    settings = {"codegen": True, "num_systems": 2, "micro_batch_size": 1, **mode}
    assert_parity(TiedLanguageModel(), batches, tmp_path, rule=rule, make_optimizer=adamw, **settings)


@both_modes
def test_batches_that_leave_some_systems_little_or_nothing(tmp_path, mode):
    assert_same_losses(classifier(), rows(8, 6, 1, 3), tmp_path, steps=12, num_systems=4, **mode)


@both_modes
def test_a_batch_that_cannot_be_split_runs_on_one_system_with_a_warning(tmp_path, mode, caplog):
    with caplog.at_level(logging.WARNING, "csrun"):
        plan = assert_parity(classifier(nn.BatchNorm1d(6), depth=2), rows(), tmp_path, num_systems=2, **mode)
    assert plan.num_systems == 1
    assert "runs on one system, not 2" in caplog.text and "batch_norm" in caplog.text


@both_modes
def test_rows_of_any_type_reach_the_host_whole_in_bfloat16(tmp_path, mode):
    seen = []

    def loss(m, batch):
        scores = m.b(hidden := m.a(batch[0]))
        call_on_host(seen.append, (hidden, hidden > 0, scores.argmax(1), (hidden * 9).short(), scores.t()))
        return nn.functional.cross_entropy(scores, batch[1])

    model, batches = with_layers(loss, count=2), rows(8, 8)
    settings = {"optimizer": torch.optim.SGD(model.parameters(), lr=0), "autocast": torch.bfloat16, **mode}
    with start_pipeline(model, batches, tmp_path, num_systems=4, **settings) as pipeline:
        assert len(list(pipeline.run(range(2)))) == 2 and pipeline.plan.num_systems == 4
    with torch.autocast("cpu", torch.bfloat16):
        for batch in batches:
            model(batch)
    torch.testing.assert_close(seen[:2], seen[2:])


def test_a_parity_check_streams_on_several_systems_through_the_store_dir(tmp_path, monkeypatch):
    folders = set()
    monkeypatch.setattr(
        weight_store, "SharedMemory", lambda folder: folders.add(folder) or SharedMemory(folder)
    )
    settings = {"execution_strategy": "weight_streaming", "store_dir": str(tmp_path / "store")}
    toy.run_toy(tmp_path, check_parity=1, num_csx=2, codegen=False, **settings)
    assert folders == {tmp_path / "store"}


def test_weights_start_in_the_store_if_their_state_would_not_fit_beside_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "usable_memory", lambda: host.PROCESS_BYTES + 2**20)
    placed = []

    def build(params):
        model = toy.Model(params)
        model.spare = nn.Parameter(torch.zeros(2**17), requires_grad=False)
        placed.append(is_shared(model.spare))
        return model

    toy.run_toy(tmp_path, replace(toy.CODE, model_fn=build), target_device="CSX", codegen=False, max_steps=1)
    assert placed == [True]


def test_dropout_draws_the_same_masks_in_any_mode_and_on_any_systems(tmp_path):
    def losses(**settings):
        model, batches = TiedLanguageModel(dropout=0.3), [tokens([9, 7, 12, 16])]
        optimizer = sgd(model.parameters())
        with start_pipeline(
            model, batches, tmp_path, optimizer=optimizer, micro_batch_size=1, **settings
        ) as run:
            return [result.loss for result in run.run(range(3))]

    expected = losses(num_stages=1)
    for settings in (STREAMING, {**STREAMING, "num_systems": 2}, {**PIPELINE, "num_systems": 4}):
        assert losses(**settings) == pytest.approx(expected, rel=1e-5)


def test_a_streaming_system_holds_no_more_of_a_deeper_model(tmp_path):
    def growth(depth):
        layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(depth)))
        model = Custom(lambda m, batch: m.layers(batch[0]).square().mean(), layers=layers)
        optimizer = adamw(model.parameters())
        with start_pipeline(
            model, rows(8, width=1024), tmp_path, optimizer=optimizer, **STREAMING
        ) as pipeline:
            before = pipeline.measurements().details["stages"][0]["peak_memory"]
            assert len(list(pipeline.run(range(2)))) == 2
            return pipeline.measurements().details["stages"][0]["peak_memory"] - before

    state_of_a_layer = 16 * 2**20
    assert growth(24) - growth(4) < 3 * state_of_a_layer


def test_checkpoints_move_among_modes_and_systems_with_the_metrics_of_one(tmp_path):
    common = {"optimizer": {"optimizer_type": "AdamW", "learning_rate": 0.01, "eps": 1e-3}, "codegen": False}
    params = toy.make_params(tmp_path / "plain", max_steps=8, mode="train_and_eval", **common)
    del params["optimizer"]["momentum"]
    toy.Trainer.from_params(copy.deepcopy(params), toy.CODE).run()
    legs = [("weight_streaming", 2), ("pipeline", 4), (None, 1), ("weight_streaming", 1)]
    for leg, (strategy, systems) in enumerate(legs, start=1):
        params["runconfig"] |= {
            "model_dir": str(tmp_path / "moved"),
            "max_steps": 2 * leg,
            "target_device": "CSX" if strategy else "CPU",
            "execution_strategy": strategy,
            "num_csx": systems,
        }
        toy.Trainer.from_params(copy.deepcopy(params), toy.CODE).run()
    moved, plain = toy.saved(tmp_path / "moved", 8), toy.saved(tmp_path / "plain", 8)
    torch.testing.assert_close(moved["model"], plain["model"])
    torch.testing.assert_close(moved["optimizer"]["state"], plain["optimizer"]["state"])
    for mode, tag in (("train", "mean_input"), ("eval", "eval/accuracy")):
        ours, theirs = (toy.scalars(tmp_path / name / mode)[tag] for name in ("moved", "plain"))
        assert {step: ours[step] for step in theirs} == pytest.approx(theirs, abs=1e-6)
    assert {path.name for path in (tmp_path / "moved").glob("tmp*")} == set()
