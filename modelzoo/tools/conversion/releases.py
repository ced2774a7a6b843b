"""What the Model Zoo's releases call the same weight or setting."""

import copy
from collections.abc import Mapping
from typing import Any

from csrun.errors import UserError

RELEASES = ("cs-1.7", "cs-1.8", "cs-1.9", "cs-2.0", "cs-2.1", "cs-2.2")

_BIAS = "relative_attention_bias.weight"
# The ends of weights' names before release 2.1, and from it on.
_RENAMED_IN_2_1 = {
    "position_embeddings.weight": "position_embeddings.embed.weight",
    "position_embeddings": "position_embeddings.fpe",
    f"relative_pe_helper.{_BIAS}": f"embedding_layer.position_embed_helper.{_BIAS}",
    f"relative_position_encoder.{_BIAS}": f"encoder_embeddings.position_embed_helper.{_BIAS}",
    f"relative_position_decoder.{_BIAS}": f"decoder_embeddings.position_embed_helper.{_BIAS}",
}

_OPTIMIZER_KEYS = {"weight_decay_rate": "weight_decay", "use_nesterov": "nesterov"}
_SCHEDULER_KEYS = {"steps": "total_iters", "t_max": "T_max", "t_0": "T_0", "t_mult": "T_mult"}
_PAIRS = {
    "betas": ("beta1", "beta2"),
    "eps": ("eps1", "eps2"),
    "etas": ("eta1", "eta2"),
    "step_sizes": ("step_size_min", "step_size_max"),
}


def check_formats(source: str, target: str) -> None:
    for flag, given, wildcard in (("--src-fmt", source, "cs-auto"), ("--tgt-fmt", target, "cs-current")):
        if given not in (known := ("hf", *RELEASES, wildcard)):
            raise UserError(f"{flag} is {given}, but it should be one of {', '.join(known)}.")
    if source == target == "hf":
        raise UserError("--src-fmt and --tgt-fmt are both hf, so there is nothing to convert.")


def is_before(target: str, release: str) -> bool:
    return target in RELEASES[: RELEASES.index(release)]


def current_name(name: str) -> str:
    """No old name has another meaning today, so the release that wrote it need not be known."""
    for old, new in _RENAMED_IN_2_1.items():
        name = _with_end(name, old, new)
    return name


def name_in(target: str, name: str) -> str:
    if is_before(target, "cs-2.1"):
        for old, new in _RENAMED_IN_2_1.items():
            name = _with_end(name, new, old)
    return name.removeprefix("model.") if is_before(target, "cs-1.8") else name


def current_params(source: str, params: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings, where that release gave a key another meaning or default than it has today."""
    params = copy.deepcopy(dict(params))
    if source == "cs-1.7":
        _invert_norm_order(params["model"])
    optimizer = params.get("optimizer")
    is_adamw = isinstance(optimizer, dict) and str(optimizer.get("optimizer_type")).lower() == "adamw"
    if is_adamw and is_before(source, "cs-1.9"):
        params["optimizer"].setdefault("correct_bias", False)
    return params


def params_for(target: str, params: Mapping[str, Any]) -> dict[str, Any]:
    """The same settings, with the keys of releases 1.x respelled for a later one."""
    params = copy.deepcopy(dict(params))
    if target == "cs-1.7":
        _invert_norm_order(params["model"])
    if is_before(target, "cs-2.0"):
        return params
    model, optimizer = params["model"], params.get("optimizer")
    if (bfloat16 := model.pop("use_bfloat16", None)) is not None:
        model.setdefault("fp16_type", "bfloat16" if bfloat16 else "float16")
    if (rms := model.pop("use_t5_layer_norm", None)) is not None:
        model.setdefault("norm_type", "rmsnorm" if rms else "layernorm")
    if isinstance(optimizer, dict):
        _respell(optimizer, _OPTIMIZER_KEYS)
        for key, halves in _PAIRS.items():
            if key not in optimizer and all(half in optimizer for half in halves):
                optimizer[key] = [optimizer.pop(half) for half in halves]
        rate = optimizer.get("learning_rate")
        for phase in rate if isinstance(rate, list) else [rate]:
            if isinstance(phase, dict):
                _respell(phase, _SCHEDULER_KEYS)
    return params


def _invert_norm_order(model: dict[str, Any]) -> None:
    """Release 1.7 puts T5's norms first when this key is false. Its default is the opposite too."""
    if isinstance(value := model.get(key := "use_pre_encoder_decoder_layer_norm"), bool):
        model[key] = not value


def _with_end(name: str, end: str, other: str) -> str:
    return name.removesuffix(end) + other if name.endswith(end) else name


def _respell(section: dict[str, Any], keys: Mapping[str, str]) -> None:
    for old, new in keys.items():
        if old in section and new not in section:
            section[new] = section.pop(old)
