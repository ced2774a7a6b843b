"""One run of the user's code: build the model and its data, load a checkpoint, and train or evaluate."""

import logging
import secrets
import threading
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from csrun.engine.nodes import Nodes
from csrun.engine.pipeline import Systems
from csrun.engine.store import Store
from csrun.errors import UserError
from csrun.plan import host
from csrun.results.model_dir import ModelDir
from csrun.state.batches import BatchSource
from csrun.state.loss_scaling import LossScaler
from csrun.state.optimizers import build_optimizer, build_update_rule
from csrun.state.training_state import TrainingState
from csrun.training import checkpoints
from csrun.training.checkpoints import CheckpointWriter
from csrun.training.config import CheckedParams
from csrun.training.console import show_summary
from csrun.training.data_parallel import DataParallelExecutor, undo_sharding, with_synced_batch_norm
from csrun.training.devices import Target
from csrun.training.executor import Workload
from csrun.training.exits import on_sigterm
from csrun.training.limits import Limits, find_limits, length_of
from csrun.training.loop import TrainingLoop, evaluate
from csrun.training.oversize import TooLarge, weights_within
from csrun.training.params_copy import write_params
from csrun.training.ranks import Ranks
from csrun.training.reporter import Reporter
from csrun.training.restarts import Restarts, going_on
from csrun.training.user_code import UserCode

log = logging.getLogger(__name__)


