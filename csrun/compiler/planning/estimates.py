"""The time and the memory that a shape of plan would take."""

import bisect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from csrun.compiler.ir.buffers import View
from csrun.compiler.ir.graph import Graph, InputKind, Phase
from csrun.compiler.passes.lowering import reorder, reorder_for_streaming
from csrun.compiler.passes.streaming import layer_starts
from csrun.compiler.planning.memory import stage_bytes, streamed_bytes
from csrun.compiler.planning.units import Unit, memory_seconds, shared_among, units_of
from csrun.plan.cuts import balanced_cuts
from csrun.plan.plan import Region
from csrun.plan.schedule import StageTimes, batch_seconds

BATCH_SECONDS, PASS_SECONDS, MESSAGE_SECONDS = 80e-6, 15e-6, 30e-6  # the engine's own Python
INPUT_SECONDS, INPUT_BYTES_PER_SECOND = 120e-6, 2.5e9  # a fast loader, which shares the cores
STORE_BYTES_PER_SECOND = 4e9  # to map a cached file's pages in again
NETWORK_SECONDS, NETWORK_BYTES_PER_SECOND = 300e-6, 1.25e9  # 10 Gbit/s Ethernet
_COLUMNS = {Phase.FORWARD: 0, Phase.BACKWARD: 1, Phase.WEIGHTS: 2}  # of StageTimes; all else is `fixed`

Cost = Callable[[Unit, int], float]


