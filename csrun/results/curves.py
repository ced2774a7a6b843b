"""Reads the scalars in a folder's TensorBoard event files, and joins the curves of resumed runs."""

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

MAX_EVENTS_READ = 20_000  # if there are more, an even sample of them is read
MIN_WINDOW_SECONDS = 0.5  # throughput is averaged over at least this long
_STEPS_PER_SEC = "avg_steps_per_sec"  # a tag that every logged training step has
_LENGTH = struct.Struct("<Q")
_HEAD, _TAIL = 12, 4  # bytes before a record (its length and a checksum), and after it (a checksum)

Points = dict[int, float]  # by step


class _LoggedStep(NamedTuple):
    step: int
    time: float
    scalars: dict[str, float]


@dataclass
class Curves:
    by_tag: dict[str, Points] = field(default_factory=dict)
    rates: Points = field(default_factory=dict)  # training throughput in samples/s, by wall-clock time
    resumes: list[int] = field(default_factory=list)  # the last step that is kept from each earlier run
    stride: int = 1  # every `stride`-th event was read
    faulty: set[Path] = field(default_factory=set)  # files that are damaged or cannot be read


def read_curves(folder: Path, *, rewinds: bool) -> Curves:
    """With `rewinds`, as in training, a run replaces all earlier points from its own first step on."""
    curves, files = Curves(), {}
    for path in sorted(folder.glob("events.out.tfevents.*")):
        files[path], is_intact = _record_starts(path)
        if not is_intact:
            curves.faulty.add(path)
    curves.stride = max(1, math.ceil(sum(map(len, files.values())) / MAX_EVENTS_READ))
    for path, starts in files.items():
        # Skip the first record, which only names the format. Always read the run's first and last steps.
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
        if rates := _throughput(events):
            curves.rates = _joined(curves.rates, rates, rewinds)
            first = min(rates)
            last_kept = max((step for step in curves.by_tag[_STEPS_PER_SEC] if step < first), default=first)
            curves.resumes = [step for step in sorted({*curves.resumes, last_kept}) if step < first]
    return curves


def _joined(earlier: Points, later: Points, rewinds: bool) -> Points:
    first = min(later) if rewinds else math.inf
    kept = {step: value for step, value in earlier.items() if step < first}
    return dict(sorted((kept | later).items()))


def _throughput(events: list[_LoggedStep]) -> Points:
    """Compute samples/s from the events' times. The logged value is noisy, as results arrive in bursts."""
    training = [event for event in events if event.scalars.get(_STEPS_PER_SEC, 0) > 0]
    window_ends = training[:1]
    for event in training[1:]:
        if event.time - window_ends[-1].time >= MIN_WINDOW_SECONDS:
            window_ends.append(event)
    if len(window_ends) > 1:
        window_ends[-1] = training[-1]
    ends = [*training[:1], *training[-1:]]
    rates = {step: scalars.get("avg_samples_per_sec", 0.0) for step, _, scalars in ends}
    for before, (step, time, scalars) in pairwise(window_ends):
        samples_per_step = scalars.get("avg_samples_per_sec", 0.0) / scalars[_STEPS_PER_SEC]
        rates[step] = samples_per_step * (step - before.step) / max(time - before.time, MIN_WINDOW_SECONDS)
    return rates


def _record_starts(path: Path) -> "tuple[array[int], bool]":
    """Return the offsets of the complete records, and whether the file is undamaged.

    An unfinished last record, as a killed run leaves, does not count as damage.
    """
    starts, position, read_length = array("q"), 0, _LENGTH.unpack_from
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            last_start = len(content) - _HEAD - _TAIL
            while position < last_start:
                length = read_length(content, position)[0]
                if not 0 < length <= last_start - position:
                    return starts, _checksum_matches(content[position : position + _HEAD])
                starts.append(position)
                position += _HEAD + length + _TAIL
            return starts, True
    except ValueError:  # mmap refuses an empty file
        return starts, True
    except OSError:
        return starts, False


def _read_events(path: Path, starts: list[int]) -> Iterator[_LoggedStep]:
    with suppress(OSError), path.open("rb") as file:
        for start in starts:
            file.seek(start)
            head = file.read(_HEAD)
            if not _checksum_matches(head):
                continue
            record = file.read(_LENGTH.unpack_from(head)[0] + _TAIL)
            if _checksum_matches(record):
                with suppress(DecodeError):
                    event = Event.FromString(record[:-_TAIL])
                    values = [value for value in event.summary.value if value.HasField("simple_value")]
                    yield _LoggedStep(event.step, event.wall_time, {v.tag: v.simple_value for v in values})


def _checksum_matches(data: bytes) -> bool:
    """Whether the last four bytes are the checksum of the others."""
    return masked_crc32c(data[:-_TAIL]) == int.from_bytes(data[-_TAIL:], "little")
