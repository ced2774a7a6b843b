"""BERT as a classifier: encoder -> the first token's vector -> a logit for each label.

In tensor names, B is the batch, S the sequence, H the hidden size and L the labels.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from modelzoo.common.parts import create_loss
from modelzoo.common.pytorch.metrics import AccuracyMetric, FBetaScoreMetric
from modelzoo.common.registry import registry
from modelzoo.transformers.pytorch import layers
from modelzoo.transformers.pytorch.bert.encoder import BertEncoder
from modelzoo.transformers.pytorch.initializers import Initializer

if __package__:
    from .config import BertClassifierConfig, ModelConfig
    from .data import example_batch
else:
    from config import BertClassifierConfig, ModelConfig
    from data import example_batch

PRETRAINED_ENCODER = re.compile(r"^(model\.)?bert_encoder\.")


class BertForSequenceClassification(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        initializer = Initializer(name="normal", std=config.initializer_range)
        self.bert = BertEncoder(config, pooled=True)
        self.dropout = layers.dropout(config.dropout_or(config.task_dropout))
        self.classifier = layers.linear(config.hidden_size, config.num_labels, True, initializer)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        hidden_BSH = self.bert(input_ids, attention_mask, token_type_ids)
        return self.classifier(self.dropout(self.bert.pooler(hidden_BSH)))


@registry.register_model("bert/classifier", datasetprocessor=["SST2DataProcessor", "MNLIDataProcessor"])
class BertForSequenceClassificationModel(nn.Module):
    """The model with its loss and its metrics."""

    config_class = BertClassifierConfig
    example_batch = staticmethod(example_batch)

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        self.config = ModelConfig.of(params)
        self.model = BertForSequenceClassification(self.config)
        self.loss = create_loss(self.config.loss, params, **dict(self.config))
        if self.config.compute_eval_metrics:
            self.accuracy = AccuracyMetric(name="eval/accuracy")
            self.f1_score = FBetaScoreMetric(2, ignore_labels=[0], name="eval/f1_score")
            self.matched_accuracy = AccuracyMetric(name="eval/accuracy_matched")
            self.mismatched_accuracy = AccuracyMetric(name="eval/accuracy_mismatched")

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        logits_BL = self.model(batch["input_ids"], batch["attention_mask"], batch.get("token_type_ids"))
        if self.config.problem_type == "single_label_classification":
            labels = batch["labels"].flatten().long()
        else:
            labels = batch["labels"].float().view_as(logits_BL)
        if self.config.compute_eval_metrics and not self.training:
            self._update_metrics(batch, logits_BL, labels)
        return self.loss(logits_BL, labels)

    def predict_batch(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            "logits": self.model(batch["input_ids"], batch["attention_mask"], batch.get("token_type_ids"))
        }

    def _update_metrics(self, batch: dict[str, Tensor], logits_BL: Tensor, labels: Tensor) -> None:
        if self.config.problem_type == "regression":
            return
        is_multi_label = self.config.problem_type == "multi_label_classification"
        predictions = (logits_BL > 0).float() if is_multi_label else logits_BL.argmax(-1)
        self.accuracy(labels=labels, predictions=predictions)
        if self.config.num_labels == 2 or is_multi_label:
            self.f1_score(labels=labels, predictions=predictions)
        if "is_matched" in batch:
            self.matched_accuracy(labels=labels, predictions=predictions, weights=batch["is_matched"])
            self.mismatched_accuracy(labels=labels, predictions=predictions, weights=batch["is_mismatched"])

    def _adapt_pretrained(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """Map a pre-training checkpoint's encoder to this model. Weights that it lacks stay as they are."""
        encoder = {
            PRETRAINED_ENCODER.sub("model.bert.", name): weight
            for name, weight in saved.items()
            if PRETRAINED_ENCODER.match(str(name))
        }
        if not encoder:
            return saved
        # A model pre-trained without next-sentence prediction has no pooler and no segment embeddings.
        new = ("model.classifier.", "model.bert.pooler.", "model.bert.embedding_layer.segment_embeddings.")
        return {name: weight for name, weight in self.state_dict().items() if name.startswith(new)} | encoder
