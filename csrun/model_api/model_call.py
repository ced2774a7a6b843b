"""Finds the loss in what a model returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from csrun.system.torch_private import tree_leaves


def find_loss(output: Any) -> Tensor | None:
    """Return the output's `loss`, or else its first tensor that could be one."""
    for value in [_named_loss(output), *tree_leaves(output)]:
        is_scalar = isinstance(value, Tensor) and value.dim() == 0 and value.is_floating_point()
        if is_scalar and (value.requires_grad or not torch.is_grad_enabled()):
            return value
    return None


def _named_loss(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
