"""Optimizers that the user's code builds."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from csrun.errors import UserError


def as_one_optimizer(built: Any, model: torch.nn.Module) -> Optimizer:
    """Check what `optimizer_fn` returned: an optimizer, or several for different weights."""
    parts = list(built) if isinstance(built, list | tuple) and built else [built]
    for part in parts:
        name = type(part).__name__
        if not isinstance(part, Optimizer):
            raise UserError(f"optimizer_fn must return a torch optimizer or a list of them, not {name}.")
        if any(each.default is each.empty for each in _named_parameters(part.step)):
            raise UserError(f"{name}.step needs a closure. Write your own loop, with csrun.compile.")
        if not {weight for group in part.param_groups for weight in group["params"]} <= set(
            model.parameters()
        ):
            raise UserError(
                f"{name} has a tensor that is not among the model's parameters, so no checkpoint would hold "
                "it. Make it an nn.Parameter of the model."
            )
    return parts[0] if len(parts) == 1 else Combined(parts)


def _named_parameters(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


class Combined(Optimizer):
    """Several optimizers as one. It shares their parameter groups, so a scheduler reaches them all."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.parts = parts
        try:
            super().__init__([group for part in parts for group in part.param_groups], {})
        except ValueError:
            raise UserError("Two of the optimizers from optimizer_fn have a weight in common.") from None
        self.defaults = {key: value for part in parts for key, value in part.defaults.items()}

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, saved in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(saved)
        self.param_groups = [group for part in self.parts for group in part.param_groups]


def describe(optimizer: torch.optim.Optimizer) -> str:
    return " and ".join(type(part).__name__ for part in getattr(optimizer, "parts", [optimizer]))
