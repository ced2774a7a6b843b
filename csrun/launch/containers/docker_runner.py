"""The program that starts a Docker job's container and waits for it. docker.py builds its command line."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import tempfile
import termios
import tty
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import docker
from docker.errors import APIError, DockerException, ImageNotFound

from csrun.errors import UserError
from csrun.launch import job_init
from csrun.launch.containers import docker_init
from csrun.launch.containers.image import PYTHON, Bind, User
from csrun.launch.job.output import start_thread, write_all

_KILLED = 128 + signal.SIGKILL
_START_COMMANDS = {"docker": "sudo systemctl start docker", "podman": "systemctl --user start podman.socket"}


def main(runtime: str, *words: str) -> int:
    flags, python_args = words[: words.index("--")], words[words.index("--") + 1 :]
    arguments = {key: json.loads(value) for key, _, value in (flag[2:].partition("=") for flag in flags)}
    try:
        with _container(runtime, arguments) as connection:
            return _run_command(connection, python_args)
    except UserError as error:
        print(error, file=sys.stderr)
        return 2


@contextlib.contextmanager
def _container(runtime: str, arguments: dict[str, Any]) -> Iterator[socket.socket]:
    """Start the container, yield a connection to its docker_init.py, and remove the container afterwards."""
    client, is_rootless = _connect(runtime)
    user = User(**arguments.pop("account"))
    if is_rootless:  # a rootless daemon maps root in the container to the calling user
        user = replace(user, uid=0, gid=0, other_gids=())
        arguments |= {"user": "0:0", "group_add": []}
    with contextlib.ExitStack() as stack:
        # Delete the folder as soon as the container has started, so that even SIGKILL leaves nothing in /tmp.
        # Files that are already mounted stay usable.
        with tempfile.TemporaryDirectory(prefix="csrun") as name, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{name}/runner")
            listener.listen()
            binds = [Bind(Path(name, "runner"), Path(docker_init.SOCKET), False)]
            for file, text in user.account_files(arguments["environment"]["HOME"]).items():
                Path(name, file).write_text(text)
                binds.append(Bind(Path(name, file), Path("/etc", file), True))
            # The daemon may map the user to another uid. The files stay private because their folder is.
            for bind in binds:
                bind.source.chmod(0o644 if bind.read_only else 0o666)
            arguments["mounts"] += [bind.for_docker() for bind in binds]
            with _as_user_errors(runtime, arguments["image"]):
                if runtime == "podman" and "device_requests" in arguments:
                    _require_cdi(client.version()["Version"])
                container = client.containers.create(**arguments)  # unlike run(), this never pulls
                stack.callback(_remove, container)
                container.start()
                connection = stack.enter_context(_accept(listener, container))
        yield connection


def _connect(runtime: str) -> tuple[docker.DockerClient, bool]:
    """Return a client for the daemon, and whether the daemon is rootless."""
    try:
        client = docker.from_env()
        return client, "name=rootless" in (client.info().get("SecurityOptions") or ())
    except (DockerException, OSError) as error:
        where = f" at {os.environ['DOCKER_HOST']}" if "DOCKER_HOST" in os.environ else ""
        if "Permission denied" in str(error):
            raise UserError(
                f"You may not use the {runtime} daemon{where}. Ask an admin for access, or use Apptainer."
            ) from None
        raise UserError(
            f"The {runtime} daemon{where} does not answer. Start it (`{_START_COMMANDS[runtime]}`), "
            "or name its socket in DOCKER_HOST."
        ) from None


def _require_cdi(version: str) -> None:
    """Refuse a Podman before 5.4, which would silently start the container without the GPUs."""
    if tuple(map(int, version.split(".")[:2])) < (5, 4):
        raise UserError(
            f"--gpus needs Podman 5.4 or newer, and this is {version}. Upgrade, or use Apptainer."
        )


@contextlib.contextmanager
def _as_user_errors(runtime: str, image: str) -> Iterator[None]:
    try:
        yield
    except ImageNotFound:
        raise UserError(
            f"The image {image} is not on {os.uname().nodename}, and csrun never pulls one. "
            f"Run `{runtime} pull {image}`, build it from containers/Dockerfile, or correct container.image."
        ) from None
    except (DockerException, OSError) as error:
        detail = " ".join(str(error.explanation if isinstance(error, APIError) else error).split())
        detail = detail.rstrip(".")
        if "device driver" in detail or "CDI" in detail:
            raise UserError(
                f"{runtime} cannot give the job GPUs: {detail}. Set up NVIDIA's container toolkit."
            ) from None
        if PYTHON in detail and "not found" in detail:
            raise UserError(
                f"The image {image} has no {PYTHON}. Build one from containers/Dockerfile."
            ) from None
        raise UserError(
            f"{runtime} cannot start {image}: {detail}. Check container.image, and that the daemon "
            "runs on this machine and can see the mounts."
        ) from None


def _accept(listener: socket.socket, container: Any) -> socket.socket:
    """Wait for docker_init.py to connect, or fail if the container exits first."""
    while not select.select([listener], [], [], 1)[0]:
        if not container.client.api.containers(filters={"id": container.id}):
            raise DockerException("its Python ended at once")
    return listener.accept()[0]


def _run_command(connection: socket.socket, python_args: tuple[str, ...]) -> int:
    """Send docker_init.py the streams and the command, and return the command's exit code."""
    control = job_init.control_fd(os.environ.get(job_init.CONTROL_FD_VARIABLE))
    settings = {"python_args": python_args, "terminal": _has_terminal(), "umask": os.umask(0o077)}
    with contextlib.suppress(OSError):
        socket.send_fds(connection, [b"."], [0, 1, 2, control])
        connection.sendall(json.dumps(settings).encode() + b"\n")
        if settings["terminal"]:
            for master in socket.recv_fds(connection, 1, 1)[1]:
                _relay_terminal(master, until=connection.fileno())
        if status := connection.recv(1):
            return status[0]
    print("The container was killed: by hand, by its daemon's end, or for want of memory.", file=sys.stderr)
    return _KILLED


def _remove(container: Any) -> None:
    """Remove the container and wait until it is gone, so that its memory and name are free on return."""
    with contextlib.suppress(DockerException, OSError):
        try:
            container.remove(force=True)
        except APIError:  # the daemon is already removing it
            container.wait(condition="removed", timeout=60)


def _has_terminal() -> bool:
    """Return whether all three standard streams are a terminal, with this job in the foreground."""
    try:
        return os.isatty(1) and os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _relay_terminal(master: int, until: int) -> None:
    """Connect the user's terminal to the container's, until all output is copied and `until` is readable."""
    settings = termios.tcgetattr(0)
    signal.signal(signal.SIGWINCH, lambda *_: termios.tcsetwinsize(master, termios.tcgetwinsize(0)))
    tty.setraw(0, termios.TCSANOW)
    try:
        start_thread(lambda: _copy_keys(master))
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


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
