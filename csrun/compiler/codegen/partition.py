"""Deals a graph's ops to the stages, and finds what must cross each boundary between them."""

from dataclasses import dataclass, field

import torch

from csrun.compiler.ir.buffers import Buffer, View, buffers_of
from csrun.compiler.ir.graph import Graph, InputKind, Op, Phase, ops_behind
from csrun.errors import UserError


def _by_phase() -> dict:
    return {phase: [] for phase in Phase}


@dataclass
class StagePart:
    ops: dict[Phase, list[Op]] = field(default_factory=_by_phase)
    received: dict[Phase, list[Buffer]] = field(default_factory=_by_phase)
    sent: dict[Phase, list[Buffer]] = field(default_factory=_by_phase)
    outputs: dict[int, View] = field(default_factory=dict)
    gradients: dict[str, View] = field(default_factory=dict)  # of the weights that this stage updates
    writes: dict[Buffer, Buffer] = field(default_factory=dict)
    lends_state: bool = False  # a later stage reads state that this one or an earlier one changes
    # The engine finds the memory for these two, since other systems or the store must reach it.
    totals: list[Buffer] = field(default_factory=list)
    stored: list[Buffer] = field(default_factory=list)
    turns: list[list[Op]] = field(default_factory=list)  # all the ops again, under weight streaming

    @property
    def all_ops(self) -> list[Op]:
        return [op for ops in self.ops.values() for op in ops]

    @property
    def gathered(self) -> list[Buffer]:
        """What the micro-batches add up or fill in."""
        return list(dict.fromkeys(op.result for op in self.all_ops if op.accumulates))

    @property
    def results(self) -> list[Buffer]:
        views = [*self.outputs.values(), *self.gradients.values()]
        return [*buffers_of(views), *self.writes.values()]


def partition(
    graph: Graph, stage_of_region: list[int], num_stages: int, owners: dict[str, int] | None = None
) -> list[StagePart]:
    """`owners` fixes the stage that updates each weight; otherwise it is the first to need that weight."""
    parts = [StagePart() for _ in range(num_stages)]
    setup = [op for op in graph.ops if op.phase is Phase.SETUP]
    homes: dict[Buffer, tuple[int, Phase]] = {}
    for op in (op for op in graph.ops if op.phase is not Phase.SETUP):
        # Finishing work flows to the first stage involved, which is the last to end its backward passes.
        stage = _first_home(op.inputs, homes) if op.phase is Phase.FINISH else stage_of_region[op.region]
        parts[stage].ops[op.phase].append(op)
        homes |= dict.fromkeys(op.outputs, (stage, op.phase))
    for index, view in enumerate([*graph.outputs, *filter(None, [graph.skipped_share])]):
        parts[_first_home(buffers_of(view), homes)].outputs[index] = view
    _assign_state(graph, parts, setup, homes, owners)
    for stage, part in enumerate(parts):
        _own_gradients(graph, part, {buffer for buffer, (home, _) in homes.items() if home == stage})
    _route(graph, parts, homes)
    return parts


def _first_home(buffers: list[Buffer], homes: dict[Buffer, tuple[int, Phase]]) -> int:
    return min((homes[buffer][0] for buffer in buffers if buffer in homes), default=0)


def _needs(part: StagePart) -> list[Buffer]:
    return [*(buffer for op in part.all_ops for buffer in op.inputs), *part.results]


def _assign_state(
    graph: Graph, parts: list[StagePart], setup: list[Op], homes: dict, owners: dict[str, int] | None
) -> None:
    """A piece of state is changed by the first stage that reads it, after all the others have read it."""
    changes = [(graph.parameters[name].buffer, view.buffer) for name, view in graph.gradients.items()]
    owner: dict[Buffer, int] = {}
    for state, new in [*changes, *graph.writes.items()]:
        owner[state] = min(owner.get(state, len(parts) - 1), _first_home([new], homes))
    fixed = {graph.parameters[name].buffer: stage for name, stage in (owners or {}).items()}
    owner = fixed | {state: min(stage, fixed.get(state, stage)) for state, stage in owner.items()}
    while True:  # giving a stage a weight can give it setup work that reads another
        for stage, part in enumerate(parts):
            part.gradients = {
                n: g for n, g in graph.gradients.items() if owner[graph.parameters[n].buffer] == stage
            }
            part.writes = {state: new for state, new in graph.writes.items() if owner[state] == stage}
            part.ops[Phase.SETUP] = []
            part.ops[Phase.SETUP] = ops_behind(_needs(part), setup)
        reads = [(stage, b) for stage, part in enumerate(parts) for b in _needs(part) if b in owner]
        early = {state: stage for stage, state in reversed(reads) if stage < owner[state]}
        if not early:
            break
        owner |= early
    if moved := [
        graph.sources[state].key for state in owner if fixed.get(state, owner[state]) != owner[state]
    ]:
        raise UserError(
            f"The model then uses `{moved[0]}` in an earlier stage. Set runconfig.num_stages to 1."
        )
    for stage, state in reads:
        for between in parts[owner[state] : stage]:
            between.lends_state = True


def _own_gradients(graph: Graph, part: StagePart, local: set[Buffer]) -> None:
    """The update changes gradients in place, so each needs its own memory, laid out like its weight."""
    for name, view in part.gradients.items():
        weight = graph.parameters[name]
        if not (view.buffer in local and view.covers_buffer and view.has_strides(weight.strides)):
            strides = torch.empty_like(
                torch.empty_strided(weight.shape, weight.strides, device="meta")
            ).stride()
            copy = Buffer(weight.shape, strides, view.dtype)
            origin = graph.ops[-1].origin
            part.ops[Phase.FINISH].append(
                Op(torch.ops.aten.clone.default, {"self": view}, (copy,), origin, Phase.FINISH)
            )
            part.gradients[name] = copy.whole
        local.discard(view.buffer)


def _route(graph: Graph, parts: list[StagePart], homes: dict[Buffer, tuple[int, Phase]]) -> None:
    """Stages talk only to their neighbours, and pass on what a farther one needs."""
    batch = graph.inputs_of(InputKind.BATCH)
    parts[0].received[Phase.SETUP] = batch
    homes = homes | dict.fromkeys(batch, (0, Phase.SETUP))
    for phase in Phase:
        for stage, part in enumerate(parts):
            needs = [buffer for op in part.ops[phase] for buffer in op.inputs]
            for buffer in needs + (part.results if phase is Phase.FINISH else []):
                home, made_in = homes.get(buffer, (stage, phase))
                upstream = Phase.BACKWARD if phase is Phase.WEIGHTS else phase
                message, direction = (made_in, 1) if home < stage else (upstream, -1)
                for sender in range(home, stage, direction):
                    receiver = parts[sender + direction]
                    if not any(buffer in received for received in receiver.received.values()):
                        parts[sender].sent[message].append(buffer)
                        receiver.received[message].append(buffer)
