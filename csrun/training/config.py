"""The checked form of a params dict."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from csrun.errors import UserError
from csrun.state.optimizers import OptimizerConfig
from csrun.user_input.idle_keys import IDLE_INPUT_KEYS, IDLE_MODEL_KEYS, IDLE_RUN_KEYS
from csrun.user_input.validation import Section, validate

VERSION = 1

Mode = Literal["train", "eval", "train_and_eval", "eval_all"]
Device = Literal["CPU", "GPU", "CSX"]
Strategy = Literal["pipeline", "weight_streaming"]
LogLevel = Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
CheckpointPart = Literal[
    "model", "optimizer", "lr_scheduler", "grad_scaler", "dataloader", "sparsity", "global_step"
]
CHECKPOINT_PARTS = frozenset(get_args(CheckpointPart))

_UPPER = BeforeValidator(lambda word: word.upper() if isinstance(word, str) else word)
_LOWER = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)
_PATH = BeforeValidator(lambda path: Path(str(path)).expanduser() if isinstance(path, str | int) else path)

_MODELS_SECTIONS = ("train_input", "eval_input", "model")


def is_idle(key: object) -> bool:
    """Whether a key of `runconfig` is accepted and has no effect."""
    return key in IDLE_RUN_KEYS or str(key).endswith("_memory_gi")


class RunConfig(Section):
    mode: Annotated[Mode, _LOWER] = "train"
    target_device: Annotated[Device, _UPPER] | None = None
    model_dir: Annotated[Path, _PATH] = Path("model_dir")
    summary_dir: Annotated[Path, _PATH] | None = None
    logging: Annotated[LogLevel, _UPPER] = "INFO"
    seed: int | None = Field(default=None, ge=0, lt=2**63)

    max_steps: PositiveInt | None = None
    num_steps: PositiveInt | None = None
    num_epochs: PositiveInt | None = None
    steps_per_epoch: PositiveInt | None = None
    eval_steps: PositiveInt | None = None
    eval_frequency: PositiveInt | None = None
    log_steps: NonNegativeInt = 1
    save_losses: bool = True
    check_loss_values: bool = True

    checkpoint_steps: NonNegativeInt | None = None
    max_checkpoints: PositiveInt | None = None
    save_initial_checkpoint: bool = False
    checkpoint_path: Annotated[Path, _PATH] | None = None
    autoload_last_checkpoint: bool = True
    is_pretrained_checkpoint: bool = False
    load_checkpoint_states: list[CheckpointPart] | None = None
    disable_strict_checkpoint_loading: bool = False

    validate_only: bool = False
    compile_only: bool = False
    check_parity: PositiveInt | None = None
    compile_dir: Annotated[Path, _PATH] | None = None
    num_stages: PositiveInt | Literal["auto", "per_layer"] = "auto"
    codegen: bool = True
    num_workers_per_csx: NonNegativeInt = 0
    execution_strategy: Annotated[Strategy, _LOWER] = "pipeline"
    num_csx: PositiveInt = 1
    enable_distributed: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_and_empty(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        unset = {key for key in cls.model_fields if data.get(key) in (None, "")}
        return {key: value for key, value in data.items() if not is_idle(key) and key not in unset}

    @field_validator("load_checkpoint_states", mode="before")
    @classmethod
    def _split_at_commas(cls, parts: Any) -> Any:
        if not isinstance(parts, str):
            return parts
        return None if parts.lower() == "all" else parts.lower().replace(",", " ").split()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for keys in (("num_steps", "num_epochs"), ("validate_only", "compile_only", "check_parity")):
            if len(given := [key for key in keys if getattr(self, key)]) > 1:
                raise ValueError(f"{' and '.join(given)} exclude each other. Keep one")
        if self.is_pretrained_checkpoint and not self.checkpoint_path:
            raise ValueError("is_pretrained_checkpoint needs --checkpoint_path, the weights to start from")
        if self.mode == "eval_all" and self.checkpoint_path:
            raise ValueError(
                "eval_all takes every checkpoint in model_dir. For checkpoint_path use --mode eval"
            )
        if self.enable_distributed:
            raise ValueError("enable_distributed (training on several GPUs) is not implemented. Remove it")
        return self

    @property
    def trains(self) -> bool:
        return self.mode in ("train", "train_and_eval")

    @property
    def evaluates(self) -> bool:
        return self.mode != "train"


class _UsersSection(Section):
    """The user's own keys pass through; the fields are those that csrun reads too."""

    model_config = ConfigDict(extra="allow")


