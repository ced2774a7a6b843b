"""What the main process does with a model: train it, evaluate it or check its parity."""

import logging
from collections.abc import Iterable
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

from csrun.errors import UserError
from csrun.state.batches import BatchSource
from csrun.state.training_state import TrainingState
from csrun.training import checkpoints
from csrun.training.builder import Builder
from csrun.training.checkpoints import CheckpointWriter
from csrun.training.console import show_summary
from csrun.training.devices import Target
from csrun.training.executor import Workload
from csrun.training.limits import length_of
from csrun.training.loop import Evaluator, TrainingLoop
from csrun.training.ranks import Ranks
from csrun.training.reporter import Reporter
from csrun.training.restarts import Restarts, going_on

log = logging.getLogger(__name__)


class Session:
    def __init__(self, builder: Builder, target: Target, reporter: Reporter, ranks: Ranks | None) -> None:
        self._builder, self._target, self._reporter, self._ranks = builder, target, reporter, ranks
        self._run = builder.run
        self._restarts = Restarts(0 if target.spans_nodes else self._run.max_restarts)
        self._writer = CheckpointWriter(self._run)
        self._last_step = 0

    def execute(self, found: list[Path]) -> None:
        sources = checkpoints.without_damaged(found)
        source = next(sources, None)
        if self._run.check_parity:
            self._check_parity(self._builder.starting_state(source), self._run.check_parity)
            return
        if self._run.trains:
            checkpoints.warn_if_not_resuming(self._run)
            self._restarts.run(partial(self._train, source))
        else:
            self._evaluate_each(self._builder.starting_state(source), sources)
        show_summary({**self._reporter.closing_rows, "Results": str(self._run.model_dir.absolute())})

    def _train(self, source: Path | None) -> None:
        is_saved = bool(self._writer.written or (source and not self._run.checkpoint_path))
        if self._writer.written:  # this is a restart
            source = self._writer.go_back(source)
            self._builder.run = going_on(self._run, self._last_step) if self._writer.written else self._run
        self._reporter.start_curves_anew()
        state = self._builder.starting_state(source)
        workload, limits = self._builder.training_workload(state)
        assert workload.update
        self._last_step = limits.last_step
        evaluator = self._evaluator(state) if self._run.evaluates else None
        self._builder.copy_params()
        executor = self._target.executor(
            workload, self._builder.systems, state.scaler, self._ranks, resumed_plan=state.plan
        )
        with closing(executor), closing(evaluator) if evaluator else nullcontext():
            evaluation = partial(self._evaluate, evaluator, state) if evaluator else None
            loop = TrainingLoop(executor, state, workload.update, limits, self._reporter, self._writer)
            loop.run(evaluation, save_first=self._run.save_initial_checkpoint and not is_saved)

    def _evaluate_each(self, state: TrainingState, further_checkpoints: Iterable[Path]) -> None:
        with closing(self._evaluator(state)) as evaluator:
            self._builder.copy_params()
            self._evaluate(evaluator, state)
            for path in further_checkpoints:
                checkpoints.restore(checkpoints.read_checkpoint(path), state, self._run)
                self._evaluate(evaluator, state)

    def _evaluator(self, state: TrainingState) -> Evaluator:
        loader = self._builder.loader("eval")
        if length_of(loader) is None and not self._run.eval_steps:
            log.warning("The evaluation loader has no length. If its data has no end, set eval_steps.")
        batches = BatchSource(loader, self._builder.seed, repeat=False)
        workload = Workload(
            state.model, batches, state.seed, autocast=self._target.autocast, max_batches=self._run.eval_steps
        )
        start = partial(self._target.executor, workload, self._builder.systems)
        return Evaluator(start, length_of(loader), self._reporter)

    def _evaluate(self, evaluator: Evaluator, state: TrainingState) -> None:
        self._restarts.run(partial(evaluator.run, state.step))

    def _check_parity(self, state: TrainingState, steps: int) -> None:
        from csrun.training.parity import check_parity

        settings = self._target.pipeline_settings("train" if self._run.trains else "eval")
        if not check_parity(self._builder.parity_workload(state), settings, steps, self._builder.systems):
            raise UserError("The pipeline differs from plain PyTorch by more than the tolerance.")
