"""The base classes of release 2.2's config classes, which are dataclasses with a field for each key."""

import dataclasses
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Union, get_args, get_origin, get_type_hints

from csrun.config import runconfig
from csrun.errors import UserError
from csrun.optim import config as optim_config
from csrun.user_input.section import Section
from csrun.user_input.validation import validate
from modelzoo.common.config import ModelSection
from modelzoo.common.dataclass_sections import as_section, is_dataclass_type, required

__all__ = [
    "BaseConfig",
    "DataConfig",
    "ModelConfig",
    "OptimizerConfig",
    "RunConfig",
    "SparsityConfig",
    "config_field",
    "required",
]


def config_field(default: Any = required, constraint: Callable[[Any], Any] | None = None) -> Any:
    """Declare a field. Its value is refused if `constraint(value)` returns false or raises."""
    metadata = {"constraint": constraint}
    if isinstance(default, list | dict | set):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass
class BaseConfig:
    """The base of every config dataclass. A dict given for a nested dataclass is converted to that class."""

    _section: ClassVar[type[Section]] = Section  # holds the keys that csrun itself defines

    def __post_init__(self) -> None:
        for name, annotation in get_type_hints(type(self)).items():
            classes = [kind for kind in (annotation, *get_args(annotation)) if is_dataclass_type(kind)]
            is_container = get_origin(annotation) not in (None, Union, types.UnionType)
            value = getattr(self, name, None)
            if classes and not is_container and isinstance(value, Mapping):
                setattr(self, name, _from_dict(classes[0], value))

    def validate(self) -> None:
        """Raise a ValueError if a field is missing, has the wrong type or breaks its constraint."""
        if getattr(self, "_is_checked", False):
            return
        cls: Any = type(self)
        try:
            validate(as_section(cls, instantiate=False), _as_params(self), cls.__name__)
        except UserError as error:
            raise _InvalidConfig(str(error)) from None


class _InvalidConfig(UserError, ValueError):
    pass


def _dataclass_of(name: str, section: type[Section]) -> Any:
    """Make a dataclass with the keys of one of csrun's sections, for users to derive from."""
    fields = []
    for key, field in section.model_fields.items():
        default = None if field.is_required() else field.default
        fields.append((key, Any, dataclasses.field(default=default, metadata={"from_section": True})))
    namespace = {"_section": section, "__module__": __name__}
    return dataclasses.make_dataclass(name, fields, bases=(BaseConfig,), namespace=namespace)


ModelConfig = _dataclass_of("ModelConfig", ModelSection)
OptimizerConfig = _dataclass_of("OptimizerConfig", optim_config.OptimizerConfig)
RunConfig = _dataclass_of("RunConfig", runconfig.RunConfig)
DataConfig = dict[str, Any]
SparsityConfig = dict[str, Any]


def _from_dict(cls: Any, data: Mapping[str, Any]) -> Any:
    """Construct `cls`. Keys that are not its fields, such as other spellings, are kept for `validate`."""
    names = {field.name for field in dataclasses.fields(cls)}
    instance = cls(**{key: value for key, value in data.items() if key in names})
    instance.__dict__["_extra_keys"] = {key: value for key, value in data.items() if key not in names}
    return instance


def _as_params(value: Any) -> Any:
    """Convert dataclasses back to dicts, without the fields that were never set."""
    if isinstance(value, list):
        return [_as_params(each) for each in value]
    if not is_dataclass_type(type(value)):
        return value
    params = {}
    for field in dataclasses.fields(value):
        if field.init:
            item = getattr(value, field.name)
            is_unset = item is required or (field.metadata.get("from_section") and item == field.default)
            if not is_unset:
                params[field.name] = _as_params(item)
    return params | getattr(value, "_extra_keys", {})
