"""The converters of Llama, Mistral and Qwen2, which differ only in their biases and sliding windows."""

from collections.abc import Sequence
from typing import Any

from csrun.errors import UserError
from modelzoo.tools.conversion.base import ACTIVATIONS, ConfigKey, Converter, RawConfig, refuse, require_value
from modelzoo.tools.conversion.gpt2 import MUP_KEYS, Gpt2, require_no_mup
from modelzoo.tools.conversion.weight_names import WeightName, Weights
from modelzoo.transformers.pytorch.layers import GATES, Llama3Scaling

_ZOO_LAYER, _HF_LAYER = "transformer_decoder.layers.*", "model.layers.*"
_ZOO_ATTENTION, _HF_ATTENTION = f"{_ZOO_LAYER}.self_attn", f"{_HF_LAYER}.self_attn"
_GATED = {hf: gated for hf, zoo in ACTIVATIONS.items() for gated, gate in GATES.items() if gate == zoo}
_FIXED = {"position_embedding_type": "rotary", "norm_type": "rmsnorm"}
_NO_BIASES = dict.fromkeys(
    ["use_projection_bias_in_attention", "use_ffn_bias_in_attention", "use_ffn_bias"], False
)
# Each rope_type that csrun has, and its keys.
_ROPE_KEYS = {"default": [], "linear": ["factor"], "llama3": ["factor", *Llama3Scaling.model_fields]}


def _config_keys(*, vocab_size: int, positions: int, filter_size: int) -> tuple[ConfigKey, ...]:
    """Return the keys that the three families share. The arguments are the defaults that differ."""
    return (
        ConfigKey("vocab_size", "vocab_size", vocab_size),
        ConfigKey("max_position_embeddings", "max_position_embeddings", positions),
        ConfigKey("hidden_size", "hidden_size", 4096),
        ConfigKey("filter_size", "intermediate_size", filter_size),
        ConfigKey("num_hidden_layers", "num_hidden_layers", 32),
        ConfigKey("num_heads", "num_attention_heads", 32),
        ConfigKey("nonlinearity", "hidden_act", "silu", _GATED),
        ConfigKey("layer_norm_epsilon", "rms_norm_eps", 1e-6),
        ConfigKey("share_embedding_weights", "tie_word_embeddings", False),
        ConfigKey("attention_dropout_rate", "attention_dropout", 0.0),
        ConfigKey("initializer_range", "initializer_range", 0.02),
    )


