"""From a params dict to a finished run: build the model and its data, load a checkpoint, run the mode."""

import logging
import random
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.results.model_dir import ModelDir, replace_text
from csrun.state.batches import BatchSource, Position
from csrun.state.metrics import collect_metrics
from csrun.state.optimizers import build_optimizer, build_update_rule
from csrun.state.run_context import running
from csrun.state.summaries import summaries_to
from csrun.state.training_state import TrainingState
from csrun.training import checkpoints
from csrun.training.config import VERSION, CheckedParams, RunConfig, check_params
from csrun.training.console import logging_to_file, logging_to_stdout, show_summary
from csrun.training.devices import Target
from csrun.training.executor import Workload
from csrun.training.exits import on_sigterm, terminate
from csrun.training.limits import find_limits, length_of
from csrun.training.loop import TrainingLoop, evaluate
from csrun.training.reporter import Reporter
from csrun.training.submit import still_idle

log = logging.getLogger(__name__)

ModelFn = Callable[[dict[str, Any]], torch.nn.Module]
DataFn = Callable[[dict[str, Any]], Iterable[Any]]


@dataclass(frozen=True)
class UserCode:
    model_fn: ModelFn
    train_data_fn: DataFn | None = None
    eval_data_fn: DataFn | None = None
    config_class: Any = None  # in place of the model's own


def run_params(params: Mapping[str, Any], code: UserCode, own_keys: Collection[str] = ()) -> None:
    config_class = code.config_class or getattr(code.model_fn, "config_class", None)
    checked = check_params(params, config_class, own_keys)
    run = checked.config.runconfig
    _refuse_unmounted_outputs(run)
    target = Target.choose(checked)
    only_compiles = run.validate_only or run.compile_only
    sources = [] if only_compiles else checkpoints.find_checkpoints(run)
    with ExitStack() as stack:
        stack.enter_context(on_sigterm(terminate))
        stack.enter_context(logging_to_stdout(run.logging))
        if not only_compiles and not run.check_parity:
            stack.enter_context(logging_to_file(ModelDir(run.model_dir).log(run.mode)))
        stack.enter_context(running(use_cs=target.device == "CSX", half_dtype=target.autocast))
        reporter = Reporter(run, target.device, stack.enter_context(collect_metrics()))
        stack.enter_context(summaries_to(reporter.summaries.__setitem__))

        if idle_keys := still_idle(checked.idle_keys):
            log.info("These settings have no effect here: %s.", ", ".join(idle_keys))
        if checked.config.model.mixed_precision and not target.has_bfloat16:
            log.info("mixed_precision is set, but this processor has no bfloat16, so float32 is used.")
        session = Session(checked, code, target, reporter)
        if only_compiles:
            session.compile()
        else:
            session.execute(sources)


def _refuse_unmounted_outputs(run: RunConfig) -> None:
    """A container's own /tmp and home can be written, but they end with the job."""
    for key in ("model_dir", "compile_dir", "summary_dir"):
        if (folder := getattr(run, key)) and (hint := mount_hint(folder)):
            raise UserError(
                f"{key} is {folder}, where the results would be lost when the job ends.{hint} "
                "The folder must exist before the job starts."
            )


