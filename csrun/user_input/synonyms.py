"""Support for keys and values that have several accepted spellings."""

from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from csrun.user_input.validation import Section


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
