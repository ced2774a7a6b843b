"""The converter of T5, and of T5 1.1 with its gated feed-forward layers and untied output layer."""

from collections.abc import Iterator, Sequence
from typing import Any

from csrun.checkpoint.lazy import same_values
from csrun.errors import UserError
from modelzoo.tools.conversion.base import ACTIVATIONS, ConfigKey, Converter, RawConfig, refuse, require_value
from modelzoo.tools.conversion.weight_names import WeightName, Weights

_GATED = {"gelu": "geglu", "gelu_new": "geglu_new", "relu": "reglu", "silu": "swiglu", "linear": "liglu"}
_SENTINELS = 100  # in T5's tokenizer. Hugging Face's vocab_size includes them, and the zoo's does not
_PROJECTIONS = {"q": "q", "k": "k", "v": "v", "output": "o"}
_ATTENTIONS = (("self_attn", "SelfAttention"), ("multihead_attn", "EncDecAttention"))


def _stack_names(side: str, attentions: int, is_gated: bool) -> Iterator[WeightName]:
    zoo, hf = f"{side}.layers.*", f"{side}.block.*.layer"
    yield WeightName(f"{side}_embeddings.word_embeddings", f"shared {side}.embed_tokens")
    yield WeightName(
        f"{side}_embeddings.position_embed_helper.relative_attention_bias",
        f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
    )
    for number, (zoo_kind, hf_kind) in enumerate(_ATTENTIONS[:attentions]):
        for zoo_part, hf_part in _PROJECTIONS.items():
            zoo_name = f"{zoo}.{zoo_kind}.proj_{zoo_part}_dense_layer"
            yield WeightName(zoo_name, f"{hf}.{number}.{hf_kind}.{hf_part}")
    for number in range(attentions + 1):
        yield WeightName(f"{zoo}.norm{number + 1}", f"{hf}.{number}.layer_norm")
    dense = f"{hf}.{attentions}.DenseReluDense"
    yield WeightName(f"{zoo}.ffn.ffn.0.linear_layer_for_glu", f"{dense}.wi_0")
    yield WeightName(f"{zoo}.ffn.ffn.0.linear_layer", f"{dense}.wi_1" if is_gated else f"{dense}.wi")
    yield WeightName(f"{zoo}.ffn.ffn.1.linear_layer", f"{dense}.wo")
    yield WeightName(f"{side}.norm", f"{side}.final_layer_norm")


class T5(Converter):
    model_names = ("t5",)
    note = "T5ForConditionalGeneration. It needs rmsnorm, relative positions and one table for both sides."
    model_class = "modelzoo.transformers.pytorch.t5.model:T5ForConditionalGenerationModel"
    model_type = "t5"
    architecture = "T5ForConditionalGeneration"
    hf_unused = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"

    config_keys = (
        ConfigKey("src_vocab_size", "vocab_size", 32128),
        ConfigKey("d_model", "d_model", 512),
        ConfigKey("d_kv", "d_kv", 64),
        ConfigKey("d_ff", "d_ff", 2048),
        ConfigKey("num_heads", "num_heads", 8),
        ConfigKey("encoder_num_hidden_layers", "num_layers", 6),
        ConfigKey("decoder_num_hidden_layers", "num_decoder_layers", None),
        ConfigKey("relative_attention_num_buckets", "relative_attention_num_buckets", 32),
        ConfigKey("relative_attention_max_distance", "relative_attention_max_distance", 128),
        ConfigKey("layer_norm_epsilon", "layer_norm_epsilon", 1e-6),
        ConfigKey("share_embedding_weights", "tie_word_embeddings", True),
        ConfigKey("dropout_rate", "dropout_rate", 0.1),
    )
    handled_keys = """
        tgt_vocab_size extra_ids encoder_nonlinearity decoder_nonlinearity relu_dropout_rate use_t5_layer_norm
        src_max_position_embeddings tgt_max_position_embeddings mlm_loss_scaling lm_loss_weight
    """

    inputs = {
        "data_processor": "T5DynamicDataProcessor",
        "src_data_dir": "./data/{mode}",
        "src_vocab_file": "./data/vocab.txt",
        "src_max_sequence_length": 512,
        "tgt_max_sequence_length": 114,
    }

    def weight_names_for(self, zoo: Any) -> Sequence[WeightName]:
        is_gated = zoo.encoder_nonlinearity in _GATED.values()
        encoder, decoder = _stack_names("encoder", 1, is_gated), _stack_names("decoder", 2, is_gated)
        return (*encoder, *decoder, WeightName("lm_head", "lm_head"))

    def config_from_hf(self, hf: RawConfig, weights: Weights | None) -> RawConfig:
        zoo = super().config_from_hf(hf, weights)
        # transformers 5 marks every T5 as tied. scale_decoder_outputs tells whether the head really is.
        is_scaled = hf.get("scale_decoder_outputs", zoo["share_embedding_weights"])
        if weights and (table := weights.get("shared.weight")) is not None:
            head = weights.get("lm_head.weight")
            lacks_head = head is None and not is_scaled
            wrongly_tied = head is not None and is_scaled and not same_values(head, table)
            if lacks_head or wrongly_tied:
                raise UserError(
                    "scale_decoder_outputs or tie_word_embeddings contradicts the weights. csrun's T5 scales "
                    "the input of lm_head if that is the table of tokens, and otherwise does not."
                )
        if isinstance(size := zoo["src_vocab_size"], int) and size > _SENTINELS:
            zoo |= {"src_vocab_size": size - _SENTINELS, "extra_ids": _SENTINELS}
        return zoo | {
            "encoder_nonlinearity": _nonlinearity(hf),
            "share_embedding_weights": is_scaled,
            "mlm_loss_scaling": "num_masked",
        }

    def config_to_hf(self, zoo: Any) -> RawConfig:
        hf, kind = super().config_to_hf(zoo), zoo.encoder_nonlinearity
        require_value("decoder_nonlinearity", zoo.decoder_nonlinearity or kind, kind)
        if zoo.relu_dropout_rate is not None:
            require_value("relu_dropout_rate", zoo.relu_dropout_rate, zoo.dropout_rate)
        gate = next((name for name, gated in _GATED.items() if gated == kind), None)
        activation = gate or next(name for name, meaning in ACTIVATIONS.items() if meaning == kind)
        return hf | {
            "vocab_size": zoo.source_tokens,
            "num_decoder_layers": zoo.decoder_num_hidden_layers or zoo.encoder_num_hidden_layers,
            "feed_forward_proj": f"gated-{gate.removesuffix('_new')}" if gate else activation,
            "dense_act_fn": activation,
            "is_encoder_decoder": True,
            "decoder_start_token_id": 0,
            "pad_token_id": 0,
            "eos_token_id": 1,
        }


def _nonlinearity(hf: RawConfig) -> str:
    """Return the zoo's name of the activation. `gated-gelu` is the tanh form, unless dense_act_fn is set."""
    kind = str(hf.get("feed_forward_proj", "relu"))
    name = hf.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    is_gated = hf.get("is_gated_act", kind.startswith("gated-"))
    known = _GATED if is_gated else ACTIVATIONS
    if str(name) not in known:
        refuse("dense_act_fn" if "dense_act_fn" in hf else "feed_forward_proj", name, "csrun", known)
    return known[name]
