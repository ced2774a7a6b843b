"""Any `transformers` model, with its own loss and the usual metrics of its task."""

from typing import Any

from torch import Tensor, nn

from csrun.user_input.validation import validate
from modelzoo.common.pytorch.metrics import AccuracyMetric, PerplexityMetric
from modelzoo.common.registry import registry
from modelzoo.transformers.data_processing.reading.tasks import IGNORED

if __package__:
    from .config import PROCESSORS, HuggingFaceConfig, ModelConfig
    from .data import class_names
    from .pretrained import load_model
else:
    from config import PROCESSORS, HuggingFaceConfig, ModelConfig
    from data import class_names
    from pretrained import load_model


@registry.register_model("hugging_face", datasetprocessor=PROCESSORS)
class HuggingFaceModel(nn.Module):
    config_class = HuggingFaceConfig

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        self.config, self.labels = validate(ModelConfig, params.get("model"), "model"), class_names(params)
        self.model = load_model(self.config, self.labels).train()
        self._options = {"use_cache": False} if getattr(self.model.config, "use_cache", False) else {}
        self.perplexity = PerplexityMetric(name="eval/perplexity")
        self.accuracy = AccuracyMetric(name="eval/accuracy")

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        output = self.model(**batch, **self._options)
        if not self.training:
            labels = self._predicted_labels(batch)
            weights = (labels != IGNORED).float()
            if not self.labels:
                self.perplexity(labels=labels, loss=output.loss * weights.sum(), weights=weights)
            if self.config.task != "causal_lm":  # there it would cost the logits of every position
                self.accuracy(labels=labels, predictions=output.logits.argmax(-1), weights=weights)
        return output.loss

    def loss_denominator(self, batch: dict[str, Tensor]) -> float:
        return float((self._predicted_labels(batch) != IGNORED).sum())

    def predict_batch(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        """A classifier's answers. Export any other model, and use its `generate`."""
        if not self.labels:
            return {}
        logits = self.model(**batch).logits
        return {"prediction": [self.labels[index] for index in logits.argmax(-1)], "logits": logits}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Under LoRA, leave out the frozen weights, which the pretrained model has."""
        state = super().state_dict(*args, **kwargs)
        for name, weight in self.named_parameters(remove_duplicate=False) if self.config.lora else ():
            if not weight.requires_grad:
                state.pop(name, None)
        return state

    def _predicted_labels(self, batch: dict[str, Tensor]) -> Tensor:
        return batch["labels"][:, 1:] if self.config.task == "causal_lm" else batch["labels"]
