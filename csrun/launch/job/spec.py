"""A job as plain data, and the request that a container and a scheduler make of it."""

import os
import re
import signal
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from csrun.errors import UserError
from csrun.launch.job.mounts import Mount
from csrun.launch.job_context import JobContext

TIMED_OUT = 124  # the exit status at the time limit, as from timeout(1)
TERMINATED = 128 + signal.SIGTERM
INTERRUPTED = -signal.SIGINT  # the command died of Ctrl-C, and so must its launcher
_WORD = r"[A-Za-z0-9](?:[-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"


def status_of_signal(number: int) -> int:
    """The status of a job that this signal ended."""
    return INTERRUPTED if number == signal.SIGINT else 128 + number


def exit_code_of(status: int) -> int:
    return 128 - status if status < 0 else status


def new_job_id() -> str:
    return f"wsjob-{os.urandom(11).hex()}"


@dataclass(frozen=True)
class Allocation:
    nodes: int = 1
    tasks_per_node: int | None = None
    cpus_per_task: int | None = None
    single_task_nodes: int = 0
    cyclic: bool = False
    alloc_node: bool = True  # False: run where the launcher is
    exclude_gres: bool = False
    gpus: int = 0  # on each node

    @property
    def cores_per_node(self) -> int | None:
        return self.cpus_per_task and self.cpus_per_task * (self.tasks_per_node or 1)


@dataclass(frozen=True)
class Job:
    id: str  # "wsjob-" and 22 lower-case letters and digits
    command: tuple[str, ...]
    working_dir: Path
    mounts: tuple[Mount, ...]  # parents first
    environment: Mapping[str, str]  # a container adds only what its own Python and layout need
    context: JobContext
    allocation: Allocation
    shm_bytes: int
    network: bool
    time_limit_sec: int | None  # counted from the start of the command, not of the wait
    grace_sec: int  # from SIGTERM to SIGKILL, after a cancel, a SIGTERM or the time limit
    labels: Mapping[str, str]
    detached: bool = False
    nodes: int = 1  # on how many the scheduler runs the command, which can be fewer than it was asked for
    systems: int = 0

    @property
    def systems_per_node(self) -> int:
        return -(-self.systems // self.nodes)

    @property
    def needs_system(self) -> bool:
        return self.context.device == "CSX"


@dataclass(frozen=True)
class Invocation:
    """A program to start, with the whole of its environment."""

    argv: tuple[str, ...]
    environment: Mapping[str, str]
    manifest: Mapping[str, Any] | None = None  # what is sent instead, where a cluster starts the program


def parse_labels(entries: Iterable[str], source: str) -> dict[str, str]:
    """Each entry is `key=value`, or several of those with commas between."""
    labels = {}
    for pair in (pair.strip() for entry in entries for pair in entry.split(",")):
        if not (match := re.fullmatch(f"({_WORD})=({_WORD})", pair)):
            raise UserError(
                f"{source}: {pair[:200]!r} is not a label. Write key=value, each of 1 to 63 letters and "
                "digits, with - _ and . allowed inside."
            )
        labels[match[1]] = match[2]
    return labels
