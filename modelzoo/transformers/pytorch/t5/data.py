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

if __package__:
    from .config import DEFAULT_PROCESSOR, ModelConfig
else:
    from config import DEFAULT_PROCESSOR, ModelConfig


def train_input_dataloader(params: dict[str, Any]) -> DataLoader[Any]:
    return _dataloader(params, "train_input")


def eval_input_dataloader(params: dict[str, Any]) -> DataLoader[Any]:
    return _dataloader(params, "eval_input")


def example_batch(params: dict[str, Any]) -> dict[str, Tensor]:
    """A batch like the loader's, so that the model can be compiled without its data."""
    mode = params.get("runconfig", {}).get("mode") or "train"
    section = "eval_input" if mode.startswith("eval") else "train_input"
    inputs = params.get(section) or {}
    rows, source, target = map(
        inputs.get, ("batch_size", "src_max_sequence_length", "tgt_max_sequence_length")
    )
    if not (rows and source and target):  # only the processor knows the shapes
        return next(iter(_dataloader(params, section)))
    lengths = dict.fromkeys(["input_ids", "attention_mask"], source)
    lengths |= dict.fromkeys(["decoder_input_ids", "decoder_attention_mask", "labels"], target)
    batch = {name: torch.ones(rows, length, dtype=torch.int32) for name, length in lengths.items()}
    if _with_defaults(params, section).get("dynamic_loss_weight"):
        batch["loss_weight"] = torch.full((rows, 1), 1 / target)
    return batch


def _dataloader(params: dict[str, Any], section: str) -> DataLoader[Any]:
    model = validate(ModelConfig, params.get("model"), "model")
    processor = create_processor(
        {**params, section: _with_defaults(params, section)},
        section,
        DEFAULT_PROCESSOR,
        src_vocab_size=model.source_tokens,
        tgt_vocab_size=model.target_tokens,
        extra_ids=model.extra_ids,
    )
    return processor.create_dataloader()


def _with_defaults(params: dict[str, Any], section: str) -> dict[str, Any]:
    """The input section. Training asks for the loss_weight that precomputed_num_masked uses."""
    inputs = params.get(section) or {}
    scaling = validate(ModelConfig, params.get("model"), "model").mlm_loss_scaling
    wanted = section == "train_input" and scaling == "precomputed_num_masked"
    if inputs and wanted and inputs.get("dynamic_loss_weight") is None:
        return {**inputs, "dynamic_loss_weight": True}
    return inputs
