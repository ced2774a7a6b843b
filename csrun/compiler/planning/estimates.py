"""The cost model: estimates the time and memory of a candidate plan, here and on larger machines."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from csrun.compiler.ir.buffers import View
from csrun.compiler.ir.graph import Graph, InputKind, Phase
from csrun.compiler.passes.reordering import reorder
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
    streams: bool = False  # uses weight streaming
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
        return math.ceil(self.num_micro_batches / (self.systems * self.nodes))


class Estimate(NamedTuple):
    seconds: float  # from one batch to the next
    stage_starts: list[int]  # each stage's first region
    busy: list[float]  # each stage's seconds of work in one batch


class _Variant(NamedTuple):
    """What the candidates that run the same ops in the same order have in common."""

    graph: Graph  # reordered
    units: list[Unit]
    weight_readers: list[set[int]]  # for each trained weight, the regions that read it
    region_times: dict[tuple[int, CostFunction], list[list[float]]]  # a cache, by threads and cost function


class Estimator:
    """Estimates the time and memory of candidates for one model."""

    def __init__(self, regions: tuple[Region, ...], *, codegen: bool) -> None:
        self.regions, self._codegen = regions, codegen
        self.lowered: dict[int, Graph] = {}  # by the number of micro-batches
        self.masks: dict[int, dict[View, Tensor]] = {}  # likewise; a missing mask counts as all true
        self._variants: dict[tuple, _Variant] = {}

    def units(self, candidate: Candidate) -> list[Unit]:
        return self._variant(candidate).units

    def time(self, candidate: Candidate, cost: CostFunction) -> Estimate:
        """Balance the regions over the candidate's stages, and estimate the time per batch."""
        variant, rows = self._variant(candidate), self._region_times(candidate, cost)
        training, micro_batches = bool(variant.graph.gradients), candidate.micro_batches_per_system
        starts = balanced_cuts([StageTimes(*row).busy(micro_batches) for row in rows], candidate.stages)
        pass_overhead = PASS_SECONDS + MESSAGE_SECONDS if candidate.stages > 1 else PASS_SECONDS
        times = []
        for first, end in itertools.pairwise([*starts, len(rows)]):
            all_reduce = _all_reduce_seconds(candidate, _weight_bytes(self.regions[first:end]))
            overhead = [pass_overhead, pass_overhead if training else 0.0, 0.0, BATCH_SECONDS + all_reduce]
            times.append(StageTimes(*map(sum, zip(overhead, *rows[first:end], strict=True))))
        busy = [stage.busy(micro_batches) for stage in times]
        batch_bytes = sum(buffer.nbytes for buffer in variant.graph.inputs_of(InputKind.BATCH))
        loading = INPUT_SECONDS + batch_bytes / INPUT_BYTES_PER_SECOND
        is_tied = any(len({bisect.bisect(starts, r) for r in read}) > 1 for read in variant.weight_readers)
        seconds = batch_seconds(times, micro_batches, training=training, has_tied_weights=is_tied)
        if candidate.has_threads_on_every_core:
            seconds += loading
        all_cores_busy = (candidate.systems * sum(busy) + loading) / candidate.cores
        return Estimate(max(seconds, all_cores_busy, loading), starts, busy)

    def memory(self, candidate: Candidate, stage_starts: list[int]) -> list[int]:
        """Return the peak bytes of each stage, summed over the systems of a node."""
        graph, systems = self._variant(candidate).graph, candidate.systems
        if candidate.streams:
            return [systems * streamed_bytes(graph, layer_starts(self.lowered[candidate.num_micro_batches]))]
        needs = stage_bytes(graph, self.regions, stage_starts, candidate.micro_batches_per_system)
        spans = [self.regions[a:b] for a, b in itertools.pairwise([*stage_starts, len(self.regions)])]
        # The systems have their own gradients, but share the weights and the optimizer's state.
        shared = [sum(region.state_bytes for region in span) - _weight_bytes(span) for span in spans]
        return [need + (systems - 1) * (need - once) for need, once in zip(needs, shared, strict=True)]

    def _variant(self, candidate: Candidate) -> _Variant:
        count, recomputes, streams = candidate.num_micro_batches, candidate.recomputes, candidate.streams
        if (key := (count, candidate.stages > 1, recomputes, streams)) not in self._variants:
            lowered, starts = self.lowered[count], [0] * candidate.stages  # the cuts are not known yet
            graph = reorder(lowered, self.regions, starts, recomputes=recomputes, streams=streams)
            units = units_of(graph, self.masks.get(count, {}), codegen=self._codegen)
            weight_readers = _weight_readers(lowered) if candidate.stages > 1 else []
            self._variants[key] = _Variant(graph, units, weight_readers, {})
        return self._variants[key]

    def _region_times(self, candidate: Candidate, cost: CostFunction) -> list[list[float]]:
        """Return the fields of `StageTimes` for each region."""
        variant, threads = self._variant(candidate), candidate.threads
        if (threads, cost) in variant.region_times:
            return variant.region_times[threads, cost]
        rows = variant.region_times[threads, cost] = []
        for region in self.regions:
            # The update reads all of a region's state and writes most of it.
            update, fetch = parallel_seconds(1.5 * memory_seconds(region.state_bytes), threads), 0.0
            if candidate.streams:
                update += region.state_bytes / STORE_BYTES_PER_SECOND
                fetch = _weight_bytes([region]) / STORE_BYTES_PER_SECOND
            rows.append([fetch, 2 * fetch, 0.0, update] if variant.graph.gradients else [fetch, 0, 0, 0])
        weight_bytes = _weight_bytes(self.regions)
        for unit in variant.units:
            seconds = cost(unit, threads) + unit.reload_seconds(weight_bytes) / threads
            rows[unit.ops[0].region][_STAGE_TIMES_INDEX.get(unit.ops[0].phase, 3)] += seconds
        return rows


def _weight_readers(graph: Graph) -> list[set[int]]:
    readers = graph.readers()
    weights = (graph.parameters[name].buffer for name in graph.gradients)
    return [{op.region for op in readers.get(weight, []) if op} for weight in weights]


def _weight_bytes(regions: Sequence[Region]) -> int:
    return 4 * sum(region.parameters for region in regions)


def _all_reduce_seconds(candidate: Candidate, gradient_bytes: int) -> float:
    """Estimate the gradient all-reduce: zeroing, a tree within each node, and a ring between the nodes."""
    if candidate.systems * candidate.nodes == 1:
        return 0.0
    tree_levels, ring_steps = math.ceil(math.log2(candidate.systems)), 2 * (candidate.nodes - 1)
    within_node = (1 + 2 * tree_levels) * memory_seconds(gradient_bytes) + 2 * tree_levels * MESSAGE_SECONDS
    ring_step = NETWORK_SECONDS + gradient_bytes / candidate.nodes / NETWORK_BYTES_PER_SECOND
    return within_node + ring_steps * ring_step


def forecasts(estimator: Estimator, chosen: Candidate, samples_per_sec: float) -> Iterator[Forecast]:
    """Predict the same job's best throughput on each (nodes, cores) of FORECAST_MACHINES.

    The rough cost model is scaled to match `samples_per_sec`, which comes from the timed kernels.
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
            deepest = 1 if like.streams else min(like.cores // systems, len(estimator.regions))
            for stages in {1, min(deepest, 4), deepest}:
                wanted = total * (MICRO_BATCHES_PER_STAGE * stages if stages > 1 else 1)
                num_micro_batches = next((n for n in options if n >= wanted), options[-1])
                yield like._replace(num_micro_batches=num_micro_batches, stages=stages, systems=systems)
