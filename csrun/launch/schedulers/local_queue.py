"""First come, first served, with no daemon.

A job holds a lock on its ticket from when it joins until it ends or dies. The tickets that it finds on
joining are the jobs ahead of it, and it starts once fewer of those are held than there are systems.
"""

import contextlib
import os
from pathlib import Path

from csrun.errors import UserError
from csrun.launch import locks


class Ticket:
    def __init__(self, state_dir: Path, job_id: str) -> None:
        self._path = state_dir / f"{_prefix()}{job_id}"
        with locks.exclusively(state_dir):
            self._ahead = held_tickets(state_dir)
            self._descriptor = locks.create(self._path, 0o644)
            if not locks.hold(self._descriptor):
                self.give_up()
                raise UserError(
                    f"systems.count needs file locks, and {state_dir} has none. "
                    "Put state_dir on a local disk."
                )

    def jobs_ahead(self) -> int:
        self._ahead = list(filter(_is_held, self._ahead))
        return len(self._ahead)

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


def _is_held(ticket: Path) -> bool:
    try:
        return locks.is_held(ticket)
    except OSError:
        return False


def _prefix() -> str:
    return f"ticket.{os.uname().nodename}@"  # hosts that share a home folder each have their own systems
