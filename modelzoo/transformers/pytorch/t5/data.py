"""Data loaders. A batch holds int32 tensors:

input_ids, attention_mask                            [batch, src_max_sequence_length]
decoder_input_ids, decoder_attention_mask, labels    [batch, tgt_max_sequence_length]

With `dynamic_loss_weight` it also has loss_weight, float32 [batch, 1].
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from csrun.user_input.validation import validate
from modelzoo.common.parts import create_processor
from modelzoo.transformers.data_processing.loading import section_of
from modelzoo.transformers.data_processing.t5_processors import (
    T5DynamicDataProcessor,
    TransformerDynamicDataProcessor,
)

if __package__:
    from .config import DEFAULT_PROCESSOR, ModelConfig
else:
    from config import DEFAULT_PROCESSOR, ModelConfig

PROCESSORS = {kind.__name__: kind for kind in (T5DynamicDataProcessor, TransformerDynamicDataProcessor)}


def train_input_dataloader(params: dict[str, Any]) -> DataLoader[Any]:
    return _dataloader(params, "train_input")


def eval_input_dataloader(params: dict[str, Any]) -> DataLoader[Any]:
    return _dataloader(params, "eval_input")


def example_batch(params: dict[str, Any]) -> dict[str, Tensor]:
    """A batch like the loader's, so that the model can be compiled without its data."""
    section = section_of(params)
    inputs = params.get(section) or {}
    processor = PROCESSORS.get(inputs.get("data_processor") or DEFAULT_PROCESSOR)
    if not (inputs and processor):  # only a user's processor knows its shapes
        return next(iter(_dataloader(params, section)))
    config = validate(processor.config_class, inputs, section)
    source = torch.ones(config.batch_size, config.src_max_sequence_length, dtype=torch.int32)
    target = torch.ones(config.batch_size, config.tgt_max_sequence_length, dtype=torch.int32)
    batch = {name: source.clone() for name in ("input_ids", "attention_mask")}
    batch |= {name: target.clone() for name in ("decoder_input_ids", "decoder_attention_mask", "labels")}
    if config.gives_loss_weight(_offered(params, section)["wants_loss_weight"]):
        batch["loss_weight"] = torch.ones(config.batch_size, 1)
    return batch


def _dataloader(params: dict[str, Any], section: str) -> DataLoader[Any]:
    return create_processor(
        params, section, DEFAULT_PROCESSOR, **_offered(params, section)
    ).create_dataloader()


def _offered(params: dict[str, Any], section: str) -> dict[str, Any]:
    """What a processor may ask to know of the model."""
    model = validate(ModelConfig, params.get("model"), "model")
    return {
        "src_vocab_size": model.source_tokens,
        "tgt_vocab_size": model.target_tokens,
        "extra_ids": model.extra_ids,
        "wants_loss_weight": section == "train_input" and model.mlm_loss_scaling == "precomputed_num_masked",
    }
