import pytest
import torch

from modelzoo.transformers.data_processing import text_to_csv
from modelzoo.transformers.data_processing.bert_processors import BertCSVDataProcessor
from modelzoo.transformers.data_processing.reading.vocabulary import read_vocabulary
from modelzoo.transformers.data_processing.text_to_csv import main
from tests.modelzoo.transformers.data_processing.test_bert_processors import processor, unmasked


@pytest.fixture
def prepare(tmp_path):
    (tmp_path / "text.txt").write_text('It\'s "one", C:\\ two.\nThree!\n\nFour five\n' * 10)

    def prepare(name, *flags):
        main(
            [
                str(tmp_path / "text.txt"),
                f"--output_dir={tmp_path / name}",
                "--max_sequence_length=12",
                *flags,
            ]
        )
        return tmp_path / name

    return prepare


def everything(folder, **keys):
    (batch,) = processor(
        folder, vocab_size=99, batch_size=99, shuffle=False, drop_last=False, **keys
    ).create_dataloader()
    return batch


def test_both_processors_read_the_same_examples(prepare, monkeypatch):
    monkeypatch.setattr(text_to_csv, "ROWS_PER_FILE", 7)
    dynamic = everything(folder := prepare("dynamic", "--do_lower"))
    flags = "--do_lower", "--static_masking", f"--vocab_file={folder / 'vocab.txt'}"
    static = everything(prepare("static", *flags), kind=BertCSVDataProcessor)
    assert len(list(folder.glob("*.csv"))) > 2
    assert static["masked_lm_mask"].any(1).all()
    assert torch.equal(unmasked(static), unmasked(dynamic))
    for name in ("attention_mask", "token_type_ids", "next_sentence_label"):
        assert torch.equal(static[name], dynamic[name])


def test_single_segments_keep_the_text_and_end_with_their_document(prepare):
    folder = prepare("data", "--disable_nsp", "--split_at_empty_lines")
    tokens = read_vocabulary(folder / "vocab.txt").tokens
    rows = unmasked(everything(folder, disable_nsp=True, do_lower=False))
    assert [" ".join(tokens[number] for number in row if number) for row in rows[:3]] == [
        '[CLS] It \' s " one " , C : \\ [SEP]',
        "[CLS] two . Three ! [SEP]",
        "[CLS] Four five It ' s \" one [SEP]",
    ]


def test_older_data_stays_until_it_is_replaced_whole(prepare):
    folder = prepare("data")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for flags, cause in [
        ([], "--force"),
        (["--force", "--eval_fraction=0.001"], "too little text"),
        (["--force", "--mask_whole_word"], "needs --static_masking"),
        (["--force", "--vocab_file=absent"], "Cannot read absent"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            prepare("data", *flags)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    prepare("data", "--force", "--eval_fraction=0.25", f"--vocab_file={folder / 'vocab.txt'}")
    assert sorted(path.name for path in folder.iterdir()) == ["eval", "train", "vocab.txt"]
    train, held_out = (int((folder / name / "meta.dat").read_text().split()[1]) for name in ("train", "eval"))
    assert held_out == (train + held_out) // 4
