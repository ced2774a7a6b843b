"""Batches of many shapes, through real processes."""

import copy
import json
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from csrun.compiler.compilation import Compilation
from csrun.runtime.worker import StageWorker
from csrun.trainer.recipe import UserCode
from tests.compiler.test_hugging_face import build
from tests.models import TiedLanguageModel, rows, tokens, with_layers
from tests.parity import assert_parity, assert_same_losses, plain_step, sgd, start_pipeline
from tests.trainer.toy import assert_identical, run_toy, saved

LENGTHS = (9, 5, 12, 7, 4, 16, 5, 1, 11, 2)


def padded(length):
    ids = torch.randint(1, 50, (4, length), generator=torch.Generator().manual_seed(length))
    mask = (torch.arange(length) < torch.tensor([length, 2, length // 2 + 1, 3])[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_parity_with_a_length_for_each_batch(tmp_path, name):
    batches = [padded(length) for length in LENGTHS if length > 1]
    assert_parity(build(name), batches, tmp_path, steps=len(batches), num_stages=2, micro_batch_size=2)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_stages": 3},
        {"num_stages": 2, "num_systems": 2},
        {"strategy": "weight_streaming", "num_systems": 2},
    ],
)
def test_lengths_follow_each_other_through_running_stages(tmp_path, settings):
    batches = [tokens([3, 8, 1, 2], length) for length in LENGTHS]
    assert_same_losses(TiedLanguageModel(), batches, tmp_path, 40, micro_batch_size=1, **settings)


@pytest.mark.parametrize(("longest", "drains"), [(8, 0), (6, 3)])
def test_only_programs_that_share_the_state_differently_drain_the_stages(
    tmp_path, monkeypatch, longest, drains
):
    def loss(m, batch):
        hidden = m.b(m.a(batch[0]))
        return F.cross_entropy(m.c(m.a(hidden) if len(hidden) > longest else hidden), batch[1])

    def drain(worker, usual=StageWorker._drain):
        with record.open("a") as file:
            file.write(str(worker.stage.index))
        usual(worker)

    (record := tmp_path / "drains").touch()
    monkeypatch.setattr(StageWorker, "_drain", drain)
    assert_same_losses(with_layers(loss), rows(4, 6, 8), tmp_path, 6, num_stages=3, micro_batch_size=2)
    assert sorted(record.read_text()) == sorted("012" * drains)


@pytest.mark.parametrize("workers", [1, 2])
def test_more_shapes_than_any_cache_holds(tmp_path, monkeypatch, workers):
    for limit in ("compiler.cache.MAX_PROGRAMS", "runtime.inputs.MAX_ROUTES", "runtime.stream.MAX_MAPPED"):
        monkeypatch.setattr(f"csrun.{limit}", 3)
    monkeypatch.setattr("csrun.runtime.stage.MAX_LOADED", 2)
    batches = [tokens([3, 8], length) for length in range(2, 42)]
    model, reference, losses = TiedLanguageModel(), TiedLanguageModel(), []
    loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=workers)
    with start_pipeline(model, loader, tmp_path, optimizer=sgd(model.parameters()), num_stages=2) as pipeline:
        for step in range(0, 80, 20):
            losses += [result.loss for result in pipeline.run(range(step, step + 20))]
            # Each input worker's routes, and those of the batches that it has loaded ahead.
            assert len(pipeline._routes) <= workers * (3 + 5)
            assert len(list(tmp_path.glob("cs_*/programs/.building-*/[0-9]*"))) <= workers * (3 + 5)
    assert len(list(tmp_path.glob("cs_*/programs/*"))) == 3
    optimizer = sgd(reference.parameters())
    expected = [plain_step(reference, optimizer, [batch]) for batch in batches * 2]
    assert losses == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-4)


class Attending(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.layer = nn.TransformerEncoderLayer(8, 1, 16, dropout=0.2, batch_first=True)

    def forward(self, batch):
        hidden = self.layer(self.embed(batch["ids"]), src_key_padding_mask=batch["mask"] == 0)
        return F.cross_entropy(self.head(hidden[:, 0]), batch["labels"][:, 0])


CODE = UserCode(Attending, lambda params: copy.deepcopy([tokens([3, 8, 1, 2], n) for n in LENGTHS]))
CSX = {"target_device": "CSX", "num_stages": 2, "train_input": {"micro_batch_size": 2}}


def test_resume_is_bit_for_bit_though_other_lengths_are_traced(tmp_path):
    run_toy(tmp_path / "unbroken", CODE, **CSX, codegen=False, max_steps=10, checkpoint_steps=5)
    start = str(tmp_path / "unbroken" / "checkpoint_5.mdl")
    run_toy(tmp_path / "resumed", CODE, **CSX, codegen=False, max_steps=10, checkpoint_path=start)
    assert_identical(saved(tmp_path / "resumed", 10), saved(tmp_path / "unbroken", 10))
    unbroken, resumed = (
        {path.name for path in tmp_path.glob(f"{name}/cs_*/programs/*")} for name in ("unbroken", "resumed")
    )
    assert len(unbroken) == len(set(LENGTHS)) and len(resumed) >= 6 and resumed <= unbroken


def test_slow_compiles_are_named_as_the_limit(tmp_path, monkeypatch):
    usual = Compilation.specialise
    monkeypatch.setattr(Compilation, "specialise", lambda *args: time.sleep(0.4) or usual(*args))
    run_toy(tmp_path, CODE, **CSX, codegen=False, max_steps=10)
    figures = json.loads((tmp_path / "performance.json").read_text())
    assert figures["suspected_compile_bottleneck"] and figures["num_shapes_compiled"] == len(set(LENGTHS))
    assert 0 < figures["compile_wait_time"] < figures["compile_time"]
    assert "went to compiling for new shapes" in (tmp_path / "train" / "run.log").read_text()
    assert "<b>Compiling</b>" in (tmp_path / "report.html").read_text()
