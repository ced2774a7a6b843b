"""Unmodified `transformers` architectures with tiny configs, and padded batches for them."""

import torch
import transformers
from torch import nn

ROWS, LENGTH, VOCABULARY, CLASSES = 4, 16, 128, 3

# The model types, by the task whose head they get.
TASKS = {
    "CausalLM": """
        biogpt bloom codegen cohere ctrl dbrx falcon gemma gemma2 gemma3_text glm gpt2 gpt_bigcode gpt_neo
        gpt_neox gpt_oss gptj granite granitemoe helium llama mamba mistral mixtral mpt nemotron olmo
        olmo2 olmoe openai-gpt opt persimmon phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe rwkv smollm3 stablelm
        starcoder2 xglm
    """,
    "MaskedLM": """
        albert bert big_bird convbert data2vec-text deberta distilbert electra ernie esm fnet layoutlm
        longformer megatron-bert mobilebert modernbert mpnet nystromformer rembert roberta roformer
        xlm-roberta
    """,
    "SequenceClassification": "bart canine deberta-v2 flaubert xlm xlnet",
    "Seq2SeqLM": """
        blenderbot led longt5 m2m_100 marian mbart mt5 mvp pegasus plbart prophetnet switch_transformers t5
        umt5
    """,
    "ImageClassification": """
        beit convnext convnextv2 deit dinov2 mobilenet_v2 poolformer regnet resnet segformer swin vit
    """,
    "AudioClassification": "audio-spectrogram-transformer hubert wavlm",
    "CTC": "wav2vec2",
    "SpeechSeq2Seq": "moonshine whisper",
}
ARCHITECTURES = {name: task for task, names in TASKS.items() for name in names.split()}

_SIZES = {
    2: """
        decoder_layers encoder_layers n_layer n_layers num_decoder_layers num_encoder_layers
        num_hidden_layers num_layers num_experts_per_tok attention_types_count decoder_num_hidden_layers
        encoder_num_hidden_layers
    """,
    4: """
        attention_heads decoder_attention_heads encoder_attention_heads n_head n_heads num_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads num_heads num_key_value_heads num_experts
        num_local_experts rotary_dim num_conv_pos_embedding_groups decoder_num_attention_heads
        encoder_num_attention_heads decoder_num_key_value_heads encoder_num_key_value_heads
    """,
    8: "attention_window d_head d_kv head_dim num_conv_pos_embeddings patch_size",
    32: """
        attention_hidden_size d_model dim emb_dim embedding_size hidden_size image_size input_embedding_size
        intra_bottleneck_size n_embd output_embedding_size pooler_hidden_size true_hidden_size
        word_embed_proj_dim
    """,
    64: """
        d_ff d_inner decoder_ffn_dim dff encoder_ffn_dim ffn_dim hidden_dim intermediate_size
        moe_intermediate_size shared_expert_intermediate_size
    """,
    VOCABULARY: "vocab_size",
}
_SIZE_OF = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 16, 24, 32]}
_SPEECH = {"conv_dim": [16, 16], "conv_kernel": [10, 3], "conv_stride": [5, 2], "mask_time_length": 2}
_EXCEPTIONS = {
    "audio-spectrogram-transformer": {"max_length": 32, "num_mel_bins": 32},
    "big_bird": {"attention_type": "original_full"},
    "convnext": _STAGES | {"patch_size": 4},
    "convnextv2": _STAGES | {"patch_size": 4},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 32},
    },
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "esm": {"mask_token_id": 3},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hubert": _SPEECH,
    "mobilenet_v2": {"depth_multiplier": 0.25, "image_size": 64},
    "nemotron": {"num_key_value_heads": 4},
    "poolformer": _STAGES,
    "regnet": _STAGES | {"groups_width": 8},
    "resnet": _STAGES,
    "segformer": _STAGES,
    "swin": {"depths": [2, 2], "embed_dim": 16, "num_heads": [2, 2], "patch_size": 4, "window_size": 4},
    "switch_transformers": {
        "num_sparse_decoder_layers": 1,
        "num_sparse_encoder_layers": 1,
        "router_jitter_noise": 0.0,
    },
    "wav2vec2": _SPEECH,
    "wavlm": _SPEECH,
    "whisper": {"max_source_positions": 16, "num_mel_bins": 8},
}


def _dtype(name):
    """In float32, these models' many BatchNorms over four samples magnify rounding past any tolerance."""
    return torch.float64 if name in ("mobilenet_v2", "regnet") else torch.float32


class WithLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch).loss


def build(name):
    """Dropout and jitter are off, since csrun draws other numbers. Layer drop and SpecAugment stay on."""
    config_class = transformers.CONFIG_MAPPING[name]
    settings = {"num_labels": CLASSES, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings |= {"decoder_start_token_id": 1}
    for key, value in config_class().to_dict().items():
        if key in _SIZE_OF and not isinstance(value, list) and (value is not None or key == "vocab_size"):
            settings[key] = _SIZE_OF[key]
        elif "drop" in key and "layerdrop" not in key and isinstance(value, float):
            settings[key] = 0.0
    torch.manual_seed(0)
    config = config_class(**settings | _EXCEPTIONS.get(name, {}))
    return (
        WithLoss(getattr(transformers, f"AutoModelFor{ARCHITECTURES[name]}").from_config(config))
        .train()
        .to(_dtype(name))
    )


def make_batch(name, seed):
    torch.manual_seed(seed)
    task, classes = ARCHITECTURES[name], torch.randint(CLASSES, (ROWS,))
    lengths = torch.randint(5, LENGTH + 1, (ROWS, 1))
    mask = torch.arange(LENGTH) < lengths
    ids = torch.randint(4, VOCABULARY, (ROWS, LENGTH)).scatter(1, lengths - 1, 2) * mask
    text, labels = {"input_ids": ids, "attention_mask": mask.long()}, ids.masked_fill(~mask, -100)
    if task in ("CausalLM", "MaskedLM", "Seq2SeqLM"):
        return text | {"labels": labels}
    if task == "SequenceClassification":
        return text | {"labels": classes}
    if task == "ImageClassification":
        size = _EXCEPTIONS.get(name, {}).get("image_size", 32)
        return {"pixel_values": torch.randn(ROWS, 3, size, size, dtype=_dtype(name)), "labels": classes}
    if name == "whisper":
        return {"input_features": torch.randn(ROWS, 8, 32), "labels": labels}
    shape = (32, 32) if name == "audio-spectrogram-transformer" else (2000 if name == "moonshine" else 400,)
    return {"input_values": torch.randn(ROWS, *shape), "labels": classes if "Class" in task else labels}
