import json
import re

import pytest

from modelzoo.transformers.data_processing.t5_processors import T5DynamicDataProcessor
from modelzoo.transformers.data_processing.text_to_pieces import main
from tests.modelzoo.transformers.data_processing.reading.test_span_corruption import restored
from tests.modelzoo.transformers.data_processing.test_t5_processors import pairs


@pytest.fixture
def prepare(tmp_path):
    def prepare(name, text, *flags):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        main([str(tmp_path / name), f"--output_dir={tmp_path / 'data'}", "--processes=1", *flags])
        return tmp_path / "data"

    return prepare


def read_back(folder, vocabulary, length=512, **keys):
    """The ids of each passage."""
    keys |= {"src_max_sequence_length": length, "tgt_max_sequence_length": length, "batch_size": 1}
    keys |= {"src_data_dir": str(folder), "src_vocab_file": str(vocabulary), "extra_ids": 100}
    size = vocabulary.read_text().count("\n")
    return [restored(*example, size) for example in pairs(T5DynamicDataProcessor(keys))]


def as_text(passages):
    return bytes(token - 3 for passage in passages for token in passage).decode()


def test_each_document_comes_back_whole(prepare):
    documents = ["données <unk> ▁\n\tand\0 more", "x", " </s> "]
    data = prepare("text.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in documents))
    assert [as_text([passage]) for passage in read_back(data, data / "vocab.txt")] == documents
    assert json.loads((data / "data_params.json").read_text())["version"] == 1


def test_lower_case_keeps_the_bytes_that_are_spelled_with_capitals(prepare):
    data = prepare("text.txt", "Les Données\n")
    assert as_text(read_back(data, data / "vocab.txt", do_lower=True)) == "les données\n"


def test_a_share_of_one_long_document_is_held_out(prepare):
    text = "".join(f"{number:07} " for number in range(12_000))
    data = prepare("text.txt", text, "--eval_fraction=0.1")
    train, held_out = (as_text(read_back(data / name, data / "vocab.txt")) for name in ("train", "eval"))
    assert len(held_out) == pytest.approx(len(text) / 10, abs=1024)
    assert sorted(train + held_out) == sorted(text + "\n")
    assert not {*re.findall(r"\d{7}", train)} & {*re.findall(r"\d{7}", held_out)}


def test_older_data_stays_unless_forced_and_the_new_is_whole(prepare):
    data = prepare("text.txt", "old")
    for text, flags, message in [
        ("new", [], "already holds data"),
        (b"new\ncaf\xe9", ["--force"], "line 2 is not utf-8"),
        ("new", ["--force", "--eval_fraction=0.1"], "too little text"),
    ]:
        with pytest.raises(SystemExit, match=message):
            prepare("text.txt", text, *flags)
        assert as_text(read_back(data, data / "vocab.txt")) == "old\n"
    prepare("text.txt", "\ufeffnew\r\n\r\n", "--force")
    assert as_text(read_back(data, data / "vocab.txt")) == "new\n"
    assert not list(data.glob(".*"))


def test_the_ids_and_sentinels_are_those_of_t5s_tokenizer(prepare):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained("google-t5/t5-small")
    text = "The wafer is simulated;\nthe training, naïvely, is real 😀."
    data = prepare("text.txt", text, "--tokenizer=google-t5/t5-small")
    assert read_back(data, data / "vocab.txt") == [tokenizer.encode(text, add_special_tokens=False)]
    assert (data / "vocab.txt").read_text().count("\n") + 99 == tokenizer.convert_tokens_to_ids(
        "<extra_id_0>"
    )
