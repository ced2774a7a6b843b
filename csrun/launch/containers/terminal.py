"""Join the user's terminal to one inside a container."""

import contextlib
import os
import select
import signal
import termios
import tty

from csrun.launch.streams import in_background, write_all


def is_ours() -> bool:
    """Whether all three streams are a terminal, and the job is in its foreground."""
    try:
        return os.isatty(1) and os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def relay(master: int, until: int) -> None:
    """Copy keys in and output out, until the output is drained and `until` can be read."""
    settings = termios.tcgetattr(0)
    signal.signal(signal.SIGWINCH, lambda *_: termios.tcsetwinsize(master, termios.tcgetwinsize(0)))
    tty.setraw(0, termios.TCSANOW)
    try:
        in_background(lambda: _copy_keys(master))
        with contextlib.suppress(OSError):
            while master in select.select([master, until], [], [])[0] and (data := os.read(master, 1 << 16)):
                write_all(1, data)
    finally:
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, settings)


def _copy_keys(master: int) -> None:
    with contextlib.suppress(OSError):
        while keys := os.read(0, 1 << 12):
            write_all(master, keys)
