"""A stage's share of a step's update: accumulate, clip, and step the weights that it owns."""

import ctypes
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from csrun.optim.update_rule import UpdateRule
from csrun.plan.wiring import Slot
from csrun.runtime.fused_optimizer import FusedOptimizer
from csrun.runtime.shared_memory import SharedMemory, is_shared, slot_for
from csrun.runtime.weight_store import WeightStore
from csrun.system import torch_private
from csrun.system.heap import return_freed_memory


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
        store: WeightStore | None,
    ) -> None:
        self._rule, self._weights, self._sum_over_stages = rule, state, sum_over_stages
        self._fused = FusedOptimizer(rule.optimizer, state, library)
        self._memory, self._store = memory, store
        self._sums: dict[str, Tensor] = {}  # room for the gradients of a step of several batches
        self._gradients: dict[str, Tensor] = {}
        self._owned: dict[str, Tensor] = {}
        self._unreported: StateRecord = {}
        rule.optimizer.zero_grad()

    def take(self, gradients: dict[str, Tensor], step: int, within: int) -> tuple[float, float] | None:
        """Take a batch's gradients. If they end a step that reports norms, return this stage's squares."""
        rule = self._rule
        if rule.batches_per_step > 1:
            self._accumulate(gradients)
            if within + 1 < rule.batches_per_step:
                return None
            gradients, self._gradients = self._gradients, {}

        squared, scale = 0.0, 1 / rule.batches_per_step
        if rule.max_gradient_norm is not None or rule.reports_norms:
            squared = self._sum_of_squares(gradients) * scale**2
        if rule.max_gradient_norm is not None:
            factor = rule.max_gradient_norm / (math.sqrt(self._sum_over_stages(squared)) + 1e-6)
            scale *= 1.0 if factor > 1 else factor
        rule.set_learning_rate(step)
        for group in self._in_groups(gradients):
            self._step(group, scale)
        return (squared, self._sum_of_squares(self._owned)) if rule.reports_norms else None

    def share_state(self) -> StateRecord:
        """What the coordinator does not know yet of the optimizer's state, which it has to save."""
        self._move_state(self._owned)
        record, self._unreported = self._unreported, {}
        return record

    def _in_groups(self, tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """All at once, or under weight streaming one by one."""
        if not self._store:
            yield tensors
            return
        for name, tensor in tensors.items():
            yield {name: tensor}
            self._store.evict()

    def _accumulate(self, gradients: dict[str, Tensor]) -> None:
        """The program may write the next batch's gradients in the same place, so these are copied."""
        for group in self._in_groups(gradients):
            for name, gradient in group.items():
                if name in self._gradients:
                    self._gradients[name].add_(gradient)
                elif name in self._sums:
                    self._gradients[name] = self._sums[name].copy_(gradient)
                else:
                    self._gradients[name] = self._sums[name] = self._memory.append(gradient)

    def _step(self, gradients: dict[str, Tensor], scale: float) -> None:
        rule = self._rule
        if rule.max_gradient_value is not None:
            for gradient in gradients.values():
                gradient.mul_(scale).clamp_(-rule.max_gradient_value, rule.max_gradient_value)
            scale = 1.0
        if self._store:
            for name in gradients.keys() - self._owned.keys():
                if not (state := rule.optimizer.state[self._weights[name]]):
                    state.update(self._fused.blank_state(self._weights[name]))
                    self._move_state([name])
        if not self._fused.step(gradients, scale):
            for name, gradient in gradients.items():
                self._weights[name].grad = gradient if scale == 1 else gradient.mul_(scale)
            rule.optimizer.step()
            rule.optimizer.zero_grad()
        if not gradients.keys() <= self._owned.keys():
            self._owned |= {name: self._weights[name] for name in gradients}
            self._move_state(gradients)  # now, so that the heap that it frees serves what comes next
            if self._store:
                return_freed_memory()

    def _move_state(self, names: Iterable[str]) -> None:
        for name in names:
            state = self._rule.optimizer.state.get(self._weights[name], {})
            for key, value in state.items():
                if not isinstance(value, Tensor):
                    self._unreported[name, key] = value
                elif not is_shared(value):
                    self._unreported[name, key] = Placed(self._memory.used, slot_for(value))
                    state[key] = self._memory.append(value)
                    self._fused.forget_addresses()

    def _sum_of_squares(self, tensors: dict[str, Tensor]) -> float:
        groups = (list(group.values()) for group in self._in_groups(tensors) if group)
        return sum(
            float(torch.stack([*torch_private.foreach_norm(group)]).double().square().sum())
            for group in groups
        )


def adopt_state(
    record: StateRecord, memory: SharedMemory, optimizer: torch.optim.Optimizer, weights: dict[str, Tensor]
) -> None:
    """The coordinator's side of `share_state`."""
    for (name, key), value in record.items():
        if isinstance(value, Placed):
            (value,) = memory.tensors([value.slot], value.offset)
        optimizer.state[weights[name]][key] = value
