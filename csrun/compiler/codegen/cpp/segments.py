"""Writes a C++ function for each op or fused run of ops, and joins consecutive calls of them into segments.

Python runs a segment with one call to segment.hpp. A function is named by a hash of its body, so identical
layers and all sequence lengths use the same one.
"""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from csrun.compiler.codegen.cpp.arguments import C_TYPES, Arguments
from csrun.compiler.codegen.cpp.calls import CALLS
from csrun.compiler.codegen.cpp.library import Library
from csrun.compiler.codegen.cpp.pointwise import fused_runs, is_pointwise, pointwise_loop
from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Kernel, Op, Readers

MAX_OPS_PER_SEGMENT = 32  # limited, because a segment's inputs and outputs stay allocated while it runs


class KernelCall(NamedTuple):
    name: str
    source: str
    views: list[View]  # the function gets a pointer to the first element of each
    numbers: list[int]


class Segment(NamedTuple):
    pointers: list[Buffer]  # the inputs and outputs, whose addresses the caller passes
    outputs: list[Buffer]  # the results that are read afterwards, which the caller allocates
    script: list[int | str]  # in the format of segment.hpp, with function names in place of addresses
    place: str  # the model's source line to report if the segment fails


def has_cpp_kernel(op: Op) -> bool:
    if not op.is_static or op.rng_id is not None or op.written:
        return False
    tensors: list[Buffer | View] = [*op.inputs, *op.outputs, *op.operands]
    if not all(tensor.dtype in C_TYPES and tensor.size for tensor in tensors):
        return False
    return is_pointwise(op) or (op.name in CALLS and CALLS[op.name](op, Arguments()) is not None)


def into_segments(ops: list[Op], readers: Readers, library: Library, longest: int) -> Iterator[Op | Segment]:
    """Yield the ops in order, with those that run as generated code joined into segments."""
    for kernel, members in itertools.groupby(ops, lambda op: op.kernel):
        if kernel is not Kernel.GENERATED:
            yield from members
            continue
        runs: list[list[Op]] = []
        for run in fused_runs(list(members)):
            if sum(map(len, runs)) >= longest:
                yield segment_of(runs, readers, library)
                runs = []
            runs.append(run)
        yield segment_of(runs, readers, library)


def segment_of(runs: Sequence[Sequence[Op]], readers: Readers, library: Library) -> Segment:
    ops = [op for run in runs for op in run]
    made = {buffer for op in ops for buffer in op.outputs}
    outputs = list(dict.fromkeys(read_after(ops, readers)))
    pointers = list(dict.fromkeys([*(b for op in ops for b in op.inputs if b not in made), *outputs]))
    calls = [call for run in runs for call in kernel_calls(run, read_after(run, readers))]
    last_call = {view.buffer: index for index, call in enumerate(calls) for view in call.views}
    slots = {buffer: slot for slot, buffer in enumerate(dict.fromkeys([*pointers, *last_call]))}
    script: list[int | str] = [len(pointers), len(slots), len(calls)]
    for index, call in enumerate(calls):
        library[call.name] = call.source
        script += [call.name, len(call.views), len(call.numbers)]
        for view in call.views:
            buffer, size = view.buffer, view.dtype.itemsize
            is_freed = slots[buffer] >= len(pointers) and last_call[buffer] == index
            script += [slots[buffer], buffer.nbytes, view.offset * size, view.step * size, int(is_freed)]
        script += call.numbers
    place = next((op for op in ops if op.name == "cross_entropy"), ops[0]).origin.place
    return Segment(pointers, outputs, script, place)


def read_after(run: Sequence[Op], readers: Readers) -> list[Buffer]:
    """Return the results of `run` that are still needed after it."""
    made = dict.fromkeys((buffer, op.accumulates) for op in run for buffer in op.outputs)
    return [b for b, is_total in made if is_total or any(reader not in run for reader in readers.get(b, []))]


def kernel_calls(run: Sequence[Op], stored: list[Buffer]) -> Iterator[KernelCall]:
    """Yield the call that computes `run`, and then a call for each result whose dead rows must be zeroed."""
    arguments = Arguments()
    if not is_pointwise(run[0]):
        yield _kernel_call(run[0].name, str(CALLS[run[0].name](run[0], arguments)), arguments)
    elif stored:
        yield _kernel_call(run[-1].name, pointwise_loop(run, stored, arguments), arguments)
    for index, mask in run[-1].clears.items():
        if result := run[-1].results[index]:
            arguments = Arguments()
            sizes = arguments.sizes(mask.size, result.size // mask.size)
            call = f"clear({arguments.address(mask)}, {sizes}, {arguments.address(result.whole)});"
            yield _kernel_call("clear", call, arguments)


def _kernel_call(label: str, code: str, arguments: Arguments) -> KernelCall:
    lines = [" ".join(arguments.declarations), *code.splitlines(), "return 0;"]
    body = "\n  ".join(["(long j, void* const* pointers, const long* numbers) {", *lines])
    name = f"{label.strip('_')}_{hashlib.sha256(body.encode()).hexdigest()[:10]}"
    return KernelCall(name, f'extern "C" int {name}{body}\n}}', list(arguments.views), arguments.numbers)
