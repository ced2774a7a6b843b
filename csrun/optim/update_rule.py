"""How gradients become a change of weights. Every executor follows the same rule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

LR_FACTOR = "rate_factor"  # the key of a parameter group whose rate is a multiple of the schedule's


@dataclass(frozen=True)
class UpdateRule:
    optimizer: torch.optim.Optimizer
    # The schedule, as a function of the number of updates made so far. None keeps the optimizer's own rates.
    learning_rate: Callable[[int], float] | None = None
    batches_per_step: int = 1  # their gradients are averaged
    max_gradient_norm: float | None = None
    max_gradient_value: float | None = None
    reports_norms: bool = False

    def learning_rates(self, updates_made: int) -> list[float]:
        """One for each parameter group."""
        if self.learning_rate is None:
            return [group["lr"] for group in self.optimizer.param_groups]
        rate = self.learning_rate(updates_made)
        return [rate * group.get(LR_FACTOR, 1) for group in self.optimizer.param_groups]

    def set_learning_rate(self, updates_made: int) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.learning_rates(updates_made), strict=True):
            group["lr"] = rate


def sample_state(optimizer: torch.optim.Optimizer, rank: int) -> dict[str, Any]:
    """What the optimizer keeps for a weight, found by stepping a copy on one whose axes have length 2."""
    weight = torch.ones([2] * rank, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    probe = type(optimizer)([{**optimizer.defaults, "params": [weight]}])  # type: ignore[call-arg]
    probe.step()
    return probe.state[weight]
