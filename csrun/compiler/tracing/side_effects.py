"""Detects and undoes changes to a model's Python objects. A compiled program would not repeat them."""

import random
import sys
from collections import deque
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

# Limits on a snapshot, since a model may refer to something large, such as a tokenizer or a data set.
MAX_DEPTH, MAX_ITEMS = 4, 10_000


class Change(NamedTuple):
    name: str
    old: Any
    new: Any


class Snapshot:
    """A record of a model's attributes, and of the RNG states of Python and NumPy.

    It includes the contents of lists, dicts and plain objects. It keeps references, not copies, so it does
    not notice when a tensor is changed in place.

    Example:
        before = Snapshot(model)
        model.calls += 1
        list(before.changes())  # [Change("calls", old=0, new=1)]
        before.restore()
    """

    def __init__(self, model: nn.Module) -> None:
        self._random = random.getstate(), np.random.get_state()
        self._saved: dict[int, tuple[str, Any, dict[Any, Any]]] = {}  # name prefix, container, its items
        for path, module in model.named_modules():
            self._save(f"{path}." if path else "", vars(module), depth=0)

    def _save(self, prefix: str, container: Any, depth: int) -> None:
        if id(container) in self._saved or depth > MAX_DEPTH or len(container) > MAX_ITEMS:
            return
        items = _items(container)
        self._saved[id(container)] = prefix, container, items
        for key, value in items.items():
            inner = prefix if key in ("_buffers", "_parameters") else f"{prefix}{key}."
            if isinstance(value, list | tuple | deque | dict):
                self._save(inner, value, depth + 1)
            elif hasattr(value, "__dict__") and not isinstance(value, Tensor | nn.Module | type | ModuleType):
                self._save(inner, vars(value), depth + 1)

    def changes(self) -> Iterator[Change]:
        for prefix, container, before in self._saved.values():
            for key, new in _items(container).items():
                old = before.get(key)
                is_equal = type(new) in (int, float, str) and type(old) is type(new) and new == old
                if new is not old and not is_equal:
                    yield Change(f"{prefix}{key}", old, new)

    def drew_python_random_numbers(self) -> bool:
        python, numpy = self._random
        return random.getstate() != python or not all(map(np.array_equal, np.random.get_state(), numpy))

    def restore(self) -> None:
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        for _, container, before in self._saved.values():
            if list(map(id, _items(container).values())) != list(map(id, before.values())):
                container.clear()
                if isinstance(container, dict):
                    container.update(before)
                else:
                    container.extend(before.values())


def clear_memoised_functions(model: nn.Module) -> None:
    """Clear every `lru_cache` in the model's classes and their files, since it may hold fake tensors."""
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    files = {sys.modules[cls.__module__] for cls in classes if cls.__module__ in sys.modules}
    scopes: list[Any] = [*classes, *files]
    for scope in (scope for scope in scopes if not scope.__name__.startswith("torch")):
        for value in list(vars(scope).values()):
            function: Any = value.__func__ if isinstance(value, staticmethod | classmethod) else value
            if hasattr(type(function), "cache_clear"):
                function.cache_clear()


def _items(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))
