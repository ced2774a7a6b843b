"""Data loaders. docs/bert.md lists what a batch holds."""

from typing import Any

from torch.utils.data import DataLoader

from modelzoo.common.parts import create_processor
from modelzoo.transformers.data_processing import bert_processors  # noqa: F401 (registers them)
from modelzoo.transformers.data_processing.example_processor import batch_like
from modelzoo.transformers.data_processing.loading import section_of

if __package__:
    from .config import DEFAULT_PROCESSOR, ModelConfig
else:
    from config import DEFAULT_PROCESSOR, ModelConfig


def train_input_dataloader(params: dict[str, Any]) -> DataLoader[Any]:
    return _processor(params, "train_input").create_dataloader()


def eval_input_dataloader(params: dict[str, Any]) -> DataLoader[Any]:
    return _processor(params, "eval_input").create_dataloader()


def example_batch(params: dict[str, Any]) -> Any:
    """A batch like the loader's, so that the model can be compiled without its data."""
    return batch_like(_processor(params, section_of(params)))


def _processor(params: dict[str, Any], section: str) -> Any:
    model = ModelConfig.of(params)
    return create_processor(
        params,
        section,
        DEFAULT_PROCESSOR,
        vocab_size=model.vocab_size,
        positions=model.positions,
        pad_token_id=model.pad_token_id,
        disable_nsp=model.disable_nsp,
    )
