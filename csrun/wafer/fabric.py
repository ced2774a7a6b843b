"""The simulated wafer's grid of tiles, and the throughput of a rectangle of them. See docs/wafer.md."""

from dataclasses import dataclass

from csrun.errors import UserError

TILE_BYTES = 48 * 1024
LINK_BYTES_PER_SEC = 4.4e9  # 32 bits a cycle at 1.1 GHz

# Fitted to the throughputs published for a CS-2: the first to BERT-large, the second to fc_mnist.
TILE_FLOPS_PER_SEC = 2.5e9
CROSSING_SECONDS_PER_TILE = 5.5e-9


@dataclass(frozen=True)
class Fabric:
    name: str
    width: int
    height: int

    @property
    def tiles(self) -> int:
        return self.width * self.height

    @property
    def memory_bytes(self) -> int:
        return self.tiles * TILE_BYTES


FABRICS = {
    fabric.name: fabric
    for fabric in (Fabric("CS-1", 633, 633), Fabric("CS-2", 757, 996), Fabric("CS-3", 762, 1172))
}


def fabric_named(name: str) -> Fabric:
    if name.upper() not in FABRICS:
        raise UserError(f"There is no fabric {name!r}. Set systems.fabric to one of {', '.join(FABRICS)}.")
    return FABRICS[name.upper()]


def compute_bound_throughput(flops: float, width: int, height: int) -> float:
    """Return the samples per second that the rectangle's arithmetic allows."""
    return width * height * TILE_FLOPS_PER_SEC / max(flops, 1)


def transmission_bound_throughput(bytes_in_and_out: int, width: int, height: int) -> float:
    """Return the samples per second at which data can enter, cross and leave the rectangle."""
    links = (width + height) / 2
    crossing_seconds = (width + height) * CROSSING_SECONDS_PER_TILE
    return 1 / (bytes_in_and_out / (links * LINK_BYTES_PER_SEC) + crossing_seconds)
