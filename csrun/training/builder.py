"""Builds what a run works on from the user's code: the model, its state from a checkpoint, and its data."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from csrun.engine.nodes import Nodes
from csrun.engine.pipeline import Systems
from csrun.engine.store import Store
from csrun.plan import host
from csrun.results.model_dir import ModelDir
from csrun.state.batches import BatchSource
from csrun.state.loss_scaling import LossScaler
from csrun.state.metrics import Metric
from csrun.state.optimizers import build_optimizer, build_update_rule
from csrun.state.training_state import TrainingState
from csrun.training import checkpoints
from csrun.training.config import CheckedParams
from csrun.training.data_parallel import undo_sharding, with_synced_batch_norm
from csrun.training.devices import Target
from csrun.training.executor import Workload
from csrun.training.limits import Limits, find_limits
from csrun.training.oversize import TooLarge, weights_within
from csrun.training.params_copy import write_params
from csrun.training.ranks import Ranks
from csrun.training.user_code import UserCode


class Builder:
    systems: Systems  # those of the latest `starting_state`, whose weights may lie in their store

    def __init__(
        self,
        checked: CheckedParams,
        code: UserCode,
        target: Target,
        metrics: list[Metric],
        nodes: Nodes | None,
        ranks: Ranks | None,
    ) -> None:
        self._params, self._code, self._target, self._metrics = checked.params, code, target, metrics
        self._nodes, self._ranks = nodes, ranks
        self._optimizer = checked.config.optimizer
        self.run = checked.config.runconfig
        self.seed = secrets.randbits(31) if self.run.seed is None else self.run.seed

    def starting_state(self, source: Path | None) -> TrainingState:
        run = self.run
        saved = checkpoints.read_checkpoint(source) if source else None
        goes_on = "dataloader" in checkpoints.parts_to_load(run)
        if saved and goes_on and run.seed is None and saved.seed is not None:
            self.seed = saved.seed
        self._params["runconfig"]["seed"] = self.seed
        if self._target.is_main and (others := self._nodes or self._ranks):
            others.tell(seed=self.seed, checkpoint=source and str(source))
        store = Store(run.store_dir or run.model_dir)
        self.systems = Systems(store, self._nodes, run.stall_timeout_sec)
        model = self._model_that_fits(store)
        optimizer = build_optimizer(self._optimizer, model) if self._optimizer and run.trains else None
        place = store.place if store.is_used else torch.clone
        state = TrainingState(model, optimizer, self.seed, place=place)
        if self._optimizer and optimizer and self._target.autocast is torch.float16:
            state.scaler = LossScaler(self._optimizer, self._target.torch_device)
        if saved:
            checkpoints.restore(saved, state, run)
        return state

    def training_workload(self, state: TrainingState) -> tuple[Workload, Limits]:
        assert self._optimizer and state.optimizer
        loader = self.loader("train")
        update = build_update_rule(self._optimizer, state.optimizer, state.schedule_lead)
        if self._ranks:
            update = replace(update, batches_per_step=update.batches_per_step * self._ranks.count)
        limits = find_limits(self.run, loader, update.batches_per_step, state.step, state.position)
        workload = Workload(
            state.model,
            BatchSource(loader, state.seed, repeat=True, batches_per_epoch=limits.batches_per_epoch),
            state.seed,
            update,
            self._target.autocast,
            start=state.position,
            max_batches=(limits.last_step - state.step) * update.batches_per_step,
        )
        return workload, limits

    def parity_workload(self, state: TrainingState) -> Workload:
        update = None
        if self._optimizer and state.optimizer:
            update = build_update_rule(self._optimizer, state.optimizer, state.step + state.schedule_lead)
        batches = BatchSource(self.loader("train" if update else "eval"), state.seed, repeat=bool(update))
        return Workload(state.model, batches, state.seed, update, start=state.position)

    def loader(self, mode: str) -> Iterable[Any]:
        loader = self._code.loader(self._params, self.seed, mode)
        if self._ranks:
            undo_sharding(loader)
        return loader

    def compile(self) -> None:
        from csrun.training.pipeline import compile_only

        for mode in ["train"] * self.run.trains + ["eval"] * self.run.evaluates:
            optimizer = self._optimizer if mode == "train" else None
            compile_only(
                self._model,
                partial(self._code.example_batch, self._params, self.seed, mode),
                self._target.pipeline_settings(mode),
                autocast=self._target.autocast,
                optimizer=partial(build_optimizer, optimizer) if optimizer else None,
                validate_only=self.run.validate_only,
            )

    def copy_params(self) -> None:
        write_params(self._params, ModelDir(self.run.model_dir).params(self.run.mode))

    def _model_that_fits(self, store: Store) -> torch.nn.Module:
        if self._target.device != "CSX":
            with weights_within(host.usable_memory()):
                return self._model()
        limit = self._target.weights_kept_in_memory()
        if self.run.execution_strategy != "pipeline":
            with store.receiving_weights(limit):
                return self._model()
        with suppress(TooLarge), weights_within(limit):
            return self._model()
        self.compile()  # which needs no weights, and refuses with the figures if there is no way
        return self._model()

    def _model(self) -> torch.nn.Module:
        self._metrics.clear()  # those of a model built before
        model = self._code.model(self._params, self.seed)
        if self._ranks and self.run.sync_batchnorm:
            model = with_synced_batch_norm(model, self._target.device)
        if self._target.device == "GPU":
            model.to(self._target.torch_device)
        if retie := getattr(model, "_post_device_transfer", None):
            retie()
        return model
