"""A fully connected classifier: 784 pixels -> [linear, activation, dropout] ... -> 10 classes."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from csrun.user_input.validation import validate
from modelzoo.common.parts import create_loss, create_processor
from modelzoo.common.pytorch.metrics import AccuracyMetric
from modelzoo.common.registry import registry

if __package__:
    from .config import InputConfig, MNISTConfig, ModelConfig
else:
    from config import InputConfig, MNISTConfig, ModelConfig


class MNIST(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        widths = [28 * 28, *config.hidden_widths]
        self.fc_layers = nn.ModuleList(nn.Linear(a, b, bias=config.use_bias) for a, b in pairwise(widths))
        self.last_layer = nn.Linear(widths[-1], 10, bias=config.use_bias)
        self.activation = getattr(F, config.activation_fn)
        self.dropout = nn.Dropout(config.dropout) if config.dropout else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        hidden = images.flatten(1)
        for layer in self.fc_layers:
            hidden = self.dropout(self.activation(layer(hidden)))
        return self.last_layer(hidden)


@registry.register_model("fc_mnist")
class MNISTModel(nn.Module):
    """The classifier with its loss and its metric."""

    config_class = MNISTConfig

    def __init__(self, params: dict[str, Any]) -> None:
        super().__init__()
        config = validate(ModelConfig, params.get("model"), "model")
        self.model = MNIST(config)
        self.loss = create_loss(config.loss, params, **dict(config)) if config.loss else F.cross_entropy
        self.accuracy = AccuracyMetric(name="accuracy") if config.compute_eval_metrics else None

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        logits = self.model(images)
        if self.accuracy and not self.training:
            self.accuracy(labels=labels, predictions=logits.argmax(-1))
        return self.loss(logits, labels)

    def predict_batch(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        logits = self.model(batch[0])
        return {"prediction": logits.argmax(-1), "logits": logits}

    @staticmethod
    def example_batch(params: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Return a batch with the loader's shapes, so that the model can be compiled without its data."""
        mode = params.get("runconfig", {}).get("mode") or "train"
        section = "eval_input" if mode.startswith("eval") else "train_input"
        if (params.get(section) or {}).get("data_processor"):
            return next(iter(create_processor(params, section).create_dataloader()))
        size = validate(InputConfig, params.get(section), section).batch_size
        return torch.zeros(size, 1, 28, 28), torch.zeros(size, dtype=torch.int64)
