"""The scalars in a folder's event files, joined across resumes. Of very many, an even sample is read."""

import math
import mmap
import struct
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

MAX_EVENTS_READ = 20_000
_LENGTH = struct.Struct("<Q")
_HEAD, _TAIL = 12, 4  # around each record: its length with a checksum, and its own checksum

Points = dict[int, float]  # by step


@dataclass
class Curves:
    by_tag: dict[str, Points] = field(default_factory=dict)
    resumes: list[int] = field(default_factory=list)  # the last step that is kept from each earlier run
    stride: int = 1  # one event in so many was read


def read_curves(folder: Path, *, rewinds: bool) -> Curves:
    """`rewinds` says that a run replaces what earlier ones logged from its first step on, as in training."""
    files = {}
    for path in sorted(folder.glob("events.out.tfevents.*")):
        with suppress(OSError, ValueError):  # unreadable, or still empty
            files[path] = _record_starts(path)
    curves = Curves(stride=max(1, math.ceil(sum(map(len, files.values())) / MAX_EVENTS_READ)))
    for path, starts in files.items():
        # The first record only names the format. The next and the last are where the run began and ended.
        logged: dict[str, Points] = {}
        with suppress(OSError):
            for step, tag, value in _scalars(path, [*starts[1 :: curves.stride], *starts[-1:]]):
                logged.setdefault(tag, {})[step] = value
        for tag, points in logged.items():
            first = min(points) if rewinds else math.inf
            kept = {step: value for step, value in curves.by_tag.get(tag, {}).items() if step < first}
            curves.by_tag[tag] = dict(sorted((kept | points).items()))
            if rewinds and tag == "local_samples_per_sec":  # which every run logs
                curves.resumes = [
                    step for step in {*curves.resumes, max(kept, default=first)} if step < first
                ]
    return curves


def _record_starts(path: Path) -> "array[int]":
    """Up to the first record that is not whole, as when its run is writing it or was killed."""
    starts, position, read_length = array("q"), 0, _LENGTH.unpack_from
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        room = len(content) - _HEAD - _TAIL
        while position < room and 0 < (length := read_length(content, position)[0]) <= room - position:
            starts.append(position)
            position += _HEAD + length + _TAIL
    return starts


def _scalars(path: Path, starts: list[int]) -> Iterator[tuple[int, str, float]]:
    with path.open("rb") as file:
        for start in starts:
            file.seek(start)
            (length,) = _LENGTH.unpack_from(file.read(_HEAD))
            with suppress(DecodeError):
                event = Event.FromString(file.read(length))
                for value in event.summary.value:
                    if value.HasField("simple_value"):
                        yield event.step, value.tag, value.simple_value
