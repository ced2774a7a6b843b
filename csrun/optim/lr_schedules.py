"""Learning-rate schedules: their formulas, and the `optimizer.learning_rate` entries that select them.

To add a schedule:

1. Write its formula below, as a function that returns the learning rate after `t` updates. Its other
   parameters are the schedule's settings, and one without a default is required.
2. Give it a name in `SCHEDULERS`.
3. Add a field to `SchedulerConfig` for each setting that is not there yet, with the parameter's name.
4. Run `make docs`, and add the formula to the table in docs/params.md.
"""

import inspect
import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from csrun.user_input.messages import did_you_mean
from csrun.user_input.section import SectionWithSynonyms, spelled, spellings

Schedule = Callable[[int], float]  # the learning rate, given the number of updates so far
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _constant(t: int, start: float) -> float:
    return start


def _polynomial(
    t: int, start: float, end: float, decay_steps: int, power: float = 1, cycle: bool = False
) -> float:
    if cycle:
        decay_steps *= max(1, math.ceil(t / decay_steps))
    return end + (start - end) * (1 - t / decay_steps) ** power if t < decay_steps else end


def _cosine_annealing(t: float, start: float, t_max: float, eta_min: float = 0) -> float:
    return eta_min + (start - eta_min) * (1 + math.cos(math.pi * t / t_max)) / 2


def _cosine_decay(t: int, start: float, end: float, decay_steps: int) -> float:
    return _cosine_annealing(min(t, decay_steps), start, decay_steps, end)


def _warm_restarts(t: int, start: float, t_0: int, t_mult: int = 1, eta_min: float = 0) -> float:
    while t_mult > 1 and t >= t_0:
        t, t_0 = t - t_0, t_0 * t_mult
    return _cosine_annealing(t % t_0, start, t_0, eta_min)


