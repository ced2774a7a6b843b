"""Tiny Hugging Face models, and a conversion there and back that checks what it can on the way."""

import shlex

import torch
import transformers
import yaml

from csrun.config.schema import check_params
from csrun.model_api.metrics import collect_metrics
from modelzoo.common.pytorch import cbtorch
from modelzoo.common.registry import registry
from modelzoo.tools.convert_checkpoint import main

TINY = {
    "gpt2": {"n_embd": 8, "n_head": 2, "n_layer": 2, "n_positions": 16, "bos_token_id": 0, "eos_token_id": 0},
    "bert": {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 12},
    "t5": {"d_model": 8, "d_kv": 6, "d_ff": 12, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 3},
}
TINY["roberta"] = TINY["bert"]
TINY["llama"] = TINY["bert"] | {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY["mistral"] = TINY["qwen2"] = TINY["llama"]
IDS = torch.tensor([[5, 9, 3, 22, 17, 8], [7, 4, 29, 11, 1, 1]])  # 1 is padding


def run(line):
    return main(shlex.split(line))


def tiny(architecture, **settings):
    """No two weights are alike, so that none can stand in for another."""
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = kind(
        kind.config_class(**{"vocab_size": 30, **TINY[kind.config_class.model_type], **settings})
    ).eval()
    for weight in model.parameters():
        weight.data.normal_(std=0.5)
    return model


def load_ours(title, stem):
    """The params must be ones that run.py accepts."""
    model_class = registry.get_model_class(title)
    params = check_params(
        yaml.safe_load(stem.with_suffix(".yaml").read_text()), model_class.config_class
    ).params
    with torch.device("meta"), collect_metrics():
        model = model_class(params).eval()
    model.load_state_dict(cbtorch.load(stem.with_suffix(".mdl"))["model"], assign=True)
    return model.model.float()


@torch.no_grad()
def logits(model, ids=IDS):
    """Of either side's model."""
    inputs = {"input_ids": ids, "attention_mask": (ids != 1).long()}
    kind = type(model).__name__
    if kind.startswith("GPT2") or kind.endswith("ForCausalLM"):
        output = model(ids)
    elif kind.startswith("T5"):
        output = model(**inputs, decoder_input_ids=ids[:, 1:5])
    else:
        config = getattr(model, "config", None)
        has_segments = config.type_vocab_size > 1 if config else True
        output = model(**inputs, token_type_ids=(ids > 8).long() * has_segments)
    parts = output.values() if isinstance(output, dict) else output if isinstance(output, tuple) else [output]
    return [part for part in parts if isinstance(part, torch.Tensor)][: 1 if kind.startswith("T5") else 2]


def assert_same_logits(first, second, ids=IDS):
    torch.testing.assert_close(logits(first, ids), logits(second, ids), rtol=0, atol=1e-4)


def there_and_back(title, original, source, folder, flags="", ids=IDS):
    run(f"convert {source} --model {title} --src-fmt hf --tgt-fmt cs-current --output-dir {folder}/ours")
    [converted] = folder.glob("ours/*.mdl")
    assert_same_logits(load_ours(title, converted), original, ids)

    run(f"convert '{converted}' --model {title} --src-fmt cs-auto --tgt-fmt hf {flags}")
    [returned] = folder.glob("ours/*_to_hf")
    back, report = type(original).from_pretrained(returned, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    weights = back.state_dict()
    assert [name for name, weight in original.state_dict().items() if not weight.equal(weights[name])] == []
    assert_same_logits(back, original, ids)
