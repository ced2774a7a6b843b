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

from collections.abc import Iterator
from typing import NamedTuple

import torch

from csrun.compiler.codegen.cpp.library import Library
from csrun.compiler.codegen.cpp.segments import Segment, into_segments
from csrun.compiler.codegen.partition import StageGraph
from csrun.compiler.codegen.variables import Variables
from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import GraphInput, InputKind, Kernel, Op, Phase, Readers, find_readers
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
    lines: list[str]
    reads: list[Buffer]
    defines: list[Buffer]


def emit_stage(
    index: int, stage: StageGraph, sources: dict[Buffer, GraphInput], library: Library, num_micro_batches: int
) -> str:
    """Return the source of a stage's program, and add the C++ functions that it calls to `library`."""
    return _Emitter(stage, sources, library, num_micro_batches).program(index)


class _Emitter:
    def __init__(
        self, stage: StageGraph, sources: dict[Buffer, GraphInput], library: Library, num_micro_batches: int
    ) -> None:
        self.stage, self.library, self.num_micro_batches = stage, library, num_micro_batches
        self.sources = {b: source for b, source in sources.items() if source.kind is not InputKind.BATCH}
        self.vars = Variables(self.sources, [*stage.totals, *stage.stored])
        self.totals = stage.accumulated

    def program(self, stage_index: int) -> str:
        statements = list(self._statements())
        last_use = {b: index for index, s in enumerate(statements) for b in (*s.defines, *s.reads)}
        scope = {
            buffer: _SCOPE[s.phase]
            for s in statements
            for buffer in s.defines
            if buffer not in self.vars.fixed
        }
        # If the batch is not split, the finish reads the only micro-batch's variables directly.
        read_by_finish = [
            b for b in scope if scope[b] == "micro" and statements[last_use[b]].phase is Phase.FINISH
        ]
        bodies: dict[Phase, list[str]] = {phase: [] for phase in Phase}
        if read_by_finish:
            bodies[Phase.SETUP].append(f"{self.vars.listed(read_by_finish, ' = ')} = None")
            bodies[Phase.FORWARD].append(f"nonlocal {self.vars.listed(read_by_finish)}")
        for index, (phase, lines, reads, defines) in enumerate(statements):
            bodies[phase] += lines
            dead = [
                b
                for b in dict.fromkeys(defines + reads)
                if last_use[b] == index and scope.get(b) == _SCOPE[phase]
            ]
            if dead and index < len(statements) - 1:
                bodies[phase].append(f"del {self.vars.listed(dead)}")
        load = [f"[{self.vars.listed(list(self.vars.given))}] = given"]
        for buffer, source in self.sources.items():
            if buffer in last_use:
                table = "constants" if source.kind is InputKind.CONSTANT else "state"
                load.append(f"{self.vars.name(buffer)} = storage({table}[{source.key!r}])")
        load += [f"{name} = {expression}" for name, expression in self.vars.loaded.items()]
        blocks = {
            phase.name.lower(): _indent(bodies[phase], 2 if phase is Phase.SETUP else 3) for phase in Phase
        }
        return _TEMPLATE.format(stage=stage_index, load=_indent(load, 1), **blocks)

    def _statements(self) -> Iterator[_Statement]:
        stage = self.stage
        sent = [buffer for message in stage.sent.values() for buffer in message]
        readers = find_readers(stage.all_ops, [*stage.results, *sent])
        yield _Statement(
            Phase.SETUP,
            [line for total in self.totals for line in self.vars.allocate(total, 1)],
            [],
            self.totals,
        )
        for phase in Phase:
            name = phase.name.lower()
            if received := stage.received[phase]:
                yield _Statement(phase, [f"[{self.vars.listed(received)}] = received_{name}"], [], received)
            if phase is Phase.SETUP:  # send before computing, so that the next stage can set up in parallel
                yield from self._sends(phase)
                yield _Statement(phase, ["send()"], [], [])
            if phase is Phase.WEIGHTS:
                for step in into_segments(stage.ops[phase], readers, self.library, longest=1):
                    yield self._step(phase, step)
                    yield _Statement(phase, ["yield"], [], [])
            elif stage.layer_passes:
                yield from self._layer_passes(phase, readers)
            else:
                yield from (
                    self._step(phase, step) for step in into_segments(stage.ops[phase], readers, self.library)
                )
            if phase is not Phase.SETUP:
                yield from self._sends(phase)
        yield self._results()

    def _layer_passes(self, phase: Phase, readers: Readers) -> Iterator[_Statement]:
        """Yield the ops for weight streaming. Each layer pass first names the stored tensors of the next."""
        layer_passes = self.stage.layer_passes
        for ops, following in zip(layer_passes, [*layer_passes[1:], []], strict=True):
            if ops[0].phase is phase:
                needed_next = list(
                    dict.fromkeys(b for op in following for b in op.inputs if b in self.vars.fixed)
                )
                yield _Statement(
                    phase, [f"next_layer_pass([{self.vars.listed(needed_next)}])"], needed_next, []
                )
                yield from (self._step(phase, step) for step in into_segments(ops, readers, self.library))

    def _sends(self, phase: Phase) -> Iterator[_Statement]:
        for index, buffer in enumerate(self.stage.sent[phase]):
            yield _Statement(
                phase, [f"sent_{phase.name.lower()}[{index}].copy_({self.vars.name(buffer)})"], [buffer], []
            )

    def _results(self) -> _Statement:
        stage = self.stage
        outputs = ", ".join(f"{self.vars.value(view)}.clone()" for view in stage.outputs.values())
        gradients = ", ".join(f"{name!r}: {self.vars.value(view)}" for name, view in stage.gradients.items())
        lines = [f"outputs = [{outputs}]"]
        if stage.writes:
            # Read all new values before writing any, since one buffer's new value may be another's old value.
            new = [View(buffer, state.shape, state.strides) for state, buffer in stage.writes.items()]
            lines.append(f"contents = [{', '.join(f'{self.vars.value(view)}.clone()' for view in new)}]")
            lines += [
                f"{self.vars.name(state)}.copy_(contents[{index}])"
                for index, state in enumerate(stage.writes)
            ]
        lines.append(f"return outputs, {{{gradients}}}")
        return _Statement(Phase.FINISH, lines, [*stage.results, *stage.writes], [])

    def _step(self, phase: Phase, step: Op | Segment) -> _Statement:
        return self._segment(phase, step) if isinstance(step, Segment) else self._op(phase, step)

    def _segment(self, phase: Phase, segment: Segment) -> _Statement:
        name = f"segment{len(self.vars.loaded)}"
        self.vars.loaded[name] = f"bind(library, {len(segment.pointers)}, {segment.script})"
        in_micro_batch = _SCOPE[phase] == "micro"
        made = [buffer for buffer in segment.outputs if buffer not in self.totals]
        lines = [
            line
            for b in made
            for line in self.vars.allocate(b, self.num_micro_batches if in_micro_batch else 1)
        ]
        pointers = "".join(f", {self.vars.pointer(buffer)}" for buffer in segment.pointers)
        lines.append(f"check({name}({'j' if in_micro_batch else 0}{pointers}))  # {segment.place!r}")
        return _Statement(phase, lines, segment.pointers, made)

    def _op(self, phase: Phase, op: Op) -> _Statement:
        args = {name: self.vars.value(value) for name, value in op.args.items()}
        if op.accumulates:
            call = f"{self._function(op)}({self.vars.name(op.result)}, j, {', '.join(args.values())})"
            return _Statement(phase, [call], [*op.inputs, op.result], [])
        lines = []
        if op.rng_id is not None:
            lines.append(f"reseed(seed, {op.rng_id}, {'j' if _SCOPE[phase] == 'micro' else 0})")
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
        call = f"{self._call(op, args)}{copy}  # {op.origin.place!r}"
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
        return _Statement(phase, lines, op.inputs, op.outputs)

    def _call(self, op: Op, args: dict[str, str]) -> str:
        named = () if op.kernel is Kernel.ONEDNN else op.keyword_only
        listed = ", ".join(f"{name}={text}" if name in named else text for name, text in args.items())
        return f"{self._function(op)}({listed})"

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
