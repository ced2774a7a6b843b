"""Joins consecutive generated kernels into a segment, which Python runs with one call to segment.hpp."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from csrun.compiler.codegen.cpp.library import Library
from csrun.compiler.codegen.cpp.pointwise import fused_runs
from csrun.compiler.codegen.cpp.steps import read_after, steps_of
from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Kernel, Op, Readers

MAX_OPS_PER_SEGMENT = 32  # limited, because a segment's inputs and outputs stay allocated while it runs


class Segment(NamedTuple):
    pointers: list[Buffer]  # the inputs and outputs, whose addresses the caller passes
    outputs: list[Buffer]  # the results that are read afterwards, which the caller allocates
    script: list[int | str]  # in the format of segment.hpp, with function names in place of addresses
    place: str  # the model's source line to report if the segment fails


def into_segments(
    ops: list[Op], readers: Readers, library: Library, longest: int = MAX_OPS_PER_SEGMENT
) -> Iterator[Op | Segment]:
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
    steps = [step for run in runs for step in steps_of(run, read_after(run, readers))]
    last_step = {view.buffer: index for index, step in enumerate(steps) for view in step.views}
    slots = {buffer: slot for slot, buffer in enumerate(dict.fromkeys([*pointers, *last_step]))}
    script: list[int | str] = [len(pointers), len(slots), len(steps)]
    for index, step in enumerate(steps):
        library.add(step)
        script += [step.name, len(step.views), len(step.numbers)]
        for view in step.views:
            buffer, size = view.buffer, view.dtype.itemsize
            is_freed = slots[buffer] >= len(pointers) and last_step[buffer] == index
            script += [slots[buffer], buffer.nbytes, view.offset * size, view.step * size, int(is_freed)]
        script += step.numbers
    place = next((op for op in ops if op.name == "cross_entropy"), ops[0]).origin.place
    return Segment(pointers, outputs, script, place)
