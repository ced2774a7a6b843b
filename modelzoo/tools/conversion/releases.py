"""The names of weights and params keys that differ between the Model Zoo's releases."""

import copy
from collections.abc import Mapping
from typing import Any

from csrun.errors import UserError

RELEASES = ("cs-1.7", "cs-1.8", "cs-1.9", "cs-2.0", "cs-2.1", "cs-2.2")

_BIAS = "relative_attention_bias.weight"
# The suffix of a weight's name before release 2.1 -> the suffix since then.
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
    """Update a weight's name from any release. This is safe because no old name has been reused."""
    for old, new in _RENAMED_IN_2_1.items():
        name = _replace_suffix(name, old, new)
    return name


def name_in(target: str, name: str) -> str:
    """Return the name that the release `target` gives to a weight."""
    if is_before(target, "cs-2.1"):
        for old, new in _RENAMED_IN_2_1.items():
            name = _replace_suffix(name, new, old)
    return name.removeprefix("model.") if is_before(target, "cs-1.8") else name


def current_params(source: str, params: Mapping[str, Any]) -> dict[str, Any]:
    """Update the keys that had another meaning or default in the release `source`."""
    params = copy.deepcopy(dict(params))
    if source == "cs-1.7":
        _invert_norm_order(params["model"])
    optimizer = params.get("optimizer")
    is_adamw = isinstance(optimizer, dict) and str(optimizer.get("optimizer_type")).lower() == "adamw"
    if is_adamw and is_before(source, "cs-1.9"):
        params["optimizer"].setdefault("correct_bias", False)
    return params


def params_for(target: str, params: Mapping[str, Any]) -> dict[str, Any]:
    """Adapt params to the release `target`. For 2.0 and later, the keys of releases 1.x are renamed."""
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
        _rename_keys(optimizer, _OPTIMIZER_KEYS)
        for key, halves in _PAIRS.items():
            if key not in optimizer and all(half in optimizer for half in halves):
                optimizer[key] = [optimizer.pop(half) for half in halves]
        lr = optimizer.get("learning_rate")
        for phase in lr if isinstance(lr, list) else [lr]:
            if isinstance(phase, dict):
                _rename_keys(phase, _SCHEDULER_KEYS)
    return params


def _invert_norm_order(model: dict[str, Any]) -> None:
    """Release 1.7 puts T5's norms first when this key is false. Its default is the opposite too."""
    key = "use_pre_encoder_decoder_layer_norm"
    if isinstance(model.get(key), bool):
        model[key] = not model[key]


def _replace_suffix(name: str, end: str, other: str) -> str:
    return name.removesuffix(end) + other if name.endswith(end) else name


def _rename_keys(section: dict[str, Any], keys: Mapping[str, str]) -> None:
    for old, new in keys.items():
        if old in section and new not in section:
            section[new] = section.pop(old)
