"""A job's phase, from facts that outlive SIGKILL: its recorded end, a held lock, the scheduler's state."""

import signal
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from csrun.errors import UserError
from csrun.launch.job.record import Record
from csrun.launch.job.spec import TIMED_OUT
from csrun.launch.schedulers.interface import Status, choose_scheduler
from csrun.launch.site.file import Site

# UNKNOWN is for as long as the scheduler does not answer.
PHASES = ("QUEUED", "RUNNING", "SUCCEEDED", "FAILED", "CANCELLED", "UNKNOWN")
_STOPPED_BY = {128 + number: f"Stopped by {number.name}" for number in (signal.SIGINT, signal.SIGTERM)}


@dataclass(frozen=True)
class JobState:
    record: Record
    phase: str
    status: Status

    @property
    def is_over(self) -> bool:
        return self.phase in ("SUCCEEDED", "FAILED", "CANCELLED")


def observe(records: Sequence[Record], site: Site, warn: Callable[[str], None]) -> list[JobState]:
    # The order matters. A launcher found dead has already told the scheduler and the record all it will.
    open_records = [record for record in records if record.ended is None]
    watched = {record.id for record in open_records if record.launcher_is_alive()}
    statuses: dict[str, Status] = {}
    silent: set[str] = set()
    for (kind, _), group in _asked_together(open_records).items():
        try:
            statuses |= choose_scheduler(site, kind).statuses(group)
        except UserError as error:
            warn(str(error))
            silent.update(record.id for record in group)

    states = []
    for record in records:
        if record.ended is None:
            record = record.reread()
        if record.ended is None and record.id in silent:
            states.append(JobState(record, "UNKNOWN", Status(record.started)))
        else:
            states.append(_state_of(record, statuses.get(record.id), record.id in watched))
    return states


def _asked_together(records: Sequence[Record]) -> dict[tuple[str, str | None], list[Record]]:
    """A cluster may refuse to speak of one namespace, and still answer for another."""
    groups = defaultdict(list)
    for record in records:
        groups[record.scheduler, record.handle.get("namespace")].append(record)
    return groups


def _state_of(record: Record, status: Status | None, has_launcher: bool) -> JobState:
    if record.ended is not None:
        return _final(record, Status(record.started, record.ended, record.exit_code, record.reason))
    if status is None and not has_launcher:
        if record.cancelled:
            record.finish(None)  # its scheduler has dropped it, and need not be asked again
        lost = "Its launcher or node died, and left no result"
        return _final(record, Status(record.started, record.ended, reason=lost))
    status = status or Status()
    status = replace(status, started=record.started or status.started)
    if status.ended is None or has_launcher:  # a launcher is about to record the end
        return JobState(record, "RUNNING" if status.started else "QUEUED", replace(status, ended=None))
    record.update(started=status.started)  # schedulers forget
    record.finish(status.exit_code, status.reason, status.ended)
    return _final(record, status)


def _final(record: Record, status: Status) -> JobState:
    if record.cancelled:
        return JobState(record, "CANCELLED", replace(status, reason="Cancelled on request"))
    if status.exit_code in _STOPPED_BY:
        return JobState(
            record, "CANCELLED", replace(status, reason=status.reason or _STOPPED_BY[status.exit_code])
        )
    if status.exit_code == TIMED_OUT:
        status = replace(status, reason=status.reason or "It reached its time limit")
    return JobState(record, "SUCCEEDED" if status.exit_code == 0 else "FAILED", status)