class ModelSettings(_UsersSection):
    mixed_precision: bool | None = False


class InputSettings(_UsersSection):
    micro_batch_size: PositiveInt | Literal["auto", "explore", "disable"] | None = "auto"


class Config(Section):
    version: Literal[1] = 1
    train_input: InputSettings = Field(default_factory=InputSettings)
    eval_input: InputSettings = Field(default_factory=InputSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    optimizer: OptimizerConfig | None = None
    runconfig: RunConfig = Field(default_factory=RunConfig)
    sparsity: None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_implemented(cls, data: Any) -> Any:
        if "trainer" in data:
            raise ValueError(
                "the layout under a 'trainer' key (releases after 2.2) is not read. "
                "Use the sections train_input, eval_input, model, optimizer and runconfig"
            )
        if data.get("sparsity"):
            raise ValueError("sparsity is not implemented. Remove the section to train dense weights")
        return {key: value for key, value in data.items() if key != "sparsity"}

    @model_validator(mode="after")
    def _check_optimizer_is_there(self) -> Self:
        if self.runconfig.trains and self.optimizer is None:
            raise ValueError("training needs an optimizer section, with optimizer_type and learning_rate")
        return self


@dataclass(frozen=True)
class CheckedParams:
    config: Config
    params: dict[str, Any]  # plain data for the user's code, with defaults filled in
    idle_keys: list[str]


def check_params(
    params: Mapping[str, Any], config_class: type[BaseModel] | None = None, own_keys: Collection[str] = ()
) -> CheckedParams:
    """`config_class` types the model's sections; `own_keys` are what the user's flags add to runconfig."""
    if not isinstance(params, Mapping):
        raise UserError(f"The params should be a dict of sections, not {type(params).__name__}.")
    params = {
        name: {} if name in _MODELS_SECTIONS and body is None else body for name, body in params.items()
    }
    run = params.get("runconfig") or {}
    if not isinstance(run, Mapping):
        raise UserError(f"runconfig is {run!r}, but it should be a group of 'key: value' lines.")
    source = str(run.get("params") or "The params")
    idle = [f"runconfig.{key}" for key, value in run.items() if is_idle(key) and value is not None]

    if config_class:
        names = [name for name in _MODELS_SECTIONS if name in config_class.model_fields]
        given = {name: params[name] for name in names if name in params}
        typed = validate(config_class, given, source)
        for name, section in typed.model_dump(mode="json").items():
            if section is not None:
                kept = _without_effect(name, getattr(typed, name), given.get(name, {}))
                params[name] = {**kept, **section}
                idle += [f"{name}.{key}" for key in kept]

    foreign = {"params", *own_keys} - RunConfig.model_fields.keys()
    ours = {key: value for key, value in run.items() if key not in foreign}
    config = validate(Config, {**params, "runconfig": ours}, source)
    params["runconfig"] = {**run, **config.runconfig.model_dump(mode="json")}
    if config.optimizer:
        idle += [f"optimizer.{key}" for key in config.optimizer.idle_keys()]
    return CheckedParams(config, params, idle)


def _without_effect(name: str, section: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The given keys that the section's class drops. Older classes have them as fields that nothing reads."""
    idle = section.keys_without_effect() if isinstance(section, Section) else None
    idle = idle or (IDLE_MODEL_KEYS if name == "model" else IDLE_INPUT_KEYS)
    return {key: value for key, value in given.items() if key in idle}
