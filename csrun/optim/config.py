"""The `optimizer` section of the params."""

import math
import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from csrun.optim import formulas
from csrun.optim.defaults import DEFAULTS, HALVES
from csrun.optim.lr_schedules import LARGEST, Amount, Schedule, SchedulerConfig, Threshold, build_schedule
from csrun.user_input.ignored_keys import IGNORED_OPTIMIZER_KEYS
from csrun.user_input.spelling import did_you_mean
from csrun.user_input.synonyms import SectionWithSynonyms, any_case, spelled

Beta = Annotated[float, Field(ge=0, lt=1)]
Dynamic = Annotated[Literal["dynamic", "tf_dynamic"], any_case()]

# The kinds of layer that adjust_learning_rate knows, by what the names of their weights contain.
LAYERS = {
    "decoder_kernel": re.compile(r"(linear|dense).*weight"),
    "embedding": re.compile(r"embedding.*weight"),
}


class UpdateConfig(SectionWithSynonyms):
    """The keys that mean the same for every optimizer."""

    optimizer_type: str = Field(description="One of the types below, in any letter case")
    learning_rate: list[SchedulerConfig] = Field(
        min_length=1, description="A number, a [scheduler](#learning_rate) or a list of schedulers"
    )
    disable_lr_steps_reset: bool = Field(False, description="Let `t` in every scheduler be the global step")
    grad_accum_steps: PositiveInt = Field(
        1, description="Batches whose gradients are averaged for one global step"
    )
    max_gradient_norm: Threshold | None = Field(
        None, description="Clip the norm of all gradients together. 0 turns it off"
    )
    max_gradient_value: Amount | None = Field(None, description="Clip each element instead. 0 turns it off")
    log_summaries: bool = Field(
        False, description="Write the norms of the gradients and the weights to TensorBoard"
    )
    adjust_learning_rate: dict[str, Amount] | None = Field(
        None,
        description="Factors on the rate, for muP: `decoder_kernel` for weights with `linear` or `dense` "
        "in their name, and `embedding`. These weights form further parameter groups, from 2 "
        "on",
    )

    @field_validator("optimizer_type")
    @classmethod
    def _find_optimizer(cls, name: str) -> str:
        for known in DEFAULTS:
            if known.lower() == name.lower():
                return known
        raise ValueError(
            f"csrun has no such optimizer.{did_you_mean(name, DEFAULTS)} It has {', '.join(DEFAULTS)}"
        )

    @field_validator("adjust_learning_rate")
    @classmethod
    def _know_the_layers(cls, factors: dict[str, float] | None) -> dict[str, float] | None:
        if unknown := [kind for kind in factors or () if kind not in LAYERS]:
            raise ValueError(f"{unknown[0]} is not a kind of layer. The kinds are {' and '.join(LAYERS)}")
        return factors

    @field_validator("learning_rate", mode="before")
    @classmethod
    def _as_phases(cls, rate: Any) -> Any:
        if isinstance(rate, Mapping | list | tuple):
            return [rate] if isinstance(rate, Mapping) else rate
        try:
            if 0 <= float(str(rate)) <= LARGEST:
                return [{"scheduler": "Constant", "learning_rate": rate}]
        except ValueError:
            pass
        raise ValueError(f"it should be a number from 0 to {LARGEST:g}, a scheduler or a list of schedulers")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.max_gradient_norm and self.max_gradient_value:
            raise ValueError("max_gradient_norm and max_gradient_value exclude each other. Keep one")
        self.schedule()
        return self

    def schedule(self) -> Schedule:
        return build_schedule(self.learning_rate, restart_count=not self.disable_lr_steps_reset)


