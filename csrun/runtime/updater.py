"""The optimizer step of one stage: it accumulates and clips gradients, and updates the stage's weights."""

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


class SharedTensorRef(NamedTuple):
    """Where a tensor lies in a stage's `SharedMemory`."""

    offset: int
    slot: Slot


def share(tensor: Tensor, memory: SharedMemory) -> SharedTensorRef:
    """Copy the tensor to `memory`, for another process to read."""
    ref = SharedTensorRef(memory.used, slot_for(tensor))
    memory.append(tensor)
    return ref


NewOptimizerState = dict[tuple[str, str], SharedTensorRef | Any]  # by the weight's name and the state's key


class Updater:
    """Updates the weights that one stage owns, which are those that its program returns gradients for.

    Every stage has a forked copy of the whole optimizer, which skips the weights that have no gradient. State
    that the optimizer creates is moved to `memory`, where the coordinator can read it for checkpoints.
    """

    def __init__(
        self,
        rule: UpdateRule,
        weights: dict[str, Tensor],
        library: ctypes.CDLL | None,
        memory: SharedMemory,
        sum_over_stages: Callable[[float], float],
        store: WeightStore | None,
    ) -> None:
        self._rule, self._weights, self._sum_over_stages = rule, weights, sum_over_stages
        self._fused = FusedOptimizer(rule.optimizer, weights, library)
        self._memory, self._store = memory, store
        self._accumulators: dict[str, Tensor] = {}  # allocated once, and reused in every step
        self._accumulated: dict[str, Tensor] = {}  # the accumulators that the current step has written
        self._denominator = 0.0  # the sum over the current step's batches
        self._owned: dict[str, Tensor] = {}
        self._new_state: NewOptimizerState = {}
        self._probed = ""
        self.non_finite_gradient: str | None = None
        rule.optimizer.zero_grad()

    def apply(
        self, gradients: dict[str, Tensor], step: int, batch_in_step: int, loss_denominator: float
    ) -> tuple[float, float] | None:
        """Accumulate a batch's gradients, and update the weights after the step's last batch.

        After an update, return the squared norms of this stage's gradients and weights if the rule asks.
        """
        rule = self._rule
        scale = 1.0
        if rule.batches_per_step > 1:
            self._accumulate(gradients, loss_denominator)
            self._denominator = loss_denominator + (self._denominator if batch_in_step else 0)
            if batch_in_step + 1 < rule.batches_per_step:
                return None
            gradients, self._accumulated = self._accumulated, {}
            scale /= self._denominator or 1

        squared_norm = 0.0
        if rule.max_gradient_norm is not None or rule.reports_norms:
            squared_norm = self._squared_norm(gradients) * scale**2
        if rule.max_gradient_norm is not None:
            total_norm = math.sqrt(self._sum_over_stages(squared_norm))
            scale *= min(rule.max_gradient_norm / (total_norm + 1e-6), 1.0)  # keeps a NaN, as torch does
        if rule.halts_at_nan and gradients and not self.non_finite_gradient:
            self._probe(gradients)
        rule.set_learning_rate(step)
        for group in () if self.non_finite_gradient else self._in_groups(gradients):
            self._step(group, scale)
        return (squared_norm, self._squared_norm(self._owned)) if rule.reports_norms else None

    def _probe(self, gradients: dict[str, Tensor]) -> None:
        """Test only the smallest gradient. A loss that is not finite reaches nearly all of them."""
        if self._probed not in gradients:
            self._probed = min(gradients, key=lambda name: gradients[name].numel())
        total = abs(gradients[self._probed].sum().item())
        if math.isnan(total) or (total == math.inf and self._rule.max_gradient_value is None):
            self.non_finite_gradient = self._probed

    def export_new_state(self) -> NewOptimizerState:
        """Return the optimizer state that the coordinator does not have yet, for `import_new_state`."""
        self._share_state(self._owned)
        new_state, self._new_state = self._new_state, {}
        return new_state

    def _in_groups(self, tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Yield all tensors together, or under weight streaming one at a time, evicting each after use."""
        if not self._store:
            yield tensors
            return
        for name, tensor in tensors.items():
            yield {name: tensor}
            self._store.evict()

    def _accumulate(self, gradients: dict[str, Tensor], weight: float) -> None:
        """A step's first gradients are copied, because the program may overwrite them in the next batch."""
        for group in self._in_groups(gradients):
            for name, gradient in group.items():
                if weight != 1:
                    gradient.mul_(weight)
                if name in self._accumulated:
                    self._accumulated[name].add_(gradient)
                elif name in self._accumulators:
                    self._accumulated[name] = self._accumulators[name].copy_(gradient)
                else:
                    self._accumulated[name] = self._accumulators[name] = self._memory.append(gradient)

    def _step(self, gradients: dict[str, Tensor], scale: float) -> None:
        """Run the optimizer on `gradients` times `scale`."""
        rule = self._rule
        if rule.max_gradient_value is not None:
            for gradient in gradients.values():
                gradient.mul_(scale).clamp_(-rule.max_gradient_value, rule.max_gradient_value)
            scale = 1.0
        if self._store:  # create the state in the store, since it may not fit in memory
            for name in gradients.keys() - self._owned.keys():
                if not (state := rule.optimizer.state[self._weights[name]]):
                    state.update(self._fused.initial_state(self._weights[name]))
                    self._share_state([name])
        if not self._fused.step(gradients, scale):
            for name, gradient in gradients.items():
                self._weights[name].grad = gradient if scale == 1 else gradient.mul_(scale)
            rule.optimizer.step()
            rule.optimizer.zero_grad()
        if not gradients.keys() <= self._owned.keys():  # this was the first update of some weights
            self._owned |= {name: self._weights[name] for name in gradients}
            self._share_state(gradients)  # at once, so that later allocations can reuse the freed memory
            if self._store:
                return_freed_memory()

    def _share_state(self, names: Iterable[str]) -> None:
        """Move the optimizer state of these weights to shared memory, and note it for the coordinator."""
        for name in names:
            state = self._rule.optimizer.state.get(self._weights[name], {})
            for key, value in state.items():
                if not isinstance(value, Tensor):
                    self._new_state[name, key] = value
                elif not is_shared(value):
                    self._new_state[name, key] = SharedTensorRef(self._memory.used, slot_for(value))
                    state[key] = self._memory.append(value)
                    self._fused.forget_addresses()

    def _squared_norm(self, tensors: dict[str, Tensor]) -> float:
        total = 0.0
        for group in self._in_groups(tensors):
            if group:
                norms = torch_private.foreach_norm(list(group.values()))
                total += float(torch.stack(list(norms)).double().square().sum())
        return total


class GradientExporter:
    """Replaces the `Updater` in lockstep. It copies the gradients to where the coordinator reads them."""

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self._copies: dict[str, tuple[SharedTensorRef, Tensor]] = {}
        self._latest: list[str] = []

    def apply(self, gradients: dict[str, Tensor], *_: object) -> None:
        self._latest = list(gradients)
        for name, gradient in gradients.items():
            if name in self._copies:
                self._copies[name][1].copy_(gradient)
            else:
                ref = SharedTensorRef(self._memory.used, slot_for(gradient))
                self._copies[name] = ref, self._memory.append(gradient)

    def export_new_state(self) -> NewOptimizerState:
        return {(name, "grad"): self._copies[name][0] for name in self._latest}


def import_new_state(
    state: NewOptimizerState,
    memory: SharedMemory,
    optimizer: torch.optim.Optimizer,
    weights: dict[str, Tensor],
) -> None:
    """Put what a stage has exported into the coordinator's optimizer. Tensors are shared, not copied."""
    for (name, key), value in state.items():
        if isinstance(value, SharedTensorRef):
            (value,) = memory.tensors([value.slot], value.offset)
        optimizer.state[weights[name]][key] = value
