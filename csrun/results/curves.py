"""The scalars in a folder's event files, joined across resumes. Of very many, an even sample is read."""

import math
import mmap
import struct
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

MAX_EVENTS_READ = 20_000
RATE_SECONDS = 0.5  # the least that a rate is taken over
_PACE = "avg_steps_per_sec"  # every logged step of training has it
_LENGTH = struct.Struct("<Q")
_HEAD, _TAIL = 12, 4  # around each record: its length with a checksum, and its own checksum

Points = dict[int, float]  # by step


class _Logged(NamedTuple):
    step: int
    time: float
    scalars: dict[str, float]


@dataclass
class Curves:
    by_tag: dict[str, Points] = field(default_factory=dict)
    rates: Points = field(default_factory=dict)  # of training, in samples a second by the clock
    resumes: list[int] = field(default_factory=list)  # the last step that is kept from each earlier run
    stride: int = 1  # one event in so many was read
    faulty: set[Path] = field(default_factory=set)  # files that are damaged or cannot be read


def read_curves(folder: Path, *, rewinds: bool) -> Curves:
    """`rewinds` says that a run replaces what earlier ones logged from its first step on, as in training."""
    curves, files = Curves(), {}
    for path in sorted(folder.glob("events.out.tfevents.*")):
        files[path], is_sound = _record_starts(path)
        if not is_sound:
            curves.faulty.add(path)
    curves.stride = max(1, math.ceil(sum(map(len, files.values())) / MAX_EVENTS_READ))
    for path, starts in files.items():
        # The first record only names the format. The next and the last are where the run began and ended.
        chosen = sorted({*starts[1 :: curves.stride], *starts[-1:]})
        events = list(_read_events(path, chosen))
        if len(events) < len(chosen):
            curves.faulty.add(path)
        logged: dict[str, Points] = {}
        for step, _, scalars in events:
            for tag, value in scalars.items():
                logged.setdefault(tag, {})[step] = value
        for tag, points in logged.items():
            curves.by_tag[tag] = _joined(curves.by_tag.get(tag, {}), points, rewinds)
        if rates := _rates(events):
            curves.rates = _joined(curves.rates, rates, rewinds)
            first = min(rates)
            last_kept = max((step for step in curves.by_tag[_PACE] if step < first), default=first)
            curves.resumes = [step for step in sorted({*curves.resumes, last_kept}) if step < first]
    return curves


def _joined(earlier: Points, later: Points, rewinds: bool) -> Points:
    first = min(later) if rewinds else math.inf
    return dict(sorted(({step: value for step, value in earlier.items() if step < first} | later).items()))


def _rates(events: list[_Logged]) -> Points:
    """The logged rates will not do: a fast pipeline's results come in bundles, and only some are read."""
    ours = [event for event in events if event.scalars.get(_PACE, 0) > 0]
    windows = ours[:1]
    for event in ours[1:]:
        if event.time - windows[-1].time >= RATE_SECONDS:
            windows.append(event)
    if len(windows) > 1:
        windows[-1] = ours[-1]
    rates = {step: scalars.get("avg_samples_per_sec", 0.0) for step, _, scalars in [*ours[:1], *ours[-1:]]}
    for before, (step, time, scalars) in pairwise(windows):
        step_size = scalars.get("avg_samples_per_sec", 0.0) / scalars[_PACE]
        rates[step] = step_size * (step - before.step) / max(time - before.time, RATE_SECONDS)
    return rates


def _record_starts(path: Path) -> "tuple[array[int], bool]":
    """Up to the first record that is not whole, and whether it is only unfinished, as after a kill."""
    starts, position, read_length = array("q"), 0, _LENGTH.unpack_from
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            room = len(content) - _HEAD - _TAIL
            while position < room and 0 < (length := read_length(content, position)[0]) <= room - position:
                starts.append(position)
                position += _HEAD + length + _TAIL
            return starts, position >= room or _is_sound(content[position : position + _HEAD])
    except ValueError:  # it is still empty
        return starts, True
    except OSError:
        return starts, False


def _read_events(path: Path, starts: list[int]) -> Iterator[_Logged]:
    with suppress(OSError), path.open("rb") as file:
        for start in starts:
            file.seek(start)
            if not _is_sound(head := file.read(_HEAD)):
                continue
            if _is_sound(record := file.read(_LENGTH.unpack_from(head)[0] + _TAIL)):
                with suppress(DecodeError):
                    yield _logged(Event.FromString(record[:-_TAIL]))


def _is_sound(checked: bytes) -> bool:
    return masked_crc32c(checked[:-_TAIL]) == int.from_bytes(checked[-_TAIL:], "little")


def _logged(event: Event) -> _Logged:
    scalars = {one.tag: one.simple_value for one in event.summary.value if one.HasField("simple_value")}
    return _Logged(event.step, event.wall_time, scalars)
