"""Builds the stage programs for one batch shape, and the wiring that connects them."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import torch

from csrun.compiler import cache
from csrun.compiler.codegen.cpp.library import Library, build_library
from csrun.compiler.codegen.emit import Emitter
from csrun.compiler.codegen.partition import partition
from csrun.compiler.codegen.tied_weights import sharing_key
from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, Phase
from csrun.compiler.ir.stage_graph import StageGraph
from csrun.compiler.passes.reordering import reorder
from csrun.compiler.passes.streaming import layer_starts, split_into_layer_passes, stored_buffers
from csrun.compiler.planning.units import assign_kernels, units_of
from csrun.errors import CannotCompile
from csrun.plan.plan import Plan
from csrun.plan.wiring import CONSTANTS_FILE, Boundary, Message, Slot, Wiring, program_file


def build_programs(
    folder: Path,
    lowered: Graph,
    constants: dict[int, torch.Tensor],
    plan: Plan,
    owners: dict[str, int],
    libraries: Iterable[Path],
) -> None:
    """Write the programs, the C++ library, the constants and the wiring for a lowered graph to `folder`.

    `libraries` are folders that may hold a library with the needed kernels, which saves building it again.
    """
    starts = [stage.first_region for stage in plan.stages]
    graph = reorder(lowered, plan.regions, starts, recomputes=plan.recomputes, streams=plan.streams_weights)
    assign_kernels(units_of(graph, {}, codegen=plan.generated_code), plan.kernels)
    stages = partition(graph, plan.stage_of_region, plan.num_stages, owners)
    for stage in stages:
        if plan.num_systems > 1 and plan.num_micro_batches > 1:
            # Sorted by dtype, so that neighbouring totals can be all-reduced as one tensor.
            stage.totals = sorted(stage.accumulated, key=lambda total: str(total.dtype))
        if plan.streams_weights:
            stage.layer_passes = split_into_layer_passes(stage.all_ops, layer_starts(lowered))
            summed = set(stage.totals)
            stage.stored = [b for b in stored_buffers(stage.layer_passes, stage.results) if b not in summed]
    library: Library = {}
    for index, stage in enumerate(stages):
        program = Emitter(stage, graph.sources, library, plan.num_micro_batches).program(index)
        program_file(folder, index).write_text(program, encoding="utf-8")
    if plan.generated_code:
        siblings = filter(cache.is_intact, folder.parent.glob("[0-9]*"))  # other batch shapes
        build_library(library, folder, itertools.chain(libraries, siblings))
    if constants:
        with (folder / CONSTANTS_FILE).open("wb") as file:
            torch.save({key: tensor.detach() for key, tensor in constants.items()}, file)
    Wiring(
        batch_size=plan.batch_size,
        num_micro_batches=plan.num_micro_batches,
        batch=_message(stages[0].received[Phase.SETUP]),
        boundaries=tuple(_boundary(stage, training=plan.mode == "train") for stage in stages[:-1]),
        outputs=tuple(tuple(stage.outputs) for stage in stages),
        owners={name: index for index, stage in enumerate(stages) for name in stage.gradients},
        writes=tuple(tuple(str(graph.sources[b].key) for b in stage.writes) for stage in stages),
        totals=tuple(_message(stage.totals) for stage in stages),
        stored=_message(stages[0].stored),
        tells_skipped_share=graph.skipped_share is not None,
        sharing=sharing_key(graph, stages),
    ).write(folder)


def _boundary(stage: StageGraph, *, training: bool) -> Boundary:
    # Even an empty finish message is needed, as the signal that later stages have read the old weights.
    finishes = stage.received[Phase.FINISH] or stage.waits_for_later_readers
    return Boundary(
        setup=_message(stage.sent[Phase.SETUP]),
        forward=_message(stage.sent[Phase.FORWARD]),
        backward=_message(stage.received[Phase.BACKWARD]) if training else None,
        finish=_message(stage.received[Phase.FINISH]) if finishes else None,
    )


def _message(buffers: list[Buffer]) -> Message:
    if not all(buffer.whole.is_static for buffer in buffers):
        raise CannotCompile(
            "A tensor whose shape depends on the data would cross stages. Set num_stages to 1."
        )
    return tuple(Slot(b.shape, b.strides, str(b.dtype).removeprefix("torch.")) for b in buffers)
