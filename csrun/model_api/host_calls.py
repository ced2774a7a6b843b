"""Python that a model runs on its tensors' values, such as a metric's update or a summary.

A compiled model's `forward` runs only once, on tensors without values. A call made through `call_on_host`
is noted then, and repeated after every batch with that whole batch's values.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch

from csrun.system.torch_private import tree_flatten, tree_map_only, tree_unflatten


@dataclass(frozen=True)
class HostCall:
    function: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class HostCalls:
    """Noted calls, to be made again with other tensors."""

    def __init__(self, calls: list[HostCall]) -> None:
        self._functions = [call.function for call in calls]
        leaves, self._spec = tree_flatten([(call.args, call.kwargs) for call in calls])
        self._leaves = [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def __eq__(self, other: object) -> bool:
        """Whether both are sure to do the same."""
        return isinstance(other, HostCalls) and (
            self._spec == other._spec
            and _is_same([self._functions, self._leaves], [other._functions, other._leaves])
        )

    def make(self, tensors: list[torch.Tensor]) -> None:
        if self._functions:
            remaining = iter(tensors)
            leaves = [next(remaining) if leaf is torch.Tensor else leaf for leaf in self._leaves]
            for function, (args, kwargs) in zip(
                self._functions, tree_unflatten(leaves, self._spec), strict=True
            ):
                function(*args, **kwargs)


def _is_same(first: Any, second: Any, depth: int = 8) -> bool:
    """A function that is defined in `forward` is a new object in each trace, so its parts are compared."""
    if first is second:
        return True
    if type(first) is not type(second) or not depth:
        return False
    if isinstance(first, int | float | str | MethodType | BuiltinMethodType):
        return first == second
    parts, others = _parts(first), _parts(second)
    if parts is None or others is None or len(parts) != len(others):
        return False
    return all(_is_same(part, other, depth - 1) for part, other in zip(parts, others, strict=True))


def _parts(value: Any) -> Sequence[Any] | None:
    if isinstance(value, FunctionType):
        with suppress(ValueError):  # a cell may be empty
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *captured]
    if isinstance(value, partial):
        return [value.func, value.args, list(value.keywords.items())]
    return value if isinstance(value, list | tuple) else None


_listener: ContextVar[Callable[[HostCall], None] | None] = ContextVar("listener", default=None)


def call_on_host(function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
    if listener := _listener.get():
        listener(HostCall(function, args, kwargs))
    else:
        function(*args, **kwargs)


@contextmanager
def divert_host_calls(listener: Callable[[HostCall], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
