"""Data loaders. A batch holds input_ids, attention_mask and labels, each int32 [batch, sequence]."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from csrun.errors import UserError
from csrun.user_input.validation import validate
from modelzoo.transformers.data_processing.hdf5_layout import FEATURES
from modelzoo.transformers.data_processing.input_config import GptInputConfig
from modelzoo.transformers.data_processing.processors import GptHDF5DataProcessor, GptHDF5MapDataProcessor

if __package__:
    from .config import ModelConfig
else:
    from config import ModelConfig

PROCESSORS = {kind.__name__: kind for kind in (GptHDF5DataProcessor, GptHDF5MapDataProcessor)}


def train_input_dataloader(params: dict[str, Any]) -> DataLoader[Any]:
    return _processor(params, "train_input").create_dataloader()


def eval_input_dataloader(params: dict[str, Any]) -> DataLoader[Any]:
    return _processor(params, "eval_input").create_dataloader()


def example_batch(params: dict[str, Any]) -> dict[str, Tensor]:
    """A batch like the loader's, so that the model can be compiled without its data."""
    mode = params.get("runconfig", {}).get("mode") or "train"
    section = "eval_input" if mode.startswith("eval") else "train_input"
    config, model = _configs(params, section)
    length = config.max_sequence_length or model.max_position_embeddings
    with suppress(UserError):  # where the data is at hand, compile for the length that a run will see
        length = _processor(params, section).dataset.sequence_length
    return {name: torch.ones(config.batch_size, length, dtype=torch.int32) for name in FEATURES}


def _processor(params: dict[str, Any], section: str) -> GptHDF5MapDataProcessor:
    config, model = _configs(params, section)
    return PROCESSORS[config.data_processor](
        params[section], section=section, vocab_size=model.vocab_size, positions=model.positions
    )


def _configs(params: dict[str, Any], section: str) -> tuple[GptInputConfig, ModelConfig]:
    if not params.get(section):
        raise UserError(f"This mode needs the section {section} in the params, with data_dir and batch_size.")
    return validate(GptInputConfig, params[section], section), validate(
        ModelConfig, params.get("model"), "model"
    )
