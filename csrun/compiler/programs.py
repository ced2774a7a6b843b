"""Builds the stage programs for one shape of batch, and the wiring that connects them."""

from pathlib import Path

import torch

from csrun.compiler.emit import emit_stage
from csrun.compiler.graph import Buffer, Graph, Phase
from csrun.compiler.native.library import Library
from csrun.compiler.partition import StagePart, partition
from csrun.compiler.passes.lowering import reorder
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
) -> None:
    """`graph` is already lowered to the plan's micro-batches."""
    graph = reorder(
        graph, plan.regions, [stage.first_region for stage in plan.stages], recomputes=plan.recomputes
    )
    assign_kernels(units_of(graph.ops, generates_code=plan.generated_code), plan.kernels)
    parts = partition(graph, plan.stage_of_region, plan.num_stages, owners)
    library = Library()
    for index, part in enumerate(parts):
        program = emit_stage(index, part, graph.sources, library, plan.num_micro_batches)
        program_file(folder, index).write_text(program, encoding="utf-8")
    if plan.generated_code:
        library.build(folder, with_update=plan.mode == "train")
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
