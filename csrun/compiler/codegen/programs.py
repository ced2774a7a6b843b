"""Builds the stage programs for one shape of batch, and the wiring that connects them."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import torch

from csrun.compiler import cache
from csrun.compiler.codegen.cpp.library import Library
from csrun.compiler.codegen.emit import emit_stage
from csrun.compiler.codegen.partition import StagePart, partition
from csrun.compiler.identity import sharing_key
from csrun.compiler.ir.buffers import Buffer
from csrun.compiler.ir.graph import Graph, Phase
from csrun.compiler.passes.lowering import reorder, reorder_for_streaming
from csrun.compiler.passes.streaming import stored_buffers, turns
from csrun.compiler.planning.units import assign_kernels, units_of
from csrun.errors import UserError
from csrun.plan.plan import Plan
from csrun.plan.wiring import CONSTANTS_FILE, Boundary, Message, Slot, Wiring, program_file


def build_programs(
    folder: Path,
    graph: Graph,
    constants: dict[int, torch.Tensor],
    plan: Plan,
    owners: dict[str, int] | None = None,
    libraries: Iterable[Path] = (),
) -> None:
    """`graph` is already lowered. The folders `libraries` may hold its generated code, built already."""
    if plan.streams_weights:
        graph, layer_starts = reorder_for_streaming(graph)
    else:
        stage_starts = [stage.first_region for stage in plan.stages]
        graph = reorder(graph, plan.regions, stage_starts, recomputes=plan.recomputes)
    assign_kernels(units_of(graph, {}, generates_code=plan.generated_code), plan.kernels)
    parts = partition(graph, plan.stage_of_region, plan.num_stages, owners)
    for part in parts:
        if plan.num_systems > 1 and plan.num_micro_batches > 1:
            part.totals = sorted(part.gathered, key=lambda total: str(total.dtype))  # to add up in runs
        if plan.streams_weights:
            part.turns = turns(part.all_ops, layer_starts)
            summed = set(part.totals)
            part.stored = [b for b in stored_buffers(part.turns, part.results) if b not in summed]
    library = Library()
    for index, part in enumerate(parts):
        program = emit_stage(index, part, graph.sources, library, plan.num_micro_batches)
        program_file(folder, index).write_text(program, encoding="utf-8")
    if plan.generated_code:
        siblings = filter(cache.is_intact, folder.parent.glob("[0-9]*"))  # for other shapes of batch
        library.build(folder, itertools.chain(libraries, siblings))
    if constants:
        with (folder / CONSTANTS_FILE).open("wb") as file:
            torch.save({key: tensor.detach() for key, tensor in constants.items()}, file)
    Wiring(
        batch_size=plan.batch_size,
        num_micro_batches=plan.num_micro_batches,
        batch=_message(parts[0].received[Phase.SETUP]),
        boundaries=tuple(_boundary(part, training=plan.mode == "train") for part in parts[:-1]),
        outputs=tuple(tuple(part.outputs) for part in parts),
        owners={name: index for index, part in enumerate(parts) for name in part.gradients},
        totals=tuple(_message(part.totals) for part in parts),
        stored=_message(parts[0].stored),
        tells_skipped_share=graph.skipped_share is not None,
        sharing=sharing_key(graph, parts),
    ).write(folder)


def _boundary(part: StagePart, *, training: bool) -> Boundary:
    # Even an empty message says that the later stages are done with the state that this one will change.
    finishes = part.received[Phase.FINISH] or part.lends_state
    return Boundary(
        setup=_message(part.sent[Phase.SETUP]),
        forward=_message(part.sent[Phase.FORWARD]),
        backward=_message(part.received[Phase.BACKWARD]) if training else None,
        finish=_message(part.received[Phase.FINISH]) if finishes else None,
    )


def _message(buffers: list[Buffer]) -> Message:
    if not all(buffer.whole.is_static for buffer in buffers):
        raise UserError("A tensor whose shape depends on the data would cross stages. Set num_stages to 1.")
    return tuple(Slot(b.shape, b.strides, str(b.dtype).removeprefix("torch.")) for b in buffers)
