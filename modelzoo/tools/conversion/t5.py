"""T5, and T5 1.1 with its gated feed-forward layers and its own output layer."""

from collections.abc import Iterator, Sequence
from typing import Any

from csrun.checkpoint.lazy import same_values
from csrun.errors import UserError
from modelzoo.tools.conversion.family import ACTIVATIONS, Config, Family, Setting, refuse, require_ours
from modelzoo.tools.conversion.names import Name, Weights

_GATED = {"gelu": "geglu", "gelu_new": "geglu_new", "relu": "reglu", "silu": "swiglu", "linear": "liglu"}
_SENTINELS = 100  # in T5's tokenizer. Their vocab_size includes them, and ours does not
_PROJECTIONS = {"q": "q", "k": "k", "v": "v", "output": "o"}
_ATTENTIONS = (("self_attn", "SelfAttention"), ("multihead_attn", "EncDecAttention"))


def _side(side: str, attentions: int, is_gated: bool) -> Iterator[Name]:
    ours, theirs = f"{side}.layers.*", f"{side}.block.*.layer"
    yield Name(f"{side}_embeddings.word_embeddings", f"shared {side}.embed_tokens")
    yield Name(
        f"{side}_embeddings.position_embed_helper.relative_attention_bias",
        f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
    )
    for number, (our_kind, their_kind) in enumerate(_ATTENTIONS[:attentions]):
        for our_part, their_part in _PROJECTIONS.items():
            yield Name(
                f"{ours}.{our_kind}.proj_{our_part}_dense_layer",
                f"{theirs}.{number}.{their_kind}.{their_part}",
            )
    for number in range(attentions + 1):
        yield Name(f"{ours}.norm{number + 1}", f"{theirs}.{number}.layer_norm")
    dense = f"{theirs}.{attentions}.DenseReluDense"
    yield Name(f"{ours}.ffn.ffn.0.linear_layer_for_glu", f"{dense}.wi_0")
    yield Name(f"{ours}.ffn.ffn.0.linear_layer", f"{dense}.wi_1" if is_gated else f"{dense}.wi")
    yield Name(f"{ours}.ffn.ffn.1.linear_layer", f"{dense}.wo")
    yield Name(f"{side}.norm", f"{side}.final_layer_norm")


class T5(Family):
    titles = ("t5",)
    note = "T5ForConditionalGeneration. It needs rmsnorm, relative positions and one table for both sides."
    model_class = "modelzoo.transformers.pytorch.t5.model:T5ForConditionalGenerationModel"
    model_type = "t5"
    architecture = "T5ForConditionalGeneration"
    their_unused = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"

    settings = (
        Setting("src_vocab_size", "vocab_size", 32128),
        Setting("d_model", "d_model", 512),
        Setting("d_kv", "d_kv", 64),
        Setting("d_ff", "d_ff", 2048),
        Setting("num_heads", "num_heads", 8),
        Setting("encoder_num_hidden_layers", "num_layers", 6),
        Setting("decoder_num_hidden_layers", "num_decoder_layers", None),
        Setting("relative_attention_num_buckets", "relative_attention_num_buckets", 32),
        Setting("relative_attention_max_distance", "relative_attention_max_distance", 128),
        Setting("layer_norm_epsilon", "layer_norm_epsilon", 1e-6),
        Setting("share_embedding_weights", "tie_word_embeddings", True),
        Setting("dropout_rate", "dropout_rate", 0.1),
    )
    handled = """
        tgt_vocab_size extra_ids encoder_nonlinearity decoder_nonlinearity relu_dropout_rate use_t5_layer_norm
        src_max_position_embeddings tgt_max_position_embeddings mlm_loss_scaling lm_loss_weight
    """

    inputs = {
        f"{mode}_input": {
            "data_processor": "T5DynamicDataProcessor",
            "src_data_dir": f"./data/{mode}",
            "src_vocab_file": "./data/vocab.txt",
            "src_max_sequence_length": 512,
            "tgt_max_sequence_length": 114,
            "batch_size": 8,
            "shuffle": mode == "train",
        }
        for mode in ("train", "eval")
    }

    def names_for(self, ours: Any) -> Sequence[Name]:
        is_gated = ours.encoder_nonlinearity in _GATED.values()
        return (*_side("encoder", 1, is_gated), *_side("decoder", 2, is_gated), Name("lm_head", "lm_head"))

    def to_ours(self, theirs: Config, weights: Weights | None) -> Config:
        ours = super().to_ours(theirs, weights)
        # transformers 5 calls every T5 tied, and keeps what that used to mean in a key of its own.
        is_scaled = theirs.get("scale_decoder_outputs", ours["share_embedding_weights"])
        if weights and (table := weights.get("shared.weight")) is not None:
            head = weights.get("lm_head.weight")
            if (head is None and not is_scaled) or (
                head is not None and is_scaled and not same_values(head, table)
            ):
                raise UserError(
                    "scale_decoder_outputs or tie_word_embeddings contradicts the weights. csrun's T5 scales "
                    "the input of lm_head if that is the table of tokens, and otherwise does not."
                )
        if isinstance(size := ours["src_vocab_size"], int) and size > _SENTINELS:
            ours |= {"src_vocab_size": size - _SENTINELS, "extra_ids": _SENTINELS}
        return ours | {
            "encoder_nonlinearity": _nonlinearity(theirs),
            "share_embedding_weights": is_scaled,
            "mlm_loss_scaling": "num_masked",
        }

    def to_theirs(self, ours: Any) -> Config:
        theirs, kind = super().to_theirs(ours), ours.encoder_nonlinearity
        require_ours("decoder_nonlinearity", ours.decoder_nonlinearity or kind, kind)
        if ours.relu_dropout_rate is not None:
            require_ours("relu_dropout_rate", ours.relu_dropout_rate, ours.dropout_rate)
        gate = next((name for name, gated in _GATED.items() if gated == kind), None)
        activation = gate or next(name for name, meaning in ACTIVATIONS.items() if meaning == kind)
        return theirs | {
            "vocab_size": ours.source_tokens,
            "num_decoder_layers": ours.decoder_num_hidden_layers or ours.encoder_num_hidden_layers,
            "feed_forward_proj": f"gated-{gate.removesuffix('_new')}" if gate else activation,
            "dense_act_fn": activation,
            "is_encoder_decoder": True,
            "decoder_start_token_id": 0,
            "pad_token_id": 0,
            "eos_token_id": 1,
        }


def _nonlinearity(theirs: Config) -> str:
    """Their `gated-gelu` means the tanh form, unless dense_act_fn says otherwise."""
    kind = str(theirs.get("feed_forward_proj", "relu"))
    name = theirs.get("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
    is_gated = theirs.get("is_gated_act", kind.startswith("gated-"))
    known = _GATED if is_gated else ACTIVATIONS
    if str(name) not in known:
        refuse("dense_act_fn" if "dense_act_fn" in theirs else "feed_forward_proj", name, "csrun", known)
    return known[name]
