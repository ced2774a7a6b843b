"""Each pass leaves the numbers as plain PyTorch's, and shows in the programs."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from csrun.compiler.passes import chunked_logits, reordering
from csrun.compiler.planning.planner import Planner
from tests.compiler import test_hugging_face as hugging_face
from tests.models import TiedLanguageModel, classifier, rows, tokens, with_layers
from tests.parity import assert_parity, sgd, start_pipeline


def programs(folder):
    paths = list(folder.glob("cs_*/programs/*/stage_*.py"))
    assert paths
    return "\n".join(path.read_text() for path in paths)


@pytest.mark.parametrize("codegen", [False, True])
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("bias", [False, True])
def test_large_logits_are_taken_in_chunks(tmp_path, monkeypatch, bias, size, codegen):
    monkeypatch.setattr(chunked_logits, "MAX_LOGITS_BYTES", 600)
    model, batch = TiedLanguageModel(), tokens([16, 0, 3, 9])
    batch["labels"][0, :5] = -100
    model.head.bias = nn.Parameter(torch.randn(11)) if bias else None
    assert_parity(model, [batch], tmp_path, num_stages=2, micro_batch_size=size, codegen=codegen)
    if not codegen:
        assert programs(tmp_path).count(", cross_entropy,") == -(-size * 16 * 11 * 4 // 600)
        assert "= add_rows(" in programs(tmp_path)


AROUND_LOGITS = {
    "a scale": lambda logits: logits * 0.25,
    "a soft cap": lambda logits: (logits / 3).tanh() * 3,
    "casts": lambda logits: logits.double().float(),
}


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("name", AROUND_LOGITS)
def test_chunks_take_in_what_lies_between_the_layer_and_the_loss(tmp_path, monkeypatch, name, skips):
    monkeypatch.setattr(chunked_logits, "MAX_LOGITS_BYTES", 600)
    model = TiedLanguageModel()
    model.head.register_forward_hook(lambda _layer, _inputs, logits: AROUND_LOGITS[name](logits))
    assert_parity(model, [tokens([16, 0, 3, 9])], tmp_path, micro_batch_size=2, skip_dead_tokens=skips)
    assert programs(tmp_path).count(", cross_entropy," if skips else "= cross_entropy(") == 3


@pytest.mark.parametrize("size", [2, 4])
def test_chunks_under_mixed_precision(tmp_path, monkeypatch, size):
    monkeypatch.setattr(chunked_logits, "MAX_LOGITS_BYTES", 600)
    model, reference, batch = TiedLanguageModel(), TiedLanguageModel(), tokens([16, 0, 3, 9])
    with torch.autocast("cpu", torch.bfloat16):
        loss = reference(batch)
    loss.backward()
    optimizer = sgd(model.parameters())
    settings = {"optimizer": optimizer, "autocast": torch.bfloat16, "micro_batch_size": size}
    with start_pipeline(model, [batch], tmp_path, **settings) as pipeline:
        (result,) = pipeline.run(range(1))
    assert result.loss == pytest.approx(loss.item(), rel=1e-2)
    assert programs(tmp_path).count(", cross_entropy,") > 2
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        error = optimizer.state[ours]["momentum_buffer"] - theirs.grad
        assert error.norm() < 0.03 * theirs.grad.norm()


def test_equal_setup_ops_run_once_and_others_stay_apart(tmp_path):
    def loss(m, batch):
        x, column = batch[0], batch[0][:, :1]
        return (m.a(x) * column.exp() + m.b(x) * column.exp() + m.c(x) * x[:, 1:2].exp()).mean()

    assert_parity(with_layers(loss), rows(), tmp_path, num_stages=1)
    assert programs(tmp_path).count("aten.exp.") == 2


UNFUSED = {
    "scores that are used twice": lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
    "a weight that depends on the loss": lambda x, y: F.cross_entropy(x, y, reduction="none").square().mean(),
    "class weights": lambda x, y: F.cross_entropy(x, y, torch.arange(1.0, 7)),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_other_losses_are_left_alone(tmp_path, name):
    assert_parity(
        with_layers(lambda m, b: UNFUSED[name](m.a(b[0]), b[1])), rows(), tmp_path, micro_batch_size=4
    )
    assert "= cross_entropy(" not in programs(tmp_path)


def test_logits_with_another_use_are_fused_but_kept_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_logits, "MAX_LOGITS_BYTES", 16)
    model = with_layers(lambda m, b: F.cross_entropy(x := m.b(m.a(b[0])), b[1]) + x.square().mean())
    assert_parity(model, rows(), tmp_path, num_stages=2, micro_batch_size=4)
    assert programs(tmp_path).count("= cross_entropy(") == 1


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_delayed_weight_gradients(tmp_path, monkeypatch, name, size):
    monkeypatch.setattr(reordering, "WORTH_DELAYING_FLOPS", 1000)
    settings = {"num_stages": 3, "micro_batch_size": size, "codegen": size == 1}
    assert_parity(hugging_face.build(name), [hugging_face.padded(0)], tmp_path, **settings)
    assert programs(tmp_path).count("yield") > 3 * 4


@pytest.fixture
def short_of_memory(monkeypatch):
    monkeypatch.setattr(Planner, "_fits", lambda self, plan: plan.recomputes)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("name", ["llama", "t5", "BatchNorm"])
def test_recomputing(tmp_path, short_of_memory, name, stages):
    model, batches = classifier(nn.BatchNorm1d(6)), rows()
    if name != "BatchNorm":
        model, batches = hugging_face.build(name), [hugging_face.padded(0)]
    assert assert_parity(model, batches, tmp_path, num_stages=stages, micro_batch_size=2).recomputes


def test_recomputing_repeats_the_dropout_masks(tmp_path, request):
    def losses(folder):
        model = TiedLanguageModel(dropout=0.3)
        settings = {"optimizer": sgd(model.parameters()), "num_stages": 2, "micro_batch_size": 1}
        with start_pipeline(model, [tokens([9, 16])], folder, **settings) as pipeline:
            return [result.loss for result in pipeline.run(range(5))], programs(folder).count("= dropout(")

    kept, dropouts = losses(tmp_path / "kept")
    request.getfixturevalue("short_of_memory")
    again, more = losses(tmp_path / "again")
    assert again == kept and more > dropouts
