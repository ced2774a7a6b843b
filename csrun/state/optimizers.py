"""The `optimizer` section of the params, and the torch optimizer and update rule that it describes."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from csrun.errors import UserError
from csrun.state.schedules import Amount, Phase, Schedule, SectionWithSynonyms, build_schedule, spelled
from csrun.state.update import UpdateRule
from csrun.user_input.spelling import did_you_mean

Beta = Annotated[float, Field(ge=0, lt=1)]

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0}

# Each class of torch.optim with the settings that it takes, at the Model Zoo's defaults.
DEFAULTS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0},
    "Adam": {**_ADAM, "amsgrad": False},
    "AdamW": {**_ADAM, "amsgrad": False},
    "Adamax": _ADAM,
    "RAdam": _ADAM,
    "NAdam": {**_ADAM, "momentum_decay": 0.004},
    "Adafactor": {"eps": (1e-30, 1e-3), "clip_threshold": 1.0, "decay_rate": -0.8, "weight_decay": 0.0},
    "Adadelta": {"rho": 0.9, "eps": 1e-6, "weight_decay": 0.0},
    "Adagrad": {"lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-6, "weight_decay": 0.0},
    "RMSprop": {"alpha": 0.99, "eps": 1e-8, "momentum": 0.0, "centered": False, "weight_decay": 0.0},
    "ASGD": {"lambd": 1e-4, "alpha": 0.75, "t0": 1e6, "weight_decay": 0.0},
    "Rprop": {"etas": (0.5, 1.2), "step_sizes": (1e-6, 50.0)},
}

# Switches of the original for which torch has the formula of one position only.
_FIXED: dict[str, dict[str, Any]] = {
    "AdamW": {"correct_bias": True},
    "Adafactor": {"scale_parameter": True, "relative_step": False, "warmup_init": False, "beta1": None},
}

# Releases 1.x give each half of these pairs its own key.
_HALVES = {
    "betas": ("beta1", "beta2"),
    "eps": ("eps1", "eps2"),
    "etas": ("eta1", "eta2"),
    "step_sizes": ("step_size_min", "step_size_max"),
}

_NORM_CLASS = re.compile(r".*Norm(\dd)?")


class UpdateConfig(SectionWithSynonyms):
    """The keys that mean the same for every optimizer."""

    optimizer_type: str
    learning_rate: list[Phase] = Field(min_length=1)
    disable_lr_steps_reset: bool = False
    grad_accum_steps: PositiveInt = 1
    max_gradient_norm: Amount | None = None
    max_gradient_value: Amount | None = None
    log_summaries: bool = False

    @field_validator("optimizer_type")
    @classmethod
    def _find_optimizer(cls, name: str) -> str:
        for known in DEFAULTS:
            if known.lower() == name.lower():
                return known
        raise ValueError(
            f"csrun has no such optimizer.{did_you_mean(name, DEFAULTS)} It has {', '.join(DEFAULTS)}"
        )

    @field_validator("learning_rate", mode="before")
    @classmethod
    def _as_phases(cls, rate: Any) -> Any:
        if isinstance(rate, Mapping | list | tuple):
            return [rate] if isinstance(rate, Mapping) else rate
        try:
            if 0 <= float(str(rate)) < math.inf:
                return [{"scheduler": "Constant", "learning_rate": rate}]
        except ValueError:
            pass
        raise ValueError("it should be a number that is not negative, a scheduler or a list of schedulers")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_gradient_norm and self.max_gradient_value:
            raise ValueError("max_gradient_norm and max_gradient_value exclude each other. Keep one")
        self.schedule()
        return self

    def schedule(self) -> Schedule:
        return build_schedule(self.learning_rate, restart_count=not self.disable_lr_steps_reset)


class OptimizerConfig(UpdateConfig):
    weight_decay: Amount | None = spelled("weight_decay", "weight_decay_rate")
    momentum: Amount | None = None
    dampening: Amount | None = None
    nesterov: bool | None = spelled("nesterov", "use_nesterov")
    betas: tuple[Beta, Beta] | None = None
    beta1: Beta | None = None
    beta2: Beta | None = None
    eps: Amount | tuple[Amount, Amount] | None = spelled("eps", "epsilon")
    eps1: Amount | None = None
    eps2: Amount | None = None
    amsgrad: bool | None = None
    correct_bias: bool | None = None
    momentum_decay: Amount | None = None
    clip_threshold: float | None = Field(None, ge=1)
    decay_rate: float | None = Field(None, le=0)
    scale_parameter: bool | None = None
    relative_step: bool | None = None
    warmup_init: bool | None = None
    rho: Beta | None = None
    lr_decay: Amount | None = None
    initial_accumulator_value: Amount | None = None
    alpha: Amount | None = None
    centered: bool | None = None
    lambd: Amount | None = None
    t0: Amount | None = None
    etas: tuple[Amount, Amount] | None = None
    eta1: Amount | None = None
    eta2: Amount | None = None
    step_sizes: tuple[Amount, Amount] | None = None
    step_size_min: Amount | None = None
    step_size_max: Amount | None = None
    adjust_learning_rate: dict[str, Any] | None = None
    # Loss scaling guards float16's narrow range. csrun computes in float32 and bfloat16, which need none.
    loss_scaling_factor: PositiveFloat | Literal["dynamic", "tf_dynamic"] | None = None
    initial_loss_scale: float | None = None
    steps_per_increase: int | None = None
    min_loss_scale: float | None = None
    max_loss_scale: float | None = None
    use_bias_correction: bool | None = None
    ws_summary: bool | None = None
    tf_summary: bool | None = None

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        kind = self.optimizer_type
        if self.adjust_learning_rate:
            raise ValueError("adjust_learning_rate (a rate for each kind of layer) is not implemented")
        for key, fixed in _FIXED.get(kind, {}).items():
            if (value := getattr(self, key)) not in (None, fixed):
                raise ValueError(
                    f"{kind} with {key}: {str(value).lower()} is not implemented. Remove the key"
                )
        settings, _ = self._sort_settings()
        if "eps" in settings and isinstance(settings["eps"], tuple) != (kind == "Adafactor"):
            raise ValueError("eps should be a pair of numbers for Adafactor, and one number for the others")
        if settings.get("nesterov") and (not settings["momentum"] or settings["dampening"]):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        if "etas" in settings and not 0 < settings["etas"][0] < 1 < settings["etas"][1]:
            raise ValueError("the first of etas should lie between 0 and 1, and the second above 1")
        return self

    def idle_keys(self) -> list[str]:
        """The keys that are set and mean nothing to this optimizer."""
        return [key for key in self._sort_settings()[1] if key not in _FIXED.get(self.optimizer_type, {})]

    def torch_arguments(self) -> dict[str, Any]:
        settings, _ = self._sort_settings()
        if self.optimizer_type == "Adafactor":
            settings["d"] = settings.pop("clip_threshold")
            settings["beta2_decay"] = settings.pop("decay_rate")
            # torch squares its first eps, and the square of 1e-30 is 0 in float32.
            settings["eps"] = (math.sqrt(settings["eps"][0]), settings["eps"][1])
        return settings

    def _sort_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the settings of this optimizer, and the given ones that are left over."""
        given = self.model_dump(exclude_none=True, exclude=set(UpdateConfig.model_fields))
        settings = {}
        for key, default in DEFAULTS[self.optimizer_type].items():
            if isinstance(default, tuple):
                halves = _HALVES[key]
                if key in given and given.keys() & halves:
                    raise ValueError(f"{key} and {'/'.join(halves)} are the same setting. Keep one")
                default = tuple(map(given.pop, halves, default))
            settings[key] = given.pop(key, default)
        return settings, given


