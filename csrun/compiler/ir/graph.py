"""One batch's work, as ops that read views of buffers and fill new buffers. Nothing is written twice."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, StrEnum
from functools import cached_property
from typing import Any

import torch

from csrun.compiler.ir.buffers import Buffer, View, buffers_of, leaves_of
from csrun.system import torch_private


class Phase(IntEnum):
    SETUP = 0  # once a batch, by every stage that needs the result
    FORWARD = 1  # for each micro-batch
    BACKWARD = 2
    WEIGHTS = 3  # the part of the backward pass that no other stage waits for
    FINISH = 4  # once a batch, on what the micro-batches added up


class Kernel(StrEnum):
    TORCH = "torch"
    ONEDNN = "oneDNN"
    GENERATED = "generated"


@dataclass(frozen=True)
class Origin:
    """Where in the model an op comes from. A backward op has the origin of its forward op."""

    layer: str
    call: int  # tells apart the calls of layers
    place: str  # file and line


@dataclass(eq=False)
class Op:
    target: Any  # a torch operator, or a function of `runtime.ops`
    args: dict[str, Any]  # by the operator's names, with views in place of tensors
    results: tuple[Buffer | None, ...]
    origin: Origin
    phase: Phase = Phase.FORWARD
    forward: "Op | None" = None  # for a backward op, the op that it differentiates
    region: int = 0
    kernel: Kernel = Kernel.TORCH
    rng_id: int | None = None  # tells apart the ops that draw random numbers
    written: tuple[str, ...] = ()  # arguments that it changes; it gets copies, which are its last results
    measures: tuple[tuple[int, int, Buffer], ...] = ()  # result, axis, and the scalar that takes its length
    # Boolean tensors that say where it has work to do, and which rows of a result it zeroes. See `liveness`.
    masks: dict[str, View] = field(default_factory=dict)
    clears: dict[int, View] = field(default_factory=dict)

    @property
    def schema(self) -> torch.FunctionSchema | None:
        """None for a function of `runtime.ops`."""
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
        needed = buffers_of([*self.args.values(), sized, *self.masks.values(), *self.clears.values()])
        return [buffer for buffer in needed if buffer not in self.outputs]

    @property
    def result(self) -> Buffer:
        return self.outputs[0]

    @cached_property
    def keyword_only(self) -> list[str]:
        arguments = self.schema.arguments if self.schema else []
        return [argument.name for argument in arguments if argument.kwarg_only and argument.name in self.args]

    @property
    def accumulates(self) -> bool:
        """Whether its result outlives the micro-batch, each of which fills or adds its part."""
        return self.name in ("accumulate", "accumulate_matmul", "collect")

    @cached_property
    def is_static(self) -> bool:
        values = leaves_of([*self.args.values(), *(buffer.whole for buffer in self.outputs)])
        return all(isinstance(value, View) and value.is_static for value in values)

    def with_operands(self, change: Callable[[View], View], **fields: Any) -> "Op":
        """A copy whose operands have gone through `change`, in the order of `operands`."""

        def visit(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [visit(item) for item in value]
            return change(value) if isinstance(value, View) else value

        return replace(self, args={name: visit(value) for name, value in self.args.items()}, **fields)


class InputKind(Enum):
    BATCH = "batch"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"


@dataclass(frozen=True)
class GraphInput:
    """A buffer that no op fills. Its key is a name in the model, or an index among its kind."""

    kind: InputKind
    key: str | int


@dataclass
class Graph:
    ops: list[Op]
    sources: dict[Buffer, GraphInput]
    outputs: list[View]  # the loss, then the tensors of host calls
    parameters: dict[str, View] = field(default_factory=dict)
    gradients: dict[str, View] = field(default_factory=dict)
    writes: dict[Buffer, Buffer] = field(default_factory=dict)  # the model's state, and its new contents
    skipped_share: View | None = None  # of a batch's arithmetic, where dead tokens are skipped
    skip_obstacle: str | None = None  # the line of the model that needs every token

    def pruned(self) -> "Graph":
        return replace(self, ops=ops_behind(self.results(), self.ops))

    def results(self) -> list[Buffer]:
        return [
            *buffers_of([self.outputs, self.skipped_share, *self.gradients.values()]),
            *self.writes.values(),
        ]

    def makers(self) -> dict[Buffer, Op]:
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
        """The buffers that differ from batch to batch even with the weights fixed."""
        noise = [buffer for op in self.ops if op.rng_id is not None for buffer in op.outputs]
        return self.downstream_of([*self.inputs_of(InputKind.BATCH), *noise])

    def from_weights(self) -> set[Buffer]:
        return self.downstream_of(self.inputs_of(InputKind.PARAMETER))

    def flowing(self) -> set[Buffer]:
        """Activations and their gradients: what depends on both the data and the weights."""
        return self.from_data() & self.from_weights()


Readers = dict[Buffer, list[Op | None]]  # None stands for a use that is no op, such as a result


def find_readers(ops: Iterable[Op], used_elsewhere: Iterable[Buffer]) -> Readers:
    readers: Readers = {buffer: [None] for buffer in used_elsewhere}
    for op in ops:
        for buffer in op.inputs:
            readers.setdefault(buffer, []).append(op)
    return readers


def overwrite_args(base: View, value: View, part: View) -> dict[str, Any]:
    """The arguments of `basic.overwrite` that put `value` at `part` of a buffer filled from `base`."""
    place = {"shape": part.shape, "strides": part.strides, "offset": part.offset}
    return {"base": base, "value": value, "layout": part.buffer.strides, **place}


def ops_behind(buffers: Iterable[Buffer], ops: list[Op]) -> list[Op]:
    """Those of `ops` that it takes to fill the buffers, in their order."""
    needed, kept = set(buffers), []
    for op in reversed(ops):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return kept[::-1]
