"""The parent of a job's command: it passes on signals and leaves no process behind.

It runs as a script inside the container, before every command, so it imports little and nothing of csrun's.
It keeps the FORWARDED signals blocked.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator

CONTROL_FD_VARIABLE = "CSRUN_LIFELINE_FD"
FORWARDED_SIGNALS = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
}

_PR_SET_CHILD_SUBREAPER = 36


def main(command: list[str]) -> int:
    signal.pthread_sigmask(
        signal.SIG_BLOCK, FORWARDED_SIGNALS
    )  # not every runtime passes the launcher's mask on
    control = control_fd(os.environ.pop(CONTROL_FD_VARIABLE, None))
    os.set_inheritable(control, False)
    _take_variables(control)
    with killing_descendants():
        try:
            ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
            pid = os.posix_spawnp(command[0], command, os.environ, setsigmask=(), setsigdef=ignored_by_python)
        except OSError as error:
            return _explain(command[0], error)
        while signal.sigtimedwait(
            FORWARDED_SIGNALS, 0
        ):  # these came before there was a command to receive them
            pass
        threading.Thread(target=_obey, args=(control, pid), daemon=True).start()
        while (ended := os.wait())[0] != pid:
            pass
    code = os.waitstatus_to_exitcode(ended[1])
    if code >= 0:
        return code
    with contextlib.suppress(OSError):
        os.write(control, bytes([-code]))
    return 128 - code


def control_fd(variable: str | None) -> int:
    """With no launcher, as when the request of a dry run is pasted into a shell, an idle pipe stands in."""
    if variable:
        return int(variable)
    control, other_end = os.pipe()
    os.write(other_end, encode_variables({}))
    return control


def encode_variables(variables: dict[str, str]) -> bytes:
    """What a lifeline starts with: the variables that only the job's node could know."""
    text = os.fsencode("\0".join(f"{name}={value}" for name, value in variables.items()))
    return len(text).to_bytes(4) + text


def _take_variables(control: int) -> None:
    if size := int.from_bytes(os.read(control, 4)):
        for name, _, value in (entry.partition(b"=") for entry in os.read(control, size).split(b"\0")):
            os.environb[name] = value


@contextlib.contextmanager
def killing_descendants() -> Iterator[None]:
    """Adopt the orphans of the processes started in this block, and kill them all at its end."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    spared = _children()  # such as the tee of `> >(tee log)`
    try:
        yield
    finally:
        while children := _children() - spared:  # each round's deaths hand us the next generation
            for pid in children:
                try:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
                except OSError:  # it has become another user's
                    spared.add(pid)


def _children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # the usual case, which needs no search
        return set()
    children = set()
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 (pathlib is slow to import)
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                children.add(int(name))
    return children


def _obey(control: int, pid: int) -> None:
    """Give the command each signal that the launcher got, and kill it when the launcher is gone."""
    with contextlib.suppress(OSError):
        while message := os.read(control, 1):
            # If we got it too, it was sent to the whole group, as Ctrl-C is, and the command has it already.
            sent_to_group = message[0] in FORWARDED_SIGNALS and signal.sigtimedwait({message[0]}, 0)
            if not (sent_to_group and os.getpgid(pid) == os.getpgrp()):
                os.kill(pid, message[0])
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def _explain(program: str, error: OSError) -> int:
    if not isinstance(error, FileNotFoundError):
        hint = " For a Python file, put python-pt before it." if program.endswith(".py") else ""
        print(f"Cannot run {program}: {error.strerror}.{hint}", file=sys.stderr)
        return 126
    if " " in program:
        hint = "Give the command and its arguments as separate words, not as one quoted string"
    elif program.endswith(".py") and "/" not in program:
        hint = "For a Python file, put python-pt before it"
    else:
        hint = "Check the name; a program outside the system's folders needs its path and --mount-dirs"
    print(f"{program}: command not found in the job. {hint}.", file=sys.stderr)
    return 127


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
