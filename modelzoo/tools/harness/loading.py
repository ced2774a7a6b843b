"""Loads a GPT from its checkpoint and its params file."""

from pathlib import Path

from torch import nn

from csrun.checkpoint.training_state import TrainingState
from csrun.compiler.tracing.weightless import build_without_weights
from csrun.errors import UserError
from csrun.results.model_dir import ModelDir
from csrun.trainer.checkpoints import read_checkpoint
from csrun.user_input.validation import Section, validate
from csrun.user_input.yaml_file import read_yaml
from modelzoo.transformers.pytorch.gpt2.config import ModelConfig
from modelzoo.transformers.pytorch.gpt2.model import GPT2LMHeadModel


class _Params(Section):
    model: ModelConfig


def params_beside(checkpoint: Path) -> Path:
    """Find a checkpoint's params file: the one that the converter wrote, or else its model_dir's."""
    trained = [ModelDir(checkpoint.parent).params(mode) for mode in ("train", "train_and_eval")]
    if (converted := checkpoint.with_suffix(".yaml")).is_file():
        return converted
    if found := [path for path in trained if path.is_file()]:
        return max(found, key=lambda path: path.stat().st_mtime)
    raise UserError(f"There is no params file beside {checkpoint}. Give the model's with --params.")


def read_config(params: Path) -> ModelConfig:
    section = read_yaml(params).get("model")
    if isinstance(section, dict):
        section.pop("loss", None)  # not needed here, and it may be a user's loss that is not registered
    return validate(_Params, {"model": section}, str(params)).model


def load_model(config: ModelConfig, checkpoint: Path) -> GPT2LMHeadModel:
    holder = build_without_weights(lambda: nn.ModuleDict({"model": GPT2LMHeadModel(config)}))
    saved = read_checkpoint(checkpoint)
    try:
        saved.restore(TrainingState(holder, None, 0), {"model"}, strict=True)
    except UserError as error:  # replace its last line, which is advice for run.py
        mismatch = str(error).rsplit("\n", 1)[0]
        raise UserError(f"{mismatch}\nGive the params that it was trained with as --params.") from None
    assert isinstance(holder.model, GPT2LMHeadModel)
    return holder.model