class Session:
    def __init__(self, checked: CheckedParams, code: UserCode, target: Target, reporter: Reporter) -> None:
        self._params, self._code, self._target, self._reporter = checked.params, code, target, reporter
        self._run, self._optimizer = checked.config.runconfig, checked.config.optimizer
        self._seed = secrets.randbits(31) if self._run.seed is None else self._run.seed

    def compile(self) -> None:
        from csrun.training.pipeline import compile_only

        for mode in ["train"] * self._run.trains + ["eval"] * self._run.evaluates:
            optimizer = self._optimizer if mode == "train" else None
            self._reporter.metrics.clear()
            compile_only(
                self._build_model,
                partial(self._example_batch, mode),
                self._target.pipeline_settings(mode),
                training=mode == "train",
                autocast=self._target.autocast,
                optimizer=partial(build_optimizer, optimizer) if optimizer else None,
                validate_only=self._run.validate_only,
            )

    def execute(self, sources: list[Path]) -> None:
        state = self._starting_state(sources[0] if sources else None)
        if self._run.check_parity:
            self._check_parity(state, self._run.check_parity)
            return
        if self._run.trains:
            self._train(state, is_saved=bool(sources) and not self._run.checkpoint_path)
        else:
            self._evaluate_each(state, sources[1:])
        show_summary({**self._reporter.closing_rows, "Results": str(self._run.model_dir.absolute())})

    def _starting_state(self, source: Path | None) -> TrainingState:
        run = self._run
        saved = checkpoints.read_checkpoint(source) if source else None
        goes_on = "dataloader" in checkpoints.parts_to_load(run)
        if saved and goes_on and run.seed is None and saved.seed is not None:
            self._seed = saved.seed
        self._params["runconfig"]["seed"] = self._seed
        model = self._build_model()
        optimizer = build_optimizer(self._optimizer, model) if self._optimizer and run.trains else None
        state = TrainingState(model, optimizer, self._seed)
        if saved:
            checkpoints.restore(saved, state, run)
        return state

    def _train(self, state: TrainingState, is_saved: bool) -> None:
        assert self._optimizer and state.optimizer
        loader = self._build_loader("train")
        update = build_update_rule(self._optimizer, state.optimizer, state.schedule_lead)
        limits = find_limits(self._run, loader, update.batches_per_step, state.step, state.position)
        evaluation = partial(self._evaluate, state, self._eval_batches()) if self._run.evaluates else None
        workload = Workload(
            state.model,
            BatchSource(loader, state.seed, repeat=True, batches_per_epoch=limits.batches_per_epoch),
            state.seed,
            update,
            self._target.autocast,
            start=state.position,
            max_batches=(limits.last_step - state.step) * update.batches_per_step,
        )
        self._copy_params()
        with closing(self._target.executor(workload, state.plan)) as executor:
            loop = TrainingLoop(executor, state, update, limits, self._reporter)
            loop.run(evaluation, save_first=self._run.save_initial_checkpoint and not is_saved)

    def _evaluate_each(self, state: TrainingState, further_checkpoints: list[Path]) -> None:
        batches = self._eval_batches()
        self._copy_params()
        self._evaluate(state, batches)
        for path in further_checkpoints:
            if path.exists():  # a run that is still training may have pruned it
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
        with closing(self._target.executor(workload)) as executor:
            evaluate(executor, state.step, length_of(batches.loader), self._reporter)

    def _check_parity(self, state: TrainingState, steps: int) -> None:
        from csrun.training.parity import check_parity

        mode = "train" if self._run.trains else "eval"
        update = None
        if self._optimizer and state.optimizer:
            update = build_update_rule(self._optimizer, state.optimizer, state.step + state.schedule_lead)
        batches = BatchSource(self._build_loader(mode), state.seed, repeat=self._run.trains)
        workload = Workload(state.model, batches, state.seed, update, start=state.position)
        if not check_parity(workload, self._target.pipeline_settings(mode), steps):
            raise UserError("The pipeline differs from plain PyTorch by more than the tolerance.")

    def _build_model(self) -> torch.nn.Module:
        _seed_as_a_script_would(self._seed)
        model = self._code.model_fn(self._params)
        if not isinstance(model, torch.nn.Module):
            raise UserError(f"model_fn(params) must return a torch.nn.Module, not {type(model).__name__}.")
        if self._target.device == "GPU":
            model.to(self._target.torch_device)
        if retie := getattr(model, "_post_device_transfer", None):
            retie()
        return model

    def _build_loader(self, mode: str) -> Iterable[Any]:
        data_fn = self._code.train_data_fn if mode == "train" else self._code.eval_data_fn
        if data_fn is None:
            raise UserError(f"--mode {self._run.mode} needs data, but run.py passes no {mode}_data_fn.")
        _seed_as_a_script_would(self._seed)
        try:
            loader = data_fn(self._params)
        except KeyError as error:
            if error.args != (f"{mode}_input",) or f"{mode}_input" in self._params:
                raise
            raise UserError(
                f"--mode {self._run.mode} needs the section {mode}_input in the params."
            ) from None
        if not hasattr(loader, "__iter__"):
            raise UserError(f"{mode}_data_fn(params) must return a DataLoader, not {type(loader).__name__}.")
        return loader

    def _example_batch(self, mode: str) -> Any:
        if example_batch := getattr(self._code.model_fn, "example_batch", None):
            return example_batch({**self._params, "runconfig": {**self._params["runconfig"], "mode": mode}})
        _, batch = next(BatchSource(self._build_loader(mode), self._seed, repeat=False).read(Position()))
        return batch

    def _copy_params(self) -> None:
        """The copy can be given to --params again, on any device."""
        run = self._params["runconfig"]
        kept = {
            key: run[key] for key in run if run[key] is not None and key not in ("params", "target_device")
        }
        text = yaml.dump(
            {"version": VERSION, **self._params, "runconfig": kept}, Dumper=_Dumper, sort_keys=False
        )
        replace_text(ModelDir(self._run.model_dir).params(self._run.mode), text)


class _Dumper(yaml.SafeDumper):
    """The user's code may put any object into the params."""


_Dumper.add_multi_representer(dict, _Dumper.represent_dict)
_Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(str(value)))


def _seed_as_a_script_would(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
