"""Chooses the plan: the numbers of systems, stages, micro-batches and threads, the cuts and the kernels.

A rough cost model shortlists a few candidates that fit in memory. Their kernels are then timed on this host,
and the timings decide.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from csrun.compiler.ir.graph import Graph, Phase
from csrun.compiler.microbatching.split import CannotSplit
from csrun.compiler.passes.lowering import lower
from csrun.compiler.planning.estimates import Candidate, CostFunction, Estimator, forecasts
from csrun.compiler.planning.live_tokens import BatchTensors, find_weak_mask, typical_batch, typical_masks
from csrun.compiler.planning.timing import Timing, time_units
from csrun.compiler.planning.units import Unit
from csrun.compiler.request import PipelineSettings
from csrun.plan.plan import SYSTEM_COUNTS, Overflow, Plan, Region, Stage
from csrun.wafer.placement import DoesNotFit, place

SHORTLIST = 3
MARGIN = 0.04  # a later candidate must be this much faster to win, so that timing noise seldom decides
TIE = 0.02  # rough throughputs this close count as equal, and the candidate that needs less memory wins
COMPILE_STALL_FACTOR = 0.7  # scales the throughput of a plan that stalls while new batch shapes compile


@dataclass
class Planner:
    """Chooses a plan for one traced graph. `choose` is the entry point."""

    graph: Graph
    regions: tuple[Region, ...]
    batch_size: int
    settings: PipelineSettings
    codegen: bool
    cores: int
    memory: int  # bytes available for tensors
    batches: Sequence[BatchTensors]

    def __post_init__(self) -> None:
        self._estimator = Estimator(self.regions, codegen=self.codegen)
        self.lowered = self._estimator.lowered  # the graphs that `choose` lowers, by number of micro-batches
        self.timings: dict[str, Timing] = {}  # of the chosen plan's kernels
        self._split_obstacle: str | None = None
        self._typical: tuple[BatchTensors, float] | None = None  # a batch, and the mean skipped fraction
        self._weak_mask = find_weak_mask(self.graph, self.batches) if self.settings.skip_dead_tokens else None

    def choose(self, scratch: Path) -> Plan:
        """Return the best plan, falling back to weight streaming if no pipeline fits.

        Kernels are built in the folder `scratch` to be timed. Raises DoesNotFit if no allowed strategy fits.
        """
        if self.settings.strategy == "weight_streaming":
            return self._fastest(scratch, streams=True)
        try:
            place(self.regions, self.settings.fabric)
            return self._fastest(scratch, streams=False)
        except DoesNotFit as error:
            if self.settings.strategy:
                raise
            return replace(self._fastest(scratch, streams=True), overflow=error.overflow)

    def _fastest(self, scratch: Path, *, streams: bool) -> Plan:
        """Time the kernels of the shortlisted candidates, and return the plan of the fastest."""
        if not self.lowered:
            self._lower_all()
        candidates = self._shortlist(streams=streams)
        wanted = [(unit, each.threads) for each in candidates for unit in self._estimator.units(each)]
        timings = time_units(wanted, scratch)

        def measured(unit: Unit, threads: int) -> float:
            timing = timings.get((unit.timing_key, threads))
            return timing.seconds[timing.kernel] if timing else unit.rough_seconds(threads)

        plans = {candidate: self._plan(candidate, measured) for candidate in candidates}

        def score(candidate: Candidate) -> float:
            is_disturbed = self.settings.shapes_vary and candidate.has_threads_on_every_core
            return plans[candidate].est_samples_per_sec * (COMPILE_STALL_FACTOR if is_disturbed else 1)

        best = candidates[0]
        for candidate, plan in plans.items():
            if score(candidate) > score(best) * (1 + MARGIN) and self._fits(plan):
                best = candidate
        # Where units share a signature, the one with the most live tokens sorts last and decides the kernel.
        contested = sorted({unit.timing_key for unit in self._estimator.units(best) if len(unit.kernels) > 1})
        self.timings = {key[0]: timing for key in contested if (timing := timings.get((key, best.threads)))}
        return replace(
            plans[best],
            kernels={name: timing.kernel.value for name, timing in self.timings.items()},
            forecasts=tuple(forecasts(self._estimator, best, plans[best].est_samples_per_sec)),
        )

    def _lower_all(self) -> None:
        """Lower the graph once for each number of micro-batches that is worth considering."""
        asked = self.settings.micro_batch_size
        per_system = math.ceil(self.batch_size / self.settings.num_systems)
        halvings = [math.ceil(per_system / 2**n) for n in range(per_system.bit_length() + 1)]  # down to 1
        sizes = [min(asked, per_system)] if isinstance(asked, int) else halvings
        try:
            for count in sorted({_fewest_micro_batches(self.batch_size, size) for size in sizes}):
                self._lower(count)
        except CannotSplit as error:
            if max(self.lowered, default=1) == 1:
                self._split_obstacle = str(error)
        if not self.lowered:
            self._lower(1)

    def _lower(self, num_micro_batches: int) -> None:
        skips = self.settings.skip_dead_tokens
        graph = lower(self.graph, self.batch_size, num_micro_batches, skips_dead_tokens=skips)
        self.lowered[num_micro_batches] = graph
        self._typical = self._typical or typical_batch(graph, self.batches)
        if self._typical:
            batch, _ = self._typical
            self._estimator.masks[num_micro_batches] = typical_masks(graph, num_micro_batches, batch)

    def _candidates(self, *, streams: bool, recomputes: bool) -> Iterator[Candidate]:
        settings, most = self.settings, max(self.lowered)  # every system needs at least one micro-batch
        asked, nodes = (settings.num_systems, settings.num_nodes) if most > 1 else (1, 1)
        system_counts = [asked // nodes]
        if settings.multireplica and not streams:
            system_counts += [n for n in SYSTEM_COUNTS if asked < n * nodes <= most and n <= self.cores]
        for systems in system_counts:
            stage_counts = [1] if streams else self._stage_counts(systems)
            micro_batch_counts = [n for n in self.lowered if n >= min(systems * nodes, most)]
            for stages, count in itertools.product(stage_counts, micro_batch_counts):
                candidate = Candidate(count, stages, systems, nodes, self.cores, recomputes, streams)
                yield candidate
                if (with_spare_core := candidate._replace(spare_cores=1)).threads < candidate.threads:
                    yield with_spare_core

    def _recompute_options(self, *, streams: bool) -> list[bool]:
        if not self.graph.gradients:
            return [False]  # evaluation has no backward pass
        return [True] if streams else [False, True]  # a pipeline recomputes only if nothing else fits

    def _stage_counts(self, systems: int) -> list[int]:
        asked, most, cores = self.settings.num_stages, len(self.regions), max(1, self.cores // systems)
        if asked == "auto":
            return sorted({min(most, cores // threads) for threads in range(1, cores + 1)})
        return [min(most, asked) if isinstance(asked, int) else most]

    def _shortlist(self, *, streams: bool) -> list[Candidate]:
        """Return the few best candidates by the rough model, one for each number of systems and stages."""
        needs = []
        for recomputes in self._recompute_options(streams=streams):
            candidates = self._candidates(streams=streams, recomputes=recomputes)
            plans = {candidate: self._plan(candidate, Unit.rough_seconds) for candidate in candidates}
            needs += [plan.est_bytes for plan in plans.values()]
            groups: dict[tuple[int, int], dict[Candidate, Plan]] = {}
            for candidate in sorted(plans, key=lambda candidate: -plans[candidate].est_samples_per_sec):
                if self._fits(plans[candidate]):
                    groups.setdefault((candidate.systems, candidate.stages), {})[candidate] = plans[candidate]
            if groups:
                return [_smallest_of_the_fastest(group) for group in groups.values()][:SHORTLIST]
        strategy = "Weight streaming" if streams else "The pipeline"
        reason = (
            f"{strategy} needs at least {math.ceil(min(needs) / 2**20):,} MiB for its tensors, "
            f"and the job has {self.memory // 2**20:,} MiB for them."
        )
        remedy = "Give it more memory, or use a smaller batch with optimizer.grad_accum_steps"
        remedy += "." if streams else ", or weight streaming."
        raise DoesNotFit(Overflow(reason, min(needs)), remedy)

    def _fits(self, plan: Plan) -> bool:
        return plan.est_bytes <= self.memory

    def _plan(self, candidate: Candidate, cost: CostFunction) -> Plan:
        seconds, stage_starts, busy = self._estimator.time(candidate, cost)
        memory = self._estimator.memory(candidate, stage_starts)
        spans = enumerate(itertools.pairwise([*stage_starts, len(self.regions)]))
        return Plan(
            mode="train" if self.graph.gradients else "eval",
            batch_size=self.batch_size,
            num_micro_batches=candidate.num_micro_batches,
            regions=self.regions,
            stages=tuple(Stage(a, b - a, candidate.threads, busy[n], memory[n]) for n, (a, b) in spans),
            est_samples_per_sec=self.batch_size / seconds,
            generated_code=self.codegen,
            split_obstacle=self._split_obstacle,
            recomputes=candidate.recomputes,
            streams_weights=candidate.streams,
            num_systems=candidate.systems * candidate.nodes,
            num_nodes=candidate.nodes,
            est_skipped_token_share=self._typical[1] if self._typical else None,
            skip_obstacle=self._weak_mask or self.lowered[candidate.num_micro_batches].skip_obstacle,
        )


def _smallest_of_the_fastest(plans: dict[Candidate, Plan]) -> Candidate:
    top = max(plan.est_samples_per_sec for plan in plans.values())
    tied = [candidate for candidate, plan in plans.items() if plan.est_samples_per_sec >= top * (1 - TIE)]
    return min(tied, key=lambda candidate: plans[candidate].est_bytes)


def _fewest_micro_batches(batch_size: int, largest: int) -> int:
    """Return the fewest micro-batches of at most `largest` samples that divide the batch evenly.

    Micro-batches must be equal in size, because one program runs them all.
    """
    return next(n for n in range(math.ceil(batch_size / largest), batch_size + 1) if batch_size % n == 0)


def adapt_plan(
    plan: Plan, graph: Graph, regions: tuple[Region, ...], batch_size: int, owners: dict[str, int]
) -> Plan:
    """Adapt a plan to another batch shape, with the same cuts where possible and no larger micro-batches.

    Nothing is timed here, so a resumed job arrives at the same plan.
    """
    planned = plan.stage_of_region
    earliest = [planned[min(index, len(planned) - 1)] for index in range(len(regions))]
    # The regions may differ, as with a loop over time. No stage before a weight's owner may read it.
    owner_of = {graph.parameters[name].buffer: stage for name, stage in owners.items()}
    for op in (op for op in graph.ops if op.phase is Phase.FORWARD):
        earliest[op.region] = max([earliest[op.region], *(owner_of.get(buffer, 0) for buffer in op.inputs)])
    stage_of_region = list(itertools.accumulate(earliest, max))
    stages = tuple(
        replace(stage, first_region=bisect_left(stage_of_region, n), num_regions=stage_of_region.count(n))
        for n, stage in enumerate(plan.stages)
    )
    size = plan.batch_size // plan.num_micro_batches
    count = _fewest_micro_batches(batch_size, size) if plan.num_micro_batches > 1 else 1
    return replace(plan, regions=regions, stages=stages, batch_size=batch_size, num_micro_batches=count)
