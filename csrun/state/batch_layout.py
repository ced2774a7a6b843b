"""A batch taken apart into its tensors and its layout, which is all the rest that a program depends on."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from enum import Enum
from typing import Any, NamedTuple, NoReturn

import torch

from csrun.errors import UserError


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Container(NamedTuple):
    kind: type
    keys: tuple[Hashable, ...] | None  # None for a sequence
    items: tuple["Layout", ...]


class Literal(NamedTuple):
    kind: type  # keeps 1, 1.0 and True apart
    value: Hashable


class Omitted(NamedTuple):
    """Text, an array or the like. It may differ in every batch, so a compiled model cannot read it."""

    type_name: str


Layout = TensorSpec | Container | Literal | Omitted


def take_apart(batch: Any) -> tuple[Layout, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []

    def visit(value: Any) -> Layout:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            return TensorSpec(tuple(value.shape), value.dtype)
        if isinstance(value, list | tuple):
            return Container(type(value), None, tuple(map(visit, value)))
        if value is None or isinstance(value, int | float | Enum):
            return Literal(type(value), value)
        if isinstance(value, dict) or (hasattr(value, "__dict__") and not callable(value)):
            fields = value if isinstance(value, dict) else vars(value)
            return Container(type(value), tuple(fields), tuple(map(visit, fields.values())))
        return Omitted(type(value).__name__)

    return visit(batch), tensors


def put_together(layout: Layout, make_tensor: Callable[[TensorSpec], torch.Tensor]) -> Any:
    if isinstance(layout, TensorSpec):
        return make_tensor(layout)
    if isinstance(layout, Literal):
        return layout.value
    if isinstance(layout, Omitted):
        return _Unreadable(layout.type_name)
    kind: Any = layout.kind
    items = [put_together(item, make_tensor) for item in layout.items]
    if layout.keys is None:
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    rebuilt = kind.__new__(kind)
    (rebuilt if isinstance(rebuilt, dict) else vars(rebuilt)).update(zip(layout.keys, items, strict=True))
    return rebuilt


def tensor_specs(layout: Layout) -> Iterator[TensorSpec]:
    if isinstance(layout, TensorSpec):
        yield layout
    elif isinstance(layout, Container):
        for item in layout.items:
            yield from tensor_specs(item)


def count_samples(layout: Layout) -> int:
    """The first dimension that most of the batch's tensors have."""
    lengths = Counter(spec.shape[0] for spec in tensor_specs(layout) if spec.shape)
    return lengths.most_common(1)[0][0] if lengths else 1


def describe(layout: Layout) -> str:
    if isinstance(layout, TensorSpec):
        return f"{str(layout.dtype).removeprefix('torch.')}{list(layout.shape)}"
    if isinstance(layout, Literal):
        return repr(layout.value)
    if isinstance(layout, Omitted):
        return layout.type_name
    items = [describe(item) for item in layout.items]
    if layout.keys is None:
        return f"({', '.join(items)})"
    return "{" + ", ".join(f"{key}: {item}" for key, item in zip(layout.keys, items, strict=True)) + "}"


class _Unreadable:
    def __init__(self, type_name: str) -> None:
        self._type_name = type_name

    def _refuse(self, *_: object) -> NoReturn:
        raise UserError(
            f"The model reads a {self._type_name} from the batch, and only tensors and numbers reach a "
            "compiled model. Turn it into a tensor in the data loader."
        )

    __eq__ = __hash__ = __bool__ = __len__ = __getitem__ = __str__ = __add__ = __array__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()
