"""GPT-2, and GPT-3, which Hugging Face holds as a GPT-2."""

from typing import Any

from modelzoo.tools.conversion.family import ACTIVATIONS, Config, Family, Setting, require_ours
from modelzoo.tools.conversion.names import Name, Weights

_OURS, _THEIRS = "transformer_decoder.layers.*", "transformer.h.*"
_END_OF_TEXT = 50256  # in GPT-2's tokenizer


class Gpt2(Family):
    titles = ("gpt2", "gpt3")
    note = "GPT2LMHeadModel. It needs learned positions, every bias, and no muP scales."
    model_class = "modelzoo.transformers.pytorch.gpt2.model:Gpt2Model"
    model_type = "gpt2"
    architecture = "GPT2LMHeadModel"

    names = (
        Name("embedding_layer.word_embeddings", "transformer.wte"),
        Name("embedding_layer.position_embeddings.embed", "transformer.wpe"),
        Name(f"{_OURS}.norm1", f"{_THEIRS}.ln_1"),
        Name(f"{_OURS}.self_attn.proj_q_dense_layer", f"{_THEIRS}.attn.c_attn", transposed=True, third=0),
        Name(f"{_OURS}.self_attn.proj_k_dense_layer", f"{_THEIRS}.attn.c_attn", transposed=True, third=1),
        Name(f"{_OURS}.self_attn.proj_v_dense_layer", f"{_THEIRS}.attn.c_attn", transposed=True, third=2),
        Name(f"{_OURS}.self_attn.proj_output_dense_layer", f"{_THEIRS}.attn.c_proj", transposed=True),
        Name(f"{_OURS}.norm3", f"{_THEIRS}.ln_2"),
        Name(f"{_OURS}.ffn.ffn.0.linear_layer", f"{_THEIRS}.mlp.c_fc", transposed=True),
        Name(f"{_OURS}.ffn.ffn.1.linear_layer", f"{_THEIRS}.mlp.c_proj", transposed=True),
        Name("transformer_decoder.norm", "transformer.ln_f"),
        Name("ln_f", "transformer.ln_f"),
        Name("lm_head", "lm_head"),
    )
    their_unused = r".*\.attn\.(bias|masked_bias)"

    settings = (
        Setting("vocab_size", "vocab_size", 50257),
        Setting("max_position_embeddings", "n_positions", 1024),
        Setting("hidden_size", "n_embd", 768),
        Setting("filter_size", "n_inner", None),
        Setting("num_hidden_layers", "n_layer", 12),
        Setting("num_heads", "n_head", 12),
        Setting("nonlinearity", "activation_function", "gelu_new", ACTIVATIONS),
        Setting(
            "attention_type", "scale_attn_weights", True, {True: "scaled_dot_product", False: "dot_product"}
        ),
        Setting("scale_qk_dot_by_layer_idx", "scale_attn_by_inverse_layer_idx", False),
        Setting("layer_norm_epsilon", "layer_norm_epsilon", 1e-5),
        Setting("share_embedding_weights", "tie_word_embeddings", True),
        Setting("dropout_rate", "resid_pdrop", 0.1),
        Setting("embedding_dropout_rate", "embd_pdrop", 0.1),
        Setting("attention_dropout_rate", "attn_pdrop", 0.1),
        Setting("initializer_range", "initializer_range", 0.02),
    )
    handled = "loss_scaling loss_weight embeddings_scale output_logits_scale scale_qk_dot_by_d"
    their_fixed = {"add_cross_attention": False}

    inputs = {
        f"{mode}_input": {
            "data_processor": "GptHDF5MapDataProcessor",
            "data_dir": f"./data/{mode}",
            "batch_size": 8,
            "shuffle": mode == "train",
        }
        for mode in ("train", "eval")
    }

    def to_ours(self, theirs: Config, weights: Weights | None) -> Config:
        ours = super().to_ours(theirs, weights)
        if ours["filter_size"] is None and isinstance(ours["hidden_size"], int):
            ours["filter_size"] = 4 * ours["hidden_size"]
        return ours

    def to_theirs(self, ours: Any) -> Config:
        for key in ("embeddings_scale", "output_logits_scale"):
            require_ours(key, getattr(ours, key) or 1, 1)
        require_ours("scale_qk_dot_by_d", bool(ours.scale_qk_dot_by_d), False)
        theirs = super().to_theirs(ours)
        theirs |= {key: ours.dropout_rate for key in ("embd_pdrop", "attn_pdrop") if theirs[key] is None}
        end = _END_OF_TEXT if ours.vocab_size > _END_OF_TEXT else None
        return theirs | {"bos_token_id": end, "eos_token_id": end}

    def their_name(self, stored: str) -> str:
        return f"transformer.{stored}" if stored.startswith(("wte.", "wpe.", "h.", "ln_f.")) else stored
