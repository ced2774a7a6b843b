"""How a `Snapshot` reads and restores each kind of object that can change."""

import pickle
import random
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from csrun.system.torch_private import count_gradient_hooks, count_writes

# Limits on a snapshot, since a model may refer to something large, such as a tokenizer or a data set.
MAX_ITEMS, MAX_COPIED_BYTES = 10_000, 2**22

MISSING: Any = object()  # the value of an item that does not exist
PLAIN = (bool, bytes, complex, float, int, str, type(None))
_LENGTH = "(length)"

Items = dict[Any, Any]


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(new, (*PLAIN, Copy)) and old == new)


class Copy:
    """A copy of a value that is changed in place."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return self._bytes() == other._bytes()

    def _bytes(self) -> bytes:
        if isinstance(self.value, Tensor):
            return self.value.flatten().view(torch.uint8).numpy().tobytes()
        return pickle.dumps(self.value)


class GeneratorState(Copy):
    """The state of an RNG."""


class _Address(Copy):
    """A tensor's memory. Holding on to it keeps the address from being reused."""

    def _bytes(self) -> bytes:
        return self.value.data_ptr().to_bytes(8)


class Variable(NamedTuple):
    """The key of a variable. It is named by itself, and not after the function that leads to it."""

    name: str


class Holder:
    """Something whose items can change. Each subclass reads and writes the items of one kind of object."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def read(self) -> Items:
        raise NotImplementedError

    def write(self, before: Items, now: Items) -> None:
        raise NotImplementedError

    def has(self, key: Any, value: Any) -> bool:
        return is_same(value, self.read().get(key, MISSING))

    def identities(self, items: Items) -> Iterable[Hashable]:
        """Return keys that are equal for the same state, however it was reached."""
        return [id(self.target)]


class Container(Holder):
    """A dict, list, deque or set. Of a very long one, only the length is recorded."""

    def read(self) -> Items:
        if len(self.target) > MAX_ITEMS:
            return {_LENGTH: len(self.target)}
        if isinstance(self.target, set):
            return dict.fromkeys(self.target, True)
        return dict(dict.items(self.target) if isinstance(self.target, dict) else enumerate(self.target))

    def write(self, before: Items, now: Items) -> None:
        target = self.target
        if _LENGTH in before:
            while len(target) > before[_LENGTH] and not isinstance(target, set):
                target.popitem() if isinstance(target, dict) else target.pop()
            return
        target.clear()
        if isinstance(target, dict):
            for key, value in before.items():
                target[key] = value
        elif isinstance(target, set):
            target.update(before)
        else:
            target.extend(before.values())


class ModuleAttributes(Holder):
    def __init__(self, target: Items, names: Collection[str]) -> None:
        self.target, self._names = target, names

    def read(self) -> Items:
        return {name: self.target[name] for name in self._names if name in self.target}

    def write(self, before: Items, now: Items) -> None:
        for name in now.keys() - before.keys():
            del self.target[name]
        self.target.update(before)


class Variables(ModuleAttributes):
    """Some of the globals of a Python file."""

    def read(self) -> Items:
        return {Variable(name): value for name, value in super().read().items()}

    def write(self, before: Items, now: Items) -> None:
        super().write(*({key.name: value for key, value in items.items()} for items in (before, now)))

    def identities(self, items: Items) -> Iterable[Hashable]:
        return [(id(self.target), key) for key, value in items.items() if not _is_code(value)]


class Cell(Holder):
    """A variable of an enclosing function."""

    def __init__(self, name: str, target: Any) -> None:
        self.target, self._key = target, Variable(name)

    def read(self) -> Items:
        with suppress(ValueError):  # the variable has no value yet
            return {self._key: self.target.cell_contents}
        return {}

    def write(self, before: Items, now: Items) -> None:
        if before:
            self.target.cell_contents = before[self._key]
        else:
            del self.target.cell_contents

    def identities(self, items: Items) -> Iterable[Hashable]:
        return [id(self.target) for value in items.values() if not _is_code(value)]


def _is_code(value: Any) -> bool:
    return issubclass(type(value), ModuleType | FunctionType | type)


class ClassAttributes(Holder):
    def read(self) -> Items:
        items = vars(self.target).items()
        return {name: value for name, value in items if name == "__call__" or not name.startswith("__")}

    def write(self, before: Items, now: Items) -> None:
        for name in now.keys() - before.keys():
            delattr(self.target, name)
        for name, value in before.items():
            if now.get(name, MISSING) is not value:
                setattr(self.target, name, value)


class Slots(ClassAttributes):
    def read(self) -> Items:
        items = {}
        for cls in type(self.target).__mro__:
            for name, slot in vars(cls).items():
                if isinstance(slot, MemberDescriptorType) and not name.startswith("__"):
                    with suppress(AttributeError):
                        items[name] = slot.__get__(self.target)
        return items


class Generator(Holder):
    def read(self) -> Items:
        target = self.target
        if isinstance(target, np.random.Generator):
            return {"": GeneratorState(target.bit_generator.state)}
        return {"": GeneratorState(target.getstate() if hasattr(target, "getstate") else target.get_state())}

    def write(self, before: Items, now: Items) -> None:
        target, state = self.target, before[""].value
        if isinstance(target, np.random.Generator):
            target.bit_generator.state = state
        elif isinstance(target, random.Random):
            target.setstate(state)
        else:
            target.set_state(state)


class Array(Holder):
    def read(self) -> Items:
        is_small = self.target.nbytes <= MAX_COPIED_BYTES and not self.target.dtype.hasobject
        return {"": Copy(self.target.copy())} if is_small else {}

    def write(self, before: Items, now: Items) -> None:
        self.target[...] = before[""].value


class TensorState(Holder):
    """Programs read weights and buffers in place, but hold their own copy of any other tensor's values."""

    def __init__(self, target: Tensor, is_model_state: bool) -> None:
        self.target, self._is_model_state = target, is_model_state

    def read(self) -> Items:
        tensor = self.target
        if tensor.layout is not torch.strided or tensor.device.type != "cpu" or nn.parameter.is_lazy(tensor):
            return {}
        items = {"data": _Address(tensor.data), "requires_grad": tensor.requires_grad}
        items["hooks"] = count_gradient_hooks(tensor)
        if not self._is_model_state and tensor.nbytes <= MAX_COPIED_BYTES:
            items[""] = Copy(tensor.detach().clone(memory_format=torch.contiguous_format))
        elif not self._is_model_state:
            items["_writes"] = count_writes(tensor)
        return items

    def write(self, before: Items, now: Items) -> None:
        if not before:
            return
        self.target.data = before["data"].value
        if now["requires_grad"] != before["requires_grad"]:
            self.target.requires_grad_(before["requires_grad"])
        if not is_same(before.get(""), now.get("")):
            self.target.data.copy_(before[""].value)
