"""What the converter knows of one kind of model: tables of names and settings, and hooks for the rest."""

import json
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from pydantic import BaseModel

from csrun.errors import UserError
from csrun.state.metrics import collect_metrics
from csrun.user_input.validation import validate
from modelzoo.tools.conversion.names import Name, Weights

Config = dict[str, Any]

# Our name for each of theirs. Of several that mean the same, the first is written.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
    "gelu_fast": "gelu_new",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# Of any of our models: these say how it starts, trains or reports, not what given weights compute.
_TRAINING_KEYS = """
    name initializer embedding_initializer output_layer_initializer compute_eval_metrics label_smoothing loss
    mixed_precision use_bfloat16 fp16_type precision_opt_level allow_multireplica attention_kernel
    attention_softmax_fp32 boundary_casting tf_summary enable_vts
"""


@dataclass(frozen=True)
class Setting:
    ours: str
    theirs: str
    default: Any  # theirs, which config.json may leave out
    values: Mapping[Any, Any] | None = None  # our value for each of theirs, where they are spelled apart


class Family:
    titles: Sequence[str]  # for --model
    note: str
    model_class: str  # as module:name, imported when needed
    model_type: str  # in config.json
    architecture: str
    names: Sequence[Name]
    settings: Sequence[Setting]
    handled = ""  # our other keys that may have any value; the rest must keep their defaults
    their_fixed: Mapping[str, Any] = {}  # their keys for which we have only this value
    their_unused = r"(?!)"  # buffers, and copies of weights
    heads = r"(?!)"  # on either side: weights for a task, which may be absent or left behind
    inputs: Mapping[str, Config]  # the data sections of a params file to start from

    def to_ours(self, theirs: Config, weights: Weights | None) -> Config:
        """Our `model` section. `weights` is None when only the config is converted."""
        if (kind := theirs.get("model_type", self.model_type)) != self.model_type:
            raise UserError(f"model_type is {kind}, but --model {self.titles[0]} is for {self.model_type}.")
        for key, fixed in {"pruned_heads": {}, "quantization_config": None, **self.their_fixed}.items():
            if theirs.get(key) not in (fixed, None):
                refuse(key, theirs[key], "csrun", [fixed])
        ours = {}
        for setting in self.settings:
            value = theirs.get(setting.theirs, setting.default)
            if setting.values and value not in list(setting.values):
                refuse(setting.theirs, value, "csrun", setting.values)
            ours[setting.ours] = setting.values[value] if setting.values else value
        return ours

    def to_theirs(self, ours: Any) -> Config:
        """The content of config.json, from our checked `model` section."""
        known = {*_TRAINING_KEYS.split(), *self.handled.split(), *(each.ours for each in self.settings)}
        for key, field in type(ours).model_fields.items():
            default = field.get_default(call_default_factory=True)
            if key not in known and getattr(ours, key) != default:
                refuse(f"model.{key}", getattr(ours, key), "Hugging Face", [default])
        theirs: Config = {"model_type": self.model_type, "architectures": [self.architecture]}
        for setting in self.settings:
            value = getattr(ours, setting.ours)
            if setting.values:
                spellings = [spelling for spelling, meaning in setting.values.items() if meaning == value]
                if not spellings:
                    refuse(f"model.{setting.ours}", value, "Hugging Face", setting.values.values())
                value = spellings[0]
            theirs[setting.theirs] = value
        return theirs

    def their_name(self, stored: str) -> str:
        """The name in our table for one that is found in their files."""
        return stored

    def params(self, model: Config) -> Config:
        """A whole params file for fine-tuning."""
        return {
            "version": 1,
            **self.inputs,
            "model": {key: value for key, value in model.items() if value is not None},
            "optimizer": {
                "optimizer_type": "AdamW",
                "learning_rate": 5e-5,
                "weight_decay": 0.01,
                "max_gradient_norm": 1.0,
            },
            "runconfig": {"max_steps": 1000, "log_steps": 10, "checkpoint_steps": 1000, "seed": 1},
        }

    def check(self, params: Config, source: Path) -> tuple[BaseModel, dict[str, torch.Tensor]]:
        """The checked `model` section, and the weights of that model, without memory behind them."""
        model_class = pkgutil.resolve_name(self.model_class)
        sections = {name: params[name] for name in ("train_input", "eval_input", "model") if name in params}
        checked = validate(model_class.config_class, sections, str(source))
        with torch.device("meta"), collect_metrics():
            model = model_class({**params, **checked.model_dump(mode="json")})
        return checked.model, model.state_dict(keep_vars=True)


def refuse(key: str, value: Any, side: str, possible: Collection[Any]) -> NoReturn:
    choices = " or ".join(dict.fromkeys(map(_show, possible)))
    raise UserError(
        f"{key} is {_show(value)}, which the model in {side} cannot express. It has only {choices}."
    )


def _show(value: Any) -> str:
    return json.dumps(value, default=str)[:80]
