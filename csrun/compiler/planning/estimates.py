"""The cost model: estimates the time and memory of a candidate plan, here and on larger machines."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from csrun.compiler.ir.buffers import View
from csrun.compiler.ir.graph import Graph, InputKind, Phase
from csrun.compiler.passes.lowering import reorder, reorder_for_streaming
from csrun.compiler.passes.streaming import layer_starts
from csrun.compiler.planning.memory import stage_bytes, streamed_bytes
from csrun.compiler.planning.units import Unit, memory_seconds, parallel_seconds, units_of
from csrun.plan.cuts import balanced_cuts
from csrun.plan.plan import SYSTEM_COUNTS, Forecast, Region
from csrun.plan.schedule import StageTimes, batch_seconds

BATCH_SECONDS, PASS_SECONDS, MESSAGE_SECONDS = 80e-6, 15e-6, 30e-6  # overheads of the runtime's Python
INPUT_SECONDS, INPUT_BYTES_PER_SECOND = 120e-6, 2.5e9  # a fast data loader on the same cores
STORE_BYTES_PER_SECOND = 4e9  # to map a cached file's pages in again
NETWORK_SECONDS, NETWORK_BYTES_PER_SECOND = 300e-6, 1.25e9  # 10 Gbit/s Ethernet
_STAGE_TIMES_INDEX = {Phase.FORWARD: 0, Phase.BACKWARD: 1, Phase.WEIGHTS: 2}  # other phases count as `fixed`

FORECAST_MACHINES = (*((1, cores) for cores in (2, 4, 8, 16, 32, 64)), (2, 16), (4, 16), (8, 16), (16, 16))
MICRO_BATCHES_PER_STAGE = 4  # enough to keep a pipeline full

CostFunction = Callable[[Unit, int], float]  # the seconds that a unit takes on that many threads


class Candidate(NamedTuple):
    """The choices that make up a possible plan. The stage boundaries and kernels follow from them."""

    num_micro_batches: int  # over all systems
    stages: int
    systems: int  # data-parallel replicas on each node
    nodes: int
    cores: int  # on each node
    recomputes: bool = False
    streams_weights: bool = False
    spare_cores: int = 0  # left to the input workers

    @property
    def threads(self) -> int:
        return max(1, (self.cores - self.spare_cores) // (self.systems * self.stages))

    @property
    def has_threads_on_every_core(self) -> bool:
        """Whether multi-threaded kernels fill all cores, so that any other busy process stalls them."""
        return self.threads > 1 and self.threads * self.systems * self.stages == self.cores

    @property
    def micro_batches_per_system(self) -> int:
        """The largest number of micro-batches that one system runs."""
        return math.ceil(self.num_micro_batches / (self.systems * self.nodes))


class Estimate(NamedTuple):
    seconds: float  # from one batch to the next
    stage_starts: list[int]  # each stage's first region
    busy: list[float]  # each stage's seconds of work in one batch


@dataclass
class Estimator:
    """Estimates candidates for one model, and caches the work that candidates have in common."""

    regions: tuple[Region, ...]
    generates_code: bool
    lowered: dict[int, Graph] = field(default_factory=dict)  # by the number of micro-batches
    masks: dict[int, dict[View, Tensor]] = field(default_factory=dict)  # likewise; a missing mask is all true
    _reordered: dict[tuple, tuple[Graph, list[Unit]]] = field(default_factory=dict)
    _region_times_cache: dict[tuple, list[list[float]]] = field(default_factory=dict)
    _weight_readers: dict[int, list[set[int]]] = field(default_factory=dict)

    def units(self, candidate: Candidate) -> list[Unit]:
        return self._reorder(candidate)[1]

    def time(self, candidate: Candidate, cost: CostFunction) -> Estimate:
        """Balance the regions over the candidate's stages, and estimate the time per batch."""
        graph, rows = self._reorder(candidate)[0], self._region_times(candidate, cost)
        training = bool(graph.gradients)
        stage_starts = balanced_cuts(
            [StageTimes(*row).busy(candidate.micro_batches_per_system) for row in rows], candidate.stages
        )
        pass_overhead = PASS_SECONDS + MESSAGE_SECONDS if candidate.stages > 1 else PASS_SECONDS
        times = []
        for first, end in itertools.pairwise([*stage_starts, len(rows)]):
            all_reduce = _all_reduce_seconds(candidate, _weight_bytes(self.regions[first:end]))
            overhead = [pass_overhead, pass_overhead if training else 0.0, 0.0, BATCH_SECONDS + all_reduce]
            times.append(StageTimes(*map(sum, zip(overhead, *rows[first:end], strict=True))))
        busy = [stage.busy(candidate.micro_batches_per_system) for stage in times]
        batch_bytes = sum(buffer.nbytes for buffer in graph.inputs_of(InputKind.BATCH))
        loading = INPUT_SECONDS + batch_bytes / INPUT_BYTES_PER_SECOND
        has_tied_weights = self._ties_weights_across_stages(candidate.num_micro_batches, stage_starts)
        seconds = batch_seconds(
            times, candidate.micro_batches_per_system, training=training, has_tied_weights=has_tied_weights
        )
        if candidate.has_threads_on_every_core:
            seconds += loading
        all_cores_busy = (candidate.systems * sum(busy) + loading) / candidate.cores
        return Estimate(max(seconds, all_cores_busy, loading), stage_starts, busy)

    def memory(self, candidate: Candidate, stage_starts: list[int]) -> list[int]:
        """Return the peak bytes of each stage, summed over the systems of a node."""
        graph = self._reorder(candidate)[0]
        if candidate.streams_weights:
            return [
                candidate.systems
                * streamed_bytes(graph, layer_starts(self.lowered[candidate.num_micro_batches]))
            ]
        needs = stage_bytes(graph, self.regions, stage_starts, candidate.micro_batches_per_system)
        spans = [
            self.regions[first:end] for first, end in itertools.pairwise([*stage_starts, len(self.regions)])
        ]
        # The systems have their own gradients, but micro_batches_per_system the weights and the optimizer's state.
        shared = [sum(region.state_bytes for region in span) - _weight_bytes(span) for span in spans]
        return [
            need + (candidate.systems - 1) * (need - once) for need, once in zip(needs, shared, strict=True)
        ]

    def _reorder(self, candidate: Candidate) -> tuple[Graph, list[Unit]]:
        """Return the reordered graph and its units. The stage boundaries are not known yet, and are ignored."""
        if (key := _reordering_key(candidate)) not in self._reordered:
            graph = self.lowered[candidate.num_micro_batches]
            if candidate.streams_weights:
                graph, _ = reorder_for_streaming(graph)
            else:
                graph = reorder(graph, self.regions, [0] * candidate.stages, recomputes=candidate.recomputes)
            masks = self.masks.get(candidate.num_micro_batches, {})
            self._reordered[key] = graph, units_of(graph, masks, generates_code=self.generates_code)
        return self._reordered[key]

    def _region_times(self, candidate: Candidate, cost: CostFunction) -> list[list[float]]:
        """Return the fields of `StageTimes` for each region."""
        if (key := (_reordering_key(candidate), candidate.threads, cost)) not in self._region_times_cache:
            graph, units = self._reorder(candidate)
            training, threads = bool(graph.gradients), candidate.threads
            rows = []
            for region in self.regions:
                # The update reads all of a region's state and writes most of it.
                update = parallel_seconds(1.5 * memory_seconds(region.state_bytes), threads)
                fetch = 0.0
                if candidate.streams_weights:
                    update += region.state_bytes / STORE_BYTES_PER_SECOND
                    fetch = _weight_bytes([region]) / STORE_BYTES_PER_SECOND
                rows.append([fetch, 2 * fetch, 0.0, update] if training else [fetch, 0.0, 0.0, 0.0])
            weight_bytes = _weight_bytes(self.regions)
            for unit in units:
                seconds = cost(unit, threads) + unit.reload_seconds(weight_bytes) / threads
                rows[unit.ops[0].region][_STAGE_TIMES_INDEX.get(unit.ops[0].phase, 3)] += seconds
            self._region_times_cache[key] = rows
        return self._region_times_cache[key]

    def _ties_weights_across_stages(self, num_micro_batches: int, stage_starts: list[int]) -> bool:
        if len(stage_starts) > 1 and num_micro_batches not in self._weight_readers:
            graph = self.lowered[num_micro_batches]
            readers = graph.readers()
            weights = (graph.parameters[name].buffer for name in graph.gradients)
            self._weight_readers[num_micro_batches] = [
                {op.region for op in readers.get(w, []) if op} for w in weights
            ]
        spans = self._weight_readers.get(num_micro_batches, [])
        return any(len({bisect.bisect(stage_starts, region) for region in regions}) > 1 for regions in spans)


