"""The models. Each takes a batch and returns its loss, so csrun and the peers train the same module."""

from typing import Any

from torch import Tensor, nn

from modelzoo.fc_mnist.pytorch.model import MNISTModel
from modelzoo.transformers.pytorch.bert.fine_tuning.classifier.model import BertForSequenceClassificationModel
from modelzoo.transformers.pytorch.gpt2.model import Gpt2Model
from modelzoo.transformers.pytorch.t5.model import T5ForConditionalGenerationModel


class HuggingFace(nn.Module):
    """An unmodified model of `transformers`, named by its class, with random weights."""

    def __init__(self, architecture: str, **config: Any) -> None:
        import transformers  # slow, and the zoo's workloads do not need it

        super().__init__()
        model_class = getattr(transformers, architecture)
        self.model = model_class(model_class.config_class(**config))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss


ZOO: dict[str, type[nn.Module]] = {
    "bert_classifier": BertForSequenceClassificationModel,
    "fc_mnist": MNISTModel,
    "gpt2": Gpt2Model,
    "t5": T5ForConditionalGenerationModel,
}


def zoo(name: str, **config: Any) -> nn.Module:
    return ZOO[name]({"model": config})


def gpt2_config(vocab_size: int, width: int, depth: int, length: int, *, tied: bool) -> dict[str, Any]:
    return {
        "vocab_size": vocab_size,
        "hidden_size": width,
        "filter_size": 4 * width,
        "num_hidden_layers": depth,
        "num_heads": width // 64,
        "max_position_embeddings": length,
        "share_embedding_weights": tied,
        "dropout_rate": 0.0,
    }
