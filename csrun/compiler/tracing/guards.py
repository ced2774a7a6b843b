"""Guards: conditions on tensor values that the model's Python has read, as `if mask.any():` does.

Tracing computes the value for an example batch, and follows that path. The trace is then right for any batch
that gives the same values. A guard on the batch is tested before the programs run. A guard on activations is
an output of the programs, and is tested before their results are used.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import GraphInput, InputKind, Op, ops_needed_for
from csrun.compiler.ir.interpreter import run_ops
from csrun.errors import UserError
from csrun.runtime.ops.basic import storage


class Guard(NamedTuple):
    expression: sympy.Basic
    scalars: dict[sympy.Symbol, Buffer]  # the buffer that holds each symbol's value
    expected: Any
    place: str  # the model's file and line
    ops: list[Op]  # those that compute the scalars

    @property
    def is_random(self) -> bool:
        return any(op.rng_id is not None for op in self.ops)

    def evaluate(self, values: Sequence[Tensor]) -> sympy.Basic:
        # Torch gives a bool an integer symbol.
        numbers = (sympy.sympify(v.item() if v.is_floating_point() else int(v)) for v in values)
        return self.expression.xreplace(dict(zip(self.scalars, numbers, strict=True)))


@dataclass
class Guards:
    """The guards of one trace. `sources` and `constants` are the recorder's, and `state` is the model's."""

    sources: Mapping[Buffer, GraphInput]
    constants: Mapping[Buffer, Tensor]
    state: Mapping[str, Tensor]
    on_batch: list[Guard] = field(default_factory=list)
    on_activations: list[Guard] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.on_batch or self.on_activations)

    @property
    def outputs(self) -> list[View]:
        """What the graph must return for `first_failure`."""
        return [buffer.whole for guard in self.on_activations for buffer in guard.scalars.values()]

    def admit(self, batch: Sequence[Tensor]) -> bool:
        """Return whether the tensors of a batch pass the guards on the batch."""
        known: dict[Buffer, Tensor] = {}
        with suppress(RuntimeError, IndexError, TypeError):  # an op fails, or sympy refuses to compare a NaN
            return all(self.compute(guard, batch, known) == guard.expected for guard in self.on_batch)
        return False

    def first_failure(self, outputs: Sequence[Tensor]) -> Guard | None:
        """Return the first guard on activations that fails. `outputs` must end with the values of ours."""
        values = iter(outputs[len(outputs) - len(self.outputs) :])
        for guard in self.on_activations:
            with suppress(TypeError):  # sympy refuses to compare a NaN
                if guard.evaluate([next(values) for _ in guard.scalars]) == guard.expected:
                    continue
            return guard
        return None

    def compute(self, guard: Guard, batch: Sequence[Tensor], known: dict[Buffer, Tensor]) -> sympy.Basic:
        """Evaluate a guard's expression for a batch. `known` keeps the tensors for later guards."""
        for buffer in _inputs_of(guard, self.sources) - known.keys():
            source: Any = self.sources[buffer]
            if source.kind is InputKind.BATCH:
                known[buffer] = batch[source.key].detach().contiguous()
            else:
                is_constant = source.kind is InputKind.CONSTANT
                known[buffer] = storage(self.constants[buffer] if is_constant else self.state[source.key])
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
            run_ops((_without_dropout(op) for op in guard.ops if op.result not in known), known)
        return guard.evaluate([known[buffer] for buffer in guard.scalars.values()])


class GuardRecorder:
    """Answers the model's reads of values during one trace, and records a guard for each."""

    def __init__(self, guards: Guards, example: Sequence[Tensor] | None) -> None:
        self._guards, self._example = guards, example
        self._known: dict[Buffer, Tensor] = {}
        self._answers: dict[sympy.Basic, sympy.Basic] = {}

    def decide(
        self, expression: sympy.Basic, scalars: dict[sympy.Symbol, Buffer], recorded: list[Op], place: str
    ) -> sympy.Basic:
        if expression not in self._answers:
            guard = Guard(expression, scalars, None, place, ops_needed_for(scalars.values(), recorded))
            self._answers[expression] = self._record(guard)
        return self._answers[expression]

    def _record(self, guard: Guard) -> sympy.Basic:
        guards = self._guards
        kinds = {guards.sources[buffer].kind for buffer in _inputs_of(guard, guards.sources)}
        if kinds <= {InputKind.CONSTANT} and (not guard.is_random or _has_probability_zero(guard)):
            return guards.compute(guard, (), self._known)  # the same for every batch
        if guard.is_random and InputKind.PARAMETER not in kinds:
            raise UserError(
                "Python reads a value there that depends on random numbers. If it is a check, move it before "
                "the dropout. If it is layer drop, set layerdrop=0. Or choose a result with torch.where."
            )
        if isinstance(guard.expression, sympy.Expr) and not guard.expression.is_integer:
            raise UserError("Python needs a tensor's value as a plain float there. Keep it in a tensor.")
        if self._example is None:
            raise UserError("Python reads a tensor's value there, as an `if` on a tensor does.")
        try:
            value = guards.compute(guard, self._example, self._known)
        except TypeError:  # from sympy
            raise UserError("Python compares a NaN there.") from None

        chosen = guards.on_activations if InputKind.PARAMETER in kinds else guards.on_batch
        chosen.append(guard._replace(expected=value))
        return value


def _inputs_of(guard: Guard, sources: Mapping[Buffer, GraphInput]) -> set[Buffer]:
    return {buffer for op in guard.ops for buffer in op.inputs if buffer in sources}


def _has_probability_zero(guard: Guard) -> bool:
    """Recognise `torch.rand([]) < 0`, which is how a model with a layer-drop probability of 0 decides."""
    names = [op.name for op in guard.ops]
    if names == ["rand", "clone"]:  # the same with `.item()`
        return (
            isinstance(less := guard.expression, sympy.Lt) and less.lhs.is_Symbol and bool(less.rhs.is_zero)
        )
    if names != ["rand", "lt", "clone"]:
        return False
    bound = guard.ops[1].args["other"]
    return isinstance(bound, int | float) and bound <= 0


def _without_dropout(op: Op) -> Op:
    """Torch's fused attention has no dropout on the CPU. The example's path is only a guess anyway."""
    return replace(op, args=op.args | {"dropout_p": 0.0}) if op.args.get("dropout_p") else op
