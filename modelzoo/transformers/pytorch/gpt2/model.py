"""Token ids -> embeddings -> [attention, feed-forward] ... -> a score for each possible next token.

In tensor names, B is the batch, S the sequence, H the hidden size and V the vocabulary.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from csrun.user_input.validation import validate
from modelzoo.common.pytorch.metrics import AccuracyMetric, PerplexityMetric
from modelzoo.transformers.pytorch import layers
from modelzoo.transformers.pytorch.initializers import Initializer

if __package__:
    from .config import Gpt2Config, ModelConfig
    from .data import example_batch
else:
    from config import Gpt2Config, ModelConfig
    from data import example_batch


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, inner, bias = config.hidden_size, config.filter_size, config.use_ffn_bias
        initializer = config.initializer or Initializer(std=config.initializer_range)
        # Two outputs a layer are added to the hidden state, so they start smaller in a deeper model.
        output_initializer = config.output_layer_initializer or Initializer(
            std=config.initializer_range / (2 * config.num_hidden_layers) ** 0.5
        )
        self.self_attn = layers.MultiheadAttention(
            width,
            config.num_heads,
            is_causal=True,
            scale=config.attention_scale,
            dropout_rate=config.dropout_or(config.attention_dropout_rate),
            projection_bias=config.use_projection_bias_in_attention,
            output_bias=config.use_ffn_bias_in_attention,
            initializer=initializer,
            output_initializer=output_initializer,
        )
        self.dropout = layers.dropout(config.dropout_rate)
        self.norm1 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.norm3 = nn.LayerNorm(width, config.layer_norm_epsilon)  # norm2 is for attention to an encoder
        self.ffn = layers.FeedForward(
            layers.dense(
                layers.linear(width, inner, bias, initializer), layers.ACTIVATIONS[config.nonlinearity]()
            ),
            layers.dense(
                layers.linear(inner, width, bias, output_initializer), layers.dropout(config.dropout_rate)
            ),
        )

    def forward(self, hidden_BSH: Tensor) -> Tensor:
        hidden_BSH = hidden_BSH + self.dropout(self.self_attn(self.norm1(hidden_BSH)))
        return hidden_BSH + self.ffn(self.norm3(hidden_BSH))


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)

    def forward(self, hidden_BSH: Tensor) -> Tensor:
        for layer in self.layers:
            hidden_BSH = layer(hidden_BSH)
        return self.norm(hidden_BSH)


class GPT2LMHeadModel(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, default = config.hidden_size, Initializer(std=config.initializer_range)
        self.embedding_layer = layers.EmbeddingLayer(
            config.vocab_size,
            width,
            config.positions,
            config.embedding_initializer or default,
            config.embeddings_scale,
        )
        self.embedding_ln_f = (
            nn.LayerNorm(width, config.layer_norm_epsilon) if config.embedding_layer_norm else nn.Identity()
        )
        self.dropout = layers.dropout(config.dropout_or(config.embedding_dropout_rate))
        self.transformer_decoder = Decoder(config)
        self.ln_f = self.transformer_decoder.norm  # checkpoints hold it under both names
        self.lm_head = layers.linear(
            width, config.vocab_size, config.use_bias_in_output, config.initializer or default
        )
        if config.share_embedding_weights:
            self.lm_head.weight = self.embedding_layer.word_embeddings.weight
        self.logits_scale = config.output_logits_scale

    def forward(self, ids_BS: Tensor) -> Tensor:
        hidden_BSH = self.dropout(self.embedding_ln_f(self.embedding_layer(ids_BS)))
        logits_BSV = self.lm_head(self.transformer_decoder(hidden_BSH))
        return logits_BSV * self.logits_scale if self.logits_scale else logits_BSV


class Gpt2Model(nn.Module):
    """The language model with its loss and its metrics."""

    config_class = Gpt2Config
    example_batch = staticmethod(example_batch)

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        self.config = validate(ModelConfig, params.get("model"), "model")
        self.model = GPT2LMHeadModel(self.config)
        if self.config.compute_eval_metrics:
            self.perplexity = PerplexityMetric(name="eval/lm_perplexity")
            self.accuracy = AccuracyMetric(name="eval/accuracy")

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """`labels` holds each position's next token, and `attention_mask` is 1 where that counts."""
        logits_BSV = self.model(batch["input_ids"])
        labels_BS, mask_BS = batch["labels"].long(), batch["attention_mask"].float()
        losses = F.cross_entropy(logits_BSV.flatten(0, 1), labels_BS.flatten(), reduction="none")
        total = (losses * mask_BS.flatten()).sum()
        if self.config.compute_eval_metrics and not self.training:
            self.perplexity(labels=labels_BS, loss=total, weights=mask_BS)
            self.accuracy(labels=labels_BS, predictions=logits_BSV.argmax(-1), weights=mask_BS)
        if self.config.loss_scaling == "batch_size":
            return total / labels_BS.shape[0] * self.config.loss_weight
        return total / mask_BS.sum().clamp(min=1)
