"""The wiring: the tensors that the runtime must pass to and between the programs for one batch shape."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

WIRING_FILE = "wiring.json"
LIBRARY_FILE = "kernels.so"
CONSTANTS_FILE = "constants.pt"


@dataclass(frozen=True)
class Slot:
    """The layout of one tensor in a message."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


Message = tuple[Slot, ...]


@dataclass(frozen=True)
class Boundary:
    """The messages between a stage and the next for each batch, in order. None means that it is not sent."""

    setup: Message  # the tensors of the batch that later stages need
    forward: Message  # for each micro-batch
    backward: Message | None
    finish: Message | None


@dataclass(frozen=True)
class Wiring:
    batch_size: int
    num_micro_batches: int
    batch: Message
    boundaries: tuple[Boundary, ...]
    outputs: tuple[tuple[int, ...], ...]  # for each stage, the indices of the graph outputs that it returns
    owners: dict[str, int]  # the stage that updates each trained weight
    writes: tuple[tuple[str, ...], ...]  # for each stage, the buffers and weights that `forward` changes
    totals: tuple[Message, ...]  # for each stage, the sums over micro-batches that the systems all-reduce
    stored: Message  # under weight streaming, the other tensors that wait in the store
    sharing: int  # a digest of which stages read and change each of the model's weights and buffers
    tells_skipped_share: bool = False  # if so, the skipped fraction is one more output after the graph's own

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
