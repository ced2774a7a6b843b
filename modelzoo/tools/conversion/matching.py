"""Checks that a checkpoint's weights belong to the model that its config describes."""

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from csrun.checkpoint.lazy import same_values
from csrun.checkpoint.names import match_weights, some
from csrun.errors import UserError
from modelzoo.tools.conversion.base import Config, Converter
from modelzoo.tools.conversion.weight_names import Weights, tied_groups, weights_from_hf

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedConfig:
    params: Config
    model: Any  # the checked `model` section
    expected: dict[str, torch.Tensor]  # that model's weights, on the meta device
    hf: Config  # config.json, if the target is Hugging Face


def match_to_model(
    converter: Converter, config: CheckedConfig, saved: Weights, is_hf: bool, drop_unmatched: bool
) -> tuple[Weights, bool]:
    """Return the weights under the model's names, and whether none was missing or extra."""
    expected = config.expected
    left_over: list[str] = []
    if is_hf:
        saved, left_over = weights_from_hf(converter.weight_names_for(config.model), saved, expected)
    match = match_weights(saved, expected)
    extra = match.extra + left_over
    is_head = re.compile(converter.head_pattern).search
    mismatches = replace(
        match,
        missing=[name for name in match.missing if not is_head(name)],
        extra=[] if drop_unmatched else [name for name in extra if not is_head(name)],
    )
    if mismatches.report():
        remedy = "Check --model, --config and --src-fmt."
        if not mismatches.missing and not mismatches.reshaped:
            remedy = "Check --config, or leave them out with --drop-unmatched-keys."
        raise UserError(f"they do not fit. Weights{mismatches.report()}\n{remedy}")
    if extra:
        log.warning("Left out, because this model does not have them: %s.", some(extra))
    if match.missing:
        log.warning("Not in the checkpoint, so they start at random: %s.", some(match.missing))
    weights = dict(match.fitting)
    for tied in tied_groups(expected):
        present = [name for name in tied if name in weights]
        for other in present[1:]:
            if not same_values(weights[present[0]], weights[other]):
                raise UserError(f"the params tie {other} to {present[0]}, but their values differ.")
        if present:
            weights |= dict.fromkeys(tied, weights[present[0]])
    return weights, not extra and not match.missing
