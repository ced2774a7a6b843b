import json
import resource
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from safetensors.torch import save_file

from csrun.model_api.metrics import collect_metrics
from modelzoo.common.pytorch import cbtorch
from modelzoo.common.registry import registry
from tests.checkpoint.old_format import write_old
from tests.modelzoo.tools.converting import assert_same_logits, load_ours, run, there_and_back, tiny

FROM_HF = "--src-fmt hf --tgt-fmt cs-current"
TO_HF = "--src-fmt cs-2.2 --tgt-fmt hf"
BERT = {"vocab_size": 30, "hidden_size": 8, "num_heads": 2, "num_hidden_layers": 1, "filter_size": 4}
T5 = {"src_vocab_size": 26, "extra_ids": 4, "d_model": 8, "d_kv": 4, "d_ff": 4, "num_heads": 2}
OURS = {"gpt2": BERT, "bert": BERT, "roberta": BERT, "t5": T5 | {"encoder_num_hidden_layers": 1}}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def refusal(capsys):
    def refusal(line):
        before = set(Path().rglob("*"))
        with pytest.raises(SystemExit, match="1"):
            run(line)
        assert set(Path().rglob("*")) == before
        return capsys.readouterr().err

    return refusal


def save_ours(title, **settings):
    params = {"model": OURS[title] | settings}
    Path("params.yaml").write_text(yaml.safe_dump(params))
    torch.manual_seed(0)
    with collect_metrics():
        model = registry.get_model_class(title)(params).eval()
    for weight in model.parameters():
        weight.data.normal_(std=0.5)
    cbtorch.save({"model": model.state_dict(), "global_step": 3}, "ours.mdl")
    return model


def edit_config(**settings):
    path = Path("hf/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    ("title", "architecture", "settings"),
    [
        ("gpt2", "GPT2LMHeadModel", {}),
        (
            "gpt3",
            "GPT2LMHeadModel",
            {"tie_word_embeddings": False, "n_inner": 5, "scale_attn_weights": False},
        ),
        (
            "gpt2",
            "GPT2LMHeadModel",
            {"activation_function": "relu2", "scale_attn_by_inverse_layer_idx": True},
        ),
        ("bert", "BertForPreTraining", {"hidden_act": "relu"}),
        ("bert", "BertForMaskedLM", {"type_vocab_size": 3, "max_position_embeddings": 8}),
        ("roberta", "RobertaForMaskedLM", {"hidden_act": "silu", "type_vocab_size": 1}),
        ("bert/classifier", "BertForSequenceClassification", {"num_labels": 3}),
        ("bert/classifier", "BertForSequenceClassification", {"num_labels": 1}),
        ("t5", "T5ForConditionalGeneration", {"relative_attention_num_buckets": 4, "vocab_size": 130}),
        ("t5", "T5ForConditionalGeneration", {"feed_forward_proj": "gated-gelu"}),
    ],
)
def test_there_and_back(title, architecture, settings, tmp_path):
    original = tiny(architecture, **settings)
    original.save_pretrained("hf")
    there_and_back(title, original, "hf", tmp_path, flags="--export-safetensors")


@pytest.mark.parametrize(
    ("title", "settings", "architecture"),
    [
        (
            "gpt2",
            {"embeddings_scale": None, "mixed_precision": True, "use_bfloat16": True},
            "GPT2LMHeadModel",
        ),
        ("bert", {"disable_nsp": True}, "BertForMaskedLM"),
        ("bert", {"pooler_nonlinearity": "tanh", "share_embedding_weights": False}, "BertForPreTraining"),
        (
            "t5",
            {"encoder_nonlinearity": "geglu", "share_embedding_weights": False},
            "T5ForConditionalGeneration",
        ),
        (
            "t5",
            {"encoder_nonlinearity": "geglu_new", "use_t5_layer_norm": True},
            "T5ForConditionalGeneration",
        ),
    ],
)
def test_a_model_that_was_trained_here(title, settings, architecture, tmp_path):
    ours = save_ours(title, **settings)
    run(f"convert ours.mdl --model {title} {TO_HF} --config params.yaml --hf-shard-size 1kB")
    assert json.loads(Path("ours_to_hf/config.json").read_text())["architectures"] == [architecture]
    assert len(list(Path("ours_to_hf").glob("pytorch_model-*.bin"))) > 1
    theirs = getattr(transformers, architecture).from_pretrained("ours_to_hf")
    assert_same_logits(theirs, ours.model)
    theirs.save_pretrained("saved again", max_shard_size="1kB")
    there_and_back(title, theirs, "'saved again'", tmp_path)


