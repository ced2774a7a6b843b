"""Partitions a graph's ops among the stages, and routes the tensors that cross stage boundaries."""

from dataclasses import dataclass, field

import torch

from csrun.compiler.codegen.tied_weights import assign_owners, stage_that_sums
from csrun.compiler.ir.buffers import Buffer, View, buffers_of
from csrun.compiler.ir.graph import Graph, InputKind, Op, Phase

Producers = dict[Buffer, tuple[int, Phase]]  # the stage and the phase that compute each buffer


def _by_phase() -> dict:
    return {phase: [] for phase in Phase}


@dataclass
class StageGraph:
    """The part of a graph that one stage runs, and the tensors that it receives and sends in each phase."""

    ops: dict[Phase, list[Op]] = field(default_factory=_by_phase)
    received: dict[Phase, list[Buffer]] = field(default_factory=_by_phase)
    sent: dict[Phase, list[Buffer]] = field(default_factory=_by_phase)
    outputs: dict[int, View] = field(default_factory=dict)
    gradients: dict[str, View] = field(default_factory=dict)  # of the weights that this stage updates
    writes: dict[Buffer, Buffer] = field(default_factory=dict)
    waits_for_later_readers: bool = False  # a later stage reads state that this or an earlier one updates
    # The runtime allocates these: `totals` are all-reduced, and `stored` tensors are in the weight store.
    totals: list[Buffer] = field(default_factory=list)
    stored: list[Buffer] = field(default_factory=list)
    layer_passes: list[list[Op]] = field(default_factory=list)  # the ops, grouped for weight streaming

    @property
    def all_ops(self) -> list[Op]:
        return [op for ops in self.ops.values() for op in ops]

    @property
    def accumulated(self) -> list[Buffer]:
        """The buffers that the micro-batches add to or fill in."""
        return list(dict.fromkeys(op.result for op in self.all_ops if op.accumulates))

    @property
    def results(self) -> list[Buffer]:
        views = [*self.outputs.values(), *self.gradients.values()]
        return [*buffers_of(views), *self.writes.values()]

    @property
    def inputs(self) -> list[Buffer]:
        """The buffers that the stage's ops read, and its results."""
        return [*(buffer for op in self.all_ops for buffer in op.inputs), *self.results]


def partition(
    graph: Graph, stage_of_region: list[int], num_stages: int, owners: dict[str, int] | None = None
) -> list[StageGraph]:
    """Return each stage's graph. `owners`, if given, fixes the stage that updates each weight."""
    stages = [StageGraph() for _ in range(num_stages)]
    producers: Producers = {}
    for op in (op for op in graph.ops if op.phase is not Phase.SETUP):
        if op.phase is Phase.FINISH:
            index = stage_that_sums(op.inputs, producers)
        else:
            index = stage_of_region[op.region]
        stages[index].ops[op.phase].append(op)
        producers |= dict.fromkeys(op.outputs, (index, op.phase))
    for index, view in enumerate([*graph.outputs, *filter(None, [graph.skipped_share])]):
        stages[stage_that_sums(buffers_of(view), producers)].outputs[index] = view
    assign_owners(graph, stages, producers, owners)
    for index, stage in enumerate(stages):
        local = {buffer for buffer, (producer, _) in producers.items() if producer == index}
        _copy_unsafe_gradients(graph, stage, local)
    _route(graph, stages, producers)
    return stages


def _copy_unsafe_gradients(graph: Graph, stage: StageGraph, local: set[Buffer]) -> None:
    """Copy each gradient that lacks its own memory in its weight's layout, since the update mutates it."""
    for name, view in stage.gradients.items():
        weight = graph.parameters[name]
        if not (view.buffer in local and view.covers_buffer and view.has_strides(weight.strides)):
            strides = torch.empty_like(
                torch.empty_strided(weight.shape, weight.strides, device="meta")
            ).stride()
            copy = Buffer(weight.shape, strides, view.dtype)
            origin = graph.ops[-1].origin
            stage.ops[Phase.FINISH].append(
                Op(torch.ops.aten.clone.default, {"self": view}, (copy,), origin, Phase.FINISH)
            )
            stage.gradients[name] = copy.whole
        local.discard(view.buffer)


def _route(graph: Graph, stages: list[StageGraph], producers: Producers) -> None:
    """Fill in `sent` and `received`. A tensor for a distant stage is forwarded by the stages in between."""
    batch = graph.inputs_of(InputKind.BATCH)
    stages[0].received[Phase.SETUP] = batch
    producers = producers | dict.fromkeys(batch, (0, Phase.SETUP))
    for phase in Phase:
        for index, stage in enumerate(stages):
            needs = [buffer for op in stage.ops[phase] for buffer in op.inputs]
            for buffer in needs + (stage.results if phase is Phase.FINISH else []):
                producer, produced_in = producers.get(buffer, (index, phase))
                upstream = Phase.BACKWARD if phase is Phase.WEIGHTS else phase
                message, direction = (produced_in, 1) if producer < index else (upstream, -1)
                for sender in range(producer, index, direction):
                    receiver = stages[sender + direction]
                    if not any(buffer in received for received in receiver.received.values()):
                        stages[sender].sent[message].append(buffer)
                        receiver.received[message].append(buffer)
