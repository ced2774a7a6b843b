"""Chooses the number of micro-batches and stages, the cuts and the threads."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from csrun.compiler.costs import BYTES_PER_CORE, MESSAGE_SECONDS, Costs
from csrun.compiler.graph import Graph, Phase
from csrun.compiler.request import PipelineSettings
from csrun.compiler.splitting.split import CannotSplit, split_batch, whole_batch
from csrun.plan.cuts import balanced_cuts
from csrun.plan.plan import Plan, Region, Stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Planner:
    graph: Graph
    regions: tuple[Region, ...]
    batch_size: int
    costs: Costs
    cores: int

    def choose(self, settings: PipelineSettings) -> Plan:
        splits, obstacle = self._splits(settings.micro_batch_size)
        plans = [
            self._plan(graph, parts, stages, obstacle)
            for parts, graph in splits.items()
            for stages in self._stage_counts(settings.num_stages)
        ]
        return max(plans, key=lambda plan: plan.est_samples_per_sec)

    def _splits(self, micro_batch_size: int | str) -> tuple[dict[int, Graph], str | None]:
        """The graph for each number of micro-batches worth trying, and what forbids a split."""
        if isinstance(micro_batch_size, int):
            counts = {fewest_parts(self.batch_size, micro_batch_size)}
        else:
            counts = {fewest_parts(self.batch_size, -(-self.batch_size // 2**power)) for power in range(7)}
        splits, obstacle = {}, None
        for parts in sorted(counts):
            try:
                splits[parts] = split_batch(self.graph, self.batch_size, parts)
            except CannotSplit as refusal:
                obstacle = str(refusal)
                break
        return splits or {1: whole_batch(self.graph)}, None if max(splits, default=1) > 1 else obstacle

    def _stage_counts(self, num_stages: int | str) -> Iterator[int]:
        most = len(self.regions)
        if num_stages == "auto":
            yield from (count for count in range(1, min(most, self.cores) + 1) if self.cores % count == 0)
        else:
            yield min(most, num_stages) if isinstance(num_stages, int) else most

    def _plan(self, graph: Graph, parts: int, num_stages: int, obstacle: str | None) -> Plan:
        threads = max(1, self.cores // num_stages)
        flowing = [0.0] * len(self.regions)  # for each micro-batch
        fixed = [region.state_bytes / BYTES_PER_CORE for region in self.regions]  # the update
        for op in graph.ops:
            spent = flowing if op.phase in (Phase.FORWARD, Phase.BACKWARD) else fixed
            spent[op.region] += self.costs.seconds(op, threads)
        firsts = balanced_cuts([a * parts + b for a, b in zip(flowing, fixed, strict=True)], num_stages)
        spans = list(itertools.pairwise([*firsts, len(self.regions)]))
        beats = [sum(flowing[a:b]) + MESSAGE_SECONDS * (1 + (num_stages > 1)) for a, b in spans]
        busy = [beat * parts + sum(fixed[a:b]) for beat, (a, b) in zip(beats, spans, strict=True)]
        filling = sum(beats) - max(beats) if graph.gradients else 0.0  # evaluation never drains the pipeline
        seconds = max(max(busy) + filling, sum(busy) / self.cores)
        return Plan(
            mode="train" if graph.gradients else "eval",
            batch_size=self.batch_size,
            num_micro_batches=parts,
            regions=self.regions,
            stages=tuple(Stage(a, b - a, threads, time) for (a, b), time in zip(spans, busy, strict=True)),
            est_samples_per_sec=self.batch_size / seconds,
            generated_code=self.costs.generates_code,
            split_obstacle=obstacle,
        )


def fewest_parts(batch_size: int, largest: int) -> int:
    """Micro-batches are equal, so that one program serves them all."""
    return next(n for n in range(-(-batch_size // largest), batch_size + 1) if batch_size % n == 0)
