"""What every back end promises. To test another, add it to BACK_ENDS."""

import json
import os
import pty
import pwd
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch.back_ends import BACK_ENDS, Launcher, descendants, eventually, is_alive

# Prints each signal's number as it comes, and exits with 7 after SIGUSR2.
REPORT_SIGNALS = """
import signal
awaited = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("ready", flush=True)
while (number := signal.sigwait(awaited)) != signal.SIGUSR2:
    print("got", int(number), flush=True)
raise SystemExit(7)
"""
LEAVE_ORPHANS = "(setsid sleep 600 &); sleep 600 & echo ready; read line"


@pytest.fixture(params=BACK_ENDS, ids=lambda back_end: back_end.name)
def launcher(request, tmp_path):
    return Launcher(request.param, tmp_path)


@pytest.fixture(params=[each for each in BACK_ENDS if each.isolates], ids=lambda back_end: back_end.name)
def isolated(request, tmp_path):
    return Launcher(request.param, tmp_path)


class Terminal:
    def __init__(self, launcher, argv):
        self.fd, far_end = pty.openpty()
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], far_end)
        self.job = subprocess.Popen(
            ["setsid", "--ctty", *argv], cwd=launcher.cwd, env=launcher.environment, **streams
        )
        os.close(far_end)
        self.screen = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.job.kill()
        self.job.wait()
        os.close(self.fd)

    def type(self, keys, until):
        os.write(self.fd, keys.encode())
        while until not in self.screen:
            assert select.select([self.fd], [], [], 30)[0], self.screen
            self.screen += os.read(self.fd, 4096).decode()


def folder_with_file(path):
    path.mkdir(parents=True)
    (path / "file").write_text("content")
    return path


