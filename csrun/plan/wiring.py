"""What the engine must know to run the programs that were built for one shape of batch."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

WIRING_FILE = "wiring.json"
LIBRARY_FILE = "kernels.so"
CONSTANTS_FILE = "constants.pt"


@dataclass(frozen=True)
class Slot:
    """One tensor of a message."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


Message = tuple[Slot, ...]


@dataclass(frozen=True)
class Boundary:
    """What a stage and the next exchange for each batch, in this order. None is a message not sent."""

    setup: Message  # those of the batch's own tensors that later stages need
    forward: Message  # for each micro-batch
    backward: Message | None
    finish: Message | None


@dataclass(frozen=True)
class Wiring:
    batch_size: int
    num_micro_batches: int
    batch: Message
    boundaries: tuple[Boundary, ...]
    outputs: tuple[tuple[int, ...], ...]  # for each stage, which of the graph's outputs it gives
    owners: dict[str, int]  # the stage that updates each trained weight
    totals: tuple[Message, ...]  # for each stage, the sums over micro-batches that the systems add up
    stored: Message  # under weight streaming, the other tensors that wait in the store
    sharing: int  # a digest of which stages read and change each of the model's weights and buffers
    tells_skipped_share: bool = False  # in one more output, after the graph's own

    def write(self, folder: Path) -> None:
        (folder / WIRING_FILE).write_bytes(_adapter().dump_json(self))

    @staticmethod
    def read(folder: Path) -> "Wiring":
        return _adapter().validate_json((folder / WIRING_FILE).read_bytes())


@cache
def _adapter() -> TypeAdapter[Wiring]:
    return TypeAdapter(Wiring)


def program_folder(compiled: Path, key: int) -> Path:
    return compiled / "programs" / str(key)


def program_file(folder: Path, stage: int) -> Path:
    return folder / f"stage_{stage}.py"
