import math
import re
from pathlib import Path

import pytest
import torch
import yaml
from torch.nn import functional as F

from csrun.config.schema import check_params
from csrun.errors import UserError
from modelzoo.transformers.pytorch import t5
from modelzoo.transformers.pytorch.t5.config import _warn_of_release_1_7
from modelzoo.transformers.pytorch.t5.model import T5ForConditionalGenerationModel as Model

FOLDER = Path(t5.__file__).parent
TINY = {
    "src_vocab_size": 20,
    "extra_ids": 3,
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 24,
    "num_heads": 2,
    "encoder_num_hidden_layers": 2,
    "decoder_num_hidden_layers": 1,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 9,
    "dropout_rate": 0.0,
}
TRANSFORMER = {
    "d_kv": 8,
    "norm_type": "layernorm",
    "position_embedding_type": "fixed",
    "use_pre_encoder_decoder_layer_norm": False,
    "use_transformer_initialization": True,
    "use_ffn_bias": True,
}
INPUT = {
    "src_data_dir": "none",
    "src_vocab_file": "none",
    "src_max_sequence_length": 12,
    "tgt_max_sequence_length": 7,
    "batch_size": 4,
}


def build(**keys):
    torch.manual_seed(0)
    model = Model({"model": TINY | keys})
    for weight in model.parameters():  # so that no two norms are alike
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def padded_batch():
    generator = torch.Generator().manual_seed(1)
    source, target = (torch.randint(23, (4, n), dtype=torch.int32, generator=generator) for n in (12, 8))
    return {
        "input_ids": source,
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [1], [5], [9]])).int(),
        "decoder_input_ids": target[:, :-1],
        "decoder_attention_mask": (torch.arange(7) < torch.tensor([[7], [3], [1], [5]])).int(),
        "labels": target[:, 1:],
    }


def logits_of(model, batch):
    return model.model(batch["input_ids"], batch["attention_mask"], batch["decoder_input_ids"])


def hugging_face_name(name, gated):
    last = 2 if name.startswith("decoder") else 1
    for ours, theirs in {
        r"_embeddings\.word_embeddings": ".embed_tokens",
        r"_embeddings\.position_embed_helper": ".block.0.layer.0.SelfAttention",
        r"\.layers\.": ".block.",
        r"self_attn": "layer.0.SelfAttention",
        r"multihead_attn": "layer.1.EncDecAttention",
        r"proj_(.)\w*_dense_layer": r"\1",
        r"\.norm\.": ".final_layer_norm.",
        r"norm(\d)": lambda found: f"layer.{int(found[1]) - 1}.layer_norm",
        r"ffn\.ffn\.0\.linear_layer_for_glu": f"layer.{last}.DenseReluDense.wi_0",
        r"ffn\.ffn\.0\.linear_layer": f"layer.{last}.DenseReluDense.wi{'_1' * gated}",
        r"ffn\.ffn\.1\.linear_layer": f"layer.{last}.DenseReluDense.wo",
    }.items():
        name = re.sub(ours, theirs, name)
    return name


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("nonlinearity", ["relu", "gated-gelu"])
def test_logits_loss_and_gradients_are_those_of_transformers(nonlinearity, tied):
    transformers = pytest.importorskip("transformers")
    ours = build(
        encoder_nonlinearity=nonlinearity, share_embedding_weights=tied, mlm_loss_scaling="num_masked"
    )
    same = {key: value for key, value in TINY.items() if "layers" not in key}
    config = transformers.T5Config(
        vocab_size=23,
        num_layers=2,
        num_decoder_layers=1,
        feed_forward_proj=nonlinearity,
        tie_word_embeddings=tied,
        layer_norm_epsilon=1e-5,
        **same,
    )
    theirs = transformers.T5ForConditionalGeneration(config)
    if not tied:  # transformers unties a head only when it loads a checkpoint
        theirs.lm_head.weight = torch.nn.Parameter(torch.empty(23, 16))
    names = {name: hugging_face_name(name, nonlinearity != "relu") for name in ours.model.state_dict()}
    weights = {names[name]: value for name, value in ours.model.state_dict().items()}
    theirs.load_state_dict(weights | {"shared.weight": weights["encoder.embed_tokens.weight"]})

    batch = padded_batch()
    counts = batch["decoder_attention_mask"].bool()
    expected = theirs(**batch | {"labels": batch["labels"].long().masked_fill(~counts, -100)})
    torch.testing.assert_close(logits_of(ours, batch)[counts], expected.logits[counts])
    torch.testing.assert_close(loss := ours(batch), expected.loss)
    (loss + expected.loss).backward()
    for name, weight in ours.model.named_parameters():
        torch.testing.assert_close(weight.grad, theirs.get_parameter(names[name]).grad)


