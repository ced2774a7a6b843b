"""Section, the base class of the params' sections, and keys and values that have several spellings."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import yaml
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from csrun.user_input.keys import CEILINGS
from csrun.user_input.messages import unknown_key_hint
from csrun.user_input.validation import CheckedSection, check_keys

# The user's code may dump the params that it receives.
for _dumper in (yaml.SafeDumper, yaml.Dumper):
    yaml.add_representer(CheckedSection, yaml.SafeDumper.represent_dict, _dumper)


class Section(BaseModel):
    """The base class of a group of settings: a frozen pydantic model that refuses unknown keys.

        class ModelConfig(Section):
            no_effect = frozenset({"old_key"})
            hidden_size: PositiveInt = 128

        config = validate(ModelConfig, params["model"], "model")

    A subclass's own "before" validators run before the keys are checked, so they may rename keys.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), defer_build=True)

    no_effect: ClassVar[frozenset[str]] = frozenset()  # keys to accept and ignore, added to the base classes'

    @classmethod
    def keys_without_effect(cls) -> frozenset[str]:
        """Return the `no_effect` keys of this class and its bases, except those that are real fields here."""
        declared = frozenset().union(*(vars(base).get("no_effect", ()) for base in cls.__mro__))
        return declared - dict(_keys_of(cls)).keys()

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if data is None:  # a YAML heading with nothing under it
            return {}
        if not isinstance(data, Mapping):
            return data
        if ignored := cls.keys_without_effect():
            data = {key: value for key, value in data.items() if key not in ignored}
        forbids_extra = cls.model_config.get("extra") == "forbid"
        check_keys(data, dict(_keys_of(cls)), unknown_key_hint if forbids_extra else None)
        return data

    @field_validator(*CEILINGS, check_fields=False)
    @classmethod
    def _check_ceiling(cls, value: Any, info: ValidationInfo) -> Any:
        ceiling = CEILINGS[info.field_name or ""]
        sizes = value if isinstance(value, list) else [value]
        if any(isinstance(size, int) and size > ceiling for size in sizes):
            raise ValueError(f"Input should be at most {ceiling:,}")
        return value


class SectionWithSynonyms(Section):
    """A Section that refuses two spellings of the same key."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_synonyms_together(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        for field in cls.model_fields:
            given = [key for key in spellings(cls, field) if key in data]
            if len(given) > 1:
                raise ValueError(f"{' and '.join(given)} are the same setting. Keep one")
        return data


def any_case(*names: str) -> BeforeValidator:
    """Return a validator that matches a value to one of `names` in any case. Other text is lower-cased."""
    known = {name.lower(): name for name in names}
    return BeforeValidator(
        lambda word: known.get(word.lower(), word.lower()) if isinstance(word, str) else word
    )


def spelled(*keys: str, description: str | None = None) -> Any:
    """Declare an optional field that may be written as any one of `keys`."""
    return Field(None, validation_alias=AliasChoices(*keys), description=description)


def spellings(cls: type[BaseModel], field: str) -> list[str]:
    """Return the keys under which a field may be written."""
    alias = cls.model_fields[field].validation_alias
    return [str(key) for key in alias.choices] if isinstance(alias, AliasChoices) else [field]


def _keys_of(cls: type[BaseModel]) -> Iterator[tuple[str, Any]]:
    """Yield each key that the class accepts, with its type."""
    by_name = cls.model_config.get("populate_by_name") or cls.model_config.get("validate_by_name")
    for name, field in cls.model_fields.items():
        alias = field.validation_alias
        if alias is None or by_name:
            yield name, field.annotation
        for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
            if isinstance(choice, str):
                yield choice, field.annotation