def _exponential(t: int, start: float, gamma: float, decay_steps: int, staircase: bool = False) -> float:
    return start * gamma ** (t // decay_steps if staircase else t / decay_steps)


def _inverse_time(
    t: int, start: float, gamma: float, decay_steps: int, step_exponent: float = 1, staircase: bool = False
) -> float:
    quotient = t**step_exponent / decay_steps
    return start / (1 + gamma * (math.floor(quotient) if staircase else quotient))


def _inverse_square_root(t: int, start: float = 1, scale: float = 1, warmup_steps: int = 1) -> float:
    return start * scale / math.sqrt(max(t, warmup_steps))


def _piecewise(t: int, values: list[float], milestones: list[int]) -> float:
    return values[bisect_right(milestones, t)]


def _step(t: int, start: float, gamma: float, step_size: int) -> float:
    return start * gamma ** (t // step_size)


def _multi_step(t: int, start: float, gamma: float, milestones: list[int]) -> float:
    return start * gamma ** bisect_right(milestones, t)


def _multiplicative(t: int, start: float, coefficient: float) -> float:
    return start * coefficient**t


def _cyclic(
    t: int,
    start: float,
    max_lr: float,
    step_size_up: int = 2000,
    step_size_down: int | None = None,
    mode: str = "triangular",
    gamma: float = 1,
) -> float:
    down = step_size_down or step_size_up
    cycle, within = divmod(t, step_size_up + down)
    height = min(within / step_size_up, (step_size_up + down - within) / down)
    shrink = 1.0
    if mode == "exp_range":
        shrink = gamma**t
    elif mode == "triangular2":
        shrink = 0.5**cycle
    return start + (max_lr - start) * height * shrink


def _one_cycle(
    t: int,
    start: float,
    max_lr: float,
    total_steps: int = 1000,
    pct_start: float = 0.3,
    final_div_factor: float = 1e4,
    three_phase: bool = False,
    anneal_strategy: str = "cos",
) -> float:
    peak = pct_start * total_steps - 1
    corners = [(peak, max_lr)]  # the step at which each phase ends, and the learning rate there
    if three_phase:
        corners.append((2 * peak, start))
    corners.append((total_steps - 1, start / final_div_factor))
    from_step, from_lr = 0.0, start
    for to_step, to_lr in corners:
        if t < to_step:
            if anneal_strategy == "cos":
                return _cosine_annealing(t - from_step, from_lr, to_step - from_step, to_lr)
            return from_lr + (to_lr - from_lr) * (t - from_step) / (to_step - from_step)
        from_step, from_lr = to_step, to_lr
    return from_lr


SCHEDULERS: dict[str, Callable[..., float]] = {
    "Constant": _constant,
    "Linear": _polynomial,
    "Polynomial": _polynomial,
    "CosineDecay": _cosine_decay,
    "Exponential": _exponential,
    "InverseExponentialTimeDecay": _inverse_time,
    "InverseSquareRootDecay": _inverse_square_root,
    "PiecewiseConstant": _piecewise,
    "Step": _step,
    "MultiStep": _multi_step,
    "Multiplicative": _multiplicative,
    "CosineAnnealing": _cosine_annealing,
    "CosineAnnealingWarmRestarts": _warm_restarts,
    "Cyclic": _cyclic,
    "OneCycle": _one_cycle,
}


class SchedulerConfig(SectionWithSynonyms):
    """One entry of `optimizer.learning_rate`: a scheduler's name and its settings."""

    no_effect = frozenset({"alpha"})  # published params files still have this TensorFlow key

    scheduler: str = Field(description="One of the names below, in any letter case. It may end in `LR`")
    main_scheduler: Literal["chained", "sequential"] = Field(
        "sequential",
        description="With `chained` in any entry, all entries run at once. Each later entry multiplies the "
        "first by the ratio of its current learning rate to its initial one",
    )
    steps: PositiveInt | None = spelled("steps", "total_iters", description="The entry's length `T`")
    decay_steps: PositiveInt | None = Field(
        None, description="`T` of the formula, and the entry's length unless `steps` is given"
    )
    start: NonNegative | None = spelled(
        "initial_learning_rate", "learning_rate", "base_lr", description="`a` in the formulas"
    )
    end: NonNegative | None = spelled("end_learning_rate", description="`b` in the formulas")
    gamma: NonNegative | None = spelled("gamma", "decay_rate", description="The decay factor")
    values: list[NonNegative] | None = spelled(
        "values", "learning_rates", description="PiecewiseConstant's learning rates"
    )
    milestones: list[int] | None = spelled(
        "milestones",
        "boundaries",
        description="The updates at which the learning rate changes, in rising order",
    )
    t_max: PositiveInt | None = spelled("t_max", "T_max", description="Updates in half a cosine")
    t_0: PositiveInt | None = spelled("t_0", "T_0", description="Updates before the first restart")
    t_mult: PositiveInt | None = spelled(
        "t_mult", "T_mult", description="How much longer each later period is"
    )
    eta_min: NonNegative | None = Field(None, description="The cosine's lowest learning rate")
    power: NonNegative | None = Field(None, description="The polynomial's exponent")
    cycle: bool | None = Field(
        None, description="Stretch `T` to its next multiple, so that the decay starts again"
    )
    staircase: bool | None = Field(None, description="Round down after dividing by `T`")
    step_exponent: NonNegative | None = Field(None, description="The exponent of `t`")
    scale: NonNegative | None = Field(None, description="A factor on the learning rate")
    warmup_steps: PositiveInt | None = Field(
        None, description="Updates before the learning rate starts to fall"
    )
    step_size: PositiveInt | None = Field(None, description="Updates between two drops")
    coefficient: NonNegative | None = Field(None, description="The factor for each update")
    max_lr: NonNegative | None = Field(None, description="The learning rate at the peak")
    step_size_up: PositiveInt | None = Field(None, description="Updates in a rise")
    step_size_down: PositiveInt | None = Field(
        None, description="Updates in a fall. Defaults to `step_size_up`"
    )
    mode: Literal["triangular", "triangular2", "exp_range"] | None = Field(
        None, description="How the peaks shrink"
    )
    total_steps: PositiveInt | None = Field(None, description="Updates in the cycle")
    pct_start: float | None = Field(
        None, ge=0, le=1, description="The fraction of `total_steps` in which the learning rate rises"
    )
    final_div_factor: float | None = Field(
        None, gt=0, description="The last learning rate is `a` divided by this"
    )
    three_phase: bool | None = Field(
        None, description="Return to `a` as fast as the rise, then decay to the last learning rate"
    )
    anneal_strategy: Literal["cos", "linear"] | None = Field(
        None, description="The shape of the rise and the fall"
    )

    @field_validator("scheduler")
    @classmethod
    def _find_scheduler(cls, name: str) -> str:
        for known in SCHEDULERS:
            if known.lower() == name.lower().removesuffix("lr"):
                return known
        hint = did_you_mean(name, SCHEDULERS) or f" The schedulers are: {', '.join(SCHEDULERS)}"
        raise ValueError(f"there is no such scheduler.{hint}")

    @field_validator("main_scheduler", mode="before")
    @classmethod
    def _ignore_case(cls, name: Any) -> str:
        return str(name).lower().removesuffix("lr").removesuffix("scheduler")

    @model_validator(mode="after")
    def _check_against_formula(self) -> Self:
        self.schedule()
        if self.milestones and self.milestones != sorted(self.milestones):
            raise ValueError("the milestones (boundaries) must be in rising order")
        if self.values is not None and len(self.values) != len(self.milestones or []) + 1:
            raise ValueError("there must be one value more than there are boundaries (milestones)")
        return self

    @property
    def length(self) -> int | None:
        return self.steps or self.decay_steps

    def schedule(self) -> Schedule:
        """Bind the settings to the scheduler's formula. Raises ValueError for a missing or unused one."""
        formula = SCHEDULERS[self.scheduler]
        _, *parameters = inspect.signature(formula).parameters.values()
        given = self.model_dump(exclude_none=True, exclude={"scheduler", "main_scheduler", "steps"})
        given["decay_steps"] = self.decay_steps or self.steps
        arguments = {}
        for parameter in parameters:
            if (value := given.pop(parameter.name, None)) is not None:
                arguments[parameter.name] = value
            elif parameter.default is parameter.empty:
                field = "steps" if parameter.name == "decay_steps" else parameter.name
                keys = spellings(SchedulerConfig, field)
                raise ValueError(f"the {self.scheduler} scheduler needs {' or '.join(keys)}")
        if unused := [spellings(SchedulerConfig, name)[0] for name in given if name != "decay_steps"]:
            raise ValueError(f"the {self.scheduler} scheduler does not take {', '.join(unused)}")
        return partial(formula, **arguments)


def build_schedule(entries: Sequence[SchedulerConfig], *, restart_count: bool = True) -> Schedule:
    """Combine the entries into one schedule. They run in sequence or, if chained, are multiplied.

    With `restart_count`, each entry of a sequence counts its updates from 0.
    """
    schedules = [entry.schedule() for entry in entries]
    if any(entry.main_scheduler == "chained" for entry in entries):
        first, *later = schedules
        scale = math.prod(schedule(0) for schedule in later)
        if not scale:
            raise ValueError("of chained learning_rate entries, only the first may start at 0")
        return lambda t: first(t) * math.prod(schedule(t) for schedule in later) / scale

    starts = [0]
    for index, entry in enumerate(entries[:-1]):
        if entry.length is None:
            raise ValueError(f"learning_rate[{index}] needs steps or total_iters, as another entry follows")
        starts.append(starts[-1] + entry.length)

    def learning_rate(t: int) -> float:
        index = bisect_right(starts, t) - 1
        return schedules[index](t - starts[index] if restart_count else t)

    return learning_rate
