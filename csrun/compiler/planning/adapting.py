"""Fits a plan to another shape of batch, without timing anything, so that a resumed job does the same."""

import itertools
from dataclasses import replace

from csrun.compiler.ir.graph import Graph, Phase
from csrun.compiler.planning.planner import fewest_parts
from csrun.plan.plan import Plan, Region


def adapt(
    plan: Plan, graph: Graph, regions: tuple[Region, ...], batch_size: int, owners: dict[str, int]
) -> Plan:
    """The same cuts, as far as the graph allows, and micro-batches that are no larger."""
    usual = plan.stage_of_region
    earliest = [usual[min(index, len(usual) - 1)] for index in range(len(regions))]
    # The graph may have other regions, as a loop over time has. No weight may be read before its owner.
    owner_of = {graph.parameters[name].buffer: stage for name, stage in owners.items()}
    for op in (op for op in graph.ops if op.phase is Phase.FORWARD):
        earliest[op.region] = max([earliest[op.region], *(owner_of.get(buffer, 0) for buffer in op.inputs)])
    stage_of_region = list(itertools.accumulate(earliest, max))
    stages = tuple(
        replace(
            stage,
            first_region=sum(s < index for s in stage_of_region),
            num_regions=stage_of_region.count(index),
        )
        for index, stage in enumerate(plan.stages)
    )
    size = plan.batch_size // plan.num_micro_batches
    parts = fewest_parts(batch_size, size) if plan.num_micro_batches > 1 else 1
    return replace(plan, regions=regions, stages=stages, batch_size=batch_size, num_micro_batches=parts)
