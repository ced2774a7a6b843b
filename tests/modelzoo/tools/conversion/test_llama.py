import json
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from modelzoo.transformers.pytorch import llama
from tests.modelzoo.tools.converting import assert_same_logits, load_ours, run, there_and_back, tiny

CONFIGS = Path(llama.__file__).parent / "configs"
TO_HF = "--src-fmt cs-auto --tgt-fmt hf"
# With heads of 8, one wavelength is kept, one is blended and two are stretched.
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 100.0}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def architecture(title):
    return f"{title.capitalize()}ForCausalLM"


@pytest.mark.parametrize(
    ("title", "settings", "dtype"),
    [
        ("llama", {"num_key_value_heads": 4}, torch.float32),
        ("llama", {"head_dim": 8, "rope_parameters": LLAMA3}, torch.float32),
        ("llama", {"head_dim": 8, "rope_parameters": LLAMA3, "tie_word_embeddings": True}, torch.bfloat16),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}, torch.float32),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}, torch.float16),
        ("mistral", {"sliding_window": 3, "head_dim": 6, "hidden_size": 18}, torch.float32),
        ("mistral", {"sliding_window": None, "num_key_value_heads": 1}, torch.bfloat16),
        ("qwen2", {"tie_word_embeddings": True, "head_dim": 8}, torch.bfloat16),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}, torch.float32),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}, torch.float32),
    ],
)
def test_there_and_back_in_shards(title, settings, dtype, tmp_path):
    saved = tiny(architecture(title), **settings).to(dtype)
    saved.save_pretrained("hf", max_shard_size="2kB")
    original = type(saved).from_pretrained("hf", dtype=torch.float32)
    there_and_back(title, original, "hf", tmp_path, "--export-safetensors --hf-shard-size 2kB")
    [back] = Path("ours").glob("*_to_hf")
    assert len(list(back.glob("*.safetensors"))) > 1
    assert run(f"diff hf {back}") == 0  # also compares the dtypes


def test_the_files_of_transformers_4():
    """The older rotary keys, no prefix, and the frequencies as a buffer."""
    original = tiny("LlamaForCausalLM", head_dim=8, rope_parameters=LLAMA3, tie_word_embeddings=True)
    original.model.save_pretrained("hf")
    config = json.loads(Path("hf/config.json").read_text())
    config["rope_scaling"] = scaling = config.pop("rope_parameters")
    config["rope_theta"], scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    Path("hf/config.json").write_text(json.dumps(config))
    weights = load_file("hf/model.safetensors") | {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    save_file(weights, "hf/old.safetensors")
    run("convert hf/old.safetensors --model llama --src-fmt hf --tgt-fmt cs-current")
    assert_same_logits(load_ours("llama", Path("hf/old_to_cs-current.mdl")), original)


def convert_config(title, source, content):
    """Return the converted config.json, or the converted params."""
    Path("given.json").write_text(json.dumps(content))
    target = "cs-current" if source == "hf" else "hf"
    run(f"convert-config given.json --model {title} --src-fmt {source} --tgt-fmt {target}")
    return yaml.safe_load(next(Path().glob(f"given_to_{target}.*")).read_text())


@pytest.mark.parametrize("title", ["llama", "mistral", "qwen2"])
def test_keys_that_are_left_out_have_the_defaults_of_transformers(title):
    whole = convert_config(title, "hf", transformers.AutoConfig.for_model(title).to_dict())
    Path("given_to_cs-current.yaml").unlink()
    assert convert_config(title, "hf", {}) == whole


@pytest.mark.parametrize(
    ("title", "size"), [("llama", "llama3p2_1b"), ("mistral", "mistral_7b"), ("qwen2", "qwen2_0p5b")]
)
def test_a_standard_config_there_and_back(title, size):
    run(f"convert-config {CONFIGS}/params_{size}.yaml --model {title} {TO_HF} --output-dir .")
    config = transformers.AutoConfig.from_pretrained(f"params_{size}_to_hf.json")
    back = convert_config(title, "hf", config.to_dict())["model"]
    given = yaml.safe_load((CONFIGS / f"params_{size}.yaml").read_text())["model"]
    assert {key for key in given if back.get(key) != given[key]} == {"mixed_precision"}


@pytest.mark.parametrize(
    ("title", "settings", "cause"),
    [
        ("llama", {"model_type": "qwen3"}, "model_type is qwen3"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling.rope_type is "dynamic"'),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn"}}, 'rope_parameters.rope_type is "yarn"'),
        ("llama", {"rope_parameters": LLAMA3 | {"beta_fast": 3}}, "no rope_parameters.beta_fast"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor is missing"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling is 'linear'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"is_causal": False}, "is_causal is false"),
        ("llama", {"hidden_act": "mish"}, 'hidden_act is "mish"'),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads is 0"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config is"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types is"),
        ("qwen2", {"use_sliding_window": True}, "max_window_layers gives only some layers"),
        (
            "qwen2",
            {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"] * 16},
            "layer_types gives only some layers",
        ),
    ],
)
def test_what_csrun_cannot_express(title, settings, cause, capsys):
    with pytest.raises(SystemExit, match="1"):
        convert_config(title, "hf", settings)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("title", "settings", "cause"),
    [
        ("llama", {"rotary_dim": None}, "model.rotary_dim is 8"),
        ("llama", {"norm_type": "layernorm"}, "model.norm_type is"),
        ("llama", {"nonlinearity": "silu"}, "model.nonlinearity is"),
        ("llama", {"position_embedding_type": "alibi"}, "model.position_embedding_type is"),
        ("llama", {"use_position_embedding": False}, "model.use_position_embedding is"),
        ("llama", {"output_logits_scale": 0.5}, "model.output_logits_scale is"),
        ("llama", {"attention_sliding_window_length": 8}, "model.attention_sliding_window_length is"),
        ("llama", {"use_projection_bias_in_attention": True}, "--model qwen2"),
        ("llama", {"hidden_size": 18, "attention_inner_dim": 128}, "--model mistral"),
        ("mistral", {"use_ffn_bias": True}, "model.use_ffn_bias is"),
        ("qwen2", {}, "model.use_projection_bias_in_attention is false"),
    ],
)
def test_what_hugging_face_cannot_express(title, settings, cause, capsys):
    model = yaml.safe_load((CONFIGS / "params.yaml").read_text())["model"] | settings
    with pytest.raises(SystemExit, match="1"):
        convert_config(title, "cs-auto", {"model": model})
    assert cause in capsys.readouterr().err
