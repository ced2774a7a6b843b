import tracemalloc
from itertools import islice

import pytest
import torch

from csrun.data.batch_source import BatchSource, Position
from csrun.errors import UserError
from modelzoo.transformers.data_processing.t5_processors import (
    T5DynamicDataProcessor,
    TransformerDynamicDataProcessor,
)
from tests.modelzoo.transformers.data_processing.reading.test_span_corruption import restored

TOKENS = ["<pad>", "</s>", "<unk>", *(f"▁w{number}" for number in range(3, 100))]
DOCUMENTS = [list(range(3, 63)), [70], list(range(71, 100)), [5, 6, 7]]
PASSAGE = 25  # the word pieces that fit a source of 23


def text_of(documents):
    return "".join(" ".join(TOKENS[token] for token in document) + "\n" for document in documents)


@pytest.fixture
def make(tmp_path):
    def make(kind=T5DynamicDataProcessor, files=None, model=None, **keys):
        clean = {"vocab.txt": "\n".join(TOKENS) + "\n", "a.txt": text_of(DOCUMENTS), "meta.dat": "a.txt 4\n"}
        for name, content in (clean | (files or {})).items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        params = {
            "src_data_dir": str(tmp_path),
            "src_vocab_file": str(tmp_path / "vocab.txt"),
            "src_max_sequence_length": 23,
            "tgt_max_sequence_length": 8,
            "extra_ids": 4,
            "batch_size": 2,
            "shuffle": False,
            "shuffle_seed": 1,
            "drop_last": False,
        }
        return kind(params | keys, **(model or {}))

    return make


def pairs(processor):
    """Each example's source and target, without the end token and the padding."""
    sides = ("input_ids", "attention_mask"), ("labels", "decoder_attention_mask")
    return [
        tuple(example[ids][example[mask] == 1][:-1].tolist() for ids, mask in sides)
        for example in processor.create_dataloader().dataset
    ]


def passages(processor):
    return [restored(*pair, 100) for pair in pairs(processor)]


def listed(batches):
    return [{name: rows.tolist() for name, rows in batch.items()} for batch in batches]


def cut(tokens):
    return [tokens[start : start + PASSAGE] for start in range(0, len(tokens), PASSAGE)]


@pytest.mark.parametrize("joined", [1, 2, 3, 128])
def test_an_epoch_has_every_word_piece_once(make, joined):
    processor = make(pack_sequences=joined > 1, num_documents_to_concatenate=joined if joined > 1 else 128)
    groups = [[token for one in DOCUMENTS[at : at + joined] for token in one] for at in range(0, 4, joined)]
    assert passages(processor) == [passage for group in groups for passage in cut(group)]


def test_a_very_long_line(make):
    tokens = [3 + number % 97 for number in range(7000)]
    assert passages(make(files={"a.txt": "\ufeff" + text_of([tokens]), "meta.dat": "a.txt 1"})) == cut(tokens)


def test_a_batch(make):
    batch = next(iter(make(batch_size=4, dynamic_loss_weight=True, labels_pad_id=9).create_dataloader()))
    assert {rows.dtype for name, rows in batch.items() if name != "loss_weight"} == {torch.int32}
    assert {name: rows[3].tolist() for name, rows in batch.items()} == {
        "input_ids": [103, 1] + [0] * 21,
        "attention_mask": [1, 1] + [0] * 21,
        "decoder_input_ids": [0, 103, 70, 0, 0, 0, 0, 0],
        "labels": [103, 70, 1, 9, 9, 9, 9, 9],
        "decoder_attention_mask": [1, 1, 1, 0, 0, 0, 0, 0],
        "loss_weight": [pytest.approx(4 / batch["decoder_attention_mask"].sum().item())],
    }
    assert batch["attention_mask"][0].all()


def test_special_tokens_and_listed_sentinels(make):
    vocabulary = "\n".join([*TOKENS, "<s>", "<extra_id_1>", "<extra_id_0>"])
    files = {"vocab.txt": vocabulary, "a.txt": "▁W5 odd ▁w6", "meta.dat": "a.txt 1"}
    (batch,) = make(files=files, extra_ids=0, do_lower=True).create_dataloader()
    assert batch["input_ids"][0, :4].tolist() == [5, 2, 102, 1]
    assert batch["decoder_input_ids"][0, :3].tolist() == [100, 102, 6]


def test_batches_follow_from_the_seed_and_the_epoch_whoever_loads_them(make):
    def read(start=Position(), **keys):  # noqa: B008
        loader = make(
            **{"src_max_sequence_length": 60, "tgt_max_sequence_length": 14} | keys
        ).create_dataloader()
        return listed(batch for _, batch in islice(BatchSource(loader, 7, repeat=True).read(start), 6))

    assert read()[0] != read()[2]  # the same passages in the next epoch
    assert read()[0] != read(shuffle_seed=2)[0]
    assert read(Position(1, 1), shuffle=True)[:3] == read(shuffle=True)[3:]
    keys = {"src_max_sequence_length": 60, "tgt_max_sequence_length": 14, "num_workers": 1}
    loader = make(**keys).create_dataloader()
    first = listed(loader)
    loader.sampler.set_epoch(1)
    assert first + listed(loader) == read()[:4]


