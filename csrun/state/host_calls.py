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
from torch.utils._pytree import tree_map_only


@dataclass(frozen=True)
class HostCall:
    function: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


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