class _LlamaFamily(Converter):
    fixed: RawConfig  # zoo keys of which Hugging Face's model has only this value
    default_kv_heads: int | None = None  # Hugging Face's default; None is one for each head

    model_class = "modelzoo.transformers.pytorch.llama.model:LlamaModel"
    hf_fixed: RawConfig = {"is_causal": True}
    hf_unused = r".*\.rotary_emb\.inv_freq"
    handled_keys = f"""
        {MUP_KEYS} {" ".join([*_FIXED, *_NO_BIASES])} loss_scaling loss_weight dropout_rate
        embedding_dropout_rate attention_inner_dim attention_module extra_attention_params rotary_dim
        rope_theta pos_scaling_factor pos_scaling_type pos_scaling_extra_args
    """
    inputs = Gpt2.inputs

    def weight_names_for(self, zoo: Any) -> Sequence[WeightName]:
        size = zoo.head_size
        return (
            WeightName("embedding_layer.word_embeddings", "model.embed_tokens"),
            WeightName(f"{_ZOO_LAYER}.norm1", f"{_HF_LAYER}.input_layernorm"),
            WeightName(f"{_ZOO_ATTENTION}.proj_q_dense_layer", f"{_HF_ATTENTION}.q_proj", rotary_size=size),
            WeightName(f"{_ZOO_ATTENTION}.proj_k_dense_layer", f"{_HF_ATTENTION}.k_proj", rotary_size=size),
            WeightName(f"{_ZOO_ATTENTION}.proj_v_dense_layer", f"{_HF_ATTENTION}.v_proj"),
            WeightName(f"{_ZOO_ATTENTION}.proj_output_dense_layer", f"{_HF_ATTENTION}.o_proj"),
            WeightName(f"{_ZOO_LAYER}.norm3", f"{_HF_LAYER}.post_attention_layernorm"),
            WeightName(f"{_ZOO_LAYER}.ffn.ffn.0.linear_layer", f"{_HF_LAYER}.mlp.up_proj"),
            WeightName(f"{_ZOO_LAYER}.ffn.ffn.0.linear_layer_for_glu", f"{_HF_LAYER}.mlp.gate_proj"),
            WeightName(f"{_ZOO_LAYER}.ffn.ffn.1.linear_layer", f"{_HF_LAYER}.mlp.down_proj"),
            WeightName("transformer_decoder.norm", "model.norm"),
            WeightName("ln_f", "model.norm"),
            WeightName("lm_head", "lm_head"),
        )

    def config_from_hf(self, hf: RawConfig, weights: Weights | None) -> RawConfig:
        zoo = super().config_from_hf(hf, weights) | self.fixed | {"dropout_rate": 0.0}
        width, heads = (
            _size("hidden_size", zoo["hidden_size"]),
            _size("num_attention_heads", zoo["num_heads"]),
        )
        head_size = width // heads if hf.get("head_dim") is None else _size("head_dim", hf["head_dim"])
        if heads * head_size != width:
            zoo["attention_inner_dim"] = heads * head_size
        if (groups := hf.get("num_key_value_heads", self.default_kv_heads)) not in (None, heads):
            zoo["attention_module"] = "multiquery_attention"
            zoo["extra_attention_params"] = {"num_kv_groups": _size("num_key_value_heads", groups)}
        return zoo | {"rotary_dim": head_size} | _rope_from_hf(hf, zoo["max_position_embeddings"])

    def config_to_hf(self, zoo: Any) -> RawConfig:
        for key, value in self.fixed.items():
            require_value(key, getattr(zoo, key), value)
        require_value("rotary_dim", zoo.rotary_size, zoo.head_size)
        require_no_mup(zoo)
        return super().config_to_hf(zoo) | {
            "head_dim": zoo.head_size,
            "num_key_value_heads": zoo.kv_groups,
            "attention_dropout": zoo.dropout_or(zoo.attention_dropout_rate),
            # transformers 4 reads only these two keys, and 5 turns them into rope_parameters.
            "rope_theta": zoo.rope_theta,
            "rope_scaling": _rope_scaling_to_hf(zoo),
            # The params do not name the tokenizer, and the defaults would end a text at an ordinary token.
            "bos_token_id": None,
            "eos_token_id": None,
        }

    def normalize_hf_name(self, stored: str) -> str:
        return f"model.{stored}" if stored.startswith(("embed_tokens.", "layers.", "norm.")) else stored


class Llama(_LlamaFamily):
    model_names = ("llama",)
    note = "LlamaForCausalLM. It needs rmsnorm, a gated activation, and rotary positions on the whole head."
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    fixed = _FIXED
    config_keys = (
        *_config_keys(vocab_size=32000, positions=2048, filter_size=11008),
        ConfigKey("use_projection_bias_in_attention", "attention_bias", False),
        ConfigKey("use_ffn_bias_in_attention", "attention_bias", False),
        ConfigKey("use_ffn_bias", "mlp_bias", False),
    )

    def config_to_hf(self, zoo: Any) -> RawConfig:
        hf = super().config_to_hf(zoo)
        if zoo.use_projection_bias_in_attention != zoo.use_ffn_bias_in_attention:
            raise UserError(
                "model.use_projection_bias_in_attention and model.use_ffn_bias_in_attention differ, which "
                "Llama in Hugging Face cannot express. If only the first is true, give --model qwen2."
            )
        if zoo.hidden_size % zoo.num_heads:
            raise UserError(
                f"model.hidden_size ({zoo.hidden_size}) is not a multiple of model.num_heads "
                f"({zoo.num_heads}), which Llama in Hugging Face cannot express. Give --model mistral."
            )
        return hf


class Mistral(_LlamaFamily):
    model_names = ("mistral",)
    note = "MistralForCausalLM. As llama, with no biases. It may have a sliding window."
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    fixed = _FIXED | _NO_BIASES
    default_kv_heads = 8
    config_keys = (
        *_config_keys(vocab_size=32000, positions=131072, filter_size=14336),
        ConfigKey("attention_sliding_window_length", "sliding_window", 4096),
    )
    hf_fixed = _LlamaFamily.hf_fixed | {"layer_types": None}


