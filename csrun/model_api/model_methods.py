"""The optional methods of a model, and those of other frameworks that csrun does not call."""

import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from csrun.errors import UserError

log = logging.getLogger(__name__)

_IGNORED = ("configure_optimizers", "_configure_optimizer", "_configure_lr_scheduler")


def warn_of_ignored_methods(model: nn.Module) -> None:
    for name in _IGNORED:
        if hasattr(model, name):
            log.warning(
                f"csrun does not call {type(model).__name__}.{name}. It uses the optimizer of the params."
            )


def loss_denominator_of(model: nn.Module) -> Callable[[Any], float] | None:
    """Return the model's `loss_denominator(batch)`, if it has one."""
    if (method := getattr(model, "loss_denominator", None)) is None:
        return None

    def checked(batch: Any) -> float:
        if not 0 <= (number := float(method(batch))) < float("inf"):
            raise UserError(f"{type(model).__name__}.loss_denominator returned {number}. Return a count.")
        return number

    return checked