def test_arguments_arrive_unchanged(launcher):
    words = [
        "a b",
        "",
        "'\"",
        "$(touch x)",
        "; true",
        "--dry-run",
        "-h",
        "--",
        "\u2013x",
        "é\n",
        "*",
        "\udcff",
    ]
    printed = launcher.output("python", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", *words)
    assert json.loads(printed) == words
    assert not list(launcher.cwd.iterdir())


def test_streams_and_exit_code(launcher):
    result = launcher.run("sh", "-c", "cat; yes | head -1 >&2; exit 42", input="in")
    assert (result.returncode, result.stdout, result.stderr) == (42, "in", "y\n")


def test_death_by_a_signal_is_reported_as_a_shell_would(launcher):
    assert launcher.run("sh", "-c", "kill -KILL $$").returncode == 137


def test_a_missing_command(launcher):
    result = launcher.run("pyton")
    assert (result.returncode, len(result.stderr.splitlines())) == (127, 1)
    assert "pyton: command not found" in result.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(launcher, send):
    with launcher.started("python", "-c", REPORT_SIGNALS) as job:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            send(job.pid, number)
            assert job.stdout.readline() == f"got {number}\n"
        job.send_signal(signal.SIGUSR2)
        assert (job.stdout.read(), job.wait()) == ("", 7)


def test_ctrl_c_arrives_once(launcher):
    with Terminal(launcher, launcher.argv("python", "-c", REPORT_SIGNALS)) as terminal:
        terminal.type("", until="ready")
        terminal.type("\x03", until="got 2")
        terminal.job.send_signal(signal.SIGUSR1)  # takes the way that a second SIGINT would, after it
        terminal.type("", until="got 10")
        assert terminal.screen.count("got 2") == 1


def test_the_launcher_dies_of_ctrl_c_if_the_command_does(launcher):
    with launcher.started("sh", "-c", "echo ready; exec sleep 600") as job:
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait() == -signal.SIGINT


def test_an_interactive_shell_has_job_control_and_returns_the_terminal(launcher):
    script = ["sh", "-c", '"$@"; echo status=$?; read word; echo read-$word', "sh"]
    with Terminal(launcher, script + launcher.argv("bash", "--norc")) as terminal:
        terminal.type("sh -c 'echo began-$((1+1)); exec sleep 600'\n", until="began-2")
        terminal.type("\x1a", until="Stopped")
        terminal.type("kill -9 %1; wait -f %1; disown -a; exit 5\n", until="status=5")
        terminal.type("again\n", until="read-again")


@pytest.mark.parametrize("ending", ["command exits", "launcher killed", "its child killed"])
def test_no_process_is_left(launcher, ending):
    with launcher.started("sh", "-c", LEAVE_ORPHANS) as job:
        assert eventually(lambda: sum(process.name() == "sleep" for process in descendants(job)) == 2)
        processes = descendants(job)
        {
            "command exits": job.stdin.close,
            "launcher killed": job.kill,
            "its child killed": processes[0].kill,
        }[ending]()
        assert job.wait() != 0
        assert eventually(lambda: not any(map(is_alive, processes)))


def test_the_time_limit(launcher):
    launcher.configure(job_time_sec=1)
    result = launcher.run("sleep", "600")
    assert result.returncode == 124
    assert "job_time_sec" in result.stderr


def test_every_python_is_the_launchers(launcher):
    launcher.environment["PATH"] = f"{Path(shutil.which('bwrap') or '/bin/sh').parent}:/bin"
    script = "for p in python python3 python-pt; do $p -c 'import modelzoo, sys; print(sys.prefix)'; done"
    assert launcher.output("sh", "-c", script).splitlines() == [sys.prefix] * 3


def test_the_environment_is_clean(launcher):
    launcher.environment |= {
        "SECRET": "x",
        "LD_LIBRARY_PATH": "/x",
        "CSRUN_INPUT_WORKERS": "9",
        "TERM": "vt100",
    }
    launcher.configure(container={"env": {"FROM_SITE": "$HOME"}})
    inside = dict(line.split("=", 1) for line in launcher.output("env").splitlines())
    assert not inside.keys() & {"SECRET", "LD_LIBRARY_PATH", "CSRUN_INPUT_WORKERS", "CSRUN_LIFELINE_FD"}
    assert (inside["TERM"], inside["FROM_SITE"]) == ("vt100", "$HOME")


def test_stray_modules_are_not_imported_and_python_paths_are(launcher, tmp_path):
    user_site = launcher.home / ".local/lib/python{}.{}/site-packages".format(*sys.version_info)
    for folder in (user_site, launcher.cwd / "stray"):
        (folder_with_file(folder) / "yaml.py").write_text("raise SystemExit('stray yaml')")
    (folder_with_file(tmp_path / "lib") / "site_library.py").write_text("")
    launcher.environment["PYTHONPATH"] = str(launcher.cwd / "stray")
    launcher.configure(python_paths=["lib"], mount_dirs=[str(launcher.home)])
    assert launcher.output("python", "-c", "import site_library, yaml; print(yaml.safe_load('1'))") == "1\n"


@pytest.mark.parametrize(("wrapper", "device"), [("csrun_cpu", "CPU"), ("csrun_wse", "CSX")])
def test_the_command_learns_its_context(launcher, wrapper, device):
    launcher.configure(scheduler={"tasks_per_node": 1, "cpus_per_task": 1}, systems={"fabric": "CS-3"})
    code = "from csrun.launch.job_context import *; print(*vars(JobContext.from_environment()).values())"
    assert launcher.output("python-pt", "-c", code, wrapper=wrapper) == f"{device} CS-3 1 1\n"


def test_the_job_is_the_user_and_has_scratch_space(launcher):
    script = "id -un && for d in /tmp /dev/shm ~; do rm $(mktemp -p $d) || exit; done && touch result"
    assert launcher.output("sh", "-c", script).strip() == pwd.getpwuid(os.getuid()).pw_name
    assert (launcher.cwd / "result").stat().st_uid == os.getuid()


@pytest.mark.skipif(not shutil.which("g++", path=os.defpath), reason="needs g++")
def test_the_compiler_works(launcher):
    source = '#include <cstdio>\nint main() { std::puts("built"); }'
    assert launcher.output("sh", "-c", "g++ -x c++ - && ./a.out", input=source) == "built\n"


def test_awkward_folder_names(launcher, tmp_path):
    folders = [folder_with_file(tmp_path / name) for name in ("a b", "a,b", "a:b", "données", "$x")]
    flags = [f"--mount-dirs={folder}" for folder in folders]
    assert launcher.output(*flags, "cat", *(folder / "file" for folder in folders)) == "content" * 5


def test_a_mistyped_mount_starts_and_creates_nothing(launcher, tmp_path):
    result = launcher.run("--mount-dirs", tmp_path / "wrok", "touch", "ran")
    assert result.returncode == 2
    assert result.stderr == f"csrun_cpu: --mount-dirs: {tmp_path}/wrok does not exist. Did you mean work?\n"
    assert not (tmp_path / "wrok").exists() and not (launcher.cwd / "ran").exists()


def test_linked_folders_have_both_names(launcher, tmp_path):
    (launcher.cwd / "file").write_text("content")
    (tmp_path / "here").symlink_to("work")
    (tmp_path / "data").symlink_to(folder_with_file(tmp_path / "disk/data"))
    launcher.environment["PWD"] = str(tmp_path / "here")
    files = [tmp_path / folder / "file" for folder in ("here", "work", "data", "disk/data")]
    assert launcher.output("--mount-dirs", tmp_path / "data", "cat", *files) == "content" * 4


def test_what_is_not_mounted_cannot_be_read(isolated, tmp_path):
    hidden = [
        folder_with_file(tmp_path / "other") / "file",
        folder_with_file(isolated.home / "mail") / "file",
    ]
    result = isolated.run("cat", *hidden, __file__)
    assert result.stdout == ""
    assert result.stderr.count("No such file") == 3


def test_results_cannot_go_to_a_folder_that_would_vanish(isolated):
    assert "Read-only" in isolated.run("mkdir", "/csrun-test-results").stderr


@pytest.mark.parametrize(
    ("mounts", "folder"),
    [
        ("../data:ro", "../data"),
        ("inner:ro", "inner"),
        (".:ro", "."),
        ("..:ro", "."),
        ("../data:ro,../data", "../data"),
        ("../work/link:ro,..", "../data"),
    ],
)
def test_read_only_mounts_cannot_be_written(isolated, tmp_path, mounts, folder):
    (isolated.cwd / "inner").mkdir()
    (isolated.cwd / "link").symlink_to(folder_with_file(tmp_path / "data"))
    result = isolated.run("--mount-dirs", mounts, "touch", f"{folder}/new")
    assert "Read-only" in result.stderr
    assert not (isolated.cwd / folder / "new").exists()


def test_a_read_only_mount_cannot_be_remounted(isolated, tmp_path):
    data = folder_with_file(tmp_path / "data")
    script = 'mount -o remount,bind,rw "$0"; touch "$0/new"'
    assert "Read-only" in isolated.run(f"--mount-dirs={data}:ro", "sh", "-c", script, data).stderr
    assert not (data / "new").exists()


def test_a_link_out_of_the_mounts_names_the_mount_to_add(isolated, tmp_path):
    (isolated.cwd / "data").symlink_to(folder_with_file(tmp_path / "disk"))
    ask = ["python", "-c", "from csrun.launch.job_context import mount_hint; print(mount_hint('data'))"]
    assert f"add --mount-dirs {tmp_path}/disk " in isolated.output(*ask)
    assert isolated.output("--mount-dirs", tmp_path / "disk", *ask) == "\n"


def test_shm_size_and_network(isolated):
    isolated.configure(container={"shm_size": "8m", "network": False})
    code = "import shutil; print(shutil.disk_usage('/dev/shm').total >> 20)"
    assert isolated.output("python", "-c", code) == "8\n"
    assert isolated.output("readlink", "/proc/self/ns/net").strip() != str(
        Path("/proc/self/ns/net").readlink()
    )
