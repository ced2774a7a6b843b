"""Data loaders. A batch holds the arguments of the Hugging Face model."""

from typing import Any

from csrun.errors import UserError
from csrun.user_input.validation import validate
from modelzoo.common.parts import create_processor
from modelzoo.transformers.data_processing.data_functions import data_functions
from modelzoo.transformers.data_processing.hugging_face_processors import read_records
from modelzoo.transformers.data_processing.reading.tasks import label_of

if __package__:
    from .config import PROCESSORS, ModelConfig
    from .pretrained import load_config
else:
    from config import PROCESSORS, ModelConfig
    from pretrained import load_config

MAX_CLASSES = 10_000


def class_names(params: dict[str, Any]) -> list[str]:
    """Return a classifier's classes. They are put into the params, so that the run's saved copy has them."""
    model = validate(ModelConfig, params.get("model"), "model")
    if model.task != "sequence_classification" or model.labels:
        return model.labels or []
    config = create_processor(params, "train_input", PROCESSORS[0], tokenizer=model.pretrained).config
    if not getattr(config, "data", None):
        raise UserError("model.labels is missing. List the classes.")
    found = set()
    for record in read_records(config, "train_input")():
        found.add(label_of(record, config, "train_input"))
        if len(found) > MAX_CLASSES:
            raise UserError(
                f"The training data has over {MAX_CLASSES:,} labels. Check train_input.label_key."
            )
    labels = sorted(
        found - {""}, key=lambda name: (0, int(name)) if name.lstrip("-").isdecimal() else (1, name)
    )
    if len(labels) < 2:
        raise UserError(f"The training data has only the classes {labels}. Check train_input.label_key.")
    if len({label.lower() for label in labels}) < len(labels):
        raise UserError(
            f"Some of the labels {labels[:20]} differ only in case. Correct them, or list model.labels."
        )
    pretrained = [name for _, name in sorted(load_config(model).id2label.items())]
    if sorted(pretrained) == sorted(labels):  # its classifier has learnt them in this order
        labels = pretrained
    params["model"]["labels"] = labels
    return labels


def _processor(params: dict[str, Any], section: str) -> Any:
    model = validate(ModelConfig, params.get("model"), "model")
    config, labels = load_config(model), class_names(params)
    is_predicting = bool(labels) and (params.get("runconfig") or {}).get("mode") == "predict"
    has_own_tokenizer = bool((params.get(section) or {}).get("tokenizer"))
    return create_processor(
        params,
        section,
        PROCESSORS[0],
        task="unlabelled" if is_predicting else model.task,
        tokenizer=model.pretrained,
        labels=labels,
        vocab_size=getattr(config, "vocab_size", None) if has_own_tokenizer else None,
        positions=getattr(config, "max_position_embeddings", None),
    )


train_input_dataloader, eval_input_dataloader, _ = data_functions(_processor)
