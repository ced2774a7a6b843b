"""One stage's part of the IR, as codegen/partition.py makes it."""

from dataclasses import dataclass, field

from csrun.compiler.ir.buffers import Buffer, View, buffers_of
from csrun.compiler.ir.graph import Op, Phase

Locations = dict[Buffer, tuple[int, Phase]]  # the stage and the phase that compute each buffer


def _by_phase() -> dict[Phase, list]:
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
