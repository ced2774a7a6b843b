"""UpdateRule: an optimizer together with its LR schedule, gradient accumulation and clipping."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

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

    def learning_rates(self, updates_made: int) -> list[float]:
        """The learning rate of each parameter group."""
        if self.learning_rate is None:
            return [group["lr"] for group in self.optimizer.param_groups]
        lr = self.learning_rate(updates_made)
        return [lr * group.get(LR_FACTOR, 1) for group in self.optimizer.param_groups]

    def set_learning_rate(self, updates_made: int) -> None:
        for group, lr in zip(self.optimizer.param_groups, self.learning_rates(updates_made), strict=True):
            group["lr"] = lr


def sample_state(optimizer: torch.optim.Optimizer, rank: int) -> dict[str, Any]:
    """The state that this optimizer keeps for a weight with `rank` axes, each of length 2.

    Optimizers create their state lazily, so this runs one step of a new optimizer on a dummy weight.
    """
    weight = torch.ones([2] * rank, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    probe = type(optimizer)([{**optimizer.defaults, "params": [weight]}])  # type: ignore[call-arg]
    probe.step()
    return probe.state[weight]
