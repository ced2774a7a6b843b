"""Plain PyTorch in one process. It is the reference, so it shares no code with the compiler or the engine."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch

from csrun.data.batch_layout import count_samples, take_apart
from csrun.data.batch_source import derive_seed, seed_generators
from csrun.data.prefetch import read_batches
from csrun.errors import UserError
from csrun.executors.interface import Measurements, StepResult, Workload
from csrun.optim.loss_scaling import LossScaler
from csrun.optim.update_rule import UpdateRule
from csrun.results.timeline import INPUT, Span, Timeline
from csrun.system.torch_private import tree_map

_MODEL_STREAM = 1  # keeps the model's random numbers apart from those of the data


class EagerExecutor:
    plan_record: dict[str, Any] | None = None

    def __init__(self, workload: Workload, device: str = "cpu", scaler: LossScaler | None = None) -> None:
        self._workload, self._scaler = workload, scaler
        self._module = workload.model  # what a batch is given to
        self._device = torch.device(device)
        self._batches = read_batches(workload.batches, workload.start, workload.max_batches)
        self._position = workload.start
        self._input_wait_time = 0.0
        self._stopping = False
        self._steps_begun, self._since = 0, 0.0
        self._spans: list[Span] | None = None  # of a step that is timed
        self._timeline: Timeline | None = None

    def run(self, steps: range) -> Iterator[StepResult]:
        update = self._workload.update
        self._workload.model.train(update is not None)
        for step in steps:
            if self._stopping:
                return
            self._steps_begun += 1
            self._spans = [] if self._steps_begun.bit_count() == 1 else None  # ever more seldom
            self._since = time.monotonic()
            result = self._train(step, update) if update else self._evaluate(step)
            if result is None:
                return
            if self._spans:
                self._timeline = Timeline(step + 1, {"PyTorch": self._spans})
            yield result

    def stop_early(self) -> None:
        self._stopping = True

    def measurements(self) -> Measurements:
        return Measurements(input_wait_time=self._input_wait_time, timeline=self._timeline)

    def close(self) -> None:
        self._batches.close()

    def _train(self, step: int, update: UpdateRule) -> StepResult | None:
        update.optimizer.zero_grad()
        losses, samples = [], 0
        for index, batch in enumerate(self._take(update.batches_per_step)):
            losses.append(self._backward(batch, step, index, update.batches_per_step))
            samples += _count_samples(batch)
        if not losses:
            return None

        if self._scaler:
            self._scaler.unscale_(update.optimizer)
        weights = [weight for group in update.optimizer.param_groups for weight in group["params"]]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        gradient_norm = _norm(gradients) if update.reports_norms else None
        if update.max_gradient_norm is not None:
            torch.nn.utils.clip_grad_norm_(weights, update.max_gradient_norm)
        if update.max_gradient_value is not None:
            torch.nn.utils.clip_grad_value_(weights, update.max_gradient_value)
        update.set_learning_rate(step)
        if self._scaler:
            self._scaler.step_and_adapt(update.optimizer)
        else:
            update.optimizer.step()
        parameter_norm = _norm([w for w in weights if w.grad is not None]) if update.reports_norms else None
        self._lap("update")
        return StepResult(sum(losses) / len(losses), samples, self._position, gradient_norm, parameter_norm)

    def _backward(self, batch: Any, step: int, index: int, batches: int) -> float:
        """Add this batch's part of the mean gradient of `batches`, and return its loss."""
        loss = self._forward(batch, step, index)
        if not loss.requires_grad:
            raise UserError("The loss that the model returns depends on no trainable weight.")
        part = loss / batches
        (self._scaler.scale(part) if self._scaler else part).backward()
        self._lap("backward")
        return loss.item()

    @torch.no_grad()
    def _evaluate(self, step: int) -> StepResult | None:
        for batch in self._take(1):
            return StepResult(self._forward(batch, step, 0).item(), _count_samples(batch), self._position)
        return None

    def _take(self, count: int) -> Iterator[Any]:
        asked = time.perf_counter()
        for position, batch in itertools.islice(self._batches, count):
            self._position = position
            self._input_wait_time += time.perf_counter() - asked
            self._lap(INPUT)
            yield batch
            asked = time.perf_counter()

    def _forward(self, batch: Any, step: int, index: int) -> torch.Tensor:
        workload, device = self._workload, self._device
        seed_generators(workload.seed, step, index, _MODEL_STREAM)
        if device.type == "cuda":
            torch.cuda.manual_seed(derive_seed(workload.seed, step, index, _MODEL_STREAM))
            batch = tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch)
        with torch.autocast(device.type, workload.autocast, enabled=workload.autocast is not None):
            loss = self._module(batch)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise UserError(
                f"{type(workload.model).__name__}.forward(batch) must return the loss as a tensor with one "
                f"element, but it returned {got}."
            )
        self._lap("forward")
        return loss

    def _lap(self, kind: str) -> None:
        if self._spans is not None:
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            self._spans.append(Span(kind, None, self._since, time.monotonic()))
            self._since = self._spans[-1].end


def _count_samples(batch: Any) -> int:
    return count_samples(take_apart(batch)[0])


@torch.no_grad()
def _norm(tensors: list[torch.Tensor]) -> float:
    dense = [tensor.to_dense() for tensor in tensors]
    return torch.nn.utils.get_total_norm(dense).item()