def test_the_files_of_older_transformers():
    """No prefix, gamma and beta, buffers, both names of a tied weight, and torch's first format."""
    original = tiny("BertForPreTraining")
    original.config.save_pretrained(".")
    weights = {"embeddings.position_ids": torch.arange(512)[None]}
    for name, weight in original.state_dict().items():
        name = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        weights[name.removeprefix("bert.")] = weight.clone()
    torch.save(weights, "pytorch_model.bin", _use_new_zipfile_serialization=False)
    run("convert pytorch_model.bin --model BERT --src_fmt HF --tgt-fmt=cs-2.2 --config config.json")
    Path("config_to_cs-2.2.yaml").rename("pytorch_model_to_cs-2.2.yaml")
    assert_same_logits(load_ours("bert", Path("pytorch_model_to_cs-2.2.mdl")), original)


def test_a_pretrained_encoder_for_a_classifier(caplog):
    original = tiny("BertForPreTraining")
    original.save_pretrained("hf")
    run(f"convert hf/model.safetensors --model bert-sequence-classifier {FROM_HF}")
    weights = cbtorch.load("hf/model_to_cs-current.mdl")["model"]
    assert torch.equal(weights["model.bert.embed_ln_f.bias"], original.bert.embeddings.LayerNorm.bias)
    assert "start at random: model.classifier.weight, model.classifier.bias" in caplog.text
    assert "does not have them: cls." in caplog.text


