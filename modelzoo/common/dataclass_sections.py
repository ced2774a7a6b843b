"""Converts a config class that is written as a dataclass into a pydantic `Section`.

Both kinds of config class are then validated by the same code, and give the same error messages. The base
classes that users derive such dataclasses from are in `modelzoo.compat.dataclass_config`.
"""

import dataclasses
import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, ConfigDict, Field, PrivateAttr, create_model, model_validator

from csrun.user_input.section import Section


class _Required:
    def __repr__(self) -> str:
        return "required"


required: Any = _Required()  # the default of a field that the params must set


def is_dataclass_type(kind: Any) -> bool:
    return isinstance(kind, type) and dataclasses.is_dataclass(kind)


@functools.cache
def as_section(cls: Any, instantiate: bool = True) -> Any:
    """Return a Section with the fields of the dataclass `cls`. Anything else is returned unchanged.

    With `instantiate`, validation ends by constructing `cls`, which runs the user's `__post_init__`, and by
    calling its `validate`.
    """
    if not is_dataclass_type(cls):
        return cls
    hints = get_type_hints(cls, include_extras=True)
    fields: dict[str, Any] = {
        field.name: _pydantic_field(field, _with_sections(hints[field.name], instantiate))
        for field in dataclasses.fields(cls)
        if field.init and not field.metadata.get("from_section")
    }

    class Base(getattr(cls, "_section", Section)):  # type: ignore[misc]
        model_config = ConfigDict(arbitrary_types_allowed=True)
        _instance: Any = PrivateAttr(None)

        @model_validator(mode="after")
        def _run_user_code(self) -> Any:
            if instantiate:
                self._instance = _instantiate(cls, self)
            return self

    return create_model(cls.__name__, __base__=Base, **fields)


def _with_sections(annotation: Any, instantiate: bool) -> Any:
    """Replace each dataclass in a type annotation with its Section."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, types.UnionType):
        return functools.reduce(operator.or_, (_with_sections(each, instantiate) for each in arguments))
    if origin in (list, dict) and arguments:
        return origin[tuple(_with_sections(each, instantiate) for each in arguments)]
    return as_section(annotation, instantiate) if is_dataclass_type(annotation) else annotation


def _pydantic_field(field: dataclasses.Field[Any], annotation: Any) -> tuple[Any, Any]:
    """Return the field's type and default, in the form that `create_model` takes."""
    if field.default is None:
        annotation = annotation | None
    if constraint := field.metadata.get("constraint"):
        annotation = Annotated[annotation, AfterValidator(functools.partial(_check_constraint, constraint))]
    if field.default_factory is not dataclasses.MISSING:
        return annotation, Field(default_factory=field.default_factory)
    if field.default is required or field.default is dataclasses.MISSING:
        return annotation, ...
    return annotation, field.default


def _check_constraint(constraint: Callable[[Any], Any], value: Any) -> Any:
    if value is None:
        return value
    try:
        result = constraint(value)
    except (AssertionError, TypeError) as error:
        raise ValueError(str(error) or f"it breaks the constraint {_describe(constraint)}") from None
    # None is a pass from a function that reports by raising, but a failure from a lambda with re.match.
    if result or (result is None and getattr(constraint, "__name__", "") != "<lambda>"):
        return value
    raise ValueError(f"it breaks the constraint {_describe(constraint)}")


def _describe(constraint: Callable[[Any], Any]) -> str:
    name = getattr(constraint, "__name__", repr(constraint))
    if name != "<lambda>":
        doc = inspect.getdoc(constraint)
        return f"{name} ({doc.splitlines()[0].rstrip('.')})" if doc else name
    try:
        return f"in `{' '.join(inspect.getsource(constraint).split())}`"
    except OSError:
        return "of its field"


def _instantiate(cls: Any, section: Section) -> Any:
    names = [field.name for field in dataclasses.fields(cls) if field.init]
    values = {name: _as_dataclasses(getattr(section, name)) for name in names}
    try:
        instance = cls(**values)
        instance.__dict__["_is_checked"] = True
        if hasattr(cls, "_section"):  # only a subclass of BaseConfig is sure to have `validate`
            instance.validate()
    except (AssertionError, TypeError) as error:
        raise ValueError(str(error) or f"an assertion of {cls.__name__} fails") from None
    _copy_changes(instance, section)
    return instance


def _as_dataclasses(value: Any) -> Any:
    """Replace each validated Section in `value` with the dataclass instance that was made from it."""
    if isinstance(value, list):
        return [_as_dataclasses(each) for each in value]
    return getattr(value, "_instance", value)


def _copy_changes(instance: Any, section: Section) -> None:
    """Copy into `section` the values that the user's `__post_init__` set, such as derived defaults."""
    for name in type(section).model_fields:
        checked, value = getattr(section, name), getattr(instance, name, None)
        if is_dataclass_type(type(value)) and isinstance(checked, Section):
            _copy_changes(value, checked)
        elif hasattr(instance, name) and value != _as_dataclasses(checked):
            section.__dict__[name] = value
            section.model_fields_set.add(name)
