"""The lock that admits one training job to a model_dir. Two would resume from each other's checkpoints."""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from csrun.errors import UserError
from csrun.launch.job_context import JOB_VARIABLE
from csrun.results.model_dir import ModelDir, writing

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 2.0  # a job that was just killed may still be exiting

_held: set[int] = set()


def _close_held() -> None:
    while _held:
        os.close(_held.pop())


# A forked child would inherit the lock, and a child that the user's code started may outlive the job.
os.register_at_fork(after_in_child=_close_held)


@contextmanager
def locked(model_dir: ModelDir) -> Iterator[None]:
    """Hold the lock. The kernel releases it when the process dies, so a leftover file blocks nothing."""
    with writing(model_dir.lock):
        descriptor = os.open(model_dir.lock, os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(descriptor)
    try:
        if not _acquire(descriptor):
            holder = os.pread(descriptor, 512, 0).decode(errors="replace").strip() or "another job"
            raise UserError(
                f"{model_dir.root} is in use: {holder} is training there. "
                "Wait for it, cancel it, or give this job another --model_dir."
            )
        with suppress(OSError):  # on a full disk the holder's name is lost, but the lock still works
            os.ftruncate(descriptor, 0)
            os.write(descriptor, os.fsencode(_this_job()))
        yield
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def _acquire(descriptor: int) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
            continue
        except OSError:
            log.info("This file system has no locks, so nothing keeps a second job out of the model_dir.")
        return True


def _this_job() -> str:
    # In a container the process id differs from the one that the user sees.
    name = f"job {job}" if (job := os.environ.get(JOB_VARIABLE)) else f"process {os.getpid()}"
    return f"{name} (on {os.uname().nodename}, since {time.strftime('%Y-%m-%d %H:%M:%S %Z')})\n"
