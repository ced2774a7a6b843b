"""The executor under torchrun.

Of n ranks, rank i takes batches i, i + n and so on, so a step equals gradient accumulation in one process.
"""

import signal
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from csrun.data.batch_source import Position
from csrun.distributed.ranks import Ranks
from csrun.errors import UserError
from csrun.executors.eager import EagerExecutor
from csrun.executors.interface import StepResult, Workload
from csrun.optim.loss_scaling import LossScaler
from csrun.optim.update_rule import UpdateRule
from csrun.system.torch_private import BatchNorm


class DDPExecutor(EagerExecutor):
    """Runs the steps in DistributedDataParallel. `workload` is that of all ranks together."""

    def __init__(self, workload: Workload, device: str, scaler: LossScaler | None, group: Ranks) -> None:
        assert workload.update and workload.max_batches
        self._group = group
        shard = replace(
            workload,
            batches=workload.batches.for_rank(group.rank, group.size),
            update=replace(workload.update, batches_per_step=workload.update.batches_per_step // group.size),
            max_batches=workload.max_batches // group.size,
        )
        super().__init__(shard, device, scaler)
        self._module = self._ddp = DistributedDataParallel(workload.model, find_unused_parameters=True)

    def run(self, steps: range) -> Iterator[StepResult]:
        if self._group.rank == 0:
            assert self._workload.update
            rates = [float(group["lr"]) for group in self._workload.update.optimizer.param_groups]
            self._group.send(steps=[steps.start, steps.stop], learning_rates=rates)
        return super().run(steps)

    def _should_stop(self) -> bool:
        (flags,) = self._group.all_gather(self._stopping)
        return any(flags)

    def _train(self, step: int, update: UpdateRule) -> StepResult:
        own = super()._train(step, update)
        assert own, "training data has no end"
        losses, samples, epochs, batches, stops = self._group.all_gather(
            own.loss, own.samples, own.position.epoch, own.position.batch, self._group.wants_to_stop
        )
        if self._group.rank == 0 and any(stops):
            signal.raise_signal(signal.SIGTERM)
        position = Position(int(epochs[-1]), int(batches[-1]))
        return replace(own, loss=sum(losses) / len(losses), samples=int(sum(samples)), position=position)

    def _mean_over_ranks(self, number: float) -> float:
        (numbers,) = self._group.all_gather(number)
        return sum(numbers) / len(numbers)

    def _run_batch(self, batch: Any, step: int, index: int, scale: float | None) -> float:
        assert self._workload.update
        is_last = index == self._workload.update.batches_per_step - 1
        with nullcontext() if is_last else self._ddp.no_sync():
            return super()._run_batch(batch, step, index * self._group.size + self._group.rank, scale)


def undo_sharding(loader: Iterable[Any]) -> None:
    """Make a DistributedSampler yield all samples. Otherwise the data would be sharded twice."""
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        sampler: Any = getattr(owner, "sampler", None)
        if not isinstance(sampler, DistributedSampler) or sampler.num_replicas == 1:
            continue
        if type(sampler) is not DistributedSampler:
            raise UserError(
                f"{type(sampler).__name__} shares the data among the ranks, which csrun does itself. "
                "Give it num_replicas=1 and rank=0."
            )
        DistributedSampler.__init__(sampler, sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)


def with_synced_batch_norm(model: torch.nn.Module, device: str) -> torch.nn.Module:
    if device != "GPU" and any(isinstance(module, BatchNorm) for module in model.modules()):
        raise UserError("sync_batchnorm needs GPUs: PyTorch has none for the CPU. Remove it, or use GPU.")
    return torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
