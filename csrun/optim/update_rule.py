"""UpdateRule: an optimizer together with its LR schedule, gradient accumulation and clipping."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from csrun.optim import custom_optimizers
from csrun.system.torch_private import has_step_hooks

_NOT_SEPARABLE = ("LBFGS", "SparseAdam")

SET_BY_CALLBACK = "set_by_callback"  # lists the keys of a parameter group that the params no longer decide
LR_FACTOR = "rate_factor"  # a parameter group's multiplier on the scheduled LR; checkpoints store this key


@dataclass(frozen=True)
class UpdateRule:
    """Describes how a step's gradients update the weights. Every executor follows the same rule.

    Example:
        UpdateRule(optimizer, learning_rate=lambda t: 1e-3 * 0.99**t, max_gradient_norm=1.0)
    """

    optimizer: torch.optim.Optimizer
    # The schedule, as a function of the number of updates so far. None keeps the optimizer's learning rates.
    learning_rate: Callable[[int], float] | None = None
    batches_per_step: int = 1  # gradient accumulation: the gradients of this many batches are averaged
    max_gradient_norm: float | None = None
    max_gradient_value: float | None = None
    reports_norms: bool = False  # whether to log the norms of the gradients and the weights
    # A stage stops updating once its smallest gradient is not finite, so that the cause can be found.
    halts_at_nan: bool = False

    def learning_rates(self, updates_made: int) -> list[float]:
        """The learning rate of each parameter group."""
        if self.learning_rate is None:
            return [group["lr"] for group in self.optimizer.param_groups]
        lr = self.learning_rate(updates_made)
        return [
            group["lr"] if "lr" in group.get(SET_BY_CALLBACK, ()) else lr * group.get(LR_FACTOR, 1)
            for group in self.optimizer.param_groups
        ]

    def set_learning_rate(self, updates_made: int) -> None:
        for group, lr in zip(self.optimizer.param_groups, self.learning_rates(updates_made), strict=True):
            group["lr"] = lr


def is_separable(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer is known to treat each weight separately, so that each stage can step its own."""
    kind = type(optimizer)
    is_torchs = kind is getattr(torch.optim, kind.__name__, None) and kind.__name__ not in _NOT_SEPARABLE
    return (is_torchs or kind.__module__ == custom_optimizers.__name__) and not has_step_hooks(optimizer)


def sample_state(
    optimizer: torch.optim.Optimizer, rank: int, group: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The state that this optimizer keeps for a weight with `rank` axes, each of length 2.

    Optimizers create their state lazily, so this runs one step of a new optimizer on a dummy weight.
    """
    weight = torch.ones([2] * rank, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    muon = {"muon": group["muon"]} if group and "muon" in group else {}
    probe = type(optimizer)([{**optimizer.defaults, **muon, "params": [weight]}])  # type: ignore[call-arg]
    probe.step()
    return probe.state[weight]
