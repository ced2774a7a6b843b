"""Python that a model runs on its tensors' values, such as a metric's update or a summary.

A compiled model's `forward` runs only once, on tensors without values. A call made through `call_on_host`
is noted then, and repeated after every batch with that whole batch's values.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten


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

    def make(self, tensors: list[torch.Tensor]) -> None:
        if self._functions:
            remaining = iter(tensors)
            leaves = [next(remaining) if leaf is torch.Tensor else leaf for leaf in self._leaves]
            for function, (args, kwargs) in zip(
                self._functions, tree_unflatten(leaves, self._spec), strict=True
            ):
                function(*args, **kwargs)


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
