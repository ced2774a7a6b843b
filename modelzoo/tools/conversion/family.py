"""What the converter knows of one kind of model: tables of names and settings, and hooks for the rest."""

import json
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from csrun.errors import UserError
from csrun.model_api.metrics import collect_metrics
from modelzoo.tools.conversion.names import Name, Weights

Config = dict[str, Any]

# Our name for each of theirs. Of several that mean the same, the first is written.
_SAME_ACTIVATIONS = (
    "gelu gelu_new gelu_fast quick_gelu relu relu6 leaky_relu silu swish mish sigmoid tanh linear"
)
ACTIVATIONS = {name: name for name in _SAME_ACTIVATIONS.split()} | {
    "gelu_pytorch_tanh": "gelu_new",
    "relu2": "squared_relu",
}
# Of any of our models: these say how it starts, trains or reports, not what given weights compute.
_TRAINING_KEYS = """
    name initializer embedding_initializer output_layer_initializer compute_eval_metrics label_smoothing loss
    mixed_precision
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
            if key not in known and key not in ours.no_effect:
                require_ours(key, getattr(ours, key), default)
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

    def names_for(self, ours: Any) -> Sequence[Name]:
        return self.names

    def their_padding(self, ours: Any) -> Weights:
        """Zeros, where their model always has a weight that ours can do without."""
        return {}

    def their_name(self, stored: str) -> str:
        """The name in our table for one that is found in their files."""
        return stored

    def params(self, model: Config) -> Config:
        """A whole params file for fine-tuning."""
        inputs = {name: dict(section) for name, section in self.inputs.items()}
        for section in inputs.values():
            if "max_sequence_length" in section and isinstance(model.get("max_position_embeddings"), int):
                section["max_sequence_length"] = min(
                    section["max_sequence_length"], model["max_position_embeddings"]
                )
        return {
            "version": 1,
            **inputs,
            "model": {key: value for key, value in model.items() if value is not None},
            "optimizer": {
                "optimizer_type": "AdamW",
                "learning_rate": 5e-5,
                "weight_decay": 0.01,
                "max_gradient_norm": 1.0,
            },
            "runconfig": {"max_steps": 1000, "log_steps": 10, "checkpoint_steps": 1000, "seed": 1},
        }

    def check(self, params: Config) -> tuple[Any, dict[str, torch.Tensor]]:
        """The checked `model` section, and the weights of that model, without memory behind them.

        The data and the loss do not matter here, and may be the user's own.
        """
        section = {key: value for key, value in params["model"].items() if key != "loss"}
        with torch.device("meta"), collect_metrics():
            model = pkgutil.resolve_name(self.model_class)({**params, "model": section})
        return model.config, model.state_dict(keep_vars=True)


def require_ours(key: str, value: Any, theirs: Any) -> None:
    if value != theirs:
        refuse(f"model.{key}", value, "Hugging Face", [theirs])


def refuse(key: str, value: Any, side: str, possible: Collection[Any]) -> NoReturn:
    choices = " or ".join(dict.fromkeys(map(_show, possible)))
    raise UserError(
        f"{key} is {_show(value)}, which the model in {side} cannot express. It has only {choices}."
    )


def _show(value: Any) -> str:
    return json.dumps(value, default=str)[:80]
