"""Whether a checkpoint's weights are those of the model that its config describes."""

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from csrun.checkpoint.lazy import same_values
from csrun.checkpoint.names import match_weights, some
from csrun.errors import UserError
from modelzoo.tools.conversion import names
from modelzoo.tools.conversion.family import Config, Family
from modelzoo.tools.conversion.names import Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedConfig:
    params: Config
    model: Any  # the checked `model` section
    wanted: dict[str, torch.Tensor]  # that model's weights, without memory behind them
    theirs: Config  # config.json, if the target is Hugging Face


def fit(
    family: Family, config: CheckedConfig, saved: Weights, is_theirs: bool, drop: bool
) -> tuple[Weights, bool]:
    """The weights under the model's names, and whether none was absent or left over."""
    wanted = config.wanted
    left_over: list[str] = []
    if is_theirs:
        saved, left_over = names.from_theirs(family.names_for(config.model), saved, wanted)
    match = match_weights(saved, wanted)
    extra = match.extra + left_over
    is_head = re.compile(family.heads).search
    faults = replace(
        match,
        missing=[name for name in match.missing if not is_head(name)],
        extra=[] if drop else [name for name in extra if not is_head(name)],
    )
    if faults.report():
        remedy = "Check --model, --config and --src-fmt."
        if not faults.missing and not faults.reshaped:
            remedy = "Check --config, or leave them out with --drop-unmatched-keys."
        raise UserError(f"they do not fit. Weights{faults.report()}\n{remedy}")
    if extra:
        log.warning("Left out, because this model does not have them: %s.", some(extra))
    if match.missing:
        log.warning("Not in the checkpoint, so they start at random: %s.", some(match.missing))
    weights = dict(match.fitting)
    for tied in names.ties(wanted):
        present = [name for name in tied if name in weights]
        for other in present[1:]:
            if not same_values(weights[present[0]], weights[other]):
                raise UserError(f"the params tie {other} to {present[0]}, but their values differ.")
        if present:
            weights |= dict.fromkeys(tied, weights[present[0]])
    return weights, not extra and not match.missing