def test_older_releases_and_back():
    model = save_ours("t5", use_t5_layer_norm=False)
    state = cbtorch.load("ours.mdl") | {"optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}}
    cbtorch.save(state, "ours.mdl")
    optimizer = {"beta1": 0.8, "beta2": 0.9, "weight_decay_rate": 0.1, "learning_rate": [{"steps": 5}]}
    with Path("params.yaml").open("a") as file:
        yaml.safe_dump({"optimizer": optimizer}, file)

    run("convert ours.mdl --model t5 --src-fmt cs-2.2 --tgt-fmt cs-1.7 --config params.yaml")
    old = torch.load("ours_to_cs-1.7.mdl")["model"]
    assert len(old) == len(model.state_dict())
    assert "relative_position_decoder.relative_attention_bias.weight" in old

    run("convert ours_to_cs-1.7.mdl --model t5 --src-fmt cs-1.7 --tgt-fmt cs-2.2 --config params.yaml")
    assert run("diff ours.mdl ours_to_cs-1.7_to_cs-2.2.mdl") == 0
    params = yaml.safe_load(Path("params_to_cs-2.2.yaml").read_text())
    assert params["model"]["norm_type"] == "layernorm"
    respelled = {"betas": [0.8, 0.9], "weight_decay": 0.1, "learning_rate": [{"total_iters": 5}]}
    assert params["optimizer"] == respelled


def test_release_1_7_keeps_its_meaning():
    save_ours("t5", use_pre_encoder_decoder_layer_norm=True)
    with Path("params.yaml").open("a") as file:
        yaml.safe_dump({"optimizer": {"optimizer_type": "adamw"}}, file)
    run("convert-config params.yaml --model t5 --src-fmt cs-1.7 --tgt-fmt cs-2.2")
    run("convert-config params_to_cs-2.2.yaml --model t5 --src-fmt cs-2.2 --tgt-fmt cs-1.7")
    new, old = (yaml.safe_load(Path(f"params_to_cs-2.2{end}.yaml").read_text()) for end in ("", "_to_cs-1.7"))
    assert [each["model"]["use_pre_encoder_decoder_layer_norm"] for each in (new, old)] == [False, True]
    assert new["optimizer"]["correct_bias"] is False


def test_from_an_older_hdf5_format(caplog):
    model = save_ours("gpt2")
    weights = {name.replace(".embed.", "."): weight for name, weight in model.state_dict().items()}
    del weights["model.lm_head.weight"]
    write_old("old.mdl", weights, step=3)
    run("convert old.mdl --model gpt2 --src-fmt cs-1.9 --tgt-fmt cs-current --config params.yaml")
    assert "Left out: lr_scheduler, optimizer" in caplog.text
    assert run("diff ours.mdl old_to_cs-current.mdl") == 0


def test_a_config_alone():
    tiny("GPT2LMHeadModel", n_inner=20, attn_pdrop=0.3).config.save_pretrained(".")
    run(f"convert-config config.json --model gpt2 {FROM_HF}")
    run(f"convert-config config_to_cs-current.yaml --model gpt2 {TO_HF}")
    original, back = (
        json.loads(Path(f"config{end}.json").read_text()) for end in ("", "_to_cs-current_to_hf")
    )
    assert {key for key in back if back[key] != original.get(key)} == {
        "architectures",
        "bos_token_id",
        "eos_token_id",
    }


@pytest.mark.parametrize(
    ("title", "key", "value"),
    [
        ("gpt2", "position_embedding_type", "rotary"),
        ("gpt2", "use_ffn_bias", False),
        ("gpt2", "output_logits_scale", 0.1),
        ("gpt2", "nonlinearity", "swiglu"),
        ("bert", "pooler_nonlinearity", "gelu"),
        ("bert", "mask_padding_in_positional_embed", True),
        ("roberta", "disable_nsp", False),
        ("t5", "norm_type", "layernorm"),
        ("t5", "decoder_nonlinearity", "gelu"),
    ],
)
def test_a_setting_that_hugging_face_lacks(title, key, value, refusal):
    Path("params.yaml").write_text(yaml.safe_dump({"model": OURS[title] | {key: value}}))
    assert f"params.yaml: model.{key} is {json.dumps(value)}" in refusal(
        f"convert-config params.yaml --model {title} {TO_HF}"
    )


@pytest.mark.parametrize(
    ("title", "settings", "cause"),
    [
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is true"),
        ("gpt2", {"activation_function": ["x"]}, "activation_function is"),
        ("bert", {}, "model_type is gpt2, but --model bert"),
        ("gpt2", {"n_embd": 12}, "[30, 8] in the checkpoint, [30, 12] in the model"),
        ("gpt2", {"n_layer": 3}, "only in the model: model.transformer_decoder.layers.2"),
        ("gpt2", {"n_layer": 1}, "--drop-unmatched-keys"),
        ("gpt2", {"vocab_size": 10**30}, "should be at most"),
        ("gpt2", {"n_head": "many"}, "num_heads is 'many'"),
        ("gpt2", {"tie_word_embeddings": True}, "their values differ"),
    ],
)
def test_a_config_that_does_not_do(title, settings, cause, refusal):
    tiny("GPT2LMHeadModel", tie_word_embeddings=False).save_pretrained("hf")
    edit_config(**settings)
    assert cause in refusal(f"convert hf --model {title} {FROM_HF}")


def test_unmatched_weights_can_be_dropped():
    tiny("GPT2Model").save_pretrained("hf")
    edit_config(n_layer=1)
    run(f"convert hf/ --model gpt2 {FROM_HF} --drop-unmatched-keys")
    assert len(load_ours("gpt2", Path("hf_to_cs-current.mdl")).transformer_decoder.layers) == 1


def test_files_that_do_not_do(refusal):
    save_ours("bert")
    tiny("GPT2LMHeadModel").save_pretrained("hf", max_shard_size="1kB")
    line = f"convert hf --model gpt2 {FROM_HF}"
    assert "only in the checkpoint: model.bert_encoder" in refusal(
        f"convert ours.mdl --model gpt2 {TO_HF} --config params.yaml"
    )
    assert "--src-fmt" in refusal(f"convert ours.mdl --model bert {FROM_HF}")
    assert "--config" in refusal(f"convert ours.mdl --model bert {TO_HF}")
    assert "There is no hf/absent" in refusal(f"convert hf/absent --model gpt2 {FROM_HF}")
    assert "Did you mean gpt2" in refusal(f"convert hf --model gpt-2 {FROM_HF}")
    assert "should be one of hf" in refusal("convert hf --model gpt2 --src-fmt hf --tgt-fmt cs-9")
    shard = min(Path("hf").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard}: it is truncated" in refusal(line)
    shard.unlink()
    assert f"Cannot read the checkpoint {shard}" in refusal(line)
    Path("hf/model.safetensors.index.json").write_text('{"weight_map": {"w": "../ours.mdl"}}')
    assert "not a file beside it" in refusal(line)


@pytest.mark.parametrize("flags", ["--tgt-fmt hf", "--tgt-fmt hf --export-safetensors", "--tgt-fmt cs-2.2"])
def test_nothing_is_overwritten_or_half_written(flags, refusal):
    save_ours("gpt2")
    line = f"convert ours.mdl --model gpt2 --src-fmt cs-auto {flags} --config params.yaml"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        message = refusal(line)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "has room" in message
    run(line)
    assert "is not overwritten" in refusal(line)


def test_diff(capsys):
    weights = {"same": torch.tensor([float("nan"), 1]), "near": torch.ones(2), "size": torch.ones(1)}
    save_file(weights, "a.safetensors")
    torch.save(weights | {"near": torch.tensor([1, 1 + 2**-20]), "size": torch.ones(2), "step": 1}, "b.mdl")
    assert run("diff a.safetensors b.mdl") == 1
    assert sorted(capsys.readouterr().out.splitlines()[:-1]) == [
        "near: 1 of 2 values differ, by up to 9.54e-07",
        "size: torch.float32 [1] and torch.float32 [2]",
        "step: only in b.mdl",
    ]
    run("diff a.safetensors b.mdl --tensor_comparison_op allclose")
    assert "near" not in capsys.readouterr().out


def test_list(capsys):
    run("list")
    assert {"gpt2, gpt3", "bert", "roberta", "t5"} < set(capsys.readouterr().out.splitlines())
    run("list t5 --hide-notes")
    assert len(capsys.readouterr().out.splitlines()) == 3
