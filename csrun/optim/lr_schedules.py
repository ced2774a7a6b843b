"""The `learning_rate` of the params, and the function of the number of updates that it describes."""

import inspect
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, field_validator, model_validator

from csrun.optim.lr_formulas import FORMULAS
from csrun.user_input.spelling import did_you_mean
from csrun.user_input.synonyms import SectionWithSynonyms, spelled, spellings

LARGEST = 3.4e38  # of float32. torch refuses to convert more


def _fits_float32(number: float) -> float:
    if number > LARGEST:
        raise ValueError(f"Input should be at most {LARGEST:g}")
    return number


Schedule = Callable[[int], float]
Threshold = Annotated[float, Field(ge=0, allow_inf_nan=False)]  # a vast one is never reached
Amount = Annotated[Threshold, AfterValidator(_fits_float32)]


class SchedulerConfig(SectionWithSynonyms):
    """One entry of `optimizer.learning_rate`."""

    no_effect = frozenset({"alpha"})  # left over from TensorFlow in real files

    scheduler: str = Field(description="One of the names below, in any letter case. It may end in `LR`")
    main_scheduler: Literal["chained", "sequential"] = Field(
        "sequential",
        description="With `chained` in any entry, all run at once: the first is multiplied by each of the"
        " others, divided by its initial rate",
    )
    steps: PositiveInt | None = spelled("steps", "total_iters", description="The entry's length `T`")
    decay_steps: PositiveInt | None = Field(
        None, description="`T` of the formula, and the entry's length unless `steps` is given"
    )
    start: Amount | None = spelled("initial_learning_rate", "learning_rate", "base_lr", description="`a`")
    end: Amount | None = spelled("end_learning_rate", description="`b`")
    gamma: Amount | None = spelled("gamma", "decay_rate", description="The factor of decay")
    values: list[Amount] | None = spelled("values", "learning_rates", description="PiecewiseConstant's rates")
    milestones: list[int] | None = spelled(
        "milestones", "boundaries", description="The updates at which the rate changes, in rising order"
    )
    t_max: PositiveInt | None = spelled("t_max", "T_max", description="Updates in half a cosine")
    t_0: PositiveInt | None = spelled("t_0", "T_0", description="Updates before the first restart")
    t_mult: PositiveInt | None = spelled(
        "t_mult", "T_mult", description="How much longer each later period is"
    )
    eta_min: Amount | None = Field(None, description="The cosine's lowest rate")
    power: Amount | None = Field(None, description="The polynomial's exponent")
    cycle: bool | None = Field(
        None, description="Stretch `T` to its next multiple, so that the decay starts again"
    )
    staircase: bool | None = Field(None, description="Round the quotient by `T` down")
    step_exponent: Amount | None = Field(None, description="The exponent of `t`")
    scale: Amount | None = Field(None, description="A factor on the rate")
    warmup_steps: PositiveInt | None = Field(None, description="Updates before the rate starts to fall")
    step_size: PositiveInt | None = Field(None, description="Updates between two drops")
    coefficient: Amount | None = Field(None, description="The factor for each update")
    max_lr: Amount | None = Field(None, description="The rate at the peak")
    step_size_up: PositiveInt | None = Field(None, description="Updates in a rise")
    step_size_down: PositiveInt | None = Field(
        None, description="Updates in a fall; unset, as many as in a rise"
    )
    mode: Literal["triangular", "triangular2", "exp_range"] | None = Field(
        None, description="How the peaks shrink"
    )
    total_steps: PositiveInt | None = Field(None, description="Updates in the cycle")
    pct_start: float | None = Field(None, ge=0, le=1, description="The share of them in which the rate rises")
    final_div_factor: float | None = Field(None, gt=0, description="The last rate is `a` divided by this")
    three_phase: bool | None = Field(
        None, description="Fall back to `a` as fast as the rise, then on to the last rate"
    )
    anneal_strategy: Literal["cos", "linear"] | None = Field(
        None, description="The shape of the rise and the fall"
    )

    @field_validator("scheduler")
    @classmethod
    def _find_formula(cls, name: str) -> str:
        for known in FORMULAS:
            if known.lower() == name.lower().removesuffix("lr"):
                return known
        hint = did_you_mean(name, FORMULAS) or f" The schedulers are: {', '.join(FORMULAS)}"
        raise ValueError(f"there is no such scheduler.{hint}")

    @field_validator("main_scheduler", mode="before")
    @classmethod
    def _ignore_case(cls, name: Any) -> str:
        return str(name).lower().removesuffix("lr").removesuffix("scheduler")

    @model_validator(mode="after")
    def _check_against_formula(self) -> Self:
        self.formula()
        if self.milestones and self.milestones != sorted(self.milestones):
            raise ValueError("the milestones (boundaries) must be in rising order")
        if self.values is not None and len(self.values) != len(self.milestones or []) + 1:
            raise ValueError("there must be one value more than there are boundaries (milestones)")
        return self

    @property
    def length(self) -> int | None:
        return self.steps or self.decay_steps

    def formula(self) -> Schedule:
        formula = FORMULAS[self.scheduler]
        _, *parameters = inspect.signature(formula).parameters.values()
        given = self.model_dump(exclude_none=True, exclude={"scheduler", "main_scheduler", "steps"})
        given["decay_steps"] = self.decay_steps or self.steps
        arguments = {}
        for parameter in parameters:
            if (value := given.pop(parameter.name, None)) is not None:
                arguments[parameter.name] = value
            elif parameter.default is parameter.empty:
                keys = spellings(
                    SchedulerConfig, "steps" if parameter.name == "decay_steps" else parameter.name
                )
                raise ValueError(f"the {self.scheduler} scheduler needs {' or '.join(keys)}")
        if unused := [spellings(SchedulerConfig, name)[0] for name in given if name != "decay_steps"]:
            raise ValueError(f"the {self.scheduler} scheduler does not take {', '.join(unused)}")

        def rate(t: int) -> float:
            try:
                return formula(t, **arguments)
            except OverflowError:  # a power raises where a product would be infinite
                return math.inf

        return rate


def build_schedule(phases: Sequence[SchedulerConfig], *, restart_count: bool = True) -> Schedule:
    """Run the phases one after another or, if they are chained, multiply them."""
    first, *later = formulas = [phase.formula() for phase in phases]
    if any(phase.main_scheduler == "chained" for phase in phases):
        scale = math.prod(formula(0) for formula in later)
        if not scale:
            raise ValueError("of chained learning_rate entries, only the first may start at 0")
        return lambda t: first(t) * math.prod(formula(t) for formula in later) / scale

    starts = [0]
    for index, phase in enumerate(phases[:-1]):
        if phase.length is None:
            raise ValueError(f"learning_rate[{index}] needs steps or total_iters, as another entry follows")
        starts.append(starts[-1] + phase.length)

    def rate(t: int) -> float:
        index = bisect_right(starts, t) - 1
        return formulas[index](t - starts[index] if restart_count else t)

    return rate
