"""The folder's runs and exports, against plain transformers and peft."""

import json
import math
from pathlib import Path

import datasets
import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from csrun.errors import UserError
from csrun.trainer.recipe import UserCode
from csrun.trainer.trainer import Trainer
from modelzoo.transformers.pytorch.hugging_face import export
from modelzoo.transformers.pytorch.hugging_face.data import eval_input_dataloader, train_input_dataloader
from modelzoo.transformers.pytorch.hugging_face.model import HuggingFaceModel
from tests.modelzoo.transformers.tiny import TEXT, save_model
from tests.trainer import toy

WORDS = TEXT.split()
TEXTS = [" ".join(WORDS[n : n + 2 + n % 4]) for n in range(8)]
LLAMA = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DISTILBERT = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(model, inputs, **runconfig):
    """Return the evaluation's metrics, which are those of one batch of all the data."""
    params = {
        "model": {"pretrained": "base", **model},
        "train_input": {"batch_size": 4, "shuffle": False, **inputs},
        "eval_input": {"batch_size": 8, **inputs},
        "optimizer": {"optimizer_type": "SGD", "learning_rate": 0.5},
        "runconfig": {"target_device": "CSX", "mode": "train_and_eval", "max_steps": 4, "seed": 1}
        | {"codegen": False, "eager_fallback": False, **runconfig},
    }
    Trainer.from_params(
        params, UserCode(HuggingFaceModel, train_input_dataloader, eval_input_dataloader)
    ).run()
    return json.loads(Path("model_dir/eval/results.json").read_text())["metrics"]


def chat_batch(tokenizer, chats):
    rows = [tokenizer.apply_chat_template(chat, return_dict=False) for chat in chats]
    batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
    labels = torch.full_like(batch["input_ids"], -100)
    for number, (chat, row) in enumerate(zip(chats, rows, strict=True)):
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
        end = len(row) - row[::-1].index(tokenizer.convert_tokens_to_ids("<stop>"))
        labels[number, start:end] = torch.tensor(row[start:end])
    return {**batch, "labels": labels}


@pytest.mark.parametrize("is_adapter", [False, True])
def test_lora_on_chats_has_the_losses_of_a_plain_loop(is_adapter):
    tokenizer = save_model("base", "LlamaForCausalLM", **LLAMA, tie_word_embeddings=True)
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}] for text in TEXTS
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    for steps in (2, 4):
        metrics = run({"task": "causal_lm", "lora": {"r": 2}}, {"data": "chats.jsonl"}, max_steps=steps)

    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
    plain = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("base"), config).train()
    optimizer, losses = torch.optim.SGD(plain.parameters(), 0.5), []
    for start in (0, 4, 0, 4):
        (loss := plain(**chat_batch(tokenizer, chats[start : start + 4])).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert list(toy.scalars("model_dir/train")["loss"].values()) == pytest.approx(losses, rel=1e-5)
    saved = {name.removeprefix("model."): value for name, value in toy.saved("model_dir", 4)["model"].items()}
    torch.testing.assert_close(
        saved, {name: w.data for name, w in plain.named_parameters() if w.requires_grad}
    )

    export.main(["tuned", *["--adapter"] * is_adapter])
    assert Path("tuned/adapter_config.json").exists() == is_adapter
    tuned = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    batch = chat_batch(transformers.AutoTokenizer.from_pretrained("tuned"), chats)
    assert tuned(**batch).loss.item() == pytest.approx(metrics["loss"], rel=1e-5)
    assert metrics["eval/perplexity"] == pytest.approx(math.exp(metrics["loss"]), rel=1e-4)
    with pytest.raises(SystemExit, match="already exists"):
        export.main(["tuned"])


@pytest.mark.parametrize(
    ("name", "config", "lora"),
    [("DistilBertModel", DISTILBERT, None), ("DistilBertModel", DISTILBERT, {}), ("LlamaModel", LLAMA, {})],
)
def test_a_classifier_from_a_csv_file(name, config, lora):
    save_model("base", name, **config)
    labels = [["bad", "good", "so-so"][n % 3] for n in range(8)]
    rows = "".join(f'{label};"{text}"\r\n' for text, label in zip(TEXTS, labels, strict=True))
    Path("a.csv").write_text(f"\ufeffLabel;Text\r\n{rows};\r\n")
    metrics = run({"task": "sequence_classification", "lora": lora}, {"data": "a.csv"})
    Path("a.csv").write_text("\n".join(["text", *(f'"{text}"' for text in TEXTS)]))
    model = {"task": "sequence_classification", "lora": lora, "labels": sorted(set(labels))}
    run(model, {"data": "a.csv"}, mode="predict", seed=2)
    Path("a.csv").unlink()
    export.main(["tuned"])

    tuned = transformers.AutoModelForSequenceClassification.from_pretrained("tuned")
    batch = transformers.AutoTokenizer.from_pretrained("tuned")(TEXTS, padding=True, return_tensors="pt")
    output = tuned(**batch, labels=torch.tensor([tuned.config.label2id[label] for label in labels]))
    answers = [tuned.config.id2label[index] for index in output.logits.argmax(-1).tolist()]
    assert output.loss.item() == pytest.approx(metrics["loss"], rel=1e-5)
    assert metrics["eval/accuracy"] == sum(map(str.__eq__, answers, labels)) / 8
    lines = Path("model_dir/predict/predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["prediction"] for line in lines] == answers
    if lora is not None:
        export.main(["adapter", "--adapter"])
        names = transformers.AutoConfig.from_pretrained("adapter").id2label
        adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained("adapter", id2label=names)
        assert names == tuned.config.id2label
        torch.testing.assert_close(adapted(**batch).logits, output.logits)


def test_a_pretrained_classifier_keeps_the_order_of_its_classes():
    save_model("base", "DistilBertForSequenceClassification", **DISTILBERT, id2label={0: "pos", 1: "neg"})
    rows = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1] * 4})
    rows.cast_column("label", datasets.ClassLabel(names=["neg", "pos"])).to_parquet("a.parquet")
    model = {"pretrained": "base", "task": "sequence_classification"}
    params = {"model": model, "train_input": {"data": "a.parquet", "batch_size": 2, "shuffle": False}}
    assert next(iter(train_input_dataloader(params)))["labels"].tolist() == [1, 0]
    assert model["labels"] == ["pos", "neg"]


