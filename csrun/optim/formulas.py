"""The Model Zoo's optimizers for which torch.optim has no formula.

State changes in place, because a stage keeps it in memory that it shares with the coordinator.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_LAMB_MAX_NORM = 10  # the paper leaves this bound open; the Model Zoo's Lamb has 10


class _WeightByWeight(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[Any], **defaults: Any) -> None:
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad.to_dense(), self.state[weight], group)

    def _update(
        self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]
    ) -> None:
        raise NotImplementedError


class UncorrectedAdamW(_WeightByWeight):
    """AdamW without the bias correction, as BERT was trained."""

    def _update(
        self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]
    ) -> None:
        weight.sub_(_adam_direction(weight, gradient, state, group), alpha=group["lr"])


class Lamb(_WeightByWeight):
    """Each weight takes that same step, scaled to the weight's own norm."""

    def _update(
        self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]
    ) -> None:
        direction = _adam_direction(weight, gradient, state, group)
        size, length = weight.norm().clamp(max=_LAMB_MAX_NORM), direction.norm()
        trust = torch.where((size > 0) & (length > 0), size / length, 1)
        weight.sub_(direction.mul_(trust), alpha=group["lr"])


class Lion(_WeightByWeight):
    def _update(
        self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]
    ) -> None:
        beta1, beta2 = group["betas"]
        average = _kept(state, "exp_avg", weight)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(average.lerp(gradient, 1 - beta1).sign_(), alpha=group["lr"])
        average.lerp_(gradient, 1 - beta2)


class Adafactor(_WeightByWeight):
    """With the paper's momentum and absolute step size, which torch's Adafactor lacks."""

    def _update(
        self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]
    ) -> None:
        step = state.setdefault("step", torch.zeros(())).add_(1)
        novelty = float(step) ** group["decay_rate"]
        squares = gradient.square().add_(group["eps"][0])
        if weight.dim() > 1:
            by_row, by_column = squares.mean(-1, keepdim=True), squares.mean(-2, keepdim=True)
            rows = _kept(state, "row_var", by_row).lerp_(by_row, novelty)
            columns = _kept(state, "col_var", by_column).lerp_(by_column, novelty)
            direction = gradient * (rows / rows.mean(-2, keepdim=True)).rsqrt_() * columns.rsqrt()
        else:
            direction = gradient * _kept(state, "variance", weight).lerp_(squares, novelty).rsqrt()
        rate = group["lr"] * (_rms(weight).clamp(min=group["eps"][1]) if group["scale_parameter"] else 1)
        direction.mul_(rate / (_rms(direction) / group["clip_threshold"]).clamp(min=1))
        if group["beta1"]:
            direction = _kept(state, "exp_avg", weight).lerp_(direction, 1 - group["beta1"])
        weight.mul_(1 - rate * group["weight_decay"]).sub_(direction)


def _adam_direction(
    weight: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]
) -> Tensor:
    beta1, beta2 = group["betas"]
    average = _kept(state, "exp_avg", weight).lerp_(gradient, 1 - beta1)
    squares = _kept(state, "exp_avg_sq", weight).mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    if group.get("amsgrad"):
        squares = _kept(state, "max_exp_avg_sq", weight).clamp_(min=squares)
    divisor = squares.sqrt().add_(group["eps"])
    return torch.div(average, divisor, out=divisor).add_(weight, alpha=group["weight_decay"])


def _kept(state: dict[str, Tensor], key: str, like: Tensor) -> Tensor:
    if key not in state:
        state[key] = torch.zeros_like(like)
    return state[key]


def _rms(tensor: Tensor) -> Tensor:
    return tensor.norm() / max(tensor.numel(), 1) ** 0.5
