import json
import math
import string
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from modelzoo.common.pytorch import cbtorch
from modelzoo.tools import convert_checkpoint
from modelzoo.tools.eval_harness import main
from tests.modelzoo.tools.converting import run, tiny
from tests.modelzoo.transformers.pytorch.gpt2.test_model import TINY, build

lm_eval = pytest.importorskip("lm_eval")

ROWS = [
    {"text": "The United States of", "choices": ["America", "cheese", "the deep blue sea"], "answer": 0},
    {"text": "Thank you very", "choices": ["little indeed", "much"], "answer": 1},
    {"text": "Two and two make four, and a café " * 5 + "in New", "choices": ["Paris", "York"], "answer": 0},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "complete": {"output_type": "loglikelihood", "doc_to_target": " {{choices[answer]}}"},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[answer]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 5},
    },
}


def write_task(name, **keys):
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "doc_to_text": "text",
    }
    Path(f"{name}.yaml").write_text(yaml.safe_dump(task | TASKS[name] | keys))


@pytest.fixture(autouse=True)
def tasks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it takes seconds
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    for name in TASKS:
        write_task(name)


@pytest.fixture
def byte_model():
    keys = {"vocab_size": 257, "max_position_embeddings": 200, "initializer_range": 0.3}
    model = build(**keys)
    Path("model_dir/train").mkdir(parents=True)
    cbtorch.save({"model": model.state_dict()}, "model_dir/checkpoint_5.mdl")
    Path("model_dir/train/params_train.yaml").write_text(yaml.safe_dump({"model": TINY | keys}))
    return model.model


def answers(results, task):
    return json.loads(json.dumps([sample["filtered_resps"] for sample in results["samples"][task]]))


def test_converted_distilgpt2_scores_as_the_original():
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    name, files, length = "distilbert/distilgpt2", [f"{task}.yaml" for task in TASKS], 32
    convert_checkpoint.main(
        ["convert", name, "--model=gpt2", "--src-fmt=hf", "--tgt-fmt=cs-2.2", "--output-dir=out"]
    )
    (checkpoint,) = Path("out").glob("*.mdl")
    # With few positions, a short text is enough to be cut and to need two windows.
    content, params = cbtorch.load(checkpoint), yaml.safe_load(checkpoint.with_suffix(".yaml").read_text())
    table = "model.embedding_layer.position_embeddings.embed.weight"
    content["model"][table] = content["model"][table][:length]
    params["model"]["max_position_embeddings"] = length
    cbtorch.save(content, checkpoint)
    checkpoint.with_suffix(".yaml").write_text(yaml.safe_dump(params))

    main(
        [
            f"--checkpoint_path={checkpoint}",
            f"--tokenizer={name}",
            "--output_path=out",
            "--log_samples",
            "--tasks",
            *files,
        ]
    )
    ours = json.loads(Path("out/results.json").read_text())
    original = HFLM(name, device="cpu", max_length=length)
    manager = TaskManager(include_defaults=False)
    theirs = lm_eval.simple_evaluate(original, tasks=files, task_manager=manager, bootstrap_iters=0)

    assert ours["version"] == 1
    assert answers(ours, "write") == answers(theirs, "write")
    assert answers(ours, "write")[0][0].startswith(" America")
    for task in ("choose", "complete", "read"):
        torch.testing.assert_close(answers(ours, task), answers(theirs, task), rtol=1e-5, atol=1e-4)
    for task in TASKS:
        scores = {
            key: value
            for key, value in theirs["results"][task].items()
            if key.endswith(",none") and "stderr" not in key
        }
        assert {key: ours["results"][task][key] for key in scores} == pytest.approx(scores, rel=1e-4)
    assert ours["results"]["choose"]["acc,none"] == pytest.approx(2 / 3)


def test_a_model_dir_on_bytes(byte_model, capsys):
    main(
        [
            "--checkpoint-path=model_dir",
            "--tokenizer=bytes",
            "--tasks=read,write.yaml",
            "--include_path=.",
            "--limit=1",
            "--output_path=a.json",
        ]
    )
    ids = torch.tensor([256, *ROWS[0]["text"].encode()])
    loss = torch.nn.functional.cross_entropy(byte_model(ids[None, :-1])[0], ids[1:]).item()
    scores = json.loads(Path("a.json").read_text())["results"]["read"]
    assert scores["bits_per_byte,none"] == pytest.approx(loss / math.log(2))
    assert "bits_per_byte" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "task", "cause"),
    [
        (["--checkpoint_path=none.mdl"], {}, "none.mdl: there is no checkpoint"),
        (["--params=other.yaml"], {}, "does not fit this model"),
        (["--params=write.yaml"], {}, "write.yaml: model.vocab_size is missing"),
        (["--params=few.yaml"], {}, "has 257 tokens, but model.vocab_size in few.yaml is 23"),
        (["--output_path=rows.jsonl/out"], {}, "Give another --output_path"),
        (["--limit=0"], {}, "at least 1"),
        ([], {"dataset_kwargs": {"data_files": "none.jsonl"}}, "none.jsonl"),
        (["--include_path=none"], {}, "none: there is no such folder"),
        ([], {"unsafe_code": True}, "would run code"),
        ([], {"doc_to_text": "{{question}}"}, "question"),
        ([], {"generation_kwargs": {"max_gen_toks": 200}}, "max_position_embeddings is 200"),
        ([], {"generation_kwargs": {"num_beams": 4}}, "num_beams, which is not implemented"),
    ],
)
def test_bad_input(byte_model, capsys, flags, task, cause):
    Path("few.yaml").write_text(yaml.safe_dump({"model": TINY}))
    Path("other.yaml").write_text(yaml.safe_dump({"model": TINY | {"vocab_size": 300}}))
    write_task("write", **task)
    with pytest.raises(SystemExit, match="1"):
        main(["--checkpoint_path=model_dir", "--tokenizer=bytes", "--tasks=write.yaml", *flags])
    assert cause in capsys.readouterr().err


