"""Process 1 of a Docker job. It runs as a script inside the image, so it imports nothing from csrun.

Docker normally keeps a container running when its client is killed, and relays its streams through the
daemon. To avoid both, docker_runner.py sends this process its own streams and the control socket over a Unix
socket. The container exits when that socket closes.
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
    settings = json.loads(runner.makefile("rb").readline())
    if settings["terminal"]:
        streams = [_new_terminal(runner, like=streams[0])] * 3
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.umask(settings["umask"])
    threading.Thread(target=_exit_when_closed, args=(runner,), daemon=True).start()

    environment = {**os.environ, CONTROL_FD_VARIABLE: str(control)}
    argv = [sys.executable, *settings["python_args"]]
    signal.signal(signal.SIGINT, lambda *_: None)  # only the command should react to Ctrl-C
    code = os.waitstatus_to_exitcode(os.waitpid(os.posix_spawn(argv[0], argv, environment), 0)[1])
    runner.send(bytes([128 - code if code < 0 else code]))


def _new_terminal(runner: socket.socket, like: int) -> int:
    """Create a controlling terminal for the job, since the user's terminal belongs to another session."""
    master, terminal = os.openpty()
    termios.tcsetattr(terminal, termios.TCSANOW, termios.tcgetattr(like))
    termios.tcsetwinsize(terminal, termios.tcgetwinsize(like))
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    socket.send_fds(runner, [b"."], [master])
    return terminal


def _exit_when_closed(runner: socket.socket) -> None:
    try:
        runner.recv(1)
    finally:
        os._exit(137)


if __name__ == "__main__":
    main()