@pytest.mark.parametrize(
    "untidy",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\n\ufeff"),
        lambda text: text.rstrip(),
        lambda text: text.replace("\n", " \t\n") + "\n\n",
    ],
)
def test_untidy_files_give_the_clean_batches(make, untidy):
    clean = listed(make(pack_sequences=True).create_dataloader())
    text = text_of(DOCUMENTS).replace(" ", " \t ").replace("\n", "\n\n ")
    files = {"vocab.txt": "\n".join(TOKENS) + "\n", "a.txt": text, "meta.dat": "a.txt 4\n"}
    files = {name: untidy(content) for name, content in files.items()}
    assert listed(make(files=files, pack_sequences=True).create_dataloader()) == clean


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"files": {"a.txt": text_of(DOCUMENTS).encode() + b"caf\xe9"}}, r"a.txt, line 5 is not UTF-8"),
        ({"files": {"a.txt": text_of(DOCUMENTS[:3])}}, r"meta.dat, line 1 gives a.txt 4 rows, but it has 3"),
        ({"files": {"meta.dat": "b.txt 4"}}, r"Cannot read .*b.txt"),
        ({"files": {"a.txt": "", "meta.dat": "a.txt 0"}}, "give no example"),
        ({"files": {"vocab.txt": "<unk>\na\n"}}, r"vocab.txt has no line </s>"),
        ({"files": {"data_params.json": '{"version": 2}'}}, "version 2"),
        ({"sos_token": "<go>"}, "has no line <go>"),
        ({"extra_ids": 0}, "needs extra_ids"),
        ({"model": {"src_vocab_size": 103}}, "has 100 tokens and extra_ids adds 4.*only 103"),
        ({"model": {"src_vocab_size": 104}, "input_pad_id": 104}, "should be below 104"),
        ({"batch_size": 9, "drop_last": True}, "only 7 examples"),
    ],
)
def test_bad_data_is_named(make, keys, message):
    with pytest.raises(UserError, match=message):
        make(**keys).create_dataloader()


def test_a_file_that_changes_during_the_run(make, tmp_path):
    loader = make().create_dataloader()
    (tmp_path / "a.txt").write_text("short")
    with pytest.raises(UserError, match=r"a\.txt changed during the run"):
        list(loader)


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"tgt_max_sequence_length": 4}, "Raise tgt_max_sequence_length"),
        ({"src_max_sequence_length": 60, "tgt_max_sequence_length": 60, "extra_ids": 1}, "Raise extra_ids"),
        ({"files": {"a.txt": "Plain text\n" * 4}}, "100% of a sample of the word pieces, such as 'Plain'"),
    ],
)
def test_doubtful_settings_work_with_a_warning(make, caplog, keys, warning):
    assert list(make(**keys).create_dataloader())
    assert warning in caplog.text


def test_memory_does_not_grow_with_the_data(make, tmp_path):
    peaks = []
    for lines in (1000, 8000):
        (tmp_path / "many.txt").write_text("▁w3\n" * lines)
        tracemalloc.start()
        assert len(make(files={"meta.dat": f"many.txt {lines}"}).create_dataloader().dataset) == lines
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 20_000


PAIRS = {
    "a.en": text_of([[3, 4], [], [5], [6], [7] * 23, [8] * 22]),
    "a.de": "\ufeff" + text_of([[13], [14], [], [16] * 8, [17], [18] * 7]).replace("\n", "\r\n"),
    "meta.dat": "a.en a.de 6\n",
}


def test_pairs_stay_aligned_and_those_that_do_not_fit_are_left_out(make, caplog):
    processor = make(TransformerDynamicDataProcessor, PAIRS)
    assert pairs(processor) == [([3, 4], [13]), ([8] * 22, [18] * 7)]
    assert "Left out 4 of 6 pairs" in caplog.text
    assert next(iter(processor.create_dataloader()))["labels"][1].tolist() == [18] * 7 + [1]


def test_targets_in_their_own_folder_with_their_own_vocabulary(make, tmp_path):
    (targets := tmp_path / "de").mkdir()
    (targets / "a.txt").write_text("ja\nnein\nja\nja doch\n")
    files = {"de.txt": "</s>\n<unk>\nja\nnein\n"}
    keys = {"tgt_data_dir": str(targets), "tgt_vocab_file": str(tmp_path / "de.txt")}
    (batch,) = make(TransformerDynamicDataProcessor, files, **keys).create_dataloader()
    assert batch["labels"][:, :3].tolist() == [[3, 0, 1], [2, 1, 0]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.de": "\n" + PAIRS["a.de"]}, r"a.de, line 7 lies past the end of .*a.en"),
        ({"meta.dat": "a.en 6"}, "meta.dat, line 1 should be a source file, a target file"),
        ({"meta.dat": "a.en a.fr 6"}, "meta.dat, line 1 lists a.fr, which is not in"),
    ],
)
def test_bad_pairs_are_named(make, files, message):
    with pytest.raises(UserError, match=message):
        make(TransformerDynamicDataProcessor, PAIRS | files).create_dataloader()


def test_a_processor_is_itself_a_dataset_of_pairs(make):
    processor = make()
    assert isinstance(processor, torch.utils.data.Dataset)
    assert [processor[index] for index in range(len(processor))] == pairs(processor)
    assert processor[-1] == processor[0, len(processor) - 1]
