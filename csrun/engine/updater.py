"""A stage's share of a step's update: accumulate, clip, and step the weights that it owns."""

import ctypes
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from csrun.engine.fused_step import FusedStep
from csrun.engine.memory import SharedMemory, is_shared, mark_shared, slot_for, span
from csrun.plan.wiring import Slot
from csrun.state.update import UpdateRule


class Placed(NamedTuple):
    offset: int
    slot: Slot


StateRecord = dict[tuple[str, str], Placed | Any]  # what is new in the optimizer, by weight and key


class Updater:
    """The stage has a forked copy of the whole optimizer, which passes over weights with no gradient."""

    def __init__(
        self,
        rule: UpdateRule,
        state: dict[str, Tensor],
        library: ctypes.CDLL | None,
        memory: SharedMemory,
        sum_over_stages: Callable[[float], float],
    ) -> None:
        self._rule, self._weights, self._sum_over_stages = rule, state, sum_over_stages
        self._fused = FusedStep(rule.optimizer, state, library)
        self._memory, self._used = memory, 0
        self._gradients: dict[str, Tensor] = {}
        self._owned: dict[str, Tensor] = {}
        self._unreported: StateRecord = {}
        rule.optimizer.zero_grad()

    def take(self, gradients: dict[str, Tensor], step: int, within: int) -> tuple[float, float] | None:
        """Take a batch's gradients. If they end a step that reports norms, return this stage's squares."""
        rule = self._rule
        if rule.batches_per_step > 1:  # the program may write the next batch's gradients in the same place
            for name, gradient in gradients.items():
                earlier = self._gradients.get(name)
                self._gradients[name] = gradient.clone() if earlier is None else earlier.add_(gradient)
        else:
            self._gradients = gradients
        if within + 1 < rule.batches_per_step:
            return None

        gradients, self._gradients = self._gradients, {}
        tensors, scale = list(gradients.values()), 1 / rule.batches_per_step
        squared = 0.0
        if rule.max_gradient_norm is not None or rule.reports_norms:
            squared = _sum_of_squares(tensors) * scale**2
        if rule.max_gradient_norm is not None:
            factor = rule.max_gradient_norm / (math.sqrt(self._sum_over_stages(squared)) + 1e-6)
            scale *= 1.0 if factor > 1 else factor
        rule.set_rate(step)
        if rule.max_gradient_value is not None:
            for gradient in tensors:
                gradient.mul_(scale).clamp_(-rule.max_gradient_value, rule.max_gradient_value)
            scale = 1.0
        if not self._fused.step(gradients, scale):
            for name, gradient in gradients.items():
                self._weights[name].grad = gradient if scale == 1 else gradient.mul_(scale)
            rule.optimizer.step()
            rule.optimizer.zero_grad()
        if not gradients.keys() <= self._owned.keys():
            self._owned |= {name: self._weights[name] for name in gradients}
            self._move_state()  # now, so that the heap that it frees serves the next step
        return (squared, _sum_of_squares(self._owned.values())) if rule.reports_norms else None

    def share_state(self) -> StateRecord:
        """What the chief does not know yet of the optimizer's state, which it has to save."""
        self._move_state()
        record, self._unreported = self._unreported, {}
        return record

    def _move_state(self) -> None:
        record: StateRecord = {}
        states = {name: self._rule.optimizer.state.get(weight, {}) for name, weight in self._owned.items()}
        start = self._used
        for name, state in states.items():
            for key, value in state.items():
                if not isinstance(value, Tensor):
                    record[name, key] = value
                elif not is_shared(value):
                    record[name, key] = Placed(self._used, slot := slot_for(value))
                    self._used += span(slot)
        placed = {where: value.slot for where, value in record.items() if isinstance(value, Placed)}
        for (name, key), tensor in zip(
            placed, self._memory.tensors(list(placed.values()), start), strict=True
        ):
            states[name][key] = mark_shared(tensor.copy_(states[name][key]))
        if placed:
            self._fused.forget_addresses()
        self._unreported |= record


def adopt_state(
    record: StateRecord, memory: SharedMemory, optimizer: torch.optim.Optimizer, weights: dict[str, Tensor]
) -> None:
    """The chief's side of `share_state`."""
    for (name, key), value in reversed(record.items()):  # the farthest first, so that one mapping serves all
        if isinstance(value, Placed):
            value = mark_shared(memory.tensors([value.slot], value.offset)[0])
        optimizer.state[weights[name]][key] = value


def _sum_of_squares(tensors: Iterable[Tensor]) -> float:
    listed = list(tensors)
    return float(torch.stack(torch._foreach_norm(listed)).double().square().sum()) if listed else 0.0
