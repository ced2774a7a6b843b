"""One loop for a run of elementwise ops, whose intermediate values stay in registers."""

import math
from collections.abc import Callable
from string import Formatter
from typing import Any

import torch

from csrun.compiler.buffers import Buffer, View
from csrun.compiler.graph import Op

C_TYPES = {
    torch.float32: "float",
    torch.bfloat16: "uint16_t",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.bool: "uint8_t",
}
FLOATS = (torch.float32, torch.bfloat16)  # both are computed with as floats

# Operands come converted to the result's type. A mode argument, where there is one, is part of the key.
_ANY_TYPE = {
    "_to_copy": "{self}",
    "clone": "{self}",
    "empty_like": "0",
    "fill": "{value}",
    "full": "{fill_value}",
    "full_like": "{fill_value}",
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
    "exp": "exponential({self})",
    "gelu none": "gelu({self})",
    "gelu tanh": "gelu_tanh({self})",
    "gelu_backward none": "{grad_output} * gelu_slope({self})",
    "gelu_backward tanh": "{grad_output} * gelu_tanh_slope({self})",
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
    "silu_backward": "{grad_output} * silu_slope({self})",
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
        return None  # a literal is a float32 here, which would round a large integer
    if op.name in _COMPARISONS and any(view.dtype == torch.bfloat16 for view in op.operands):
        return None  # torch rounds the other side first
    if op.name in _COMPARISONS:
        return f"{{self:raw}} {_COMPARISONS[op.name]} {{other:raw}}"
    modes = [op.args[name] for name in _MODES if op.args.get(name) is not None]
    key = " ".join([op.name, *(str(mode).removesuffix(".0") for mode in modes)])
    return _ANY_TYPE.get(key) or (_FLOAT.get(key) if op.result.dtype in FLOATS else None)


def fused_runs(ops: list[Op]) -> list[list[Op]]:
    """An op joins the loop before it if it has that loop's shape and reads its values element for element."""
    runs: list[list[Op]] = []
    for op in ops:
        run = runs[-1] if runs else []
        made = {member.result for member in run}
        if (
            0 < len(run) < MAX_OPS_PER_LOOP
            and is_pointwise(run[0])
            and is_pointwise(op)
            and (op.phase, op.region) == (run[0].phase, run[0].region)  # so cuts do not change rounding
            and not run[-1].gathers
            and op.result.shape == run[0].result.shape
            and all(view == view.buffer.whole for view in op.operands if view.buffer in made)
        ):
            run.append(op)
        else:
            runs.append([op])
    return runs


def pointwise_loop(run: list[Op], stored: list[Buffer], address: Callable[[View], str]) -> str:
    shape, registers = run[0].result.shape, {op.result: f"v{index}" for index, op in enumerate(run)}
    loaded = [view for op in run for view in op.operands if view.buffer not in registers]
    views = list(dict.fromkeys([*(buffer.whole for buffer in stored), *loaded]))
    loops = merged_axes(shape, [_broadcast_strides(view, len(shape)) for view in views])

    def element(view: View) -> str:
        terms = [f"i{d} * {strides[views.index(view)]}" for d, (_, strides) in enumerate(loops)]
        return f"({address(view)})[{' + '.join(terms) or 0}]"

    # Loading ahead of any choice between values lets the compiler vectorise the loop.
    names = {view: f"x{index}" for index, view in enumerate(dict.fromkeys(loaded))}
    body = [f"const auto {name} = {element(view)};" for view, name in names.items()]
    names |= {buffer.whole: name for buffer, name in registers.items()}
    values = {
        view: f"widen({name})" if view.dtype == torch.bfloat16 else name for view, name in names.items()
    }
    for op in run:
        total = {"total": element(op.result.whole)} if op.gathers else {}
        expression = _Operands(op, values).vformat(str(_template(op)), (), op.args | total)
        if op.result.dtype == torch.bfloat16:
            expression = f"to_bfloat16({expression})"
        body.append(f"const {C_TYPES[op.result.dtype]} {registers[op.result]} = {expression};")
    body += [f"{element(buffer.whole)} = {registers[buffer]};" for buffer in stored]
    if not loops:
        return " ".join(["{", *body, "}"])
    # A single loop is shared out in whole vectors, so that no element moves to a loop's scalar end.
    outer, grain = loops[0][0], 64 if len(loops) == 1 else 1
    heads = [f"for (long i0 = begin * {grain}; i0 < smaller({outer}, end * {grain}); ++i0)"]
    heads += [f"for (long i{d} = 0; i{d} < {length}; ++i{d})" for d, (length, _) in enumerate(loops) if d]
    heads.insert(-1, "#pragma omp simd")
    start = f"parallel<{run[0].result.size * len(run)}>({-(-outer // grain)}, [=](long begin, long end) {{"
    return "\n".join([start, *heads, "{", *(f"  {line}" for line in body), "}});"])


def merged_axes(shape: tuple[int, ...], strides: list[tuple[int, ...]]) -> list[tuple[int, list[int]]]:
    """Loops that cover `shape` in the first tensor's memory order: each one's length and its strides."""
    loops: list[tuple[int, list[int]]] = []
    for axis in sorted((a for a, length in enumerate(shape) if length > 1), key=lambda a: -strides[0][a]):
        steps = [own[axis] for own in strides]
        if loops and loops[-1][1] == [step * shape[axis] for step in steps]:
            loops[-1] = (loops[-1][0] * shape[axis], steps)
        else:
            loops.append((shape[axis], steps))
    return loops


def _broadcast_strides(view: View, rank: int) -> tuple[int, ...]:
    own = (stride if length > 1 else 0 for length, stride in zip(view.shape, view.strides, strict=True))
    return (0,) * (rank - view.rank) + tuple(own)


class _Operands(Formatter):
    def __init__(self, op: Op, values: dict[View, str]) -> None:
        self._type = (C_TYPES | {torch.bool: "bool", torch.bfloat16: "float"})[op.result.dtype]
        self._values = values

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, str):
            return value
        text = self._values[value] if isinstance(value, View) else literal(value)
        return text if format_spec == "raw" else f"{self._type}({text})"


def literal(number: float) -> str:
    if not isinstance(number, float):
        return f"{int(number)}L" if number > -(2**63) else "INT64_MIN"
    if math.isnan(number):
        return '__builtin_nanf("")'
    return f"float({number!r})" if math.isfinite(number) else f"{'-' * (number < 0)}__builtin_inff()"
