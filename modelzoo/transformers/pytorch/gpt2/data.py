"""Data loaders. A batch holds input_ids, attention_mask and labels, each int32 [batch, sequence]."""

from typing import Any

from csrun.user_input.validation import validate
from modelzoo.common.parts import create_processor
from modelzoo.transformers.data_processing.data_functions import data_functions

if __package__:
    from .config import DEFAULT_PROCESSOR, ModelConfig
else:
    from config import DEFAULT_PROCESSOR, ModelConfig

PROCESSORS = (
    "DummyDataProcessor",
    "DummyIterableDataProcessor",
    "GptHDF5DataProcessor",
    "GptHDF5MapDataProcessor",
    "HuggingFaceDataProcessor",
    "HuggingFaceIterableDataProcessor",
)


def _processor(params: dict[str, Any], section: str) -> Any:
    model = validate(ModelConfig, params.get("model"), "model")
    return create_processor(
        params,
        section,
        DEFAULT_PROCESSOR,
        vocab_size=model.vocab_size,
        positions=model.positions,
        default_length=model.max_position_embeddings,
        reads_spans=True,
    )


train_input_dataloader, eval_input_dataloader, example_batch = data_functions(_processor)
