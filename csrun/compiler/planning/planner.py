"""Chooses the systems, micro-batches, stages, cuts, threads and kernels.

A rough model of the machine shortlists a few shapes of plan that fit in memory. Their kernels are then
timed on this host, and the timings decide.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from csrun.compiler.ir.graph import Graph
from csrun.compiler.microbatching.split import CannotSplit
from csrun.compiler.passes.lowering import lower
from csrun.compiler.planning.estimates import Candidate, Cost, Estimator
from csrun.compiler.planning.forecasts import forecasts
from csrun.compiler.planning.samples import Sample, find_weak_mask, typical_masks, typical_sample
from csrun.compiler.planning.timing import Timing, time_units
from csrun.compiler.planning.units import Unit
from csrun.compiler.request import PipelineSettings
from csrun.plan.plan import SYSTEM_COUNTS, Overflow, Plan, Region, Stage
from csrun.wafer.placement import DoesNotFit, place

SHORTLIST = 3
MARGIN = 0.04  # by which timings must favour a plan over the one before it, so that noise seldom decides
TIE = 0.02  # of plans whose rough throughputs are this close, the one that needs least memory is taken
BESIDE_COMPILING = (
    0.7  # the worth of a plan whose threads stall whenever the coordinator compiles another shape
)


@dataclass
class Planner:
    graph: Graph
    regions: tuple[Region, ...]
    batch_size: int
    settings: PipelineSettings
    generates_code: bool
    cores: int
    memory: int  # for tensors
    samples: Sequence[Sample] = ()
    timings: dict[str, Timing] = field(default_factory=dict)  # those behind the chosen plan
    _obstacle: str | None = None
    _typical: tuple[Sample, float] | None = None

    def __post_init__(self) -> None:
        self._estimator = Estimator(self.regions, self.generates_code)
        self._weak_mask = find_weak_mask(self.graph, self.samples) if self.settings.skip_dead_tokens else None

    def choose(self, scratch: Path) -> Plan:
        if self.settings.strategy == "weight_streaming":
            return self._fastest(self._shortlist(streams=True), scratch)
        try:
            place(self.regions, self.settings.fabric)
            return self._fastest(self._shortlist(streams=False), scratch)
        except DoesNotFit as refusal:
            if self.settings.strategy:
                raise
            return replace(self._fastest(self._shortlist(streams=True), scratch), overflow=refusal.overflow)

    def _fastest(self, shapes: list[Candidate], scratch: Path) -> Plan:
        wanted = [(unit, shape.threads) for shape in shapes for unit in self._estimator.units(shape)]
        timings = time_units(wanted, scratch)

        def measured(unit: Unit, threads: int) -> float:
            timing = timings.get((unit.workload, threads))
            return timing.seconds[timing.kernel] if timing else unit.rough_seconds(threads)

        plans = {shape: self._plan(shape, measured) for shape in shapes}

        def merit(shape: Candidate) -> float:
            is_disturbed = self.settings.shapes_vary and shape.has_threads_on_every_core
            return plans[shape].est_samples_per_sec * (BESIDE_COMPILING if is_disturbed else 1)

        best = shapes[0]
        for shape, plan in plans.items():
            if merit(shape) > merit(best) * (1 + MARGIN) and self._fits(plan):
                best = shape
        # Of the units with one signature, that with the most live tokens decides.
        contested = sorted({unit.workload for unit in self._estimator.units(best) if len(unit.kernels) > 1})
        self.timings = {key[0]: timing for key in contested if (timing := timings.get((key, best.threads)))}
        return replace(
            plans[best],
            kernels={name: timing.kernel.value for name, timing in self.timings.items()},
            forecasts=tuple(forecasts(self._estimator, best, plans[best].est_samples_per_sec)),
        )

    def _lower(self) -> dict[int, Graph]:
        lowered, size = self._estimator.lowered, self.settings.micro_batch_size
        if lowered:
            return lowered
        share = math.ceil(self.batch_size / self.settings.num_systems)
        halves = [math.ceil(share / 2**n) for n in range(share.bit_length() + 1)]  # down to one sample
        sizes = [min(size, share)] if isinstance(size, int) else halves
        for parts in sorted({fewest_parts(self.batch_size, size) for size in sizes}):
            try:
                self._add_lowered(parts)
            except CannotSplit as refusal:
                if max(lowered, default=1) == 1:
                    self._obstacle = str(refusal)
                break
        if not lowered:
            self._add_lowered(1)
        return lowered

    def _add_lowered(self, parts: int) -> None:
        graph = lower(self.graph, self.batch_size, parts, skips_dead_tokens=self.settings.skip_dead_tokens)
        self._estimator.lowered[parts] = graph
        self._typical = self._typical or typical_sample(graph, self.samples)
        if self._typical:
            self._estimator.masks[parts] = typical_masks(graph, parts, self._typical[0])

    def _shapes(self, *, streams: bool, recomputes: bool) -> Iterator[Candidate]:
        settings, lowered = self.settings, self._lower()
        asked, nodes = (settings.num_systems, settings.num_nodes) if max(lowered) > 1 else (1, 1)
        replicates = settings.multireplica and not streams
        more = [
            n for n in SYSTEM_COUNTS if replicates and asked < n * nodes <= max(lowered) and n <= self.cores
        ]
        for systems in [asked // nodes, *more]:
            least = min(systems * nodes, max(lowered))
            for stages, parts in itertools.product([1] if streams else self._stage_counts(systems), lowered):
                if parts >= least:
                    yield (shape := Candidate(parts, stages, systems, nodes, self.cores, recomputes, streams))
                    if (sparing := shape._replace(spare_cores=1)).threads < shape.threads:
                        yield sparing

    def _stage_counts(self, systems: int) -> list[int]:
        asked, most, cores = self.settings.num_stages, len(self.regions), max(1, self.cores // systems)
        if asked == "auto":
            return sorted({min(most, cores // threads) for threads in range(1, cores + 1)})
        return [min(most, asked) if isinstance(asked, int) else most]

    def _shortlist(self, *, streams: bool) -> list[Candidate]:
        """The best number of micro-batches for each of the best numbers of systems and stages."""
        needs = []
        for recomputes in [False] if not self.graph.gradients else [True] if streams else [False, True]:
            shapes = self._shapes(streams=streams, recomputes=recomputes)
            plans = {shape: self._plan(shape, Unit.rough_seconds) for shape in shapes}
            needs += [plan.est_bytes for plan in plans.values()]
            rivals: dict[tuple[int, int], dict[Candidate, Plan]] = {}
            for shape in sorted(plans, key=lambda shape: -plans[shape].est_samples_per_sec):
                if self._fits(plans[shape]):
                    rivals.setdefault((shape.systems, shape.stages), {})[shape] = plans[shape]
            if rivals:
                return [_leanest_of_the_fastest(group) for group in rivals.values()][:SHORTLIST]
        reason = (
            f"{'Weight streaming' if streams else 'The pipeline'} needs at least {-(-min(needs) // 2**20):,} "
            f"MiB for its tensors, and the job has {self.memory // 2**20:,} MiB for them."
        )
        remedy = "Give it more memory, or use a smaller batch with optimizer.grad_accum_steps"
        raise DoesNotFit(
            Overflow(reason, min(needs)), remedy + ("." if streams else ", or weight streaming.")
        )

    def _fits(self, plan: Plan) -> bool:
        return plan.est_bytes <= self.memory

    def _plan(self, shape: Candidate, cost: Cost) -> Plan:
        seconds, stage_starts, busy = self._estimator.time(shape, cost)
        memory = self._estimator.memory(shape, stage_starts)
        spans = enumerate(itertools.pairwise([*stage_starts, len(self.regions)]))
        return Plan(
            mode="train" if self.graph.gradients else "eval",
            batch_size=self.batch_size,
            num_micro_batches=shape.parts,
            regions=self.regions,
            stages=tuple(Stage(a, b - a, shape.threads, busy[n], memory[n]) for n, (a, b) in spans),
            est_samples_per_sec=self.batch_size / seconds,
            generated_code=self.generates_code,
            split_obstacle=self._obstacle,
            recomputes=shape.recomputes,
            streams_weights=shape.streams,
            num_systems=shape.systems * shape.nodes,
            num_nodes=shape.nodes,
            est_skipped_token_share=self._typical[1] if self._typical else None,
            skip_obstacle=self._weak_mask or self._estimator.lowered[shape.parts].skip_obstacle,
        )


def _leanest_of_the_fastest(plans: dict[Candidate, Plan]) -> Candidate:
    top = max(plan.est_samples_per_sec for plan in plans.values())
    tied = [shape for shape, plan in plans.items() if plan.est_samples_per_sec >= top * (1 - TIE)]
    return min(tied, key=lambda shape: plans[shape].est_bytes)


def fewest_parts(batch_size: int, largest: int) -> int:
    """Micro-batches are equal, so that one program serves them all."""
    return next(n for n in range(-(-batch_size // largest), batch_size + 1) if batch_size % n == 0)
