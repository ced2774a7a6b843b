"""A first reading of another program's file, in a child process that may crash, spin or ask for too much."""

import faulthandler
import os
import resource
import signal
import warnings
from collections.abc import Callable
from typing import NoReturn

import psutil
import torch

from csrun.checkpoint.tree import FormatError, cause_of
from csrun.user_input.hdf5_file import UnsafeFile

MAX_EXTRA_BYTES = 512 << 20
MAX_SECONDS = 10  # of the processor, and one more for every BYTES_PER_SECOND of the file
BYTES_PER_SECOND = 1 << 20

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


def try_out(read: Callable[[], object], file_size: int, memory: int = 0) -> None:
    """Raise ValueError if `read` finds damage. It opens the file anew, and needs `memory` for values."""
    source, sink = os.pipe()
    with os.fdopen(source, "rb") as report:
        with os.fdopen(sink, "wb"), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if not (child := os.fork()):
                _attempt(read, sink, memory + MAX_EXTRA_BYTES, MAX_SECONDS + file_size // BYTES_PER_SECOND)
        try:
            cause = report.read().decode()
        finally:
            ending = -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if ending == signal.SIGPROF:
        raise ValueError("reading it takes longer than its size can explain")
    if ending in _CRASHES:
        raise ValueError(f"reading it crashes with {signal.Signals(ending).name}")
    if ending:
        raise FormatError(f"the process that tried it out was stopped by signal {ending}. Try again.")
    if cause:
        raise ValueError(cause)


def _attempt(read: Callable[[], object], sink: int, memory: int, seconds: int) -> NoReturn:
    try:
        _confine(memory, seconds)
        read()
    except (FormatError, UnsafeFile):
        pass  # the parent comes to the same point, and as safely
    except MemoryError:
        os.write(sink, b"it asks for more memory than its size can explain")
    except Exception as error:
        os.write(sink, cause_of(error).encode())
    finally:
        os._exit(0)


def _confine(memory: int, seconds: int) -> None:
    torch.set_num_threads(1)  # the parent's threads are not here
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    room = psutil.Process().memory_info().vms + memory
    limits = resource.getrlimit(resource.RLIMIT_AS)
    room = min([room, *(limit for limit in limits if limit != resource.RLIM_INFINITY)])
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
