"""Names the tensors of a stage's program, and decides where they are allocated."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from csrun.compiler.ir.buffers import Buffer, Symbolic, View

MAX_FIXED_BYTES = 2**22  # the budget for small tensors that are allocated once and reused by every batch


class Variables:
    """The variables of one program.

    Small models spend as long in Python as in kernels. So views, addresses and small tensors that are the
    same for every batch are created once, in the program's `load`.
    """

    def __init__(self, state: Iterable[Buffer], given: Iterable[Buffer]) -> None:
        self.given = dict.fromkeys(given)  # allocated by the runtime
        self.fixed = {*state, *self.given}  # the same tensor in every batch
        self.loaded: dict[str, str] = {}  # the expressions that `load` evaluates, by variable name
        self._names: dict[Buffer, str] = {}
        self._bytes_left = MAX_FIXED_BYTES

    def value(self, value: Any) -> str:
        """Return a Python expression for an op's argument."""
        if isinstance(value, View):
            name = self.name(value.buffer)
            if value == value.buffer.whole:
                return name
            offset = self.value(value.offset) + (f" + j * {value.step}" if value.step else "")
            text = f"view({name}, {self.value(value.shape)}, {self.value(value.strides)}, {offset})"
            if value.buffer in self.fixed and value.is_static and not value.step:
                name = f"v{len(self.loaded)}"
                self.loaded[name] = text
                return name
            return text
        if isinstance(value, Symbolic):
            return f"({value.template.format(*(f'{self.name(scalar)}.item()' for scalar in value.scalars))})"
        if isinstance(value, list | tuple):
            items = ", ".join(map(self.value, value))
            return f"({items},)" if len(value) == 1 else f"({items})"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        return "'cpu'" if isinstance(value, torch.device) else repr(value)

    def allocate(self, buffer: Buffer, copies: int) -> list[str]:
        """Return the lines that allocate a buffer, which `copies` micro-batches may hold at once."""
        if buffer in self.given:
            return []
        name = self.name(buffer)
        tensor = f"empty_strided({buffer.shape}, {buffer.strides}, dtype={buffer.dtype})"
        if copies * buffer.nbytes > min(self._bytes_left, MAX_FIXED_BYTES // 16):
            return [f"{name} = {tensor}"]
        self._bytes_left -= copies * buffer.nbytes
        if copies > 1:
            self.loaded[f"{name}_copies"] = f"[{tensor} for _ in range({copies})]"
            return [f"{name} = {name}_copies[j]"]
        self.loaded[name] = tensor
        self.fixed.add(buffer)
        return []

    def name(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer, f"t{len(self._names)}")

    def listed(self, buffers: Iterable[Buffer], separator: str = ", ") -> str:
        return separator.join(map(self.name, buffers))

    def pointer(self, buffer: Buffer) -> str:
        name = self.name(buffer)
        if buffer not in self.fixed:
            return f"{name}.data_ptr()"
        self.loaded[f"{name}_address"] = f"c_void_p({name}.data_ptr())"
        return f"{name}_address"
