import pytest
import torch

from benchmarks import data, text
from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.usefixtures("texts")


def first_batch(workload, size):
    return next(iter(workload.loader(size)))


# gpt2_small differs from gpt2_mini only in size, and test_main.py trains fc_mnist.
@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in ("gpt2_small", "fc_mnist")])
def test_each_model_takes_its_batches_and_has_dropout_as_documented(name):
    model, batch = WORKLOADS[name].model().train(), first_batch(WORKLOADS[name], 2)
    with torch.no_grad():
        first, second = model(batch), model(batch)
    assert first.isfinite()
    has_dropout = name.removeprefix("loop_") not in ("llama_sft", "gpt2_mini", "llama_mini", "resnet")
    assert (first != second) == has_dropout


@pytest.mark.parametrize("name", [name for name, workload in WORKLOADS.items() if workload.packed_loss])
def test_the_packed_peer_has_the_padded_models_loss_and_gradients(name):
    workload = WORKLOADS[name]
    torch.manual_seed(0)
    model, batch = workload.model().eval(), first_batch(workload, 3)
    assert not batch["attention_mask"].all()
    padded, packed = model(batch), workload.packed_loss(model.model, batch)
    torch.testing.assert_close(packed, padded)
    weights = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(packed, weights), torch.autograd.grad(padded, weights))


def test_only_the_dynamic_workload_changes_its_length():
    assert {batch["input_ids"].shape for batch in data.classification(8)} == {(8, data.LENGTH)}
    batches = list(data.dynamic_classification(16))
    assert all(batch["attention_mask"][:, -1].any() for batch in batches)
    lengths = {batch["input_ids"].shape[1] for batch in batches}
    assert min(lengths) < max(lengths) == data.DYNAMIC_LENGTH


def test_masked_tokens_alone_have_labels():
    batch = next(iter(data.masked_tokens(32)))
    labelled = batch["labels"] != data.IGNORED
    assert torch.equal(labelled, batch["input_ids"] == text.MASK)
    assert labelled.sum() / batch["attention_mask"].sum() == pytest.approx(data.MASKED_SHARE, abs=0.04)


def test_answers_alone_have_labels():
    batch = next(iter(data.prompts_and_answers(8)))
    for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
        length = int(mask.sum())
        answer = (labels != data.IGNORED).nonzero().flatten()
        assert answer.tolist() == list(range(length // 2, length))
        assert torch.equal(labels[answer], ids[answer])


def test_the_longest_text_fits_t5s_rows():
    shapes = {(batch["input_ids"].shape[1], batch["labels"].shape[1]) for batch in data.corrupted_spans(32)}
    assert shapes == {(data.LENGTH, data.TARGET_LENGTH)}