def parameter_groups(model: torch.nn.Module) -> tuple[list[torch.nn.Parameter], list[torch.nn.Parameter]]:
    """The trainable weights that decay, and those that do not: biases and those of normalisation layers."""
    decaying: list[torch.nn.Parameter] = []
    exempt: list[torch.nn.Parameter] = []
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        is_norm = any(_NORM_CLASS.fullmatch(kind.__name__) for kind in type(owner).__mro__)
        if parameter.requires_grad:
            (exempt if is_norm or "bias" in name else decaying).append(parameter)
    return decaying, exempt


def build_optimizer(config: OptimizerConfig, model: torch.nn.Module) -> torch.optim.Optimizer:
    decaying, exempt = parameter_groups(model)
    if not decaying and not exempt:
        raise UserError(
            f"{type(model).__name__} has no parameter that requires a gradient, so it cannot train."
        )
    arguments = config.torch_arguments()
    no_decay = {"weight_decay": 0.0} if "weight_decay" in arguments else {}
    groups = [{"params": decaying}, {"params": exempt, **no_decay}]
    # ASGD and Rprop copy the rate into their state, so it must be right from the start.
    return getattr(torch.optim, config.optimizer_type)(groups, lr=config.schedule()(0), **arguments)


def build_update_rule(config: OptimizerConfig, optimizer: torch.optim.Optimizer, lead: int = 0) -> UpdateRule:
    """`lead` is how far the schedule runs ahead of the global step, as it may after a partial load."""
    schedule = config.schedule()
    return UpdateRule(
        optimizer,
        lambda updates_made: schedule(updates_made + lead),
        batches_per_step=config.grad_accum_steps,
        max_gradient_norm=config.max_gradient_norm or None,
        max_gradient_value=config.max_gradient_value or None,
        reports_norms=config.log_summaries,
    )
