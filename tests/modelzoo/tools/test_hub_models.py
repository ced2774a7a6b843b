"""The converter on real models, which the hub gives by name."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from modelzoo.transformers.data_processing.dataset_to_hdf5 import convert_dataset_to_HDF5
from tests.modelzoo.tools.converting import run, there_and_back

ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.timeout(900)  # the first run downloads them


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    shutil.rmtree(tmp_path)  # gigabytes, which pytest would keep


@pytest.mark.parametrize(
    ("title", "name", "architecture"),
    [
        ("gpt2", "distilbert/distilgpt2", "GPT2LMHeadModel"),
        ("bert", "google-bert/bert-base-uncased", "BertForPreTraining"),
        ("t5", "google-t5/t5-small", "T5ForConditionalGeneration"),
    ],
)
def test_the_same_logits_and_the_same_tensors_back(title, name, architecture, folder):
    original = getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32)
    there_and_back(title, original, name, folder, "--export-safetensors")


def test_smollm2_there_and_back(folder):
    """On text, because on arbitrary ids transformers' own attention kernels differ by over 1e-4."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    original = transformers.LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = "The capital of France is Paris, and the capital of Italy is"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    there_and_back("llama", original, name, folder, "--export-safetensors", ids)


def test_distilgpt2_is_fine_tuned_and_then_generates_in_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    ids = torch.tensor(tokenizer.encode("The wafer is simulated; training is real"))
    examples = [{"input_ids": ids[:-1], "labels": ids[1:]}] * 4
    convert_dataset_to_HDF5(examples, "data/train", num_workers=0)

    run("convert distilbert/distilgpt2 --model gpt2 --src-fmt hf --tgt-fmt cs-current")
    params = yaml.safe_load(Path("distilgpt2_to_cs-current.yaml").read_text())
    params["train_input"]["batch_size"] = 2
    params["model"] |= {"dropout_rate": 0, "embedding_dropout_rate": 0, "attention_dropout_rate": 0}
    params["optimizer"] = {"optimizer_type": "SGD", "learning_rate": 0.03, "max_gradient_norm": 1}
    params["runconfig"] |= {"max_steps": 3, "num_stages": 2, "codegen": False}
    Path("params.yaml").write_text(yaml.safe_dump(params))
    Path("site.yaml").write_text("version: 1\n")
    line = (
        "csrun_wse --admin-defaults=site.yaml python-pt RUN --params params.yaml --is_pretrained_checkpoint"
    )
    words = [ROOT / "modelzoo/transformers/pytorch/gpt2/run.py" if w == "RUN" else w for w in line.split()]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run([*words, "--checkpoint_path=distilgpt2_to_cs-current.mdl"], env=environment, check=True)

    run("convert model_dir/checkpoint_3.mdl --model gpt2 --src-fmt cs-auto --tgt-fmt hf --export-safetensors")
    original, tuned = map(
        transformers.AutoModelForCausalLM.from_pretrained,
        ["distilbert/distilgpt2", "model_dir/checkpoint_3_to_hf"],
    )
    assert tuned(ids[None], labels=ids[None]).loss < original(ids[None], labels=ids[None]).loss - 1
    text = tokenizer.decode(tuned.generate(ids[None, :3], max_new_tokens=4, do_sample=False)[0])
    assert text.startswith("The wafer is ")
