"""The schedulers' rates. `t` counts updates, and the other parameters are the fields of Phase."""

import math
from bisect import bisect_right
from collections.abc import Callable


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
    shrink = gamma**t if mode == "exp_range" else 0.5**cycle if mode == "triangular2" else 1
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
    corners = [(peak, max_lr), *([(2 * peak, start)] if three_phase else [])]
    since, rate = 0.0, start
    for until, target in [*corners, (total_steps - 1, start / final_div_factor)]:
        if t < until:
            if anneal_strategy == "cos":
                return _cosine_annealing(t - since, rate, until - since, target)
            return rate + (target - rate) * (t - since) / (until - since)
        since, rate = until, target
    return rate


FORMULAS: dict[str, Callable[..., float]] = {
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
