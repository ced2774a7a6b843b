"""Chooses the micro-batches, stages, cuts, threads and kernels.

A rough model of the machine shortlists a few shapes of plan that fit in memory. Their kernels are then
timed on this host, and the timings decide.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from csrun.compiler.graph import Graph, Phase, SourceKind
from csrun.compiler.passes.lowering import lower, reorder
from csrun.compiler.planning.memory import stage_bytes
from csrun.compiler.planning.timing import Timing, time_units
from csrun.compiler.planning.units import Unit, memory_seconds, shared_among, units_of
from csrun.compiler.request import PipelineSettings
from csrun.compiler.splitting.split import CannotSplit
from csrun.errors import UserError
from csrun.plan.cuts import balanced_cuts
from csrun.plan.plan import Plan, Region, Stage
from csrun.plan.schedule import StageTimes, batch_seconds

SHORTLIST = 3
MARGIN = 0.04  # by which timings must favour a plan over the one before it, so that noise seldom decides
BATCH_SECONDS, PASS_SECONDS, MESSAGE_SECONDS = 80e-6, 15e-6, 30e-6  # the engine's own Python
INPUT_SECONDS, INPUT_BYTES_PER_SECOND = 120e-6, 2.5e9  # a fast loader, which shares the cores

Cost = Callable[[Unit, int], float]


class Shape(NamedTuple):
    parts: int
    stages: int
    recomputes: bool


@dataclass
class Planner:
    graph: Graph
    regions: tuple[Region, ...]
    batch_size: int
    generates_code: bool
    cores: int
    memory: int  # for tensors
    lowered: dict[int, Graph] = field(default_factory=dict)  # by the number of micro-batches
    timings: dict[str, Timing] = field(default_factory=dict)  # those behind the chosen plan
    _units: dict[tuple[int, bool, bool], tuple[Graph, list[Unit]]] = field(default_factory=dict)
    _obstacle: str | None = None

    def choose(self, settings: PipelineSettings, scratch: Path) -> Plan:
        self._lower(settings.micro_batch_size)
        shapes = self._shortlist(list(self._stage_counts(settings.num_stages)))
        wanted = [(unit, self._threads(shape)) for shape in shapes for unit in self._arranged(shape)[1]]
        timings = time_units(wanted, scratch)

        def measured(unit: Unit, threads: int) -> float:
            timing = timings.get((unit.signature, threads))
            return timing.seconds[timing.kernel] if timing else unit.rough_seconds(threads)

        best, *others = (self._plan(shape, measured, timings) for shape in shapes)
        for plan in others:
            if plan.est_samples_per_sec > best.est_samples_per_sec * (1 + MARGIN) and self._fits(plan):
                best = plan
        self.timings = {name: timings[name, best.stages[0].threads] for name in best.kernels}
        return best

    def _lower(self, micro_batch_size: int | str) -> None:
        halvings = [-(-self.batch_size // 2**power) for power in range(7)]
        sizes = [micro_batch_size] if isinstance(micro_batch_size, int) else halvings
        for parts in sorted({fewest_parts(self.batch_size, size) for size in sizes}):
            try:
                self.lowered[parts] = lower(self.graph, self.batch_size, parts)
            except CannotSplit as refusal:
                if max(self.lowered, default=1) == 1:
                    self._obstacle = str(refusal)
                break
        if not self.lowered:
            self.lowered[1] = lower(self.graph, self.batch_size, 1)

    def _stage_counts(self, num_stages: int | str) -> Iterator[int]:
        most = len(self.regions)
        if num_stages == "auto":
            yield from sorted({min(most, self.cores // threads) for threads in range(1, self.cores + 1)})
        else:
            yield min(most, num_stages) if isinstance(num_stages, int) else most

    def _shortlist(self, stage_counts: list[int]) -> list[Shape]:
        """The best number of micro-batches for each of the best stage counts."""
        needs = []
        for recomputes in (False, True)[: 2 if self.graph.gradients else 1]:
            shapes = [Shape(parts, stages, recomputes) for stages in stage_counts for parts in self.lowered]
            plans = {shape: self._plan(shape, Unit.rough_seconds, {}) for shape in shapes}
            needs += [plan.est_bytes for plan in plans.values()]
            best: dict[int, Shape] = {}
            for shape in sorted(plans, key=lambda shape: -plans[shape].est_samples_per_sec):
                if self._fits(plans[shape]):
                    best.setdefault(shape.stages, shape)
            if best:
                return list(best.values())[:SHORTLIST]
        raise UserError(
            f"The pipeline needs at least {min(needs) / 2**30:.1f} GiB for its tensors, and the job has "
            f"{max(self.memory, 0) / 2**30:.1f} GiB for them. Give it more memory, or use a smaller batch "
            "with optimizer.grad_accum_steps. A model whose weights alone do not fit needs weight streaming."
        )

    def _fits(self, plan: Plan) -> bool:
        return plan.est_bytes <= self.memory

    def _threads(self, shape: Shape) -> int:
        return max(1, self.cores // shape.stages)

    def _arranged(self, shape: Shape) -> tuple[Graph, list[Unit]]:
        """The graph as it will run, but for the runs of recomputing that the stages' cuts will add."""
        key = (shape.parts, shape.stages > 1, shape.recomputes)
        if key not in self._units:
            firsts = [0] * shape.stages
            graph = reorder(self.lowered[shape.parts], self.regions, firsts, recomputes=shape.recomputes)
            self._units[key] = graph, units_of(graph.ops, generates_code=self.generates_code)
        return self._units[key]

    def _plan(self, shape: Shape, cost: Cost, timings: dict[tuple[str, int], Timing]) -> Plan:
        graph, units = self._arranged(shape)
        threads, parts, training = self._threads(shape), shape.parts, bool(graph.gradients)
        columns = {Phase.FORWARD: 0, Phase.BACKWARD: 1, Phase.WEIGHTS: 2}
        # The update reads all of a region's state and writes most of it.
        rows = [
            [0.0, 0.0, 0.0, training * shared_among(1.5 * memory_seconds(r.state_bytes), threads)]
            for r in self.regions
        ]
        for unit in units:
            rows[unit.ops[0].region][columns.get(unit.ops[0].phase, 3)] += cost(unit, threads)
        firsts = balanced_cuts([StageTimes(*row).busy(parts) for row in rows], shape.stages)
        spans = list(itertools.pairwise([*firsts, len(rows)]))
        a_pass = PASS_SECONDS + MESSAGE_SECONDS * (shape.stages > 1)
        overhead = [a_pass, a_pass * training, 0.0, BATCH_SECONDS]
        times = [StageTimes(*map(sum, zip(overhead, *rows[a:b], strict=True))) for a, b in spans]
        busy = [stage.busy(parts) for stage in times]
        loading = (
            INPUT_SECONDS + sum(b.nbytes for b in graph.sources_of(SourceKind.BATCH)) / INPUT_BYTES_PER_SECOND
        )
        seconds = batch_seconds(times, parts, training=training, joins=_shares_weights(graph, firsts))
        seconds = max(seconds, (sum(busy) + loading) / self.cores, loading)
        memory = stage_bytes(graph, self.regions, firsts, parts)
        contested = (unit.signature for unit in units if timings and len(unit.kernels) > 1)
        return Plan(
            mode="train" if training else "eval",
            batch_size=self.batch_size,
            num_micro_batches=parts,
            regions=self.regions,
            stages=tuple(Stage(a, b - a, threads, busy[n], memory[n]) for n, (a, b) in enumerate(spans)),
            est_samples_per_sec=self.batch_size / seconds,
            generated_code=self.generates_code,
            split_obstacle=self._obstacle,
            recomputes=shape.recomputes,
            kernels={
                name: timings[name, threads].kernel.value for name in contested if (name, threads) in timings
            },
        )


def _shares_weights(graph: Graph, firsts: list[int]) -> bool:
    if len(firsts) == 1:
        return False
    readers = graph.readers()
    return any(
        len({bisect.bisect(firsts, op.region) for op in readers.get(graph.parameters[name].buffer, []) if op})
        > 1
        for name in graph.gradients
    )


def fewest_parts(batch_size: int, largest: int) -> int:
    """Micro-batches are equal, so that one program serves them all."""
    return next(n for n in range(-(-batch_size // largest), batch_size + 1) if batch_size % n == 0)
