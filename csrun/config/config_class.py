"""Apply a model's config class to the params."""

import logging
import os
from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel

from csrun.errors import UserError
from csrun.user_input.ignored_keys import IGNORED_INPUT_KEYS, IGNORED_MODEL_KEYS
from csrun.user_input.synonyms import spellings
from csrun.user_input.validation import CheckedSection, Section, validate

log = logging.getLogger(__name__)

FALLBACK_VARIABLE = "CONFIG_CLASS_VALIDATION_FALLBACK"
MODELS_SECTIONS = ("train_input", "eval_input", "model")


def apply_config_class(
    config_class: type[BaseModel],
    params: dict[str, Any],
    shown: dict[str, Any],
    source: str,
    trainers: Mapping[str, type[BaseModel]],
) -> list[str]:
    """Fill the class's defaults into `params`, take its own keys out of `shown`, and return the idle keys.

    `shown` is what the trainer checks next, and `trainers` has its classes for the sections that it owns.
    """
    given = {name: shown[name] for name in config_class.model_fields if name in shown}
    if (wanted := _keys_of_section(config_class, "runconfig")) and "runconfig" in params:
        given["runconfig"] |= {
            key: value for key, value in (params["runconfig"] or {}).items() if key in wanted
        }
    try:
        typed = validate(config_class, given, source)
    except UserError as error:
        if os.environ.get(FALLBACK_VARIABLE, "").lower() not in ("1", "true"):
            raise
        log.warning("%s\nThe run goes on, as %s is set.", error, FALLBACK_VARIABLE)
        params |= {name: CheckedSection(body) for name, body in given.items() if _is_models(name, body)}
        return []

    idle = []
    for name, body in typed.model_dump(mode="json", warnings=False).items():
        section = getattr(typed, name)
        if _is_models(name, body):
            kept = _without_effect(name, section, given.get(name, {}))
            params[name] = shown[name] = (
                CheckedSection(kept | body) if isinstance(section, BaseModel) else body
            )
            idle += [f"{name}.{key}" for key in kept]
        elif (base := trainers.get(name)) and isinstance(section, BaseModel):
            own = body.keys() - base.model_fields.keys()
            changed = {key: body[key] for key in _new_defaults(section, base, given.get(name) or {})}
            params[name] = {**(params.get(name) or {}), **changed, **{key: body[key] for key in own}}
            shown[name] = {
                key: value for key, value in ((shown.get(name) or {}) | changed).items() if key not in own
            }
        elif name not in (*MODELS_SECTIONS, *trainers, "sparsity", "version"):  # a section of the user's own
            params[name] = body
            shown.pop(name, None)
    return idle


def _is_models(name: str, body: Any) -> bool:
    return name in MODELS_SECTIONS and isinstance(body, Mapping)


def _keys_of_section(config_class: type[BaseModel], name: str) -> set[str]:
    annotation = config_class.model_fields[name].annotation if name in config_class.model_fields else None
    return {key for kind in (annotation, *get_args(annotation)) for key in getattr(kind, "model_fields", ())}


def _new_defaults(section: BaseModel, base: type[BaseModel], given: Mapping[str, Any]) -> list[str]:
    """Our keys that the file leaves out and to which the user's class gives another value than ours."""
    return [
        key
        for key, field in base.model_fields.items()
        if key in type(section).model_fields
        and not given.keys() & {key, *spellings(base, key)}
        and not field.is_required()
        and getattr(section, key) not in (None, field.default)
    ]


def _without_effect(name: str, section: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The given keys that the section's class drops. Older classes have them as fields that nothing reads."""
    if not isinstance(section, Section) or section.model_config.get("extra") == "allow":
        return {}
    usual = IGNORED_MODEL_KEYS if name == "model" else IGNORED_INPUT_KEYS - {"buckets", "mixed_precision"}
    idle = section.keys_without_effect() or usual
    return {key: value for key, value in given.items() if key in idle}
