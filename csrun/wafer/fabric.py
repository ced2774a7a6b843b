"""The simulated wafer: its tiles, and how fast a rectangle of them works. docs/wafer.md has the reasons."""

from dataclasses import dataclass

from csrun.errors import UserError

TILE_BYTES = 48 * 1024
LINK_BYTES_PER_SEC = 4.4e9  # 32 bits a cycle at 1.1 GHz

# These two are fitted to the rates published for a CS-2: BERT-large and fc_mnist, in that order.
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


def compute_bound_rate(flops: float, width: int, height: int) -> float:
    """Samples a second if only arithmetic counted."""
    return width * height * TILE_FLOPS_PER_SEC / max(flops, 1)


def transmission_bound_rate(bytes_in_and_out: int, width: int, height: int) -> float:
    """Samples a second if each only had to pass the rectangle's edges and spread across it."""
    links = (width + height) / 2
    return 1 / (
        bytes_in_and_out / (links * LINK_BYTES_PER_SEC) + (width + height) * CROSSING_SECONDS_PER_TILE
    )