@pytest.fixture
def llama():
    """A small Llama in the folder `base`, with a tokenizer of single letters that adds a BOS token."""
    letters = ["<unk>", "<s>", "</s>", "▁", *string.ascii_letters]
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    tokenizer = transformers.LlamaTokenizer(vocabulary, merges=[], add_bos_token=True)
    model = tiny("LlamaForCausalLM", vocab_size=64, max_position_embeddings=200, tie_word_embeddings=True)
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    return model, tokenizer


def save_adapter(model, tokenizer, **settings):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "init_lora_weights": False, **settings})
    adapted = peft.get_peft_model(type(model).from_pretrained("base"), config).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.5)
    adapted.save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    return adapted


@pytest.mark.parametrize("lora", [None, {}, {"modules_to_save": ["lm_head"]}])
def test_a_hugging_face_folder(llama, lora):
    model, tokenizer = llama
    folder = "base" if lora is None else "adapter"
    if lora is not None:
        model = save_adapter(model, tokenizer, **lora)
    flags = ["--tasks=complete.yaml,write.yaml", "--limit=2", "--batch_size=2", "--log_samples"]
    main([f"--checkpoint_path={folder}", "--output_path=out", *flags])
    results = json.loads(Path("out/results.json").read_text())

    prompt, whole = (tokenizer(ROWS[1]["text"] + end, return_tensors="pt").input_ids for end in ("", " much"))
    assert prompt[0, 0] == tokenizer.bos_token_id
    losses = torch.nn.functional.cross_entropy(model(whole).logits[0, :-1], whole[0, 1:], reduction="none")
    assert float(answers(results, "complete")[1][0][0]) == pytest.approx(-losses[-5:].sum().item(), abs=1e-4)
    generated = model.generate(prompt, max_new_tokens=5, do_sample=False)[0, prompt.shape[1] :]
    assert answers(results, "write")[1] == [tokenizer.decode(generated, skip_special_tokens=True)]


def test_a_converted_llama_scores_as_the_original(llama):
    run("convert base --model llama --src-fmt hf --tgt-fmt cs-current")
    scores = []
    for path in ("base", "base_to_cs-current.mdl"):
        flags = [
            "--tokenizer=base",
            "--tasks=complete.yaml",
            "--limit=2",
            "--log_samples",
            "--output_path=out",
        ]
        main([f"--checkpoint_path={path}", *flags])
        results = json.loads(Path("out/results.json").read_text())
        scores.append([float(answer[0][0]) for answer in answers(results, "complete")])
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)


def test_an_adapter_whose_base_lacks_weights(llama, capsys):
    save_adapter(*llama)
    llama[0].save_pretrained(
        "base", state_dict={k: v for k, v in llama[0].state_dict().items() if "norm" not in k}
    )
    with pytest.raises(SystemExit, match="1"):
        main(["--checkpoint_path=adapter", "--tasks=write.yaml"])
    assert "base lacks weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "task", "cause"),
    [
        (["--params=write.yaml"], {}, "Leave out --params"),
        (["--tokenizer=bytes"], {}, "only for a .mdl file"),
        (["--checkpoint_path=model_dir"], {}, "Give --tokenizer"),
        ([], {"generation_kwargs": {"max_gen_toks": 200}}, "max_position_embeddings is 200"),
        ([], {"generation_kwargs": {"max_gen_toks": 2, "beams": 4}}, "beams"),
        ([], {"output_type": "loglikelihood", "doc_to_target": "long " * 50}, "shorter answers"),
        ([], {"output_type": "loglikelihood", "doc_to_target": "{{''}}"}, "an answer of no tokens"),
    ],
)
def test_bad_flags_and_tasks_for_a_folder(llama, byte_model, capsys, flags, task, cause):
    write_task("write", **task)
    with pytest.raises(SystemExit, match="1"):
        main(["--checkpoint_path=base", "--tasks=write.yaml", *flags])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("architecture", "flags", "cause"),
    [
        ("LlamaForCausalLM", [], "Save the model's tokenizer in its folder"),
        ("LlamaForCausalLM", ["--tokenizer=base"], "has 56 tokens, but the model in other has 30"),
        ("LlamaForSequenceClassification", [], "lacks weights of LlamaForCausalLM: lm_head.weight"),
        ("BertForMaskedLM", [], "is not causal"),
        ("T5ForConditionalGeneration", [], "should be a causal language model"),
    ],
)
def test_a_folder_that_cannot_be_scored(llama, capsys, architecture, flags, cause):
    tiny(architecture).save_pretrained("other")
    with pytest.raises(SystemExit, match="1"):
        main(["--checkpoint_path=other", "--tasks=write.yaml", *flags])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"base_model_name_or_path": "./moved/away"}, "adapter_config.json, which is ./moved/away"),
        ({"target_modules": ["q_proj"]}, "has weights that"),
        ({"task_type": "SEQ_CLS"}, "task_type SEQ_CLS"),
        ({"target_modules": ["k_proj"]}, "lacks weights"),
    ],
)
def test_an_adapter_that_cannot_be_scored(llama, capsys, settings, cause):
    save_adapter(*llama)
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(SystemExit, match="1"):
        main(["--checkpoint_path=adapter", "--tasks=write.yaml"])
    assert cause in capsys.readouterr().err