class Qwen2(_LlamaFamily):
    model_names = ("qwen2",)
    note = "Qwen2ForCausalLM, which Qwen2.5 is too. As mistral, with biases for queries, keys and values."
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    fixed = _FIXED | _NO_BIASES | {"use_projection_bias_in_attention": True}
    default_kv_heads = 32
    config_keys = (
        *_config_keys(vocab_size=151936, positions=32768, filter_size=22016),
        ConfigKey("attention_sliding_window_length", "sliding_window", 4096),
    )

    def config_from_hf(self, hf: RawConfig, weights: Weights | None) -> RawConfig:
        zoo = super().config_from_hf(hf, weights)
        if not (hf.get("use_sliding_window") and _all_layers_slide(hf, zoo["num_hidden_layers"])):
            del zoo["attention_sliding_window_length"]
        return zoo

    def config_to_hf(self, zoo: Any) -> RawConfig:
        slides = zoo.attention_sliding_window_length is not None
        return super().config_to_hf(zoo) | {"use_sliding_window": slides, "max_window_layers": 0}


def _all_layers_slide(hf: RawConfig, layers: Any) -> bool:
    """Return whether all of Qwen2's layers have the sliding window, or none. A mixture is refused."""
    layers = _size("num_hidden_layers", layers)
    if isinstance(kinds := hf.get("layer_types"), list):
        key, full_layers = "layer_types", kinds.count("full_attention")
    else:
        key = "max_window_layers"
        full_layers = _size(key, hf.get(key, 28), minimum=0)
    if 0 < full_layers < layers:
        raise UserError(
            f"{key} gives only some layers a sliding window, but in csrun all layers have it or none. If no "
            "sequence is longer than sliding_window, set use_sliding_window to false."
        )
    return full_layers == 0


def _rope_from_hf(hf: RawConfig, positions: Any) -> RawConfig:
    """Return the zoo's rotary keys, from transformers 4's rope_scaling or 5's rope_parameters."""
    name = "rope_scaling" if hf.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := hf.get(name) or {}, dict):
        raise UserError(f"{name} is {given!r}, but it should be a mapping or null.")
    rope = dict(given)
    kind = str(rope.pop("rope_type", rope.pop("type", "default")))
    if kind not in _ROPE_KEYS:
        refuse(f"{name}.rope_type", kind, "csrun", _ROPE_KEYS)
    if (fraction := rope.pop("partial_rotary_factor", hf.get("partial_rotary_factor"))) not in (None, 1):
        refuse("partial_rotary_factor", fraction, "csrun", [1])
    zoo = {"rope_theta": rope.pop("rope_theta", hf.get("rope_theta", 10_000.0))}
    if kind == "llama3":
        length = "original_max_position_embeddings"  # transformers prefers the one at the top level
        rope[length] = hf.get(length, rope.get(length, positions))
    if unknown := [key for key in rope if key not in _ROPE_KEYS[kind]]:
        raise UserError(f"csrun has no {name}.{unknown[0]} for the rope_type {kind}. Remove it if unused.")
    if missing := [key for key in _ROPE_KEYS[kind] if rope.get(key) is None]:
        raise UserError(f"{name}.{missing[0]} is missing. The rope_type {kind} needs it.")
    if kind == "default":
        return zoo
    zoo |= {"pos_scaling_type": kind, "pos_scaling_factor": rope.pop("factor")}
    return zoo | {"pos_scaling_extra_args": rope or None}


def _rope_scaling_to_hf(zoo: Any) -> RawConfig | None:
    if zoo.pos_scaling_factor == 1:
        return None
    extra = dict(zoo.llama3_scaling or {})
    return {"rope_type": zoo.pos_scaling_type, "factor": zoo.pos_scaling_factor, **extra}


def _size(key: str, value: Any, minimum: int = 1) -> int:
    """Check a value of config.json that is needed for arithmetic before the params are validated."""
    if not isinstance(value, int) or value < minimum:
        raise UserError(f"{key} is {value!r}, but it should be a whole number, at least {minimum}.")
    return value
