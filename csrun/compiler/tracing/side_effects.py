"""What a forward pass changes in the model's Python objects, which a compiled program would not repeat."""

import random
import sys
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

MAX_DEPTH, MAX_ITEMS = 4, 10_000  # a model may also point to a tokenizer or a whole data set


class Change(NamedTuple):
    name: str
    old: Any
    new: Any


class Snapshot:
    """The attributes of a model's modules, and what the containers and plain objects among them hold."""

    def __init__(self, model: nn.Module) -> None:
        self._random = random.getstate(), np.random.get_state()
        self._saved: dict[int, tuple[str, Any, dict[Any, Any]]] = {}
        for path, module in model.named_modules():
            self._save(f"{path}." if path else "", vars(module), depth=0)

    def _save(self, prefix: str, container: Any, depth: int) -> None:
        if id(container) in self._saved or depth > MAX_DEPTH or len(container) > MAX_ITEMS:
            return
        self._saved[id(container)] = prefix, container, (items := _items(container))
        for key, value in items.items():
            inner = prefix if key in ("_buffers", "_parameters") else f"{prefix}{key}."
            if isinstance(value, list | tuple | deque | dict):
                self._save(inner, value, depth + 1)
            elif hasattr(value, "__dict__") and not isinstance(value, Tensor | nn.Module | type | ModuleType):
                self._save(inner, vars(value), depth + 1)

    def changes(self) -> Iterator[Change]:
        for prefix, live, before in self._saved.values():
            for key, new in _items(live).items():
                old = before.get(key)
                if new is not old and not (
                    type(new) in (int, float, str) and type(old) is type(new) and new == old
                ):
                    yield Change(f"{prefix}{key}", old, new)

    def drew_python_random_numbers(self) -> bool:
        python, numpy = self._random
        return random.getstate() != python or not all(map(np.array_equal, np.random.get_state(), numpy))

    def restore(self) -> None:
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        for _, live, before in self._saved.values():
            if list(map(id, _items(live).values())) != list(map(id, before.values())):
                live.clear()
                live.update(before) if isinstance(live, dict) else live.extend(before.values())


def clear_memoised_functions(model: nn.Module) -> None:
    """An `lru_cache` beside the model would keep the trace's tensors, which have no values."""
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    files = {sys.modules[kind.__module__] for kind in kinds if kind.__module__ in sys.modules}
    scopes: list[Any] = [*kinds, *files]
    for scope in (scope for scope in scopes if not scope.__name__.startswith("torch")):
        for value in list(vars(scope).values()):
            function: Any = value.__func__ if isinstance(value, staticmethod | classmethod) else value
            if hasattr(type(function), "cache_clear"):
                function.cache_clear()


def _items(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))