class Session:
    def __init__(
        self,
        checked: CheckedParams,
        code: UserCode,
        target: Target,
        reporter: Reporter,
        nodes: Nodes | None,
        ranks: Ranks | None = None,
    ) -> None:
        self._nodes, self._ranks = nodes, ranks
        self._params, self._code, self._target, self._reporter = checked.params, code, target, reporter
        self._run, self._optimizer = checked.config.runconfig, checked.config.optimizer
        self._seed = secrets.randbits(31) if self._run.seed is None else self._run.seed
        self._restarts = Restarts(0 if nodes else self._run.max_restarts)
        self._writer = CheckpointWriter(self._run)
        self._last_step = 0

    def compile(self) -> None:
        from csrun.training.pipeline import compile_only

        for mode in ["train"] * self._run.trains + ["eval"] * self._run.evaluates:
            optimizer = self._optimizer if mode == "train" else None
            compile_only(
                self._build_model,
                partial(self._code.example_batch, self._params, self._seed, mode),
                self._target.pipeline_settings(mode),
                training=mode == "train",
                autocast=self._target.autocast,
                optimizer=partial(build_optimizer, optimizer) if optimizer else None,
                validate_only=self._run.validate_only,
            )

    def execute(self, found: list[Path]) -> None:
        sources = checkpoints.without_damaged(found)
        source = next(sources, None)
        if self._run.check_parity:
            self._check_parity(self._starting_state(source), self._run.check_parity)
            return
        if self._run.trains:
            self._restarts.run(partial(self._train, source))
        else:
            self._evaluate_each(self._starting_state(source), sources)
        show_summary({**self._reporter.closing_rows, "Results": str(self._run.model_dir.absolute())})

    def help_first_node(self) -> None:
        """Take the steps that node 0 takes, until it ends the job. It alone reports and saves."""
        nodes = self._nodes
        assert nodes
        with on_sigterm(partial(nodes.tell, stop=True)):
            workload, _ = self._training_workload(self._state_told(nodes.hear()))
            plan = nodes.hear()["plan"]
            with closing(self._target.executor(workload, self._systems, node_plan=plan)) as executor:
                while True:
                    for _ in executor.run(range(*nodes.hear()["steps"])):
                        self._reporter.forget_model_reports()

    def help_main_rank(self) -> None:
        """The same under torchrun. A SIGTERM is passed on to the main process, which ends the run."""
        assert self._ranks
        terminated = threading.Event()
        with on_sigterm(terminated.set):
            state = self._state_told(self._ranks.hear())
            workload, _ = self._training_workload(state)
            device = self._target.torch_device
            with closing(DataParallelExecutor(workload, device, state.scaler, self._ranks)) as executor:
                executor.follow(self._reporter.forget_model_reports, terminated.is_set)

    def _state_told(self, start: dict[str, Any]) -> TrainingState:
        self._seed = start["seed"]
        return self._starting_state(start["checkpoint"] and Path(start["checkpoint"]))

    def _starting_state(self, source: Path | None) -> TrainingState:
        run = self._run
        saved = checkpoints.read_checkpoint(source) if source else None
        goes_on = "dataloader" in checkpoints.parts_to_load(run)
        if saved and goes_on and run.seed is None and saved.seed is not None:
            self._seed = saved.seed
        self._params["runconfig"]["seed"] = self._seed
        if self._target.is_main and (others := self._nodes or self._ranks):
            others.tell(seed=self._seed, checkpoint=source and str(source))
        store = Store(run.store_dir or run.model_dir)
        self._systems = Systems(store, self._nodes, run.stall_timeout_sec)
        model = self._build_model_that_fits(store)
        optimizer = build_optimizer(self._optimizer, model) if self._optimizer and run.trains else None
        place = store.place if store.is_used else torch.clone
        state = TrainingState(model, optimizer, self._seed, place=place)
        if self._optimizer and optimizer and self._target.autocast is torch.float16:
            state.scaler = LossScaler(self._optimizer, self._target.torch_device)
        if saved:
            checkpoints.restore(saved, state, run)
        return state

    def _train(self, source: Path | None) -> None:
        is_saved = bool(self._writer.written or (source and not self._run.checkpoint_path))
        if self._writer.written:  # this is a restart
            source, self._run = self._writer.go_back(), going_on(self._run, self._last_step)
        state = self._starting_state(source)
        workload, limits = self._training_workload(state)
        assert workload.update
        self._last_step = limits.last_step
        evaluation = partial(self._evaluate, state, self._eval_batches()) if self._run.evaluates else None
        self._copy_params()
        executor = self._target.executor(
            workload, self._systems, state.scaler, self._ranks, resumed_plan=state.plan
        )
        with closing(executor):
            loop = TrainingLoop(executor, state, workload.update, limits, self._reporter, self._writer)
            loop.run(evaluation, save_first=self._run.save_initial_checkpoint and not is_saved)

    def _training_workload(self, state: TrainingState) -> tuple[Workload, Limits]:
        assert self._optimizer and state.optimizer
        loader = self._build_loader("train")
        update = build_update_rule(self._optimizer, state.optimizer, state.schedule_lead)
        if self._ranks:
            update = replace(update, batches_per_step=update.batches_per_step * self._ranks.count)
        limits = find_limits(self._run, loader, update.batches_per_step, state.step, state.position)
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

    def _evaluate_each(self, state: TrainingState, further_checkpoints: Iterable[Path]) -> None:
        batches = self._eval_batches()
        self._copy_params()
        self._evaluate(state, batches)
        for path in further_checkpoints:
            checkpoints.restore(checkpoints.read_checkpoint(path), state, self._run)
            self._evaluate(state, batches)

    def _eval_batches(self) -> BatchSource:
        loader = self._build_loader("eval")
        if length_of(loader) is None and not self._run.eval_steps:
            log.warning("The evaluation loader has no length. If its data has no end, set eval_steps.")
        return BatchSource(loader, self._seed, repeat=False)

    def _evaluate(self, state: TrainingState, batches: BatchSource) -> None:
        workload = Workload(
            state.model, batches, state.seed, autocast=self._target.autocast, max_batches=self._run.eval_steps
        )

        def attempt() -> None:
            with closing(self._target.executor(workload, self._systems)) as executor:
                evaluate(executor, state.step, length_of(batches.loader), self._reporter)

        self._restarts.run(attempt)

    def _check_parity(self, state: TrainingState, steps: int) -> None:
        from csrun.training.parity import check_parity

        mode = "train" if self._run.trains else "eval"
        update = None
        if self._optimizer and state.optimizer:
            update = build_update_rule(self._optimizer, state.optimizer, state.step + state.schedule_lead)
        batches = BatchSource(self._build_loader(mode), state.seed, repeat=self._run.trains)
        workload = Workload(state.model, batches, state.seed, update, start=state.position)
        if not check_parity(workload, self._target.pipeline_settings(mode), steps, self._systems):
            raise UserError("The pipeline differs from plain PyTorch by more than the tolerance.")

    def _build_model_that_fits(self, store: Store) -> torch.nn.Module:
        if self._target.device != "CSX":
            with weights_within(host.usable_memory()):
                return self._build_model()
        limit = self._target.weights_kept_in_memory()
        if self._run.execution_strategy != "pipeline":
            with store.receiving_weights(limit):
                return self._build_model()
        with suppress(TooLarge), weights_within(limit):
            return self._build_model()
        self.compile()  # which needs no weights, and refuses with the figures if there is no way
        return self._build_model()

    def _build_model(self) -> torch.nn.Module:
        self._reporter.metrics.clear()  # those of a model built before
        model = self._code.model(self._params, self._seed)
        if self._ranks and self._run.sync_batchnorm:
            model = with_synced_batch_norm(model, self._target.device)
        if self._target.device == "GPU":
            model.to(self._target.torch_device)
        if retie := getattr(model, "_post_device_transfer", None):
            retie()
        return model

    def _build_loader(self, mode: str) -> Iterable[Any]:
        loader = self._code.loader(self._params, self._seed, mode)
        if self._ranks:
            undo_sharding(loader)
        return loader

    def _copy_params(self) -> None:
        write_params(self._params, ModelDir(self._run.model_dir).params(self._run.mode))
