"""The arguments of a generated C++ function: a pointer for each view, and a table of numbers.

Sizes, strides and scalars are read from the table, so one function serves every sequence length.
"""

import ctypes

import torch

from csrun.compiler.ir.buffers import View

C_TYPES = {
    torch.float32: "float",
    torch.bfloat16: "uint16_t",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.bool: "uint8_t",
}
FLOATS = (torch.float32, torch.bfloat16)  # arithmetic on both is done in float32


class Arguments:
    """Collects a function's arguments. Each method adds one, and returns the C++ expression that reads it."""

    def __init__(self) -> None:
        self.views: dict[View, str] = {}
        self.numbers: list[int] = []
        self.declarations: list[str] = []

    def address(self, view: View | None) -> str:
        if view and view not in self.views:
            index, c_type = len(self.views), C_TYPES[view.dtype]
            self.views[view] = f"p{index}"
            self.declarations.append(f"{c_type}* const p{index} = ({c_type}*)pointers[{index}];")
        return self.views[view] if view else "nullptr"

    def size(self, number: int) -> str:
        return self._entry("long", "{}", number)

    def sizes(self, *numbers: int) -> str:
        return ", ".join(map(self.size, numbers))

    def scalar(self, number: float) -> str:
        if not isinstance(number, float):
            return f"{int(number)}L" if number in (0, 1) else self.size(number)
        if number == 1:  # a factor that the C++ compiler can then leave out
            return "1.f"
        bits = ctypes.c_int32.from_buffer(ctypes.c_float(number)).value
        return self._entry("float", "float_from_bits({})", bits)

    def _entry(self, c_type: str, template: str, number: int) -> str:
        index = len(self.numbers)
        self.numbers.append(number)
        self.declarations.append(f"const {c_type} n{index} = {template.format(f'numbers[{index}]')};")
        return f"n{index}"
