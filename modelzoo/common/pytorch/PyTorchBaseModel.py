"""The base class of models written for release 1.7. A new model is simply an `nn.Module`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from csrun.errors import UserError


class PyTorchBaseModel(nn.Module):
    """A subclass builds `self.model`, calls this constructor, and returns the loss from `__call__(data)`."""

    model: nn.Module

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Subclasses assign modules before they call the constructor, which nn.Module would refuse.
        self = super().__new__(cls)
        nn.Module.__init__(self)
        return self

    def __init__(
        self,
        params: dict[str, Any],
        model: nn.Module | None = None,
        device: torch.device | None = None,
        *,
        model_fn: nn.Module | Callable[[dict[str, Any]], nn.Module] | None = None,
    ) -> None:
        given = model if model is not None else model_fn
        if given is not None:
            self.model = given if isinstance(given, nn.Module) else given(params)
        if not isinstance(getattr(self, "model", None), nn.Module):
            raise UserError(f"{type(self).__name__} has no model. Pass its nn.Module to the base as model=.")
        self.device = device
        self.mode = params.get("runconfig", {}).get("mode")
        self.mixed_precision = params.get("model", {}).get("mixed_precision", False)

    def forward(self, data: Any) -> torch.Tensor:
        overrides_call = type(self).__call__ is not nn.Module.__call__
        return self(data) if overrides_call else self.model(data)
