import csv
import os

import numpy as np
import pytest
import torch
from hypothesis import given

from csrun.errors import UserError
from modelzoo.transformers.data_processing.bert_processors import (
    BertCSVDataProcessor,
    BertCSVDynamicMaskDataProcessor,
)
from modelzoo.transformers.data_processing.example_processor import batch_like
from modelzoo.transformers.data_processing.reading.masking import Masker
from modelzoo.transformers.data_processing.reading.vocabulary import Vocabulary
from tests.damage import damage, outcome, quick, randoms

VOCABULARY = Vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "##b", "'", '"', ",", "\\"])
TOKENS = ["[CLS]", "A", "##b", "'", "[SEP]", '"', ",", "\\", "a", "new", "[SEP]"]
IDS = [2, 5, 6, 7, 3, 8, 9, 10, 5, 1, 3]
HEADER, ROW = ["tokens", "segment_ids", "is_random_next"], [TOKENS, [0] * 5 + [1] * 6, 1]


def write(folder, header, rows, count=None, **dialect):
    with (folder / "a.csv").open("w", newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    (folder / "meta.dat").write_text(f"a.csv {count or len(rows)}\n")
    VOCABULARY.save(folder / "vocab.txt")


def processor(folder, kind=BertCSVDynamicMaskDataProcessor, vocab_size=11, **keys):
    params = {"data_dir": str(folder), "vocab_file": str(folder / "vocab.txt"), "do_lower": True}
    params |= {"batch_size": 2, "max_sequence_length": 12, "max_predictions_per_seq": 4, "shuffle_seed": 1}
    return kind(params | keys, vocab_size=vocab_size)


def epoch(loader, number=0):
    loader.sampler.set_epoch(number)
    return [{name: rows.tolist() for name, rows in batch.items()} for batch in loader]


def layout(batch):
    return [(name, rows.shape, rows.stride(), rows.dtype) for name, rows in batch.items()]


def unmasked(batch):
    ids, counted = batch["input_ids"].clone(), batch["masked_lm_mask"].bool()
    ids[counted.nonzero()[:, 0], batch["masked_lm_positions"][counted]] = batch["labels"][counted]
    return ids


def test_a_batch(tmp_path):
    write(tmp_path, HEADER, [ROW] * 2)
    made = [processor(tmp_path, dynamic_mlm_scale=True, gather_mlm_labels=gather) for gather in (True, False)]
    batch, spread = batches = [next(iter(one.create_dataloader())) for one in made]
    assert [layout(batch_like(one)) for one in made] == [layout(one) for one in batches]
    assert unmasked(batch).tolist() == [[*IDS, 0]] * 2
    assert unmasked(batch).equal(spread["labels"].where(spread["masked_lm_mask"].bool(), spread["input_ids"]))
    assert batch["attention_mask"].tolist() == [[1] * 11 + [0]] * 2
    assert batch["token_type_ids"].tolist() == [[*ROW[1], 0]] * 2
    assert batch["next_sentence_label"].tolist() == [[1]] * 2
    assert batch["mlm_loss_scale"].tolist() == [[2 / 4]] * 2


def test_masks_follow_from_the_seed_the_epoch_and_the_example(tmp_path):
    write(tmp_path, HEADER, [ROW] * 8)
    alone, shared = (processor(tmp_path, num_workers=workers).create_dataloader() for workers in (0, 1))
    first = epoch(shared)
    assert first[0] != first[1]
    assert epoch(shared, 1) == epoch(alone, 1) != first == epoch(alone)
    assert epoch(processor(tmp_path, shuffle_seed=2).create_dataloader()) != first


def test_what_is_masked():
    ids, random = np.array([2, *[5, 6, 6, 7] * 24, 3, 5, 3]), np.random.default_rng(0)
    masker = Masker(VOCABULARY, 0.15, 20, whole_words=True)
    examples = [masker.example(ids, 100, 0, random, gather=False) for _ in range(200)]
    shown, chosen = (np.stack([one[name] for one in examples]) for name in ("input_ids", "masked_lm_mask"))
    assert (chosen.sum(1) == 15).all()
    assert not chosen[:, np.isin(ids, (2, 3))].any()
    assert (chosen == np.roll(chosen, 1, 1))[:, ids == 6].all()
    assert (shown == ids)[chosen == 0].all()
    assert (shown == 4)[chosen == 1].mean() == pytest.approx(0.8, abs=0.02)
    assert (shown == ids)[chosen == 1].mean() == pytest.approx(0.1 + 0.1 / 7, abs=0.02)
    assert not np.isin(shown[chosen == 1], (0, 2, 3)).any()
    assert not masker.example(np.array([2, 3]), 4, 0, random)["masked_lm_mask"].any()


@pytest.mark.parametrize("dialect", [{}, {"delimiter": ";"}, {"delimiter": "\t", "quoting": csv.QUOTE_ALL}])
def test_an_untidy_file_gives_the_same_batches(tmp_path, dialect):
    write(tmp_path, HEADER, [ROW] * 2)
    clean = epoch(processor(tmp_path).create_dataloader())
    rows = [["TRUE", 0, *ROW[:2], ""], [""] * 5, [], ["1.0", 1, tuple(TOKENS), np.array(ROW[1], float)]]
    write(tmp_path, [" Is_Random_Next", "", "TOKENS", "segment_ids", ""], rows, 2, **dialect)
    assert epoch(processor(tmp_path).create_dataloader()) == clean


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["[open('made', 'w')]", *ROW[1:]], "tokens is .* should be a list of quoted tokens"),
        (["[" * 100_000, *ROW[1:]], "list of quoted tokens"),
        ([TOKENS, "[0] * 11", 1], "segment_ids is .* should be a number"),
        ([TOKENS, [0], 1], "have 11 values, not 1"),
        ([*ROW[:2], 2], "from 0 to 1, not 2"),
        ([TOKENS * 2, *ROW[1:]], "has 22 tokens, but train_input.max_sequence_length is 12"),
        (ROW[:2], "has 2 cells, but the header has 3"),
        ([*ROW[:2], "1\n"], "ends inside quotes"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    write(tmp_path, HEADER, [ROW, row])
    with pytest.raises(UserError, match=rf"a\.csv, line 3.* {cause}"):
        epoch(processor(tmp_path).create_dataloader())


def test_data_that_does_not_suit_the_settings(tmp_path, caplog):
    write(tmp_path, HEADER[:1], [ROW[:1]] * 2)
    for keys, cause in [
        ({}, "one column named segment_ids.* disable_nsp"),
        ({"kind": BertCSVDataProcessor}, "one column named input_ids"),
        ({"disable_nsp": True, "vocab_size": 10}, "11 tokens, but model.vocab_size is 10"),
        ({"disable_nsp": True, "batch_size": 3}, "only 2 examples"),
    ]:
        with pytest.raises(UserError, match=cause):
            processor(tmp_path, **keys).create_dataloader()
    (batch,) = processor(
        tmp_path, disable_nsp=True, max_sequence_length=4, do_lower=False
    ).create_dataloader()
    assert unmasked(batch).tolist() == [[2, 1, 6, 7]] * 2
    assert "2 of the data's first 11 tokens are not in" in caplog.text


def test_examples_that_are_already_masked(tmp_path):
    row = {"input_ids": [2, 4, 3, 0], "attention_mask": [1, 1, 1, 0], "labels": [9, 0]}
    row |= {"masked_lm_positions": [1, 0], "token_type_ids": [0, 0, 1, 0], "next_sentence_label": [1]}
    write(tmp_path, [*row, "masked_lm_weights"], [[*row.values(), [1.0, 0.0]]] * 2)
    (batch,) = (made := processor(tmp_path, BertCSVDataProcessor)).create_dataloader()
    assert {name: rows[1].tolist() for name, rows in batch.items()} == row | {"masked_lm_mask": [1, 0]}
    assert layout(batch_like(made)) == layout(batch)
    assert {rows.dtype for rows in batch.values()} == {torch.int32}
    with pytest.raises(UserError, match=r"line 2: labels .* model\.vocab_size\), not 9"):
        processor(tmp_path, BertCSVDataProcessor, vocab_size=9).create_dataloader()


@pytest.mark.parametrize("name", ["a.csv", "meta.dat", "vocab.txt"])
def test_a_damaged_file_or_a_pipe_gives_batches_or_a_message(tmp_path, name):
    write(tmp_path, HEADER, [ROW] * 2)
    whole = (path := tmp_path / name).read_bytes()

    @quick(40)
    @given(randoms)
    def check(random):
        path.write_bytes(damage(whole, random))
        batches = outcome(lambda: epoch(processor(tmp_path, drop_last=False).create_dataloader()), tmp_path)
        assert batches is None or np.shape(batches[0]["input_ids"])[1] == 12

    check()
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(UserError, match=f"{name}: It is a pipe"):
        processor(tmp_path).create_dataloader()


@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize(
    "cell", ["[" * 100_000 + "]" * 100_000, "[1] * 10**12", "['a'" + " " * 100_000], ids=len
)
def test_a_cell_is_neither_nested_nor_computed(tmp_path, column, cell):
    write(tmp_path, HEADER, [[*ROW[:column], cell, *ROW[column + 1 :]]] * 2)
    with pytest.raises(UserError, match=f"line 2: {HEADER[column]} is"):
        epoch(processor(tmp_path).create_dataloader())
