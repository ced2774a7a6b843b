import pytest

from csrun.errors import UserError
from modelzoo.transformers.data_processing.example_processor import batch_like
from modelzoo.transformers.data_processing.glue_processors import MNLIDataProcessor, SST2DataProcessor
from tests.modelzoo.transformers.data_processing.test_bert_processors import VOCABULARY, layout


def load(folder, files, kind=SST2DataProcessor, **model):
    VOCABULARY.save(folder / "vocab.txt")
    for name, text in files.items():
        (folder / name).write_text(text)
    params = {"data_dir": str(folder), "vocab_file": str(folder / "vocab.txt"), "do_lower": True}
    params |= {"batch_size": 2, "max_sequence_length": 8, "shuffle": False}
    (batch,) = (processor := kind(params, **{"num_labels": 3, **model})).create_dataloader()
    assert layout(batch_like(processor)) == layout(batch)
    return {name: rows.tolist() for name, rows in batch.items()}


@pytest.mark.parametrize(
    "text",
    [
        'sentence\tlabel\n"Ab, x \t2\na\t0\n',
        '\ufeffLabel\tSentence\t\r\n2\t"""Ab, x"\t\r\n\t\t\r\n0.0\ta\t',
        '"sentence"\t"label"\n"""Ab, x"\t"2"\n"a"\t"0"\n',
        'sentence\tlabel\n"""Ab,\tx"\t2\na\t0\n',
        'sentence,label\n"""Ab, x",2\na,0\n',
    ],
)
def test_sst2_however_it_was_saved(tmp_path, text):
    assert load(tmp_path, {"train.tsv": text}) == {
        "input_ids": [[2, 8, 5, 6, 9, 1, 3, 0], [2, 5, 3, 0, 0, 0, 0, 0]],
        "attention_mask": [[1] * 7 + [0], [1] * 3 + [0] * 5],
        "token_type_ids": [[0] * 8] * 2,
        "labels": [2, 0],
    }


def test_a_row_without_text_is_pointed_out(tmp_path, caplog):
    assert load(tmp_path, {"train.tsv": "sentence\tlabel\na\t0\n\t1\n"})["labels"] == [0, 1]
    assert "line 3 has a label but no text" in caplog.text


def test_mnli_cuts_the_longer_text_and_tells_the_dev_files_apart(tmp_path):
    header = "index\tsentence1\tsentence2\tgold_label\n"
    files = {
        "dev_matched.tsv": f"{header}0\ta a a a a a\t, ,\tContradiction\n",
        "dev_mismatched.tsv": f"{header}0\ta\t, , , , ,\tentailment\n",
    }
    batch = load(tmp_path, files, MNLIDataProcessor, section="eval_input")
    assert batch["input_ids"] == [[2, 5, 5, 5, 3, 9, 9, 3], [2, 5, 3, 9, 9, 9, 9, 3]]
    assert batch["token_type_ids"] == [[0] * 5 + [1] * 3, [0] * 3 + [1] * 5]
    assert (batch["labels"], batch["is_matched"], batch["is_mismatched"]) == ([2, 0], [1, 0], [0, 1])
    with pytest.raises(UserError, match="MNLI has three classes"):
        load(tmp_path, files, MNLIDataProcessor, section="eval_input", num_labels=2)
    with pytest.raises(UserError, match="line 2: gold_label is '-', but it should be one of entailment"):
        load(tmp_path, {"train.tsv": f"{header}0\ta\ta\t-\n"}, MNLIDataProcessor)


@pytest.mark.parametrize(
    ("problem_type", "labels"),
    [("regression", [[0.5], [-2]]), ("multi_label_classification", [[0, 1], [1, 1]])],
)
def test_labels_of_other_problems(tmp_path, problem_type, labels):
    files = {"train.tsv": "sentence\tlabel\n" + "".join(f"a\t{label}\n" for label in labels)}
    assert load(tmp_path, files, problem_type=problem_type, num_labels=len(labels[0]))["labels"] == labels
    with pytest.raises(UserError, match="a list of 3 values"):
        load(tmp_path, files, problem_type=problem_type)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, r"There is no .*train\.tsv"),
        ({"train.tsv": "a\t1\n"}, "line 1 should be a header"),
        ({"train.tsv": "sentence\tlabel\n"}, "no rows"),
        ({"train.tsv": "sentence\tlabel\na\t1\na\t3\n"}, r"line 3: label is '3'.*num_labels"),
        ({"train.tsv": "sentence\tlabel\na\tb\t1\n"}, "line 2 has 3 cells"),
        ({"data_params.json": '{"version": 2}'}, "version 2"),
    ],
)
def test_faults(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        load(tmp_path, files)
