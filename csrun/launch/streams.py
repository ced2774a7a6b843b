"""Copying between streams, beside a main thread that waits for signals."""

import os
import select
import signal
import threading
from collections.abc import Callable


def in_background(work: Callable[[], None]) -> threading.Thread:
    """Start a thread that takes no signal, since the main one waits for them."""
    thread = threading.Thread(target=work, daemon=True)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    thread.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return thread


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
