"""Fuses a run of elementwise ops into one C++ loop, which keeps the intermediate values in registers."""

from collections.abc import Sequence
from string import Formatter
from typing import Any

import torch

from csrun.compiler.codegen.cpp.arguments import C_TYPES, FLOATS, Arguments
from csrun.compiler.codegen.cpp.loops import LoopNest
from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Op, Phase

# The C++ expression for each op. An operand is cast to the result's type unless it is marked `:raw`. A key is
# the op's name, followed by the value of any argument that is listed in `_MODES`.
_ANY_TYPE = {
    "_to_copy": "{self}",
    "clone": "{self}",
    "empty_like": "0",
    "fill": "{value}",
    "full": "{fill_value}",
    "full_like": "{fill_value}",
    "logical_and": "bool({self:raw}) & bool({other:raw})",
    "logical_not": "!{self:raw}",
    "logical_or": "bool({self:raw}) | bool({other:raw})",
    "masked_fill": "{mask:raw} ? {value} : {self}",
    "ones": "1",
    "ones_like": "1",
    "scalar_tensor": "{s}",
    "where": "{condition:raw} ? {self} : {other}",
    "zeros": "0",
}
_FLOAT = {
    "abs": "__builtin_fabsf({self})",
    "accumulate": "(j ? {total} : 0.f) + {part}",
    "add": "{self} + {alpha} * {other}",
    "div": "{self} / {other}",
    "dropout": "is_kept({row_keys:raw}, {column_keys:raw}, {keep}) ? {self} * {gain} : 0.f",
    "exp": "exponential({self})",
    "gelu none": "gelu({self})",
    "gelu tanh": "gelu_tanh({self})",
    "gelu_backward none": "{grad_output} * gelu_grad({self})",
    "gelu_backward tanh": "{grad_output} * gelu_tanh_grad({self})",
    "mul": "{self} * {other}",
    "neg": "-{self}",
    "pow 1": "{self}",
    "pow 2": "{self} * {self}",
    "pow 3": "{self} * {self} * {self}",
    "reciprocal": "1.f / {self}",
    "relu": "{self} < 0.f ? 0.f : {self}",
    "rsqrt": "1.f / __builtin_sqrtf({self})",
    "rsub": "{other} - {alpha} * {self}",
    "sigmoid": "sigmoid({self})",
    "sigmoid_backward": "{grad_output} * (1.f - {output}) * {output}",
    "silu": "{self} * sigmoid({self})",
    "silu_backward": "{grad_output} * silu_grad({self})",
    "sqrt": "__builtin_sqrtf({self})",
    "sub": "{self} - {alpha} * {other}",
    "tanh": "hyperbolic_tangent({self})",
    "tanh_backward": "{grad_output} * (1.f - {output} * {output})",
    "threshold_backward": "{self} <= {threshold} ? 0.f : {grad_output}",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
MAX_OPS_PER_LOOP = 32
_MODES = ("approximate", "rounding_mode", "exponent")


def is_pointwise(op: Op) -> bool:
    return _template(op) is not None


def _template(op: Op) -> str | None:
    if any(isinstance(value, complex) for value in op.args.values()) or len(op.results) != 1:
        return None
    if not op.result.dtype.is_floating_point and any(isinstance(v, float) for v in op.args.values()):
        return None  # the scalar would be a float32 in C++, which rounds large integers
    if op.name in _COMPARISONS and any(view.dtype == torch.bfloat16 for view in op.operands):
        return None  # torch first rounds the other operand to bfloat16
    if op.name in _COMPARISONS:
        return f"{{self:raw}} {_COMPARISONS[op.name]} {{other:raw}}"
    modes = [op.args[name] for name in _MODES if op.args.get(name) is not None]
    key = " ".join([op.name, *(str(mode).removesuffix(".0") for mode in modes)])
    return _ANY_TYPE.get(key) or (_FLOAT.get(key) if op.result.dtype in FLOATS else None)


def fused_runs(ops: list[Op]) -> list[list[Op]]:
    """Group consecutive ops into runs, each of which becomes one kernel.

    A pointwise op joins the previous run if it has the same shape and reads that run's results elementwise.
    """
    runs: list[list[Op]] = []
    for op in ops:
        run = runs[-1] if runs else []
        made = {member.result for member in run}
        if (
            0 < len(run) < MAX_OPS_PER_LOOP
            and is_pointwise(run[0])
            and is_pointwise(op)
            and (op.phase, op.region) == (run[0].phase, run[0].region)  # so stage cuts do not affect rounding
            and op.phase not in (Phase.SETUP, Phase.FINISH)  # each stage runs a different subset
            and not (run[-1].accumulates or run[-1].clears)
            and op.masks == run[0].masks
            and op.result.shape == run[0].result.shape
            and all(view == view.buffer.whole for view in op.operands if view.buffer in made)
        ):
            run.append(op)
        else:
            runs.append([op])
    return runs


def pointwise_loop(run: Sequence[Op], stored: list[Buffer], arguments: Arguments) -> str:
    """Return the loop for a fused run. Only the results in `stored` are written to memory."""
    registers = {op.result: f"v{index}" for index, op in enumerate(run)}
    loaded = list(dict.fromkeys(v for op in run for v in op.operands if v.buffer not in registers))
    nest = LoopNest([*(buffer.whole for buffer in stored), *loaded], run[0].masks.get("rows"), arguments)
    # Load every operand before any conditional, so that the compiler can vectorise the loop.
    names = {view: f"x{index}" for index, view in enumerate(loaded)}
    body = [f"const auto {name} = {nest.element(view)};" for view, name in names.items()]
    names |= {buffer.whole: name for buffer, name in registers.items()}
    values = {v: f"widen({name})" if v.dtype == torch.bfloat16 else name for v, name in names.items()}
    for op in run:
        total = {"total": nest.element(op.result.whole)} if op.accumulates else {}
        expression = _Operands(op, values, arguments).vformat(str(_template(op)), (), op.args | total)
        if op.result.dtype == torch.bfloat16:
            expression = f"to_bfloat16({expression})"
        body.append(f"const {C_TYPES[op.result.dtype]} {registers[op.result]} = {expression};")
    body += [f"{nest.element(buffer.whole)} = {registers[buffer]};" for buffer in stored]
    return nest.around(body, work_per_element=len(run))


class _Operands(Formatter):
    """Fills in an op's template with the C++ expressions for its operands."""

    def __init__(self, op: Op, values: dict[View, str], arguments: Arguments) -> None:
        self._type = (C_TYPES | {torch.bool: "bool", torch.bfloat16: "float"})[op.result.dtype]
        self._values, self._arguments = values, arguments

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, str):
            return value
        text = self._values[value] if isinstance(value, View) else self._arguments.scalar(value)
        return text if format_spec == "raw" else f"{self._type}({text})"
