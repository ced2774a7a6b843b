"""The tensors that a model keeps from batch to batch."""

import torch


def named_state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The model's dense parameters and buffers. A tied tensor appears once, under its first name."""
    named = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor for name, tensor in named if tensor.layout is torch.strided}
