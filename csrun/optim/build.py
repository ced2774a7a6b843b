"""A model's torch optimizer and update rule, built from the `optimizer` section."""

import re
from typing import Any

import torch

from csrun.errors import UserError
from csrun.optim.config import LAYERS, OptimizerConfig
from csrun.optim.lr_schedules import LARGEST, Schedule
from csrun.optim.update_rule import LR_FACTOR, UpdateRule

_NORM_CLASS = re.compile(r".*Norm(\dd)?")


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
    formula, arguments = config.formula()
    no_decay = {"weight_decay": 0.0} if "weight_decay" in arguments else {}
    groups: list[dict[str, Any]] = [{"params": decaying}, {"params": exempt, **no_decay}]
    # ASGD and Rprop copy the rate into their state, so it must be right from the start.
    rate = _checked_schedule(config, groups)(0)
    for kind, factor in sorted((config.adjust_learning_rate or {}).items()):
        groups += [
            {**group, "lr": rate * factor, LR_FACTOR: factor} for group in _split_off(kind, groups, model)
        ]
    return formula(groups, lr=rate, **arguments)  # type: ignore[call-arg]


def _split_off(kind: str, groups: list[dict[str, Any]], model: torch.nn.Module) -> list[dict[str, Any]]:
    """Take the weights of this kind of layer out of the first two groups, and return them as new ones."""
    chosen = {weight for name, weight in model.named_parameters() if LAYERS[kind].search(name)}
    if not chosen:
        raise UserError(
            f"optimizer.adjust_learning_rate.{kind} is for weights whose names match "
            f"{LAYERS[kind].pattern}, and {type(model).__name__} has none. Remove the key."
        )
    taken = []
    for group in groups[:2]:
        if members := [weight for weight in group["params"] if weight in chosen]:
            taken.append({**group, "params": members})
            group["params"] = [weight for weight in group["params"] if weight not in chosen]
    return taken


def build_update_rule(config: OptimizerConfig, optimizer: torch.optim.Optimizer, lead: int = 0) -> UpdateRule:
    """`lead` is how far the schedule runs ahead of the global step, as it may after a partial load."""
    schedule = _checked_schedule(config, optimizer.param_groups)
    return UpdateRule(
        optimizer,
        lambda updates_made: schedule(updates_made + lead),
        batches_per_step=config.grad_accum_steps,
        max_gradient_norm=config.max_gradient_norm or None,
        max_gradient_value=config.max_gradient_value or None,
        reports_norms=config.log_summaries,
    )


def _checked_schedule(config: OptimizerConfig, groups: list[dict[str, Any]]) -> Schedule:
    """A rate must still fit the weights' type when it is adjusted, and when Adam divides it by 1 - beta1."""
    schedule, (_, arguments) = config.schedule(), config.formula()
    beta1 = arguments["betas"][0] if "betas" in arguments else 0
    factor = max([1, *(config.adjust_learning_rate or {}).values()])
    largest = min([LARGEST, *(torch.finfo(one.dtype).max for group in groups for one in group["params"])])
    highest = largest * (1 - beta1) / factor

    def checked(t: int) -> float:
        if not abs(rate := schedule(t)) <= highest:
            raise UserError(
                f"optimizer.learning_rate overflows in update {t + 1:,}. With these settings "
                f"{config.optimizer_type} can compute with at most {highest:.3g}. Lower the rate, or the "
                f"factors and exponents of its scheduler{', or adjust_learning_rate' * (factor > 1)}."
            )
        return rate

    return checked
