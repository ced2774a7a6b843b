"""What is kept of a job, in a folder of its own."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Record:
    id: str
    scheduler: str
    grace_sec: int = 30
    detached: bool = False
    handle: dict[str, str] = field(default_factory=dict)  # how the scheduler finds the job again
    started: float | None = None

    def update(self, **changes: Any) -> None:
        vars(self).update(changes)
