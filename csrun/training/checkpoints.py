"""Which checkpoints a run starts from, and the ones that it writes."""

import logging
import os
from collections.abc import Collection
from pathlib import Path

from csrun.errors import UserError
from csrun.launch.job_context import mount_hint
from csrun.results.model_dir import ModelDir, writing
from csrun.state import checkpoint
from csrun.state.training_state import SavedState, TrainingState
from csrun.training.config import CHECKPOINT_PARTS, RunConfig

log = logging.getLogger(__name__)


def find_checkpoints(run: RunConfig) -> list[Path]:
    """All of them for eval_all, otherwise one; none only for training that starts afresh."""
    if path := run.checkpoint_path:
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises where permission is lacking)
            inside = ModelDir(path).checkpoints()
            hint = f" Did you mean {inside[-1]}?" if inside else mount_hint(path)
            raise UserError(f"--checkpoint_path {path}: there is no such file.{hint}")
        return [path]
    found = ModelDir(run.model_dir).checkpoints()
    if run.mode != "eval_all":
        found = found[-1:] if run.autoload_last_checkpoint else []
    if not found and not run.trains:
        if run.mode == "eval" and not run.autoload_last_checkpoint:
            raise UserError("autoload_last_checkpoint is false, so evaluation needs --checkpoint_path.")
        raise UserError(
            f"There is no checkpoint to evaluate in {run.model_dir}. Train first, or give --model_dir"
            f"{' or --checkpoint_path' if run.mode == 'eval' else ''}.{mount_hint(run.model_dir)}"
        )
    return found


def read_checkpoint(path: Path) -> SavedState:
    log.info("Loading weights from checkpoint %s", path)
    return SavedState(checkpoint.load_lazily(path), path)


def parts_to_load(run: RunConfig) -> Collection[str]:
    if run.is_pretrained_checkpoint:
        return {"model"}
    parts = run.load_checkpoint_states or CHECKPOINT_PARTS
    return parts if run.trains else {"model", *parts}


def restore(saved: SavedState, state: TrainingState, run: RunConfig) -> None:
    lenient = run.disable_strict_checkpoint_loading or (run.is_pretrained_checkpoint and run.trains)
    for remark in saved.restore(state, parts_to_load(run), strict=not lenient):
        log.warning("%s", remark)


class CheckpointWriter:
    def __init__(self, run: RunConfig) -> None:
        self._run = run
        self._step: int | None = None
        self.written: list[Path] = []

    def save(self, state: TrainingState) -> None:
        """Does nothing if this step has been saved. Ruined weights are never written."""
        if state.step == self._step:
            return
        if name := state.first_non_finite():
            if self._run.check_loss_values:
                raise self.divergence(f"At step {state.step}, {name} is not finite")
            log.warning("Not saving step %d: %s is not finite.", state.step, name)
            return
        path = ModelDir(self._run.model_dir).new_checkpoint(state.step)
        log.info("Saving checkpoint at step %d", state.step)
        checkpoint.save(state.to_checkpoint(), path)
        log.info("Saved checkpoint %s", path)
        self._step = state.step
        self.written.append(path)
        if self._run.max_checkpoints and len(self.written) > self._run.max_checkpoints:
            with writing(oldest := self.written.pop(0)):
                oldest.unlink(missing_ok=True)

    def divergence(self, finding: str) -> UserError:
        kept = self.written or ModelDir(self._run.model_dir).checkpoints()
        return UserError(
            f"{finding}, so training stopped. "
            + (f"The last good checkpoint is {kept[-1]}. " if kept else "No checkpoint was written. ")
            + "Check the data, lower the learning rate or set optimizer.max_gradient_norm."
        )
