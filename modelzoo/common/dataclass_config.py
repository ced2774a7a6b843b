"""Config classes as release 2.2 has them: dataclasses, with a field for each section or key.

`as_section` turns one into a `Section`, so that both kinds are checked, and their faults worded, alike.
"""

import dataclasses
import functools
import inspect
import operator
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Union, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, ConfigDict, Field, PrivateAttr, create_model, model_validator

from csrun.config import schema as trainer
from csrun.errors import UserError
from csrun.optim import config
from csrun.user_input.validation import Section, validate
from modelzoo.common.config import ModelSection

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


class _Required:
    def __repr__(self) -> str:
        return "required"


required: Any = _Required()


def config_field(default: Any = required, constraint: Callable[[Any], Any] | None = None) -> Any:
    """A field whose value must make `constraint(value)` true, or at least not make it raise."""
    metadata = {"constraint": constraint}
    if isinstance(default, list | dict | set):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass
class BaseConfig:
    _section: ClassVar[type[Section]] = Section  # what csrun itself checks in such a group of keys

    def __post_init__(self) -> None:
        for name, annotation in get_type_hints(type(self)).items():
            kinds = [kind for kind in (annotation, *get_args(annotation)) if _is_config(kind)]
            value = getattr(self, name, None)
            if (
                kinds
                and isinstance(value, Mapping)
                and get_origin(annotation) in (None, Union, types.UnionType)
            ):
                setattr(self, name, _from_dict(kinds[0], value))

    def validate(self) -> None:
        """Raise a ValueError if a field is missing, has the wrong type or breaks its constraint."""
        if getattr(self, "_is_checked", False):
            return
        cls: Any = type(self)
        try:
            validate(as_section(cls, builds=False), _given(self), cls.__name__)
        except UserError as error:
            raise _Invalid(str(error)) from None


class _Invalid(UserError, ValueError):
    pass


def _mirror(name: str, section: type[Section]) -> Any:
    """A dataclass with the keys of one of our sections, for users to derive from."""
    fields = [
        (key, Any, dataclasses.field(default=None if f.is_required() else f.default, metadata={"ours": True}))
        for key, f in section.model_fields.items()
    ]
    namespace = {"_section": section, "__module__": __name__}
    return dataclasses.make_dataclass(name, fields, bases=(BaseConfig,), namespace=namespace)


ModelConfig = _mirror("ModelConfig", ModelSection)
OptimizerConfig = _mirror("OptimizerConfig", config.OptimizerConfig)
RunConfig = _mirror("RunConfig", trainer.RunConfig)
DataConfig = dict[str, Any]
SparsityConfig = dict[str, Any]


@functools.cache
def as_section(cls: Any, builds: bool = True) -> Any:
    """The Section that checks what `cls` describes; anything but a dataclass is returned as it is.

    With `builds`, checking goes on to construct `cls` and call its `validate`, which users override.
    """
    if not _is_config(cls):
        return cls
    hints = get_type_hints(cls, include_extras=True)
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(cls):
        if field.init and not field.metadata.get("ours"):
            annotation = _with_sections(hints[field.name], builds)
            if field.default is None:
                annotation = annotation | None
            if constraint := field.metadata.get("constraint"):
                annotation = Annotated[annotation, AfterValidator(functools.partial(_obey, constraint))]
            if field.default_factory is not dataclasses.MISSING:
                fields[field.name] = annotation, Field(default_factory=field.default_factory)
            else:
                is_required = field.default is required or field.default is dataclasses.MISSING
                fields[field.name] = annotation, ... if is_required else field.default

    class Base(getattr(cls, "_section", Section)):  # type: ignore[misc]
        model_config = ConfigDict(arbitrary_types_allowed=True)
        _instance: Any = PrivateAttr(None)

        @model_validator(mode="after")
        def _run_users_code(self) -> Any:
            if builds:
                self._instance = _build(cls, self)
            return self

    return create_model(cls.__name__, __base__=Base, **fields)


def _build(cls: Any, section: Section) -> Any:
    names = [field.name for field in dataclasses.fields(cls) if field.init]
    values = {name: _instances(getattr(section, name)) for name in names}
    try:
        instance = cls(**values)
        instance.__dict__["_is_checked"] = True
        if isinstance(instance, BaseConfig):
            instance.validate()
    except (AssertionError, TypeError) as error:
        raise ValueError(str(error) or f"an assertion of {cls.__name__} fails") from None
    _take_changes(instance, section)
    return instance


def _instances(value: Any) -> Any:
    if isinstance(value, list):
        return [_instances(each) for each in value]
    return getattr(value, "_instance", value)


def _take_changes(instance: Any, section: Section) -> None:
    """`__post_init__` is where users fill in defaults that depend on other keys."""
    for name in type(section).model_fields:
        checked, value = getattr(section, name), getattr(instance, name, None)
        if _is_config(type(value)) and isinstance(checked, Section):
            _take_changes(value, checked)
        elif hasattr(instance, name) and value != _instances(checked):
            section.__dict__[name] = value
            section.model_fields_set.add(name)


def _obey(constraint: Callable[[Any], Any], value: Any) -> Any:
    if value is None:
        return value
    try:
        verdict = constraint(value)
    except (AssertionError, TypeError) as error:
        raise ValueError(str(error) or f"it breaks the constraint {_wording(constraint)}") from None
    # A function that only raises returns None, but so does a lambda whose re.match fails.
    if verdict or (verdict is None and getattr(constraint, "__name__", "") != "<lambda>"):
        return value
    raise ValueError(f"it breaks the constraint {_wording(constraint)}")


def _wording(constraint: Callable[[Any], Any]) -> str:
    name = getattr(constraint, "__name__", repr(constraint))
    if name != "<lambda>":
        return f"{name} ({doc.splitlines()[0].rstrip('.')})" if (doc := inspect.getdoc(constraint)) else name
    try:
        return f"in `{' '.join(inspect.getsource(constraint).split())}`"
    except OSError:
        return "of its field"


def _is_config(kind: Any) -> bool:
    return isinstance(kind, type) and dataclasses.is_dataclass(kind)


def _with_sections(annotation: Any, builds: bool) -> Any:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        return functools.reduce(operator.or_, (_with_sections(part, builds) for part in parts))
    if origin in (list, dict) and parts:
        return origin[tuple(_with_sections(part, builds) for part in parts)]
    return as_section(annotation, builds) if _is_config(annotation) else annotation


def _from_dict(cls: Any, data: Mapping[str, Any]) -> Any:
    """Keys that only our section knows, such as other spellings, are kept aside for `validate`."""
    names = {field.name for field in dataclasses.fields(cls)}
    instance = cls(**{key: value for key, value in data.items() if key in names})
    instance.__dict__["_others"] = {key: value for key, value in data.items() if key not in names}
    return instance


def _given(value: Any) -> Any:
    if isinstance(value, list):
        return [_given(each) for each in value]
    if not _is_config(type(value)):
        return value
    given = {
        field.name: _given(item)
        for field in dataclasses.fields(value)
        if field.init
        and (item := getattr(value, field.name)) is not required
        and not (field.metadata.get("ours") and item == field.default)
    }
    return given | getattr(value, "_others", {})