class OptimizerConfig(UpdateConfig):
    weight_decay: Amount | None = spelled(
        "weight_decay",
        "weight_decay_rate",
        description="Not applied to normalisation layers, nor to weights with `bias` in their name. These"
        " form parameter group 1, the others group 0",
    )
    momentum: Amount | None = None
    dampening: Amount | None = None
    nesterov: bool | None = spelled("nesterov", "use_nesterov")
    betas: tuple[Beta, Beta] | None = None
    beta1: Beta | None = Field(None, description="The first of `betas`, or Adafactor's momentum")
    beta2: Beta | None = None
    eps: Amount | tuple[Amount, Amount] | None = spelled("eps", "epsilon")
    eps1: Amount | None = None
    eps2: Amount | None = None
    amsgrad: bool | None = None
    correct_bias: bool | None = Field(
        None,
        description="false leaves out AdamW's bias correction. Releases 1.7 and 1.8 default to false, so "
        "write it to repeat their runs",
    )
    momentum_decay: Amount | None = None
    clip_threshold: float | None = Field(None, ge=1)
    decay_rate: float | None = Field(None, le=0)
    scale_parameter: bool | None = Field(
        None, description="Adafactor multiplies the rate by the weight's root mean square"
    )
    relative_step: bool | None = Field(
        None, description="Adafactor's rate is min(0.01, 1/√step), and `learning_rate` is not needed"
    )
    warmup_init: bool | None = Field(
        None, description="With `relative_step`, `1e-6 * step` takes the place of 0.01"
    )
    rho: Beta | None = None
    lr_decay: Amount | None = None
    initial_accumulator_value: Amount | None = None
    alpha: Amount | None = None
    centered: bool | None = None
    lambd: Amount | None = None
    t0: Threshold | None = None
    etas: tuple[Amount, Amount] | None = None
    eta1: Amount | None = None
    eta2: Amount | None = None
    step_sizes: tuple[Amount, Amount] | None = None
    step_size_min: Amount | None = None
    step_size_max: Amount | None = None
    adam: bool | None = Field(
        None, description="Lamb leaves out its scaling, which makes it AdamW without bias correction"
    )
    # Loss scaling guards float16's narrow range. csrun computes in float32 and bfloat16, which need none.
    loss_scaling_factor: PositiveFloat | Dynamic | None = Field(
        None,
        description="Only for [float16 on a GPU](gpus.md), as are `initial_loss_scale`, "
        "`steps_per_increase`, `min_loss_scale` and `max_loss_scale`. Unset, `dynamic`",
    )
    initial_loss_scale: float | None = None
    steps_per_increase: int | None = None
    min_loss_scale: float | None = None
    max_loss_scale: float | None = None

    no_effect = IGNORED_OPTIMIZER_KEYS

    @model_validator(mode="before")
    @classmethod
    def _allow_no_rate(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and data.get("relative_step") and data.get("learning_rate") is None:
            is_adafactor = str(data.get("optimizer_type")).lower() == "adafactor"
            return {**data, "learning_rate": 0} if is_adafactor else data
        return data

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        kind = self.optimizer_type
        settings, _ = self._sort_settings()
        if "eps" in settings and isinstance(settings["eps"], tuple) != (kind == "Adafactor"):
            raise ValueError("eps should be a pair of numbers for Adafactor, and one number for the others")
        if settings.get("nesterov") and (not settings["momentum"] or settings["dampening"]):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        if settings.get("warmup_init") and not settings["relative_step"]:
            raise ValueError("warmup_init needs relative_step: true")
        if "etas" in settings and not 0 < settings["etas"][0] < 1 < settings["etas"][1]:
            raise ValueError("the first of etas should lie between 0 and 1, and the second above 1")
        if kind == "ASGD":
            # It divides the rate by (1 + lambd * rate * step) ** alpha, and counts steps up to 2**24.
            base = 1 + settings["lambd"] * max(1, self.schedule()(0)) * 2**24
            if settings["alpha"] * math.log10(base) > sys.float_info.max_10_exp:
                raise ValueError("ASGD's decay would overflow. Lower alpha, lambd or learning_rate")
        return self

    def schedule(self) -> Schedule:
        if self._sets_its_own_rate:
            return lambda t: min(1e-6 * (t + 1) if self.warmup_init else 1e-2, (t + 1) ** -0.5)
        return super().schedule()

    def ignored_keys(self) -> list[str]:
        """The keys that are set and mean nothing to this optimizer."""
        has_idle_rate = self._sets_its_own_rate and any(phase.start != 0 for phase in self.learning_rate)
        return [*self._sort_settings()[1], *["learning_rate"] * has_idle_rate]

    def formula(self) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
        """The class, which is torch's wherever torch has the formula, and its arguments."""
        kind, (settings, _) = self.optimizer_type, self._sort_settings()
        if not settings.pop("correct_bias", True) or settings.pop("adam", False):
            return formulas.UncorrectedAdamW, settings
        if kind == "Adafactor":
            del settings["relative_step"], settings["warmup_init"]  # these make the schedule
            if settings["scale_parameter"] and not settings["beta1"]:
                return torch.optim.Adafactor, {
                    "d": settings["clip_threshold"],
                    "beta2_decay": settings["decay_rate"],
                    # torch squares its first eps, and the square of 1e-30 is 0 in float32.
                    "eps": (math.sqrt(settings["eps"][0]), settings["eps"][1]),
                    "weight_decay": settings["weight_decay"],
                }
        return getattr(formulas, kind, None) or getattr(torch.optim, kind), settings

    @property
    def _sets_its_own_rate(self) -> bool:
        return self.optimizer_type == "Adafactor" and bool(self.relative_step)

    def _sort_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the settings of this optimizer, and the given ones that are left over."""
        given = self.model_dump(exclude_none=True, include=_OWN_KEYS)
        settings = {}
        for key, default in DEFAULTS[self.optimizer_type].items():
            if isinstance(default, tuple):
                halves = HALVES[key]
                if key in given and given.keys() & halves:
                    raise ValueError(f"{key} and {'/'.join(halves)} are the same setting. Keep one")
                default = tuple(map(given.pop, halves, default))
            settings[key] = given.pop(key, default)
        return settings, given


_OWN_KEYS = OptimizerConfig.model_fields.keys() - UpdateConfig.model_fields.keys()
