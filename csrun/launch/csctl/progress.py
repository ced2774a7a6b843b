"""How far a job has come: the last `| Train` or `| Eval` line near the end of its output."""

import os
import re
from dataclasses import dataclass

from csrun.errors import UserError
from csrun.launch.output import END_BYTES
from csrun.launch.records.record import Record
from csrun.launch.schedulers.choice import choose_scheduler
from csrun.launch.site_file import Site

_NUMBER = r"(-?(?:\d{1,400}\.\d{1,20}|inf|nan))"
_LINE = re.compile(
    rf"\| (Train|Eval) Device=\w{{1,20}}, Step=(\d{{1,19}}), Loss={_NUMBER}, "
    rf"Rate={_NUMBER} samples/sec, GlobalRate={_NUMBER} samples/sec".encode()
)


@dataclass(frozen=True)
class Progress:
    mode: str
    step: int
    loss: float
    rate: float
    global_rate: float


def progress_in(output: bytes) -> Progress | None:
    if not (lines := _LINE.findall(output)):
        return None
    mode, step, *figures = lines[-1]
    return Progress(mode.decode().lower(), int(step), *map(float, figures))


def progress_of(record: Record, site: Site) -> Progress | None:
    """None for a caller who may not read the job's log, even where its scheduler would show it."""
    path = record.path("output.log")
    try:
        # Root reads these in folders that users own, so neither follow a link nor wait on a pipe.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - END_BYTES, 0))
            end = log.read(END_BYTES)
    except PermissionError:
        return None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or 'it is not a file'}.") from None
    return progress_in(choose_scheduler(site, record.scheduler).end_of_logs(record) or end)
