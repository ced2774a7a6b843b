"""The IR: the work of one batch, as ops that read views of buffers and write new buffers.

Each buffer is written once, as in SSA form. The only exception is an op that `accumulates`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, StrEnum
from functools import cached_property
from typing import Any

import torch

from csrun.compiler.ir.buffers import Buffer, View, buffers_of, leaves_of
from csrun.system import torch_private


class Phase(IntEnum):
    """When an op runs within a batch."""

    SETUP = 0  # once per batch, in every stage that needs the result
    FORWARD = 1  # once per micro-batch, as are the next two
    BACKWARD = 2
    WEIGHTS = 3  # weight gradients, which can be delayed because no other stage waits for them
    FINISH = 4  # once per batch, on the sums over the micro-batches


class Kernel(StrEnum):
    """The implementation that runs an op."""

    TORCH = "torch"
    ONEDNN = "oneDNN"
    GENERATED = "generated"


@dataclass(frozen=True)
class Origin:
    """Where in the model an op comes from. A backward op has the origin of its forward op."""

    layer: str
    call: int  # distinguishes one call of a layer from the next
    place: str  # file and line


@dataclass(eq=False)
class Op:
    """One call of an operator."""

    target: Any  # a torch operator, or a function of `runtime.ops`
    args: dict[str, Any]  # by argument name, with views in place of tensors
    results: tuple[Buffer | None, ...]
    origin: Origin
    phase: Phase = Phase.FORWARD
    forward: "Op | None" = None  # for a backward op, the op that it differentiates
    region: int = 0
    kernel: Kernel = Kernel.TORCH
    rng_id: int | None = None  # identifies a random op, and is part of its RNG seed
    written: tuple[str, ...] = ()  # mutated arguments; the op gets copies, which are its last results
    # For each data-dependent dimension: the result's index, the axis, and the scalar that gets its length.
    measures: tuple[tuple[int, int, Buffer], ...] = ()
    # Set by `liveness`: `masks` mark the rows to compute, and `clears` the rows of each result to zero.
    masks: dict[str, View] = field(default_factory=dict)
    clears: dict[int, View] = field(default_factory=dict)

    @property
    def schema(self) -> torch.FunctionSchema | None:
        """The torch operator's schema, or None for a function of `runtime.ops`."""
        return torch_private.schema_of(self.target) if torch_private.is_operator(self.target) else None

    @cached_property
    def name(self) -> str:
        return self.schema.name.removeprefix("aten::") if self.schema else self.target.__name__

    @cached_property
    def operands(self) -> list[View]:
        return [leaf for leaf in leaves_of(list(self.args.values())) if isinstance(leaf, View)]

    @cached_property
    def outputs(self) -> list[Buffer]:
        return [*(result for result in self.results if result), *(scalar for *_, scalar in self.measures)]

    @cached_property
    def inputs(self) -> list[Buffer]:
        sized = [(b.shape, b.strides) for b in self.outputs if not b.whole.is_static]
        needed = buffers_of([*self.args.values(), sized, *self.all_masks])
        return [buffer for buffer in needed if buffer not in self.outputs]

    @property
    def all_masks(self) -> list[View]:
        return [*self.masks.values(), *self.clears.values()]

    @property
    def result(self) -> Buffer:
        return self.outputs[0]

    @cached_property
    def keyword_only(self) -> list[str]:
        arguments = self.schema.arguments if self.schema else []
        return [argument.name for argument in arguments if argument.kwarg_only and argument.name in self.args]

    @property
    def accumulates(self) -> bool:
        """Whether all micro-batches write to one result, each adding its term or filling in its rows."""
        return self.name in ("accumulate", "accumulate_matmul", "collect")

    @cached_property
    def is_static(self) -> bool:
        values = leaves_of([*self.args.values(), *(buffer.whole for buffer in self.outputs)])
        return all(isinstance(value, View) and value.is_static for value in values)

    def with_operands(self, change: Callable[[View], View], **fields: Any) -> "Op":
        """Return a copy with `change` applied to each operand, in the order of `operands`."""

        def visit(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [visit(item) for item in value]
            return change(value) if isinstance(value, View) else value

        return replace(self, args={name: visit(value) for name, value in self.args.items()}, **fields)

    def with_buffers(self, substitutes: Mapping[Buffer, Buffer], **fields: Any) -> "Op":
        """Return a copy whose operands view `substitutes[buffer]` in place of each buffer listed there."""

        def substitute(view: View) -> View:
            return replace(view, buffer=substitutes[view.buffer]) if view.buffer in substitutes else view

        return self.with_operands(substitute, **fields)


class InputKind(Enum):
    BATCH = "batch"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"


@dataclass(frozen=True)
class GraphInput:
    """Where an input buffer comes from. `key` is a name in the model, or an index among its kind."""

    kind: InputKind
    key: str | int


@dataclass
class Graph:
    """The forward and backward pass of one batch, with the ops in execution order."""

    ops: list[Op]
    sources: dict[Buffer, GraphInput]
    outputs: list[View]  # the loss, then the tensors of host calls
    parameters: dict[str, View] = field(default_factory=dict)
    gradients: dict[str, View] = field(default_factory=dict)
    writes: dict[Buffer, Buffer] = field(default_factory=dict)  # maps mutated model state to its new value
    skipped_share: View | None = None  # the fraction of the batch's FLOPs that was skipped as dead tokens
    skip_obstacle: str | None = None  # the line of the model that needs every token

    def pruned(self) -> "Graph":
        """Return the graph without the ops that no result depends on."""
        return replace(self, ops=ops_needed_for(self.results(), self.ops))

    def results(self) -> list[Buffer]:
        views = [*self.outputs, self.skipped_share, *self.gradients.values()]
        return [*buffers_of(views), *self.writes.values()]

    def producers(self) -> dict[Buffer, Op]:
        return {buffer: op for op in self.ops for buffer in op.outputs}

    def readers(self) -> "Readers":
        return find_readers(self.ops, self.results())

    def downstream_of(self, buffers: Iterable[Buffer]) -> set[Buffer]:
        reached = set(buffers)
        for op in self.ops:
            if not reached.isdisjoint(op.inputs):
                reached.update(op.outputs)
        return reached

    def inputs_of(self, *kinds: InputKind) -> list[Buffer]:
        return [buffer for buffer, source in self.sources.items() if source.kind in kinds]

    def from_data(self) -> set[Buffer]:
        """Return the buffers that depend on the batch or on random numbers."""
        noise = [buffer for op in self.ops if op.rng_id is not None for buffer in op.outputs]
        return self.downstream_of([*self.inputs_of(InputKind.BATCH), *noise])

    def from_weights(self) -> set[Buffer]:
        return self.downstream_of(self.inputs_of(InputKind.PARAMETER))

    def activations(self) -> set[Buffer]:
        """Return the activations and their gradients: the buffers that depend on both data and weights."""
        return self.from_data() & self.from_weights()


Readers = dict[Buffer, list[Op | None]]  # None stands for a use outside the ops, such as a graph result


def find_readers(ops: Iterable[Op], used_elsewhere: Iterable[Buffer]) -> Readers:
    readers: Readers = {buffer: [None] for buffer in used_elsewhere}
    for op in ops:
        for buffer in op.inputs:
            readers.setdefault(buffer, []).append(op)
    return readers


def overwrite_args(base: View, value: View, part: View) -> dict[str, Any]:
    """Return the arguments with which `basic.overwrite` copies `base` and writes `value` to its `part`."""
    place = {"shape": part.shape, "strides": part.strides, "offset": part.offset}
    return {"base": base, "value": value, "layout": part.buffer.strides, **place}


def ops_needed_for(buffers: Iterable[Buffer], ops: list[Op]) -> list[Op]:
    needed, kept = set(buffers), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]


def setup_first(ops: Iterable[Op]) -> list[Op]:
    """Move the setup ops to the front, and otherwise keep the order."""
    return sorted(ops, key=lambda op: op.phase is not Phase.SETUP)