class Candidate(NamedTuple):
    parts: int  # the micro-batches of all the systems together
    stages: int
    systems: int  # on each node
    nodes: int
    cores: int  # of each node
    recomputes: bool = False
    streams: bool = False
    spare_cores: int = 0  # left to the input workers

    @property
    def threads(self) -> int:
        return max(1, (self.cores - self.spare_cores) // (self.systems * self.stages))

    @property
    def has_threads_on_every_core(self) -> bool:
        """Then a kernel's threads all wait for the one whose core another process has taken."""
        return self.threads > 1 and self.threads * self.systems * self.stages == self.cores

    @property
    def share(self) -> int:
        """The most micro-batches that a system takes."""
        return math.ceil(self.parts / (self.systems * self.nodes))


class Estimate(NamedTuple):
    seconds: float  # from one batch to the next
    stage_starts: list[int]  # each stage's first region
    busy: list[float]


@dataclass
class Estimator:
    regions: tuple[Region, ...]
    generates_code: bool
    lowered: dict[int, Graph] = field(default_factory=dict)  # by the number of micro-batches
    masks: dict[int, dict[View, Tensor]] = field(default_factory=dict)  # likewise; if missing, all true
    _arranged: dict[tuple, tuple[Graph, list[Unit]]] = field(default_factory=dict)
    _rows: dict[tuple, list[list[float]]] = field(default_factory=dict)
    _readers: dict[int, list[set[int]]] = field(default_factory=dict)

    def units(self, shape: Candidate) -> list[Unit]:
        return self._arrange(shape)[1]

    def time(self, shape: Candidate, cost: Cost) -> Estimate:
        graph, rows = self._arrange(shape)[0], self._region_times(shape, cost)
        training = bool(graph.gradients)
        stage_starts = balanced_cuts([StageTimes(*row).busy(shape.share) for row in rows], shape.stages)
        a_pass = PASS_SECONDS + MESSAGE_SECONDS * (shape.stages > 1)
        times = []
        for first, end in itertools.pairwise([*stage_starts, len(rows)]):
            adding_up = _adding_up_seconds(shape, _weight_bytes(self.regions[first:end]))
            overhead = [a_pass, a_pass * training, 0.0, BATCH_SECONDS + adding_up]
            times.append(StageTimes(*map(sum, zip(overhead, *rows[first:end], strict=True))))
        busy = [stage.busy(shape.share) for stage in times]
        batch_bytes = sum(buffer.nbytes for buffer in graph.inputs_of(InputKind.BATCH))
        loading = INPUT_SECONDS + batch_bytes / INPUT_BYTES_PER_SECOND
        joins = self._shares_weights(shape.parts, stage_starts)
        seconds = batch_seconds(times, shape.share, training=training, joins=joins)
        if shape.has_threads_on_every_core:
            seconds += loading
        crowded = (shape.systems * sum(busy) + loading) / shape.cores
        return Estimate(max(seconds, crowded, loading), stage_starts, busy)

    def memory(self, shape: Candidate, stage_starts: list[int]) -> list[int]:
        """For each stage, in all the systems of a node."""
        graph = self._arrange(shape)[0]
        if shape.streams:
            return [shape.systems * streamed_bytes(graph, layer_starts(self.lowered[shape.parts]))]
        needs = stage_bytes(graph, self.regions, stage_starts, shape.share)
        spans = [
            self.regions[first:end] for first, end in itertools.pairwise([*stage_starts, len(self.regions)])
        ]
        # The systems have their own gradients, but share the weights and the optimizer's state.
        shared = [sum(region.state_bytes for region in span) - _weight_bytes(span) for span in spans]
        return [need + (shape.systems - 1) * (need - once) for need, once in zip(needs, shared, strict=True)]

    def _arrange(self, shape: Candidate) -> tuple[Graph, list[Unit]]:
        """The graph as it will run, but for the runs of recomputing that the stages' cuts will add."""
        if (key := _arrangement(shape)) not in self._arranged:
            graph = self.lowered[shape.parts]
            if shape.streams:
                graph, _ = reorder_for_streaming(graph)
            else:
                graph = reorder(graph, self.regions, [0] * shape.stages, recomputes=shape.recomputes)
            masks = self.masks.get(shape.parts, {})
            self._arranged[key] = graph, units_of(graph, masks, generates_code=self.generates_code)
        return self._arranged[key]

    def _region_times(self, shape: Candidate, cost: Cost) -> list[list[float]]:
        if (key := (_arrangement(shape), shape.threads, cost)) not in self._rows:
            graph, units = self._arrange(shape)
            training, threads = bool(graph.gradients), shape.threads
            rows = []
            for region in self.regions:
                # The update reads all of a region's state and writes most of it.
                update = shared_among(1.5 * memory_seconds(region.state_bytes), threads)
                update += shape.streams * region.state_bytes / STORE_BYTES_PER_SECOND
                fetch = shape.streams * _weight_bytes([region]) / STORE_BYTES_PER_SECOND
                rows.append([fetch, 2 * fetch * training, 0.0, update * training])
            weight_bytes = _weight_bytes(self.regions)
            for unit in units:
                seconds = cost(unit, threads) + unit.reload_seconds(weight_bytes) / threads
                rows[unit.ops[0].region][_COLUMNS.get(unit.ops[0].phase, 3)] += seconds
            self._rows[key] = rows
        return self._rows[key]

    def _shares_weights(self, parts: int, stage_starts: list[int]) -> bool:
        if len(stage_starts) > 1 and parts not in self._readers:
            graph = self.lowered[parts]
            readers = graph.readers()
            weights = (graph.parameters[name].buffer for name in graph.gradients)
            self._readers[parts] = [{op.region for op in readers.get(w, []) if op} for w in weights]
        spans = self._readers.get(parts, [])
        return any(len({bisect.bisect(stage_starts, region) for region in regions}) > 1 for regions in spans)


def _arrangement(shape: Candidate) -> tuple:
    return shape.parts, shape.stages > 1, shape.recomputes, shape.streams


def _weight_bytes(regions: tuple[Region, ...] | list[Region]) -> int:
    return 4 * sum(region.parameters for region in regions)


def _adding_up_seconds(shape: Candidate, gradient_bytes: int) -> float:
    """Gradients are zeroed, added up a tree of the node's systems, and passed around a ring of the nodes."""
    if shape.systems * shape.nodes == 1:
        return 0.0
    levels, hops = math.ceil(math.log2(shape.systems)), 2 * (shape.nodes - 1)
    within = (1 + 2 * levels) * memory_seconds(gradient_bytes) + 2 * levels * MESSAGE_SECONDS
    return within + hops * (NETWORK_SECONDS + gradient_bytes / shape.nodes / NETWORK_BYTES_PER_SECOND)
