"""What a forward pass changes in the model's Python objects, which a compiled program would not repeat."""

import copy
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import nn


class Change(NamedTuple):
    name: str
    old: Any
    new: Any


class Snapshot:
    """The attributes of a model's modules and the items of the containers among them."""

    def __init__(self, model: nn.Module) -> None:
        self._random = random.getstate(), np.random.get_state()
        self._saved: list[tuple[str, Any, Any]] = []
        for path, module in model.named_modules():
            prefix = f"{path}." if path else ""
            self._saved.append((prefix, vars(module), dict(vars(module))))
            for name, value in vars(module).items():
                if isinstance(value, list | dict):
                    inner = "" if name in ("_buffers", "_parameters") else f"{name}."
                    self._saved.append((prefix + inner, value, copy.copy(value)))

    def changes(self) -> Iterator[Change]:
        for prefix, live, saved in self._saved:
            now, before = (dict(enumerate(c)) if isinstance(c, list) else c for c in (live, saved))
            for key, new in now.items():
                old = before.get(key)
                if new is not old and not (type(new) in (int, float, str) and new == old):
                    yield Change(f"{prefix}{key}", old, new)

    def drew_python_random_numbers(self) -> bool:
        python, numpy = self._random
        return random.getstate() != python or not all(map(np.array_equal, np.random.get_state(), numpy))

    def restore(self) -> None:
        random.setstate(self._random[0])
        np.random.set_state(self._random[1])
        for _, live, saved in self._saved:
            live.clear()
            (live.extend if isinstance(live, list) else live.update)(saved)
