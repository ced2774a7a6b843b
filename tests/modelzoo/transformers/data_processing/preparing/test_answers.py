"""prepare_data.py on whole documents, prompts with completions, and chats."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import yaml

from modelzoo.transformers.data_processing.hugging_face_processors import (
    HuggingFaceDataProcessor,
    HuggingFaceIterableDataProcessor,
)
from modelzoo.transformers.data_processing.processors import GptHDF5DataProcessor
from modelzoo.transformers.data_processing.text_to_hdf5 import main
from tests.modelzoo.transformers.data_processing.test_text_to_hdf5 import convert, examples, tokens
from tests.modelzoo.transformers.tiny import TEXT, save_tokenizer

CHAT = [
    {"role": "system", "content": "the fox"},
    {"role": "user", "content": "what is red ?"},
    {"role": "assistant", "content": " a "},  # it is also in the role's name, and the template trims it
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "green is not"},
]


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_tokenizer("tok")


def prepare(records, *flags, to="out"):
    lines = "".join(json.dumps(record) + "\n" for record in records)
    convert("a.jsonl", lines, "--tokenizer=tok", "--max_sequence_length=64", *flags, to=to)
    return examples(to)


def answers(tokenizer, example):
    return " ".join(tokenizer.decode(example[2][example[1] == 1]).split())


@pytest.mark.parametrize("space", [" ", ""])
@pytest.mark.parametrize("form", ["<s> $A", "<s> $A </s>"])
def test_a_long_document_has_the_tokens_of_its_whole_text(form, space):
    tokenizer = save_tokenizer("tok", form=form)
    texts = [space.join(random.Random(0).choices(TEXT.split(), k=45_000)), "a dog"]
    prepare([{"text": text} for text in texts], "--max_sequence_length=999")
    assert tokens() == [
        n for text in texts for n in [*tokenizer(text)["input_ids"], *[1] * ("</s>" not in form)]
    ]


def test_text_goes_first_unless_another_key_is_named(tokenizer, capsys):
    both = {"text": "a dog", "prompt": "red", "completion": "green"}
    (example,) = prepare([both, {"text": ""}, {"text": None}])
    assert answers(tokenizer, example) == "a dog</s>"
    assert "Read 3 record(s): 2 dropped as empty." in capsys.readouterr().out
    (example,) = prepare([both], "--completion_key=completion", to="other")
    assert answers(tokenizer, example) == "green <stop>"


def test_a_turn_of_no_weight_is_left_out(tokenizer):
    (example,) = prepare([{"messages": [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]}])
    assert answers(tokenizer, example) == "green is not <stop>"


SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}.get(t["role"], t["role"]), "value": t["content"]}
    for t in CHAT
]


@pytest.mark.parametrize("record", [{"messages": CHAT}, {"conversations": SHAREGPT}])
def test_a_chat_has_its_loss_on_the_answers_and_their_ends(tokenizer, record, capsys):
    (example,) = prepare([record, {"messages": CHAT[:2]}])
    whole = tokenizer.apply_chat_template(CHAT, return_dict=False)
    assert (
        example[0][: len(whole) - 1].tolist() == whole[:-1]
        and example[2][: len(whole) - 1].tolist() == whole[1:]
    )
    assert answers(tokenizer, example) == "a <stop>green is not <stop>"
    assert "Read 2 record(s): 1 dropped with an empty part or no answer." in (
        shown := capsys.readouterr().out
    )
    assert "⟦green is not <stop>⟧" in shown


@pytest.mark.parametrize(
    ("flags", "text", "answer"),
    [
        ([], "<s> user:\nwhat ? <stop> \nassistant:\nred <stop>", "red <stop>"),
        (["--sep_token", " : "], "<s> what ? : red</s>", "red</s>"),
    ],
)
def test_a_prompt_and_its_completion(tokenizer, flags, text, answer):
    (example,) = prepare([{"Q": "what ?", "A": "red"}], "--prompt_key=q", "--completion_key=a", *flags)
    assert tokenizer.decode(example[0]).startswith(text) and answers(tokenizer, example) == answer


@pytest.mark.parametrize(
    ("rule", "said", "kept"),
    [
        ("drop", "2 dropped as too long", 1),
        ("keep_start", "1 dropped as too long, 1 truncated", 2),
        ("keep_end", "2 truncated", 3),
    ],
)
def test_records_that_are_too_long_are_counted(capsys, rule, said, kept):
    pairs = [("a", "b"), ("a", "dog " * 99), ("dog " * 99, "b")]
    assert len(prepare([{"prompt": p, "completion": c} for p, c in pairs], f"--too_long={rule}")) == kept
    assert said in capsys.readouterr().out


def pairs(count):
    words = random.Random(0).choices
    return [
        {"prompt": " ".join(words(TEXT.split(), k=n % 5 + 1)), "completion": "red " * (n % 3 + 1)}
        for n in range(count)
    ]


def test_packing_keeps_every_record_whole():
    apart, packed = (
        prepare(pairs(90), "--sep_token=:"),
        prepare(pairs(90), "--sep_token=:", "--pack", to="packed"),
    )
    found = []
    for rows in packed:
        for start in np.flatnonzero((rows[4] == 0) & (rows[3] > 0)):
            size = rows[3, start] + 1
            assert rows[3:, start : start + size].tolist() == [[*range(size)][::-1], [*range(size)]]
            found.append(rows[:3, start : start + size].tolist())
    assert sorted(found) == sorted(rows[:, : np.flatnonzero(rows[1])[-1] + 1].tolist() for rows in apart)
    assert len(packed) < len(apart) / 4
    settings = {"data_dir": "packed", "batch_size": 2, "use_vsl": True}
    assert len(next(iter(GptHDF5DataProcessor(settings, reads_spans=True).create_dataloader()))) == 5


@pytest.mark.parametrize("processor", [HuggingFaceDataProcessor, HuggingFaceIterableDataProcessor])
@pytest.mark.parametrize(("shuffle", "workers"), [(False, 0), (True, 2)])
def test_reading_directly_gives_the_prepared_examples(processor, shuffle, workers):
    def real_parts(rows):
        return [example[:, : np.flatnonzero(example[1])[-1] + 1].tolist() for example in rows]

    prepared = real_parts(prepare(pairs(20)))
    settings = {"data": "a.jsonl", "tokenizer": "tok", "max_sequence_length": 64, "batch_size": 5}
    loader = processor(settings | {"shuffle": shuffle, "num_workers": workers}).create_dataloader()
    direct = real_parts(np.concatenate([np.stack(list(batch.values()), 1) for batch in loader]))
    assert sorted(direct) == sorted(prepared) and (direct == prepared) != shuffle


@pytest.mark.parametrize("is_iterable", [False, True])
def test_a_subclass_brings_its_own_data_set(is_iterable):
    import datasets

    class Mine(HuggingFaceDataProcessor):
        def __init__(self, params):
            rows = datasets.Dataset.from_dict({"input_ids": [[n, n] for n in range(params["rows"])]})
            self.dataset = rows.to_iterable_dataset() if is_iterable else rows
            super().__init__(params)

    batches = [
        batch["input_ids"]
        for batch in Mine({"rows": 12, "batch_size": 4, "shuffle": True}).create_dataloader()
    ]
    firsts = [int(row[0]) for batch in batches for row in batch]
    assert batches[0].shape == (4, 2) and sorted(firsts) == [*range(12)] != firsts


HOOKS = "cerebras.modelzoo.data_preparation.data_preprocessing.hooks"


def by_params(content, *words):
    Path("p.yaml").write_text(yaml.safe_dump(content))
    main([*words, "p.yaml"])
    return examples("theirs")


def test_the_params_of_release_2_2():
    expected = prepare(pairs(30), "--sep_token=:", "--pack", "--min_sequence_len=10")
    content = {
        "setup": {"input_dir": "a.jsonl", "output_dir": "theirs", "processes": 64},
        "processing": {
            "huggingface_tokenizer": "tok",
            "max_seq_length": 64,
            "short_seq_prob": 0.0,
            "shuffle": True,
        },
        "dataset": {
            "prompt_key": "prompt",
            "completion_key": "completion",
            "sep_token": ":",
            "use_ftfy": False,
        },
    }
    np.testing.assert_equal(by_params(content, "Summarization_VSL", "--params"), expected)


@pytest.mark.parametrize(
    ("mode", "hook", "keys", "broken", "record"),
    [
        ("finetuning", "chat", {"multi_turn_key": "turns"}, {"turns": CHAT}, {"messages": CHAT}),
        (
            "pretraining",
            "text",
            {"text_key": "body"},
            {"body": "\uff52\uff45\uff44 " * 50},
            {"text": "red " * 50},
        ),
    ],
)
def test_the_params_of_release_2_10(mode, hook, keys, broken, record):
    expected = prepare([record])
    Path("a.jsonl").write_text(json.dumps(broken))
    processing = {"huggingface_tokenizer": "tok", "max_seq_length": 64, "read_hook_kwargs": keys}
    content = {
        "setup": {"data": {"type": "local", "source": "a.jsonl"}, "mode": mode, "output_dir": "theirs"},
        "processing": processing | {"read_hook": f"{HOOKS}:{hook}_read_hook"},
    }
    np.testing.assert_equal(by_params(content, "--config"), expected)
    for change, cause in [
        ({"read_hook": "os:system"}, "does not run"),
        ({"inverted_mask": True}, "inverted_mask"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            by_params(content | {"processing": processing | change}, "--config")
