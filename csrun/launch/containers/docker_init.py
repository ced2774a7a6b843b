"""Process 1 of a Docker job. It runs as a script in the image, so it imports nothing of csrun's.

Docker leaves a container running when its client is killed, and passes streams through its daemon. So the
runner sends us its own streams and lifeline over a socket, and the container ends when that socket closes.
"""

import fcntl
import json
import os
import signal
import socket
import sys
import termios
import threading

SOCKET = "/run/csrun/runner"
CONTROL_FD_VARIABLE = "CSRUN_LIFELINE_FD"


def main() -> None:
    runner = socket.socket(socket.AF_UNIX)
    runner.connect(SOCKET)
    _, (*streams, control), _, _ = socket.recv_fds(runner, 1, 4)
    order = json.loads(runner.makefile("rb").readline())
    if order["terminal"]:
        streams = [_new_terminal(runner, like=streams[0])] * 3
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.umask(order["umask"])
    threading.Thread(target=_end_with, args=(runner,), daemon=True).start()

    environment = {**os.environ, CONTROL_FD_VARIABLE: str(control)}
    argv = [sys.executable, *order["python_args"]]
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command
    code = os.waitstatus_to_exitcode(os.waitpid(os.posix_spawn(argv[0], argv, environment), 0)[1])
    runner.send(bytes([128 - code if code < 0 else code]))


def _new_terminal(runner: socket.socket, like: int) -> int:
    """A shell needs a controlling terminal, and the user's belongs to another session."""
    master, terminal = os.openpty()
    termios.tcsetattr(terminal, termios.TCSANOW, termios.tcgetattr(like))
    termios.tcsetwinsize(terminal, termios.tcgetwinsize(like))
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    socket.send_fds(runner, [b"."], [master])
    return terminal


def _end_with(runner: socket.socket) -> None:
    try:
        runner.recv(1)
    finally:
        os._exit(137)


if __name__ == "__main__":
    main()
