"""What the same job would reach on larger machines: the rough model, scaled to agree with this host."""

from collections.abc import Iterator

from csrun.compiler.planning.estimates import Candidate, Estimator
from csrun.compiler.planning.units import Unit
from csrun.plan.plan import SYSTEM_COUNTS, Forecast

MACHINES = (*((1, cores) for cores in (2, 4, 8, 16, 32, 64)), (2, 16), (4, 16), (8, 16), (16, 16))
PARTS_PER_STAGE = 4  # enough micro-batches to keep a pipeline full


def forecasts(estimator: Estimator, chosen: Candidate, samples_per_sec: float) -> Iterator[Forecast]:
    """`samples_per_sec` is the chosen shape's rate by the timed kernels."""

    def seconds(shape: Candidate) -> float:
        return estimator.time(shape, Unit.rough_seconds).seconds

    for nodes, cores in MACHINES:
        if shapes := list(_shapes(estimator, chosen._replace(nodes=nodes, cores=cores))):
            best = min(shapes, key=seconds)
            rate = samples_per_sec * seconds(chosen) / seconds(best)
            yield Forecast(nodes, cores, best.systems * nodes, best.stages, rate)


def _shapes(estimator: Estimator, like: Candidate) -> Iterator[Candidate]:
    """Micro-batches are no larger than the chosen ones, so that they fit the same memory."""
    options = sorted(parts for parts in estimator.lowered if parts >= like.parts)
    trains = bool(estimator.lowered[like.parts].gradients)
    for total in SYSTEM_COUNTS if trains else (1,):
        systems = total // like.nodes
        if 1 <= systems <= like.cores and total <= options[-1]:
            deepest = 1 if like.streams else min(like.cores // systems, len(estimator.regions))
            for stages in {1, min(deepest, 4), deepest}:
                wanted = total * (PARTS_PER_STAGE * stages if stages > 1 else 1)
                parts = next((parts for parts in options if parts >= wanted), options[-1])
                yield like._replace(parts=parts, stages=stages, systems=systems)
