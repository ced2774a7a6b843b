"""The record of a job: a folder in the state directory. docs/jobs.md describes the format.

job.json      the Record, readable by everyone who shares the state directory
private.json  the command and its folders, readable only by the owner, since arguments can hold secrets
output.log    the job's output, readable only by the owner
launcher      a file that is locked while the launcher is alive, and removed when the job ends
"""

import contextlib
import errno
import json
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from csrun.errors import UserError
from csrun.launch.job.spec import Job
from csrun.system import locks

VERSION = 1
_MAX_BYTES = 1 << 20
_BLOCK_BYTES = 4096
_MAX_TIMESTAMP = 1e11  # every float in a record is a time, and must convert to a date


@dataclass
class Record:
    """The contents of job.json. Do not rename the fields: they are the keys in the file."""

    id: str
    scheduler: str
    folder: Path | None = None  # None when the state folder cannot be written
    systems: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    grace_sec: int = 30
    detached: bool = False
    host: str = ""  # the launcher's host and process id
    pid: int = 0
    handle: dict[str, str] = field(default_factory=dict)  # how the scheduler finds the job again
    submitted: float = 0.0  # times are seconds since the epoch
    started: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    cancelled: bool = False
    reason: str = ""

    @classmethod
    def of(cls, job: Job, scheduler: str) -> Self:
        return cls(
            job.id,
            scheduler,
            systems=job.systems,
            labels=dict(job.labels),
            grace_sec=job.grace_sec,
            detached=job.detached,
            host=os.uname().nodename,
            pid=os.getpid(),
            submitted=time.time(),
        )

    def create(self, folder: Path, job: Job) -> None:
        """Write the record to a new folder, and hold the launcher's lock until this process exits."""
        folder.mkdir()
        folder.chmod(0o755)
        locks.hold(locks.create(folder / "launcher", 0o644))
        os.close(locks.create(folder / "output.log", 0o600))
        with os.fdopen(locks.create(folder / "private.json", 0o600), "w") as file:
            mounts = [str(mount) for mount in job.mounts]
            json.dump({"command": job.command, "working_dir": str(job.working_dir), "mounts": mounts}, file)
        _write(folder, {"version": VERSION, **{name: getattr(self, name) for name in _FIELD_TYPES}})
        self.folder = folder

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a record. Raises FileNotFoundError while the folder is being created or removed."""
        stored = _load(folder)
        return cls(folder=folder, **{name: stored[name] for name in _FIELD_TYPES if name in stored})

    def reread(self) -> Self:
        """Return the record as it is now on disk, or this one if it cannot be read."""
        try:
            return self.read(self.path("."))
        except (OSError, UserError):
            return self

    def update(self, **changes: Any) -> None:
        """Change fields here and on disk. Errors are ignored, since a full disk must not end the job."""
        vars(self).update(changes)
        with contextlib.suppress(OSError, UserError), self.editing() as stored:
            stored.update(changes)

    @contextlib.contextmanager
    def editing(self) -> Iterator[dict[str, Any]]:
        """Yield the stored values and write them back, under a lock shared with other processes."""
        with locks.exclusively(self.path("private.json")):
            stored = _load(self.path("."))
            yield stored
            _write(self.path("."), stored)

    def finish(self, exit_code: int | None, reason: str = "", ended: float | None = None) -> None:
        self.update(ended=ended or time.time(), exit_code=exit_code, reason=reason)
        with contextlib.suppress(OSError):
            self.path("launcher").unlink()

    def path(self, name: str) -> Path:
        if self.folder is None:
            raise FileNotFoundError(f"{self.id} has no record")
        return self.folder / name

    @property
    def uid(self) -> int:
        return self.path(".").stat().st_uid

    def launcher_is_alive(self) -> bool:
        try:
            return locks.is_held(self.path("launcher"))
        # This file system has no locks, so check the pid. A launcher on another host is assumed to be alive.
        except OSError:
            return self.host != os.uname().nodename or self._pid_belongs_to_owner()

    def signal_launcher(self, number: int) -> bool:
        """Send the launcher a signal. Return False if it is dead or on another host."""
        if not (
            self.host == os.uname().nodename and self.launcher_is_alive() and self._pid_belongs_to_owner()
        ):
            return False
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)
        return True

    def _pid_belongs_to_owner(self) -> bool:
        try:
            return Path(f"/proc/{self.pid}").stat().st_uid == self.uid
        except OSError:
            return False


_FIELD_TYPES = {key.name: key.type for key in fields(Record) if key.name != "folder"}


def _load(folder: Path) -> dict[str, Any]:
    path = folder / "job.json"
    try:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            stored = json.loads(file.read(_MAX_BYTES))
        if stored["version"] != VERSION:
            raise UserError(f"{path} has version {stored['version']!r}. Read it with a newer csrun.")
        if (
            stored["id"] == folder.name
            and "scheduler" in stored
            and all(map(_is_valid_field, stored.items()))
        ):
            return stored
    except FileNotFoundError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise UserError(f"{path} is damaged. Remove its folder.")


def _is_valid_field(item: tuple[str, Any]) -> bool:
    """Check the type and range of a stored value. Unknown keys pass, since a later release may add some."""
    key, value = item
    if key not in _FIELD_TYPES:
        return True
    kind: Any = getattr(_FIELD_TYPES[key], "__origin__", _FIELD_TYPES[key])
    if isinstance(value, dict) and not all(isinstance(each, str) for each in value.values()):
        return False
    if isinstance(value, int | float) and isinstance(0.0, kind):
        return 0 <= value < _MAX_TIMESTAMP
    return isinstance(value, kind) and not (key == "systems" and abs(value) > sys.maxsize)


def _write(folder: Path, stored: dict[str, Any]) -> None:
    temporary = folder / f"job.{os.urandom(4).hex()}.tmp"
    try:
        with os.fdopen(locks.create(temporary, 0o644), "w") as file:
            json.dump(stored, file, indent=2)
        temporary.replace(folder / "job.json")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _write_in_place(folder / "job.json", json.dumps(stored).encode(), error)
    finally:
        temporary.unlink(missing_ok=True)


def _write_in_place(path: Path, text: bytes, full_disk: OSError) -> None:
    """Overwrite the file without allocating a block, which works even on a full disk.

    Otherwise the job's end could not be recorded, and the job would appear to be lost.
    """
    if not path.exists() or len(text) > max(size := path.stat().st_size, _BLOCK_BYTES):
        raise full_disk
    with path.open("r+b", buffering=0) as file:
        file.write(text.ljust(size))
