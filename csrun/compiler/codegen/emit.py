"""Writes a stage's program: plain Python, one line for each op or generated kernel.

`load` returns a function that does a batch's setup. That returns `micro_batch`, a generator that pauses
after its forward pass, its backward pass and each delayed weight gradient, and `finish`. The engine does
all waiting; a program only computes. Under weight streaming it also says, between layers, what comes next.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from csrun.compiler.codegen.cpp.library import Library
from csrun.compiler.codegen.cpp.segments import Segment, group
from csrun.compiler.codegen.partition import StagePart
from csrun.compiler.codegen.variables import Variables
from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import GraphInput, InputKind, Kernel, Op, Phase, Readers, find_readers
from csrun.runtime.ops import basic
from csrun.runtime.ops.masked import MASKED

_FRAME = '''\
"""Stage {stage}, written by the csrun compiler."""

import math
from ctypes import c_void_p

import torch
from torch import empty_strided

from csrun.runtime.ops.dropout import *
from csrun.runtime.ops.masked import *
from csrun.runtime.ops.basic import *

aten = torch.ops.aten


def load(state, constants, library, given, next_turn):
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

    set_up.kept = locals()  # some tensors are known only by their addresses
    return set_up
'''
_SCOPE = dict.fromkeys(Phase, "micro") | {Phase.SETUP: "batch", Phase.FINISH: "finish"}


class _Statement(NamedTuple):
    phase: Phase
    lines: list[str]
    reads: list[Buffer]
    defines: list[Buffer]


def emit_stage(
    stage: int, part: StagePart, sources: dict[Buffer, GraphInput], library: Library, micro_batches: int
) -> str:
    return _Emitter(part, sources, library, micro_batches).program(stage)


class _Emitter:
    def __init__(
        self, part: StagePart, sources: dict[Buffer, GraphInput], library: Library, micro_batches: int
    ) -> None:
        self.part, self.library, self.micro_batches = part, library, micro_batches
        self.sources = {b: source for b, source in sources.items() if source.kind is not InputKind.BATCH}
        self.vars = Variables(self.sources, [*part.totals, *part.stored])
        self.totals = part.gathered

    def program(self, stage: int) -> str:
        statements = list(self._statements())
        last_use = {b: index for index, s in enumerate(statements) for b in (*s.defines, *s.reads)}
        scope = {
            buffer: _SCOPE[s.phase]
            for s in statements
            for buffer in s.defines
            if buffer not in self.vars.fixed
        }
        # With one micro-batch, the finish reads its tensors directly.
        outliving = [
            b for b in scope if scope[b] == "micro" and statements[last_use[b]].phase is Phase.FINISH
        ]
        bodies: dict[Phase, list[str]] = {phase: [] for phase in Phase}
        if outliving:
            bodies[Phase.SETUP].append(f"{self.vars.listed(outliving, ' = ')} = None")
            bodies[Phase.FORWARD].append(f"nonlocal {self.vars.listed(outliving)}")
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
        return _FRAME.format(stage=stage, load=_indent(load, 1), **blocks)

    def _statements(self) -> Iterator[_Statement]:
        part = self.part
        sent = [buffer for message in part.sent.values() for buffer in message]
        readers = find_readers(part.all_ops, [*part.results, *sent])
        yield _Statement(
            Phase.SETUP,
            [line for total in self.totals for line in self.vars.allocate(total, 1)],
            [],
            self.totals,
        )
        for phase in Phase:
            name = phase.name.lower()
            if received := part.received[phase]:
                yield _Statement(phase, [f"[{self.vars.listed(received)}] = received_{name}"], [], received)
            if phase is Phase.SETUP:  # at once, so that the next stage can set up meanwhile
                yield from self._sends(phase)
                yield _Statement(phase, ["send()"], [], [])
            if phase is Phase.WEIGHTS:
                for step in group(part.ops[phase], readers, self.library, longest=1):
                    yield self._step(phase, step)
                    yield _Statement(phase, ["yield"], [], [])
            elif part.turns:
                yield from self._turns(phase, readers)
            else:
                yield from (self._step(phase, step) for step in group(part.ops[phase], readers, self.library))
            if phase is not Phase.SETUP:
                yield from self._sends(phase)
        yield self._results()

    def _turns(self, phase: Phase, readers: Readers) -> Iterator[_Statement]:
        turns = self.part.turns
        for turn, following in zip(turns, [*turns[1:], []], strict=True):
            if turn[0].phase is phase:
                ahead = list(dict.fromkeys(b for op in following for b in op.inputs if b in self.vars.fixed))
                yield _Statement(phase, [f"next_turn([{self.vars.listed(ahead)}])"], ahead, [])
                yield from (self._step(phase, step) for step in group(turn, readers, self.library))

    def _sends(self, phase: Phase) -> Iterator[_Statement]:
        for index, buffer in enumerate(self.part.sent[phase]):
            yield _Statement(
                phase, [f"sent_{phase.name.lower()}[{index}].copy_({self.vars.name(buffer)})"], [buffer], []
            )

    def _results(self) -> _Statement:
        part = self.part
        outputs = ", ".join(f"{self.vars.value(view)}.clone()" for view in part.outputs.values())
        gradients = ", ".join(f"{name!r}: {self.vars.value(view)}" for name, view in part.gradients.items())
        lines = [f"outputs = [{outputs}]"]
        if part.writes:
            # All are read before any is written: one's new contents may be another's old.
            new = [View(buffer, state.shape, state.strides) for state, buffer in part.writes.items()]
            lines.append(f"contents = [{', '.join(f'{self.vars.value(view)}.clone()' for view in new)}]")
            lines += [
                f"{self.vars.name(state)}.copy_(contents[{index}])" for index, state in enumerate(part.writes)
            ]
        lines.append(f"return outputs, {{{gradients}}}")
        return _Statement(Phase.FINISH, lines, [*part.results, *part.writes], [])

    def _step(self, phase: Phase, step: Op | Segment) -> _Statement:
        return self._segment(phase, step) if isinstance(step, Segment) else self._op(phase, step)

    def _segment(self, phase: Phase, segment: Segment) -> _Statement:
        name = f"segment{len(self.vars.loaded)}"
        self.vars.loaded[name] = f"bind(library, {len(segment.pointers)}, {segment.script})"
        in_micro_batch = _SCOPE[phase] == "micro"
        made = [buffer for buffer in segment.outputs if buffer not in self.totals]
        lines = [
            line for b in made for line in self.vars.allocate(b, self.micro_batches if in_micro_batch else 1)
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
        stored = {
            f"new_{n}": n for n, result in zip(names, op.results, strict=True) if result in self.vars.given
        }
        names = [f"new_{name}" if f"new_{name}" in stored else name for name in names]
        returned = names[: len(names) - len(op.written)]
        for name, copy in zip(op.written, names[len(returned) :], strict=True):
            lines.append(f"{copy} = {args[name]}.clone()")
            args[name] = copy
        # A view as another type has a buffer of its own in the graph, so it must have one here.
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
        lines += [f"{new} = put({name}, {new})" for new, name in stored.items()]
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
            function = f"{'' if op.target.namespace == 'aten' else 'torch.ops.'}{op.target}"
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
