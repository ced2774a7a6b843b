"""First come, first served, with no daemon.

A job holds a lock on its ticket from when it joins until it ends or dies. The tickets that it finds on
joining are the jobs ahead of it, and it starts once those that are still held leave it enough systems.
"""

import contextlib
import itertools
import os
import re
from pathlib import Path

from csrun.errors import UserError
from csrun.system import locks


class Ticket:
    def __init__(self, state_dir: Path, job_id: str, systems: int = 1) -> None:
        self._path = state_dir / f"{_prefix()}{job_id}+{systems}"
        with locks.exclusively(state_dir):
            self._ahead = sorted(held_tickets(state_dir), key=_joined_at)
            self._descriptor = locks.create(self._path, 0o644)
            if not locks.hold(self._descriptor):
                self.give_up()
                raise UserError(
                    f"systems.count needs file locks, and {state_dir} has none. "
                    "Put state_dir on a local disk."
                )

    def place(self, count: int) -> int:
        """Among the jobs that wait for one of `count` systems, from 1; 0 once this one may start."""
        self._ahead = list(filter(_is_held, self._ahead))
        needs = itertools.accumulate(systems_of([ticket]) for ticket in (*self._ahead, self._path))
        return sum(need > count for need in needs)

    def give_up(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
        os.close(self._descriptor)


def held_tickets(state_dir: Path) -> list[Path]:
    """Call this with the folder locked: it clears away the tickets of killed jobs."""
    held = []
    for ticket in state_dir.iterdir():
        if ticket.name.startswith(_prefix()):
            if _is_held(ticket):
                held.append(ticket)
            else:
                with contextlib.suppress(OSError):  # another user's
                    ticket.unlink()
    return held


def systems_of(tickets: list[Path]) -> int:
    """A ticket with no number is from an earlier release."""
    return sum(int(match[1]) if (match := re.search(r"\+([0-9]+)$", each.name)) else 1 for each in tickets)


def _joined_at(ticket: Path) -> int:
    with contextlib.suppress(OSError):
        return ticket.stat().st_mtime_ns
    return 0


def _is_held(ticket: Path) -> bool:
    try:
        return locks.is_held(ticket)
    except OSError:
        return False


def _prefix() -> str:
    return f"ticket.{os.uname().nodename}@"  # hosts that share a home folder each have their own systems
