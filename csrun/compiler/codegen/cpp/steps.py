"""Writes a step: the C++ function for one op, or for one fused run of ops.

A function is named by a hash of its body, so identical layers and all sequence lengths use the same one.
"""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from csrun.compiler.codegen.cpp.arguments import C_TYPES, Arguments
from csrun.compiler.codegen.cpp.calls import CALLS
from csrun.compiler.codegen.cpp.pointwise import is_pointwise, pointwise_loop
from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Op, Readers


class Step(NamedTuple):
    name: str
    source: str
    views: list[View]  # the function gets a pointer to the first element of each
    numbers: list[int]


def has_native_kernel(op: Op) -> bool:
    buffers = [*op.inputs, *op.outputs]
    if (
        not op.is_static
        or op.rng_id is not None
        or any(b.dtype not in C_TYPES or not b.size for b in buffers)
    ):
        return False
    if any(view.size == 0 for view in op.operands) or op.written:
        return False
    return is_pointwise(op) or (op.name in CALLS and CALLS[op.name](op, Arguments()) is not None)


def read_after(run: Sequence[Op], readers: Readers) -> list[Buffer]:
    """Return the results of `run` that are still needed after it."""
    made = dict.fromkeys((buffer, op.accumulates) for op in run for buffer in op.outputs)
    return [b for b, is_total in made if is_total or any(reader not in run for reader in readers.get(b, []))]


def steps_of(run: Sequence[Op], stored: Collection[Buffer]) -> Iterator[Step]:
    """Yield the step that computes `run`, and then a step for each result whose dead rows must be zeroed."""
    arguments = Arguments()
    if not is_pointwise(run[0]):
        yield _step(run[0].name, str(CALLS[run[0].name](run[0], arguments)), arguments)
    elif stored:
        yield _step(run[-1].name, pointwise_loop(list(run), list(stored), arguments), arguments)
    for index, mask in run[-1].clears.items():
        if result := run[-1].results[index]:
            arguments = Arguments()
            sizes = arguments.sizes(mask.size, result.size // mask.size)
            call = f"clear({arguments.address(mask)}, {sizes}, {arguments.address(result.whole)});"
            yield _step("clear", call, arguments)


def _step(label: str, code: str, arguments: Arguments) -> Step:
    lines = [" ".join(arguments.declarations), *code.splitlines(), "return 0;"]
    body = "\n  ".join(["(long j, void* const* pointers, const long* numbers) {", *lines])
    name = f"{label.strip('_')}_{hashlib.sha256(body.encode()).hexdigest()[:10]}"
    return Step(name, f'extern "C" int {name}{body}\n}}', list(arguments.views), arguments.numbers)
