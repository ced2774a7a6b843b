"""Check settings against a typed schema and explain what is wrong in the user's terms."""

import copy
import reprlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar, get_args

import yaml
from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from csrun.errors import UserError
from csrun.user_input.ceilings import CEILINGS
from csrun.user_input.spelling import did_you_mean

MAX_FAULTS_SHOWN = 10

ModelT = TypeVar("ModelT", bound=BaseModel)

_quote = reprlib.Repr()
_quote.maxstring = 120


class Section(BaseModel):
    """A group of settings. A subclass's own "before" validators run first, so they may rename keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), defer_build=True)

    no_effect: ClassVar[frozenset[str]] = frozenset()  # keys to accept and drop, besides those of the bases

    @classmethod
    def keys_without_effect(cls) -> frozenset[str]:
        declared = frozenset().union(*(vars(base).get("no_effect", ()) for base in cls.__mro__))
        return declared and declared - dict(keys_of(cls)).keys()

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if data is None:  # a heading with nothing under it
            return {}
        if not isinstance(data, Mapping):
            return data
        known = dict(keys_of(cls))
        if idle := cls.keys_without_effect():
            data = {key: value for key, value in data.items() if key not in idle}
        faults: dict[str, str] = {}
        for key, value in data.items():
            if key not in known and cls.model_config.get("extra") == "forbid":
                hint = did_you_mean(str(key), known) if len(faults) < MAX_FAULTS_SHOWN else ""
                faults[str(key)] = "is not a known key." + (
                    hint or f" The keys here are: {', '.join(known)}."
                )
            elif isinstance(value, bool) and _wants_number(known.get(key)):  # pydantic would make it 0 or 1
                faults[key] = f"is {str(value).lower()}, but it should be a number."
        if faults:
            raise PydanticCustomError("bad_keys", "bad keys: {faults}", {"faults": faults})
        return data

    @field_validator(*CEILINGS, check_fields=False)
    @classmethod
    def _check_ceiling(cls, value: Any, info: ValidationInfo) -> Any:
        ceiling = CEILINGS[info.field_name or ""]
        sizes = value if isinstance(value, list) else [value]
        if any(isinstance(size, int) and size > ceiling for size in sizes):
            raise ValueError(f"Input should be at most {ceiling:,}")
        return value


class CheckedSection(dict[str, Any]):
    """A section that has passed the model's config class, which may extend the class that reads it next."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "CheckedSection":
        return CheckedSection(copy.deepcopy(dict(self), memo))

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())  # which any reader of a pickle allows


for _dumper in (yaml.SafeDumper, yaml.Dumper):
    yaml.add_representer(CheckedSection, yaml.SafeDumper.represent_dict, _dumper)


def validate(cls: type[ModelT], data: Any, source: str) -> ModelT:
    """Build `cls` from `data`, or raise one UserError. `source` names where the data came from."""
    try:
        return cls.model_validate(data)
    except ValidationError as error:
        errors = error.errors()
    if isinstance(data, CheckedSection) and errors[0]["type"] == "bad_keys" and not errors[0]["loc"]:
        added = errors[0]["ctx"]["faults"].keys() - dict(keys_of(cls)).keys()
        return validate(cls, {key: value for key, value in data.items() if key not in added}, source)
    faults = _describe(errors, data)
    if len(faults) == 1:
        raise UserError(f"{source}: {faults[0]}")
    if len(faults) > MAX_FAULTS_SHOWN:
        faults[MAX_FAULTS_SHOWN:] = [f"... and {len(faults) - MAX_FAULTS_SHOWN} more."]
    raise UserError("\n  ".join([f"{source}:", *faults]))


def keys_of(cls: type[BaseModel]) -> Iterator[tuple[str, Any]]:
    """Yield each key that the model accepts, with its type."""
    by_name = cls.model_config.get("populate_by_name") or cls.model_config.get("validate_by_name")
    for name, field in cls.model_fields.items():
        alias = field.validation_alias
        if alias is None or by_name:
            yield name, field.annotation
        for choice in alias.choices if isinstance(alias, AliasChoices) else [alias]:
            if isinstance(choice, str):
                yield choice, field.annotation


def _wants_number(annotation: Any) -> bool:
    def leaves(kind: Any) -> list[Any]:
        return [leaf for part in get_args(kind) for leaf in leaves(part)] or [kind]

    kinds = leaves(annotation)
    takes_bool = any(kind in (bool, Any) or isinstance(kind, bool) for kind in kinds)
    return (int in kinds or float in kinds) and not takes_bool


def _describe(errors: list[ErrorDetails], data: Any) -> list[str]:
    faults: list[str] = []
    rules: dict[str, list[str]] = {}  # a union fails once for each of its members
    for error in errors:
        key = _dotted_key(error, data)
        rule = error["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ").rstrip(".")
        if error["type"] == "bad_keys":
            faults += [f"{key}.{name} {text}".lstrip(".") for name, text in error["ctx"]["faults"].items()]
        elif error["type"] == "missing":
            faults.append(f"{key} is missing.")
        elif error["type"] in ("value_error", "assertion_error") and isinstance(error["input"], Mapping):
            faults.append(f"{key}: {rule}." if key else f"{rule}.")
        else:
            if error["type"] in ("model_type", "dict_type"):
                rule = "Input should be a group of 'key: value' lines"
            elif error["type"] == "path_type":
                rule = "Input should be a path"
            if error["type"] in ("path_type", "string_type") and isinstance(error["input"], int | float):
                rule += " (put it in quotes)"
            value = "empty" if error["input"] is None else _quote.repr(error["input"])
            rules.setdefault(f"{key or 'the content'} is {value}", []).append(rule)
    for subject, broken in rules.items():
        wanted = [
            rule.removeprefix("Input should be ").split(", unable to ")[0] for rule in dict.fromkeys(broken)
        ]
        link = ", but it should be " if broken[0].startswith("Input should be ") else ": "
        faults.append(f"{subject}{link}{', or '.join(wanted)}.")
    return list(dict.fromkeys(faults))


def _dotted_key(error: ErrorDetails, data: Any) -> str:
    """Spell the place of an error, leaving out the names that pydantic gives to a union's members."""
    key = ""
    for part in error["loc"]:
        if isinstance(part, int):
            key += f"[{part}]"
            data = data[part] if isinstance(data, list | tuple) and part < len(data) else None
        elif isinstance(data, Mapping) and part in data:
            key += f".{part}"
            data = data[part]
        elif error["type"] == "missing" and part == error["loc"][-1]:
            key += f".{part}"
        elif part.isidentifier() and part.islower() and part not in ("int", "float", "str", "bool"):
            key += f".{part}"  # renamed by a validator
    return key.lstrip(".")