def _reordering_key(candidate: Candidate) -> tuple:
    return candidate.num_micro_batches, candidate.stages > 1, candidate.recomputes, candidate.streams_weights


def _weight_bytes(regions: Sequence[Region]) -> int:
    return 4 * sum(region.parameters for region in regions)


def _all_reduce_seconds(candidate: Candidate, gradient_bytes: int) -> float:
    """Estimate the gradient all-reduce: zeroing, a tree within each node, and a ring between the nodes."""
    if candidate.systems * candidate.nodes == 1:
        return 0.0
    tree_levels, ring_steps = math.ceil(math.log2(candidate.systems)), 2 * (candidate.nodes - 1)
    within_node = (1 + 2 * tree_levels) * memory_seconds(gradient_bytes) + 2 * tree_levels * MESSAGE_SECONDS
    return within_node + ring_steps * (
        NETWORK_SECONDS + gradient_bytes / candidate.nodes / NETWORK_BYTES_PER_SECOND
    )


def forecasts(estimator: Estimator, chosen: Candidate, samples_per_sec: float) -> Iterator[Forecast]:
    """Predict the same job's best throughput on each (nodes, cores) of FORECAST_MACHINES.

    The rough cost model is scaled by `samples_per_sec`, the chosen candidate's throughput with timed kernels.
    """

    def seconds(candidate: Candidate) -> float:
        return estimator.time(candidate, Unit.rough_seconds).seconds

    for nodes, cores in FORECAST_MACHINES:
        if candidates := list(_candidates_like(estimator, chosen._replace(nodes=nodes, cores=cores))):
            best = min(candidates, key=seconds)
            throughput = samples_per_sec * seconds(chosen) / seconds(best)
            yield Forecast(nodes, cores, best.systems * nodes, best.stages, throughput)


def _candidates_like(estimator: Estimator, like: Candidate) -> Iterator[Candidate]:
    """Yield candidates for the machine of `like`, with micro-batches no larger, so that they still fit."""
    options = sorted(n for n in estimator.lowered if n >= like.num_micro_batches)
    trains = bool(estimator.lowered[like.num_micro_batches].gradients)
    for total in SYSTEM_COUNTS if trains else (1,):
        systems = total // like.nodes
        if 1 <= systems <= like.cores and total <= options[-1]:
            deepest = 1 if like.streams_weights else min(like.cores // systems, len(estimator.regions))
            for stages in {1, min(deepest, 4), deepest}:
                wanted = total * (MICRO_BATCHES_PER_STAGE * stages if stages > 1 else 1)
                num_micro_batches = next((n for n in options if n >= wanted), options[-1])
                yield like._replace(num_micro_batches=num_micro_batches, stages=stages, systems=systems)
