"""Validate settings with pydantic, and turn its errors into messages about the user's own keys."""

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
from csrun.user_input.spelling import unknown_key_hint

_MAX_PROBLEMS_SHOWN = 10

ModelT = TypeVar("ModelT", bound=BaseModel)

_quote = reprlib.Repr()
_quote.maxstring = 120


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
        known = dict(_keys_of(cls))
        if ignored := cls.keys_without_effect():
            data = {key: value for key, value in data.items() if key not in ignored}
        problems: dict[str, str] = {}
        for key, value in data.items():
            if key not in known and cls.model_config.get("extra") == "forbid":
                # Finding the nearest key is slow, so skip it for problems that will not be shown.
                hint = unknown_key_hint(str(key), known) if len(problems) < _MAX_PROBLEMS_SHOWN else ""
                problems[str(key)] = f"is not a known key.{hint}"
            elif isinstance(value, bool) and _wants_number(known.get(key)):  # pydantic would make it 0 or 1
                problems[key] = f"is {str(value).lower()}, but it should be a number."
        if problems:
            raise PydanticCustomError("bad_keys", "bad keys: {problems}", {"problems": problems})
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
    """A dict of settings that the model's own config class has already validated.

    That class may add keys to a standard section. When the standard class reads the section later, `validate`
    skips the keys that it does not know.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> "CheckedSection":
        return CheckedSection(copy.deepcopy(dict(self), memo))

    def __reduce__(self) -> Any:
        # Pickle as a type that restricted unpicklers allow.
        return OrderedDict, (), None, None, iter(self.items())


for _dumper in (yaml.SafeDumper, yaml.Dumper):
    yaml.add_representer(CheckedSection, yaml.SafeDumper.represent_dict, _dumper)


def validate(cls: type[ModelT], data: Any, source: str) -> ModelT:
    """Build `cls` from `data`, or raise one UserError. `source` names where the data came from."""
    try:
        return cls.model_validate(data)
    except ValidationError as error:
        errors = error.errors()
    if isinstance(data, CheckedSection) and errors[0]["type"] == "bad_keys" and not errors[0]["loc"]:
        unknown = errors[0]["ctx"]["problems"].keys() - dict(_keys_of(cls)).keys()
        return validate(cls, {key: value for key, value in data.items() if key not in unknown}, source)
    problems = _describe(errors, data)
    if len(problems) == 1:
        raise UserError(f"{source}: {problems[0]}")
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        problems[_MAX_PROBLEMS_SHOWN:] = [f"... and {len(problems) - _MAX_PROBLEMS_SHOWN} more."]
    raise UserError("\n  ".join([f"{source}:", *problems]))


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


def _wants_number(annotation: Any) -> bool:
    """Return whether the type accepts a number but not a bool."""

    def leaves(kind: Any) -> list[Any]:
        return [leaf for part in get_args(kind) for leaf in leaves(part)] or [kind]

    kinds = leaves(annotation)
    takes_bool = any(kind in (bool, Any) or isinstance(kind, bool) for kind in kinds)
    return (int in kinds or float in kinds) and not takes_bool


def _describe(errors: list[ErrorDetails], data: Any) -> list[str]:
    """Return one sentence for each problem."""
    problems: list[str] = []
    rules: dict[str, list[str]] = {}  # by key and value, since a union gives an error for each member
    for error in errors:
        key = _dotted_key(error, data)
        rule = error["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ").rstrip(".")
        if error["type"] == "bad_keys":
            problems += [
                f"{key}.{name} {text}".lstrip(".") for name, text in error["ctx"]["problems"].items()
            ]
        elif error["type"] == "missing":
            problems.append(f"{key} is missing.")
        elif error["type"] in ("value_error", "assertion_error") and isinstance(error["input"], Mapping):
            problems.append(f"{key}: {rule}." if key else f"{rule}.")
        else:
            if error["type"] in ("model_type", "dict_type"):
                rule = "Input should be a group of 'key: value' lines"
            elif error["type"] == "path_type":
                rule = "Input should be a path"
            if error["type"] in ("path_type", "string_type") and isinstance(error["input"], int | float):
                rule += " (put it in quotes)"
            value = "empty" if error["input"] is None else _quote.repr(error["input"])
            rules.setdefault(f"{key or 'the content'} is {value}", []).append(rule)
    for subject, broken_rules in rules.items():
        wanted = [
            rule.removeprefix("Input should be ").split(", unable to ")[0]
            for rule in dict.fromkeys(broken_rules)
        ]
        link = ", but it should be " if broken_rules[0].startswith("Input should be ") else ": "
        problems.append(f"{subject}{link}{', or '.join(wanted)}.")
    return list(dict.fromkeys(problems))


def _dotted_key(error: ErrorDetails, data: Any) -> str:
    """Return an error's location, such as `a.b[0].c`, without the names that pydantic gives union members."""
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
            key += f".{part}"  # a key that a validator has renamed
    return key.lstrip(".")
