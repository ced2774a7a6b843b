"""Applies a model's own config class, which declares the types and defaults of its params."""

import logging
import os
from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel

from csrun.errors import UserError
from csrun.user_input.keys import IGNORED_INPUT_KEYS, IGNORED_MODEL_KEYS
from csrun.user_input.section import Section, spellings
from csrun.user_input.validation import CheckedSection, validate

log = logging.getLogger(__name__)

FALLBACK_VARIABLE = "CONFIG_CLASS_VALIDATION_FALLBACK"
# The sections whose keys the model defines.
MODEL_SECTIONS = ("train_input", "eval_input", "model")


def apply_config_class(
    config_class: type[BaseModel],
    params: dict[str, Any],
    to_validate: dict[str, Any],
    source: str,
    core_schemas: Mapping[str, type[BaseModel]],
) -> list[str]:
    """Validate the params against the model's config class, and return the keys that have no effect.

    Both dicts are changed in place. `params`, which the user's code receives, gains the class's defaults.
    `to_validate`, which csrun's own schema checks next, loses the keys that only the class knows.
    `core_schemas` has csrun's own class for each section that a config class may extend.
    """
    given = {name: to_validate[name] for name in config_class.model_fields if name in to_validate}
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
        params |= {
            name: CheckedSection(body) for name, body in given.items() if _is_model_section(name, body)
        }
        return []

    ignored = []
    for name, body in typed.model_dump(mode="json", warnings=False).items():
        section = getattr(typed, name)
        if _is_model_section(name, body):
            kept = _ignored_entries(name, section, given.get(name, {}))
            params[name] = to_validate[name] = (
                CheckedSection(kept | body) if isinstance(section, BaseModel) else body
            )
            ignored += [f"{name}.{key}" for key in kept]
        elif (base := core_schemas.get(name)) and isinstance(section, BaseModel):
            own = body.keys() - base.model_fields.keys()
            changed = {key: body[key] for key in _overridden_defaults(section, base, given.get(name) or {})}
            params[name] = {**(params.get(name) or {}), **changed, **{key: body[key] for key in own}}
            settings = (to_validate.get(name) or {}) | changed
            to_validate[name] = {key: value for key, value in settings.items() if key not in own}
        elif name not in (*MODEL_SECTIONS, *core_schemas, "sparsity", "version"):  # the user's own section
            params[name] = body
            to_validate.pop(name, None)
    return ignored


def _is_model_section(name: str, body: Any) -> bool:
    return name in MODEL_SECTIONS and isinstance(body, Mapping)


def _keys_of_section(config_class: type[BaseModel], name: str) -> set[str]:
    annotation = config_class.model_fields[name].annotation if name in config_class.model_fields else None
    return {key for kind in (annotation, *get_args(annotation)) for key in getattr(kind, "model_fields", ())}


def _overridden_defaults(section: BaseModel, base: type[BaseModel], given: Mapping[str, Any]) -> list[str]:
    """The keys of `base` that the file leaves unset, and for which the user's class has another default."""
    return [
        key
        for key, field in base.model_fields.items()
        if key in type(section).model_fields
        and not given.keys() & {key, *spellings(base, key)}
        and not field.is_required()
        and getattr(section, key) not in (None, field.default)
    ]


def _ignored_entries(name: str, section: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that are accepted but have no effect, even if a copied class declares them."""
    if not isinstance(section, Section) or section.model_config.get("extra") == "allow":
        return {}
    usual = IGNORED_MODEL_KEYS if name == "model" else IGNORED_INPUT_KEYS - {"buckets", "mixed_precision"}
    ignored = section.keys_without_effect() or usual
    return {key: value for key, value in given.items() if key in ignored}