def test_the_transformer_is_that_of_torch():
    ours = build(**TRANSFORMER).model
    theirs = torch.nn.Transformer(16, 2, 2, 1, 24, dropout=0.0, batch_first=True)
    weights = ours.state_dict()
    for name, weight in theirs.state_dict().items():
        name = re.sub(r"linear(\d)", lambda found: f"ffn.ffn.{int(found[1]) - 1}.linear_layer", name)
        if name.endswith("in_proj_weight"):
            weight.copy_(torch.cat([weights[f"{name[:-14]}proj_{x}_dense_layer.weight"] for x in "qkv"]))
        elif "attn" in name and "bias" in name:
            weight.zero_()
        else:
            weight.copy_(weights[name.replace("out_proj", "proj_output_dense_layer")])
    batch = padded_batch()
    hidden = theirs(
        ours.encoder_embeddings(batch["input_ids"]),
        ours.decoder_embeddings(batch["decoder_input_ids"]),
        tgt_mask=theirs.generate_square_subsequent_mask(7),
        src_key_padding_mask=batch["attention_mask"] == 0,
        memory_key_padding_mask=batch["attention_mask"] == 0,
    )
    logits = ours(batch["input_ids"], batch["attention_mask"], batch["decoder_input_ids"])
    torch.testing.assert_close(
        logits, F.linear(hidden / 4, weights["encoder_embeddings.word_embeddings.weight"])
    )


@pytest.mark.parametrize("positions", ["relative", "fixed", "learned_absolute", "alibi", None])
def test_padding_and_later_targets_are_unseen_and_order_is_seen(positions):
    model, batch = build(position_embedding_type=positions), padded_batch()
    before = logits_of(model, batch)
    changed = {
        "input_ids": batch["input_ids"] * batch["attention_mask"],
        "decoder_input_ids": batch["decoder_input_ids"] * (torch.arange(7) < 4),
    }
    torch.testing.assert_close(logits_of(model, batch | changed)[:, :4], before[:, :4])
    rolled = logits_of(model, batch | {"input_ids": batch["input_ids"].roll(3, 1)})
    assert torch.allclose(rolled[0], before[0], atol=1e-5) == (positions is None)


def test_metrics_count_only_the_unmasked_labels_and_ignore_smoothing():
    model, batch = build(label_smoothing=0.3, mlm_loss_scaling="num_masked").eval(), padded_batch()
    counts = batch["decoder_attention_mask"].bool()
    logits = logits_of(model, batch)
    batch["labels"] = torch.where(torch.arange(7) == 0, logits.argmax(-1), (logits.argmax(-1) + 1) % 23)
    loss = model(batch).item()
    assert loss == pytest.approx(F.cross_entropy(logits[counts], batch["labels"][counts]).item())
    assert model.perplexity.compute() == pytest.approx(math.exp(loss), rel=1e-5)
    assert model.accuracy.compute() == pytest.approx(4 / 16)


def test_separate_vocabularies():
    model = build(tgt_vocab_size=30, share_encoder_decoder_embedding=False).model
    assert model.lm_head.weight is model.decoder_embeddings.word_embeddings.weight
    assert (len(model.encoder_embeddings.word_embeddings.weight), len(model.lm_head.weight)) == (23, 33)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("params", 182_080),
        ("t5_small", 60_506_624),
        ("t5_base", 222_903_552),
        ("t5_large", 737_668_096),
        ("t5_3B", 2_851_598_336),
        ("t5_11B", 11_307_321_344),
        ("transformer_base", 63_047_680),
    ],
)
def test_the_configs_have_the_published_sizes(name, weights):
    params = check_params(
        yaml.safe_load((FOLDER / "configs" / f"{name}.yaml").read_text()), Model.config_class
    )
    with torch.device("meta"):
        assert sum(weight.numel() for weight in Model(params.params).parameters()) == weights


def checked(model=None, **inputs):
    params = {"model": TINY | (model or {}), "eval_input": INPUT | inputs, "runconfig": {"mode": "eval"}}
    return check_params(params, Model.config_class)


def test_older_keys_are_read_and_the_result_can_be_read_again():
    old = {"use_t5_layer_norm": False, "enable_vts": True, "decoder_nonlinearity": "Gated-GELU"}
    result = checked(old, shuffle_buffer=9, buckets=[4])
    model = result.params["model"]
    assert (model["norm_type"], model["decoder_nonlinearity"]) == ("layernorm", "geglu_new")
    assert (model["src_max_position_embeddings"], model["tgt_max_position_embeddings"]) == (12, 7)
    assert set(result.ignored_keys) == {"model.enable_vts", "eval_input.shuffle_buffer", "eval_input.buckets"}
    assert check_params(result.params, Model.config_class).params["model"] == model


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        ({"use_t5_layer_norm": True, "norm_type": "layernorm"}, {}, "use_t5_layer_norm means rmsnorm"),
        ({"tgt_vocab_size": 9}, {}, "share_encoder_decoder_embedding should be false"),
        ({"relative_attention_num_buckets": 64}, {}, "relative_attention_max_distance"),
        ({"position_embedding_type": "rotary"}, {}, "model.position_embedding_type is 'rotary'"),
        (TRANSFORMER | {"tgt_max_position_embeddings": 6}, {}, "eval_input.tgt_max_sequence_length is 7"),
        ({}, {"src_max_sequence_length": "long"}, "eval_input.src_max_sequence_length is 'long'"),
        ({}, {"tgt_vocab_file": "x"}, "eval_input.tgt_vocab_file is not a known key"),
    ],
)
def test_bad_params_are_named(model, inputs, message):
    with pytest.raises(UserError, match=message):
        checked(model, **inputs)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_transformer_of_release_1_7_gets_a_warning(norm_first, caplog):
    _warn_of_release_1_7.cache_clear()
    keys = {"use_t5_layer_norm": False, "use_pre_encoder_decoder_layer_norm": norm_first}
    Model({"model": TINY | TRANSFORMER | keys})
    assert ("release 1.7" in caplog.text) == norm_first
