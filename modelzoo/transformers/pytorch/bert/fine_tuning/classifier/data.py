"""Data loaders. docs/bert.md lists what a batch holds."""

from typing import Any

from modelzoo.common.parts import create_processor
from modelzoo.transformers.data_processing.data_functions import data_functions

if __package__:
    from .config import DEFAULT_PROCESSOR, ModelConfig
else:
    from config import DEFAULT_PROCESSOR, ModelConfig


def _processor(params: dict[str, Any], section: str) -> Any:
    model = ModelConfig.of(params)
    return create_processor(
        params,
        section,
        DEFAULT_PROCESSOR,
        vocab_size=model.vocab_size,
        positions=model.positions,
        pad_token_id=model.pad_token_id,
        num_labels=model.num_labels,
        problem_type=model.problem_type,
    )


train_input_dataloader, eval_input_dataloader, example_batch = data_functions(_processor)
