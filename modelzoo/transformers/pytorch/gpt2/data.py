"""Data loaders. A batch holds input_ids, attention_mask and labels, each int32 [batch, sequence]."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from csrun.errors import UserError
from csrun.user_input.validation import validate
from modelzoo.common.parts import create_processor
from modelzoo.common.registry import registry
from modelzoo.transformers.data_processing.hdf5_layout import FEATURES, VSL_FEATURES
from modelzoo.transformers.data_processing.loading import section_of
from modelzoo.transformers.data_processing.processors import GptHDF5DataProcessor, GptHDF5MapDataProcessor

if __package__:
    from .config import DEFAULT_PROCESSOR, ModelConfig
else:
    from config import DEFAULT_PROCESSOR, ModelConfig

PROCESSORS = (
    "DummyDataProcessor",
    "DummyIterableDataProcessor",
    "GptHDF5DataProcessor",
    "GptHDF5MapDataProcessor",
)


def train_input_dataloader(params: dict[str, Any]) -> DataLoader[Any]:
    return _processor(params, "train_input").create_dataloader()


def eval_input_dataloader(params: dict[str, Any]) -> DataLoader[Any]:
    return _processor(params, "eval_input").create_dataloader()


def example_batch(params: dict[str, Any]) -> dict[str, Tensor]:
    """A batch like the loader's, so that the model can be compiled without its HDF5 files."""
    section = section_of(params)
    inputs = params.get(section) or {}
    kind = registry.get_datasetprocessor_class(inputs.get("data_processor") or DEFAULT_PROCESSOR)
    if not inputs or kind not in (GptHDF5DataProcessor, GptHDF5MapDataProcessor):
        return next(iter(_processor(params, section).create_dataloader()))
    config = validate(kind.config_class, inputs, section)
    length = config.max_sequence_length or _model(params).max_position_embeddings
    with suppress(UserError):  # where the data is at hand, compile for the length that a run will see
        length = _processor(params, section).dataset.sequence_length
    features = VSL_FEATURES if config.use_vsl else FEATURES
    return {name: torch.ones(config.batch_size, length, dtype=torch.int32) for name in features}


def _processor(params: dict[str, Any], section: str) -> Any:
    model = _model(params)
    return create_processor(
        params,
        section,
        DEFAULT_PROCESSOR,
        vocab_size=model.vocab_size,
        positions=model.positions,
        default_length=model.max_position_embeddings,
        reads_spans=True,
    )


def _model(params: dict[str, Any]) -> ModelConfig:
    return validate(ModelConfig, params.get("model"), "model")
