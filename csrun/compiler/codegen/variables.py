"""The names that a stage's program has for its tensors, and where their memory comes from."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from csrun.compiler.ir.buffers import Buffer, Symbolic, View

MAX_FIXED_BYTES = 2**22  # of small tensors that a program allocates once


class Variables:
    """Small models spend as long on Python as on arithmetic, so what can be done at loading is done then."""

    def __init__(self, state: Iterable[Buffer], given: Iterable[Buffer]) -> None:
        self.given = dict.fromkeys(given)  # the engine finds their memory
        self.fixed = {*state, *self.given}  # one tensor for every batch
        self.loaded: dict[str, str] = {}  # what `load` evaluates, by name
        self._names: dict[Buffer, str] = {}
        self._room = MAX_FIXED_BYTES

    def value(self, value: Any) -> str:
        if isinstance(value, View):
            name = self.name(value.buffer)
            if value == value.buffer.whole:
                return name
            offset = self.value(value.offset) + (f" + j * {value.step}" if value.step else "")
            text = f"view({name}, {self.value(value.shape)}, {self.value(value.strides)}, {offset})"
            if value.buffer in self.fixed and value.is_static and not value.step:
                self.loaded[name := f"v{len(self.loaded)}"] = text
                return name
            return text
        if isinstance(value, Symbolic):
            return f"({value.template.format(*(f'{self.name(scalar)}.item()' for scalar in value.scalars))})"
        if isinstance(value, list | tuple):
            return f"({', '.join(map(self.value, value))}{',' * (len(value) == 1)})"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        return "'cpu'" if isinstance(value, torch.device) else repr(value)

    def allocate(self, buffer: Buffer, copies: int) -> list[str]:
        """`copies` is how many micro-batches may each hold one."""
        if buffer in self.given:
            return []
        name = self.name(buffer)
        tensor = f"empty_strided({buffer.shape}, {buffer.strides}, dtype={buffer.dtype})"
        if copies * buffer.nbytes > min(self._room, MAX_FIXED_BYTES // 16):
            return [f"{name} = {tensor}"]
        self._room -= copies * buffer.nbytes
        if copies > 1:
            self.loaded[f"{name}_copies"] = f"[{tensor} for _ in range({copies})]"
            return [f"{name} = {name}_copies[j]"]
        self.loaded[name] = tensor
        self.fixed.add(buffer)
        return []

    def name(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer, f"t{len(self._names)}")

    def listed(self, buffers: list[Buffer], separator: str = ", ") -> str:
        return separator.join(map(self.name, buffers))

    def pointer(self, buffer: Buffer) -> str:
        name = self.name(buffer)
        if buffer not in self.fixed:
            return f"{name}.data_ptr()"
        self.loaded[f"{name}_address"] = f"c_void_p({name}.data_ptr())"
        return f"{name}_address"
