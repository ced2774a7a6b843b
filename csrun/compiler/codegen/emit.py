"""Writes a stage's program: plain Python, with one line for each op or segment of generated C++.

The runtime (runtime/stage.py) drives a program through the nested functions of `_TEMPLATE`:

- `load` runs once, and returns `set_up`.
- `set_up` runs for each batch, and returns `micro_batch` and `finish`.
- `micro_batch` is a generator. It pauses after the forward pass, the backward pass and each delayed weight
  gradient.
- `finish` returns the outputs and the gradients.

A program only computes; the runtime does all the waiting. The comment at the end of a line is the model's
source line, which runtime/program.py quotes if the op fails.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from csrun.compiler.codegen.cpp.library import Library
from csrun.compiler.codegen.cpp.segments import MAX_OPS_PER_SEGMENT, Segment, into_segments
from csrun.compiler.codegen.variables import Variables
from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import GraphInput, InputKind, Kernel, Op, Phase, find_readers
from csrun.compiler.ir.stage_graph import StageGraph
from csrun.runtime.ops import basic
from csrun.runtime.ops.masked import MASKED

_TEMPLATE = '''\
"""Stage {stage}, written by the csrun compiler."""

import math
from ctypes import c_void_p

import torch
from torch import empty_strided

from csrun.runtime.ops.dropout import *
from csrun.runtime.ops.masked import *
from csrun.runtime.ops.basic import *

aten = torch.ops.aten


def load(state, constants, library, given, next_layer_pass):
{load}

    def set_up(seed, received_setup, sent_setup, send):
{setup}

        def micro_batch(j, received_forward, sent_forward, received_backward, sent_backward):
{forward}
            yield
{backward}
            yield
{weights}

        def finish(received_finish, sent_finish):
{finish}

        return micro_batch, finish

    set_up.kept = locals()  # keeps alive the tensors that are used only through their addresses
    return set_up
'''
# The function of the template in which each phase's variables are local.
_SCOPE = dict.fromkeys(Phase, "micro") | {Phase.SETUP: "batch", Phase.FINISH: "finish"}


class _Statement(NamedTuple):
    phase: Phase
    lines: Sequence[str]
    reads: Sequence[Buffer]
    defines: Sequence[Buffer]


class Emitter:
    """Writes one stage's program, and adds the C++ functions that it calls to `library`."""

    def __init__(
        self, stage: StageGraph, sources: dict[Buffer, GraphInput], library: Library, num_micro_batches: int
    ) -> None:
        self.stage, self.library, self.num_micro_batches = stage, library, num_micro_batches
        self.sources = {b: source for b, source in sources.items() if source.kind is not InputKind.BATCH}
        self.vars = Variables(self.sources, [*stage.totals, *stage.stored])
        self.accumulated = stage.accumulated
        sent = [buffer for message in stage.sent.values() for buffer in message]
        self.readers = find_readers(stage.all_ops, [*stage.results, *sent])
        self.statements: list[_Statement] = []
        self.phase = Phase.SETUP  # the one that is being written

    def program(self, stage_index: int) -> str:
        for total in self.accumulated:
            self._add(*self.vars.allocate(total, 1), defines=[total])
        for phase in Phase:
            self._write_phase(phase)
        self._write_results()
        last_use = {b: index for index, s in enumerate(self.statements) for b in (*s.defines, *s.reads)}
        blocks = {
            phase.name.lower(): _indent(body, 2 if phase is Phase.SETUP else 3)
            for phase, body in self._bodies(last_use).items()
        }
        load = [f"[{self.vars.listed(self.vars.given)}] = given"]
        for buffer, source in self.sources.items():
            if buffer in last_use:
                table = "constants" if source.kind is InputKind.CONSTANT else "state"
                load.append(f"{self.vars.name(buffer)} = storage({table}[{source.key!r}])")
        load += [f"{name} = {expression}" for name, expression in self.vars.loaded.items()]
        return _TEMPLATE.format(stage=stage_index, load=_indent(load, 1), **blocks)

    def _bodies(self, last_use: dict[Buffer, int]) -> dict[Phase, list[str]]:
        """Return each phase's lines, with a `del` after the last use of each variable."""
        statements = self.statements
        scope = {b: _SCOPE[s.phase] for s in statements for b in s.defines if b not in self.vars.fixed}
        bodies: dict[Phase, list[str]] = {phase: [] for phase in Phase}
        # If the batch is not split, the finish reads the only micro-batch's variables directly.
        shared = [b for b in scope if scope[b] == "micro" and statements[last_use[b]].phase is Phase.FINISH]
        if shared:
            bodies[Phase.SETUP].append(f"{self.vars.listed(shared, ' = ')} = None")
            bodies[Phase.FORWARD].append(f"nonlocal {self.vars.listed(shared)}")
        for index, (phase, lines, reads, defines) in enumerate(statements):
            bodies[phase] += lines
            used = dict.fromkeys([*defines, *reads])
            dead = [b for b in used if last_use[b] == index and scope.get(b) == _SCOPE[phase]]
            if dead and index < len(statements) - 1:
                bodies[phase].append(f"del {self.vars.listed(dead)}")
        return bodies

    def _add(self, *lines: str, reads: Sequence[Buffer] = (), defines: Sequence[Buffer] = ()) -> None:
        self.statements.append(_Statement(self.phase, lines, reads, defines))

    def _write_phase(self, phase: Phase) -> None:
        stage, self.phase = self.stage, phase
        if received := stage.received[phase]:
            self._add(f"[{self.vars.listed(received)}] = received_{phase.name.lower()}", defines=received)
        if phase is Phase.SETUP:  # send before computing, so that the next stage can set up in parallel
            self._write_sends()
            self._add("send()")
        if stage.layer_passes:
            self._write_layer_passes()
        else:
            self._write_ops(stage.ops[phase])
        if phase is not Phase.SETUP:
            self._write_sends()

    def _write_layer_passes(self) -> None:
        """Write the ops for weight streaming. A layer pass first tells the store what the next will read."""
        for ops, following in itertools.pairwise([*self.stage.layer_passes, []]):
            if ops[0].phase is self.phase:
                needed = list(dict.fromkeys(b for op in following for b in op.inputs if b in self.vars.fixed))
                self._add(f"next_layer_pass([{self.vars.listed(needed)}])", reads=needed)
                self._write_ops(ops)

    def _write_sends(self) -> None:
        message = f"sent_{self.phase.name.lower()}"
        for index, buffer in enumerate(self.stage.sent[self.phase]):
            self._add(f"{message}[{index}].copy_({self.vars.name(buffer)})", reads=[buffer])

    def _write_results(self) -> None:
        stage, value = self.stage, self.vars.value
        outputs = ", ".join(f"{value(view)}.clone()" for view in stage.outputs.values())
        gradients = ", ".join(f"{name!r}: {value(view)}" for name, view in stage.gradients.items())
        lines = [f"outputs = [{outputs}]"]
        if stage.writes:
            # Read all new values before writing any, since one buffer's new value may be another's old value.
            new = [View(buffer, state.shape, state.strides) for state, buffer in stage.writes.items()]
            lines.append(f"contents = [{', '.join(f'{value(view)}.clone()' for view in new)}]")
            lines += [f"{self.vars.name(state)}.copy_(contents[{n}])" for n, state in enumerate(stage.writes)]
        self._add(*lines, f"return outputs, {{{gradients}}}", reads=[*stage.results, *stage.writes])

    def _write_ops(self, ops: list[Op]) -> None:
        pauses = self.phase is Phase.WEIGHTS  # so that more urgent work can run between weight gradients
        for work in into_segments(ops, self.readers, self.library, 1 if pauses else MAX_OPS_PER_SEGMENT):
            if isinstance(work, Segment):
                self._write_segment(work)
            else:
                self._write_op(work)
            if pauses:
                self._add("yield")

    def _write_segment(self, segment: Segment) -> None:
        name = f"segment{len(self.vars.loaded)}"
        self.vars.loaded[name] = f"bind(library, {len(segment.pointers)}, {segment.script})"
        index, copies = ("j", self.num_micro_batches) if _SCOPE[self.phase] == "micro" else ("0", 1)
        made = [buffer for buffer in segment.outputs if buffer not in self.accumulated]
        lines = [line for buffer in made for line in self.vars.allocate(buffer, copies)]
        args = ", ".join([index, *map(self.vars.pointer, segment.pointers)])
        self._add(*lines, f"check({name}({args}))  # {segment.place!r}", reads=segment.pointers, defines=made)

    def _write_op(self, op: Op) -> None:
        args = {name: self.vars.value(value) for name, value in op.args.items()}
        if op.accumulates:
            call = f"{self._function(op)}({self.vars.name(op.result)}, j, {', '.join(args.values())})"
            self._add(call, reads=[*op.inputs, op.result])
            return
        lines = []
        if op.rng_id is not None:
            lines.append(f"reseed(seed, {op.rng_id}, {'j' if _SCOPE[self.phase] == 'micro' else 0})")
        names = [self.vars.name(result) if result else "_" for result in op.results]
        # A result whose memory the runtime provides is computed under a temporary name, and then copied.
        stored = [self.vars.name(result) for result in op.results if result and result in self.vars.given]
        names = [f"new_{name}" if name in stored else name for name in names]
        returned = names[: len(names) - len(op.written)]
        for name, copy in zip(op.written, names[len(returned) :], strict=True):
            lines.append(f"{copy} = {args[name]}.clone()")
            args[name] = copy
        # A view with another dtype has its own buffer in the graph, so it needs its own memory here too.
        copy = ".clone()" if getattr(op.target, "is_view", False) else ""
        named = () if op.kernel is Kernel.ONEDNN else op.keyword_only
        listed = ", ".join(f"{name}={text}" if name in named else text for name, text in args.items())
        call = f"{self._function(op)}({listed}){copy}  # {op.origin.place!r}"
        if len(returned) == 1 and not _returns_list(op):
            lines.append(f"{returned[0]} = {call}")
        else:
            lines.append(f"[{', '.join(returned)}] = {call}" if returned else call)
        for index, axis, scalar in op.measures:
            lines.append(f"{self.vars.name(scalar)} = torch.tensor({names[index]}.shape[{axis}])")
        for result in filter(None, op.results):
            if result.shape and result not in self.vars.given:
                name, shape, strides = map(self.vars.value, (result.whole, result.shape, result.strides))
                lines.append(f"{name} = conform({name}, {shape}, {strides})")
        lines += [f"new_{name} = put({name}, new_{name})" for name in stored]
        for index, mask in op.clears.items():
            if cleared := op.results[index]:
                lines.append(f"clear({self.vars.name(cleared)}, {self.vars.value(mask)})")
        self._add(*lines, reads=op.inputs, defines=op.outputs)

    def _function(self, op: Op) -> str:
        if op.kernel is Kernel.ONEDNN:
            function = basic.ONEDNN[op.name].__name__
        elif op.schema:
            function = str(op.target) if op.target.namespace == "aten" else f"torch.ops.{op.target}"
        else:
            function = op.name
        if not (op.masks and op.name in MASKED):
            return function
        masks = ", ".join(f"{name}={self.vars.value(mask)}" for name, mask in op.masks.items())
        return f"under_masks({op.name!r}, {function}, {masks})"


def _returns_list(op: Op) -> bool:
    return op.schema is not None and isinstance(op.schema.returns[0].type, torch.ListType)


def _indent(lines: list[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in lines)
