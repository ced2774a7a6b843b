"""Places each region on a rectangle of the simulated fabric.

The rows alternate in direction, so that each region touches the next:

    | 0 ------> | 1 -> | 2 |
    | 5 | <- 4 | <------ 3 |
    | 6 ----> | 7 -------> |
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from csrun.errors import UserError
from csrun.plan.plan import Overflow, Plan, Region
from csrun.wafer.fabric import (
    TILE_BYTES,
    Fabric,
    compute_bound_throughput,
    fabric_named,
    transmission_bound_throughput,
)

SAMPLES_HELD = 2  # one being worked on, one arriving
MIN_AREA_FRACTION = 0.1  # of the mean area, so that a light layer between heavy ones is not a sliver
_BEST_ASPECT = 1.4  # width over height


@dataclass(frozen=True)
class PlacedRegion:
    name: str
    x: int
    y: int
    width: int
    height: int
    compute_bound_rate: float  # simulated samples per second, like the next field
    transmission_bound_rate: float

    @property
    def tiles(self) -> int:
        return self.width * self.height

    @property
    def rate(self) -> float:
        return min(self.compute_bound_rate, self.transmission_bound_rate)


@dataclass(frozen=True)
class Placement:
    fabric: Fabric
    regions: tuple[PlacedRegion, ...]
    takes_turns: bool = False  # weight streaming: the regions use the whole fabric one after another

    @property
    def slowest(self) -> PlacedRegion:
        return min(self.regions, key=lambda region: region.rate)

    @property
    def simulated_samples_per_sec(self) -> float:
        """The simulated throughput of one system."""
        return 1 / sum(1 / region.rate for region in self.regions) if self.takes_turns else self.slowest.rate


class DoesNotFit(UserError):
    def __init__(self, overflow: Overflow, remedy: str) -> None:
        super().__init__(f"{overflow.reason} {remedy}")
        self.overflow = overflow


def memory_bytes(region: Region) -> int:
    return region.state_bytes + SAMPLES_HELD * region.activation_bytes


def placement_of(plan: Plan, fabric_name: str) -> Placement:
    """Place a plan's regions. Under weight streaming, each gets the whole fabric in turn."""
    if not plan.streams_weights:
        return place(plan.regions, fabric_name)
    fabric = fabric_named(fabric_name)
    placed = (_placed(region, 0, 0, fabric.width, fabric.height, 0) for region in plan.regions)
    return Placement(fabric, tuple(placed), takes_turns=True)


def place(regions: Sequence[Region], fabric_name: str) -> Placement:
    """Place the regions as a pipeline, with areas in proportion to their FLOPs. Raises DoesNotFit."""
    assert regions
    fabric = fabric_named(fabric_name)
    min_tiles = [max(1, math.ceil(memory_bytes(region) / TILE_BYTES)) for region in regions]
    if sum(min_tiles) > fabric.tiles:
        raise _does_not_fit(regions, sum(min_tiles), fabric)
    floor = min(int(MIN_AREA_FRACTION * fabric.tiles), fabric.tiles - sum(min_tiles)) // len(regions)
    work = [max(region.flops, 1) for region in regions]
    areas = _apportion(fabric.tiles, work, [max(need, floor) for need in min_tiles])

    rows = _break_into_rows(areas, fabric.width)
    lowest = [_lowest_height(min_tiles[row], fabric) for row in rows]
    if sum(lowest) > fabric.height:
        raise _does_not_fit(regions, sum(lowest) * fabric.width, fabric)
    heights = _apportion(fabric.height, [sum(areas[row]) for row in rows], lowest)

    placed: list[PlacedRegion] = []
    y = arriving_bytes = 0
    for number, (row, height) in enumerate(zip(rows, heights, strict=True)):
        widths = _apportion(fabric.width, areas[row], [math.ceil(need / height) for need in min_tiles[row]])
        for region, width, end in zip(regions[row], widths, accumulate(widths), strict=True):
            x = fabric.width - end if number % 2 else end - width
            placed.append(_placed(region, x, y, width, height, arriving_bytes))
            arriving_bytes = region.output_bytes
        y += height
    return Placement(fabric, tuple(placed))


def _placed(region: Region, x: int, y: int, width: int, height: int, arriving_bytes: int) -> PlacedRegion:
    compute = compute_bound_throughput(region.flops, width, height)
    transmission = transmission_bound_throughput(arriving_bytes + region.output_bytes, width, height)
    return PlacedRegion(region.name, x, y, width, height, compute, transmission)


def _apportion(total: int, weights: Sequence[float], floors: Sequence[int]) -> list[int]:
    """Divide `total` into integers in proportion to `weights`, with none below its floor."""
    order = sorted(range(len(weights)), key=lambda index: weights[index] / floors[index])
    weight_left = list(accumulate(weights[index] for index in reversed(order)))
    floors_left = sum(floors)
    amounts = [0] * len(weights)
    for index in order:
        floors_left -= floors[index]
        fair = round(total * weights[index] / weight_left.pop())
        amounts[index] = min(max(fair, floors[index]), total - floors_left)
        total -= amounts[index]
    return amounts


def _break_into_rows(areas: Sequence[int], width: int) -> list[slice]:
    """Break the regions into rows, minimising the squared error of the rectangles' log aspect ratios."""
    # In a row of height h, log(aspect / best) is logs[i] - 2 log h, so prefix sums give a row's cost.
    logs = [math.log(area / _BEST_ASPECT) for area in areas]
    area_before = [0, *accumulate(areas)]
    log_before = [0.0, *accumulate(logs)]
    longest = min(width, 6 * math.isqrt(len(areas)))
    cost, row_start = [0.0], [0]

    def cost_with_row(start: int, end: int) -> float:
        shift = 2 * math.log((area_before[end] - area_before[start]) / width)
        # The sum of the logs' own squares is left out: it is the same wherever the rows break.
        return cost[start] + shift * ((end - start) * shift - 2 * (log_before[end] - log_before[start]))

    for end in range(1, len(areas) + 1):
        least, start = min((cost_with_row(start, end), start) for start in range(max(0, end - longest), end))
        cost.append(least)
        row_start.append(start)
    rows, end = [], len(areas)
    while end:
        rows.append(slice(row_start[end], end))
        end = row_start[end]
    return rows[::-1]


def _lowest_height(min_tiles: Sequence[int], fabric: Fabric) -> int:
    """Return the least height at which one row fits regions with these numbers of tiles."""

    def has_room(height: int) -> bool:
        return sum(math.ceil(need / height) for need in min_tiles) <= fabric.width

    return 1 + bisect_left(range(1, max(min_tiles) + 1), True, key=has_room)


def _does_not_fit(regions: Sequence[Region], tiles: int, fabric: Fabric) -> DoesNotFit:
    largest = max(regions, key=memory_bytes)
    reason = (
        f"The model does not fit the simulated {fabric.name} as a pipeline. In whole rectangles of tiles, "
        f"its weights, optimizer state and activations need {tiles * TILE_BYTES:,} bytes, and the fabric has "
        f"{fabric.memory_bytes:,}. The largest layer is {largest.name}, with {memory_bytes(largest):,}."
    )
    return DoesNotFit(Overflow(reason), "Use weight streaming: `CSX weight_streaming`, or name no strategy.")
