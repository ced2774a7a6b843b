"""Keys and values that users may write in any of several ways."""

from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from csrun.user_input.validation import Section


def any_case(*names: str) -> BeforeValidator:
    """Respell a value as the one of `names` that it matches, or else in lower case."""
    known = {name.lower(): name for name in names}
    return BeforeValidator(
        lambda word: known.get(word.lower(), word.lower()) if isinstance(word, str) else word
    )


def spelled(*keys: str, description: str | None = None) -> Any:
    """An optional field that users write as any one of `keys`."""
    return Field(None, validation_alias=AliasChoices(*keys), description=description)


def spellings(cls: type[BaseModel], field: str) -> list[str]:
    alias = cls.model_fields[field].validation_alias
    return [str(key) for key in alias.choices] if isinstance(alias, AliasChoices) else [field]


class SectionWithSynonyms(Section):
    @model_validator(mode="before")
    @classmethod
    def _refuse_synonyms_together(cls, data: Any) -> Any:
        for field in cls.model_fields if isinstance(data, Mapping) else ():
            given = [key for key in spellings(cls, field) if key in data]
            if len(given) > 1:
                raise ValueError(f"{' and '.join(given)} are the same setting. Keep one")
        return data