def test_seq2seq_from_parquet():
    sizes = {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 3,
    }
    save_model("base", "T5ForConditionalGeneration", **sizes)
    pq.write_table(pa.table({"source": TEXTS, "target": TEXTS[::-1]}), "a.parquet")
    keys = {"prompt_key": "source", "completion_key": "target", "prompt_prefix": "asks : "}
    metrics = run({"task": "seq2seq"}, {"data": "a.parquet", **keys})
    export.main(["tuned"])
    tokenizer = transformers.AutoTokenizer.from_pretrained("tuned")
    batch = tokenizer(
        [f"asks : {text}" for text in TEXTS], text_target=TEXTS[::-1], padding=True, return_tensors="pt"
    )
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    loss = transformers.AutoModelForSeq2SeqLM.from_pretrained("tuned")(**batch).loss
    assert loss.item() == pytest.approx(metrics["loss"], rel=1e-5)


def test_a_masked_language_model_gives_the_same_on_both_devices():
    save_model("base", "DistilBertForMaskedLM", **DISTILBERT)
    Path("a.txt").write_text(TEXT * 4)
    model = {"task": "masked_lm", "config": {"dropout": 0.0, "attention_dropout": 0.0}}
    inputs = {"data": "a.txt", "max_sequence_length": 12}
    compiled = run(model, inputs)
    assert run(model, inputs, target_device="CPU", autoload_last_checkpoint=False) == pytest.approx(
        compiled, rel=1e-4
    )
    assert compiled.keys() == {"loss", "eval/accuracy", "eval/perplexity"}


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        ({"pretrained": "./missing"}, "a,x\nb,y", "Cannot load"),
        ({"task": "seq2seq"}, "a,x\nb,y", "for seq2seq"),
        ({"config": {"drop_out": 0}}, "a,x\nb,y", "Did you mean dropout"),
        ({"lora": {"target_modules": ["q_lin", "vlin"]}}, "a,x\nb,y", "no layer vlin"),
        ({"lora": {"target_modules": "nothing"}}, "a,x\nb,y", "model.lora does not fit"),
        ({"task": "masked_lm", "lora": {}}, "a,x\nb,y", "lacks vocab_"),
        ({"task": "causal_lm"}, "a,x\nb,y", "is an encoder"),
        ({"config": {"hidden_dim": 8}}, "a,x\nb,y", "this run needs"),
        ({"config": {"dropout": "x"}}, "a,x\nb,y", "dropout cannot be 'x'"),
        ({"labels": ["x", "z"]}, "a,x\nb,y", "line 3 has the label 'y'"),
        ({}, "a,0.5\nb,1", "a class is a name or a whole number"),
        ({}, "a,x\nb,X", "differ only in case"),
    ],
)
def test_mistakes_are_named(model, rows, message):
    save_model("base", "DistilBertModel", **DISTILBERT)
    Path("a.csv").write_text(f"text,label\n{rows}")
    with pytest.raises(UserError, match=message):
        run({"task": "sequence_classification", **model}, {"data": "a.csv"})
