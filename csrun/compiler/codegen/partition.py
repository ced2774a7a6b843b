"""Partitions a graph's ops among the stages, and routes the tensors that cross stage boundaries."""

import torch

from csrun.compiler.codegen.tied_weights import assign_owners, stage_that_sums
from csrun.compiler.ir.buffers import Buffer, buffers_of
from csrun.compiler.ir.graph import Graph, InputKind, Op, Phase
from csrun.compiler.ir.stage_graph import Locations, StageGraph


def partition(
    graph: Graph, stage_of_region: list[int], num_stages: int, owners: dict[str, int]
) -> list[StageGraph]:
    """Return each stage's graph. `owners` fixes the stage that updates each weight, and may be empty."""
    stages = [StageGraph() for _ in range(num_stages)]
    locations: Locations = {}
    for op in (op for op in graph.ops if op.phase is not Phase.SETUP):
        if op.phase is Phase.FINISH:
            index = stage_that_sums(op.inputs, locations)
        else:
            index = stage_of_region[op.region]
        stages[index].ops[op.phase].append(op)
        locations |= dict.fromkeys(op.outputs, (index, op.phase))
    for index, view in enumerate([*graph.outputs, *filter(None, [graph.skipped_share])]):
        stages[stage_that_sums(buffers_of(view), locations)].outputs[index] = view
    assign_owners(graph, stages, locations, owners)
    for index, stage in enumerate(stages):
        local = {buffer for buffer, (producer, _) in locations.items() if producer == index}
        _copy_unsafe_gradients(graph, stage, local)
    _route(graph, stages, locations)
    return stages


def _copy_unsafe_gradients(graph: Graph, stage: StageGraph, local: set[Buffer]) -> None:
    """Copy a gradient that shares memory or has other strides than its weight. The update changes it."""
    for name, view in stage.gradients.items():
        weight = graph.parameters[name]
        if not (view.buffer in local and view.covers_buffer and view.has_strides(weight.strides)):
            like_weight = torch.empty_strided(weight.shape, weight.strides, device="meta")
            copy = Buffer(weight.shape, torch.empty_like(like_weight).stride(), view.dtype)
            op = Op(torch.ops.aten.clone.default, {"self": view}, (copy,), graph.ops[-1].origin, Phase.FINISH)
            stage.ops[Phase.FINISH].append(op)
            stage.gradients[name] = copy.whole
        local.discard(view.buffer)


def _route(graph: Graph, stages: list[StageGraph], locations: Locations) -> None:
    """Fill in `sent` and `received`. A tensor for a distant stage is forwarded by the stages in between."""
    batch = graph.inputs_of(InputKind.BATCH)
    stages[0].received[Phase.SETUP] = batch
    locations = locations | dict.fromkeys(batch, (0, Phase.SETUP))
    for phase in Phase:
        for index, stage in enumerate(stages):
            needs = [buffer for op in stage.ops[phase] for buffer in op.inputs]
            for buffer in needs + (stage.results if phase is Phase.FINISH else []):
                producer, produced_in = locations.get(buffer, (index, phase))
                upstream = Phase.BACKWARD if phase is Phase.WEIGHTS else phase
                message, direction = (produced_in, 1) if producer < index else (upstream, -1)
                for sender in range(producer, index, direction):
                    receiver = stages[sender + direction]
                    if not any(buffer in received for received in receiver.received.values()):
                        stages[sender].sent[message].append(buffer)
                        receiver.received[message].append(buffer)
