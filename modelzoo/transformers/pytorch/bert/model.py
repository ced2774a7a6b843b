"""BERT's pre-training: predict the masked tokens, and whether the second segment follows the first.

In tensor names, B is the batch, S the sequence, P the predicted positions, H the hidden size and V the
vocabulary.
"""

from typing import Any

from torch import Tensor, nn

from modelzoo.common.parts import create_loss
from modelzoo.common.pytorch.metrics import AccuracyMetric, PerplexityMetric
from modelzoo.common.registry import registry
from modelzoo.losses.language_model import summed_cross_entropy
from modelzoo.transformers.pytorch import layers
from modelzoo.transformers.pytorch.initializers import Initializer

if __package__:
    from .config import BertConfig, ModelConfig
    from .data import example_batch
    from .encoder import BertEncoder, activation
else:
    from config import BertConfig, ModelConfig
    from data import example_batch
    from encoder import BertEncoder, activation


class NextSentenceHead(nn.Module):
    def __init__(self, config: ModelConfig, initializer: Initializer) -> None:
        super().__init__()
        output = layers.linear(config.hidden_size, config.num_classes, config.use_ffn_bias, initializer)
        self.classifier = layers.FeedForward(layers.dense(output))

    def forward(self, pooled_BH: Tensor) -> Tensor:
        return self.classifier(pooled_BH)


class MaskedTokenHead(nn.Module):
    def __init__(self, config: ModelConfig, initializer: Initializer, embeddings: nn.Embedding) -> None:
        super().__init__()
        width = config.hidden_size
        inner = layers.linear(width, width, config.use_ffn_bias_in_mlm, initializer)
        self.mlm_transform = nn.Sequential()
        self.mlm_transform.ffn = layers.FeedForward(
            layers.dense(inner, activation(config, config.mlm_nonlinearity))
        )
        self.mlm_transform.ln = nn.LayerNorm(width, config.layer_norm_epsilon)
        output = layers.linear(width, config.vocab_size, config.use_output_bias_in_mlm, initializer)
        if config.share_embedding_weights:
            output.weight = embeddings.weight
        self.classifier = layers.FeedForward(layers.dense(output))

    def forward(self, hidden_BPH: Tensor) -> Tensor:
        return self.classifier(self.mlm_transform(hidden_BPH))


class BertPretrainModel(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        initializer = Initializer(std=config.initializer_range)
        self.bert_encoder = BertEncoder(config, pooled=not config.disable_nsp)
        self.bert_cls_head = None if config.disable_nsp else NextSentenceHead(config, initializer)
        embeddings = self.bert_encoder.embedding_layer.word_embeddings
        self.bert_mlm_head = MaskedTokenHead(config, initializer, embeddings)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        masked_lm_positions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the token logits at `masked_lm_positions` (default: all), and the next-sentence logits."""
        hidden_BSH = self.bert_encoder(input_ids, attention_mask, token_type_ids)
        nsp_logits = self.bert_cls_head(self.bert_encoder.pooler(hidden_BSH)) if self.bert_cls_head else None
        if masked_lm_positions is None:
            return self.bert_mlm_head(hidden_BSH), nsp_logits
        indices_BPH = masked_lm_positions.long()[:, :, None].expand(-1, -1, hidden_BSH.shape[2])
        return self.bert_mlm_head(hidden_BSH.gather(1, indices_BPH)), nsp_logits


@registry.register_model(
    ["bert", "roberta"], datasetprocessor=["BertCSVDataProcessor", "BertCSVDynamicMaskDataProcessor"]
)
class BertForPreTrainingModel(nn.Module):
    """The model with its loss and its metrics."""

    config_class = BertConfig
    example_batch = staticmethod(example_batch)

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        self.config = ModelConfig.of(params)
        self.model = BertPretrainModel(self.config)
        self.loss = create_loss(self.config.loss, params, **dict(self.config))
        if self.config.compute_eval_metrics:
            self.nsp_accuracy = AccuracyMetric(name="eval/accuracy_cls")
            self.accuracy = AccuracyMetric(name="eval/accuracy_masked_lm")
            self.perplexity = PerplexityMetric(name="eval/mlm_perplexity")

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        logits_BPV, nsp_logits = self.model(
            batch["input_ids"],
            batch["attention_mask"],
            batch.get("token_type_ids"),
            batch.get("masked_lm_positions"),
        )
        labels_BP, mask_BP = batch["labels"].long(), batch["masked_lm_mask"].float()
        extras = {"mlm_loss_scale": batch["mlm_loss_scale"]} if "mlm_loss_scale" in batch else {}
        if nsp_logits is not None:
            extras |= {"nsp_logits": nsp_logits, "nsp_labels": batch["next_sentence_label"].flatten().long()}
        if self.config.compute_eval_metrics and not self.training:
            total = summed_cross_entropy(logits_BPV, labels_BP, mask_BP)
            self.perplexity(labels=labels_BP, loss=total, weights=mask_BP)
            self.accuracy(labels=labels_BP, predictions=logits_BPV.argmax(-1), weights=mask_BP)
            if nsp_logits is not None:
                self.nsp_accuracy(labels=extras["nsp_labels"], predictions=nsp_logits.argmax(-1))
        return self.loss(logits_BPV, labels_BP, mask_BP, **extras)

    def loss_denominator(self, batch: dict[str, Tensor]) -> float:
        """With a next-sentence loss there are two denominators, and the batches are weighted equally."""
        is_token_mean = "mlm_loss_scale" in batch and self.config.disable_nsp
        return float(batch["masked_lm_mask"].sum()) if is_token_mean else 1.0
