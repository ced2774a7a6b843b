import os
import pty
import select
import subprocess
import termios

import pytest

from csrun.launch.job import output
from tests.launch.clusters.slurm import SCHEDULER
from tests.launch.sites import Site


def at_a_terminal(site, words, typed=""):
    screen, far_end = pty.openpty()
    termios.tcsetwinsize(screen, (20, 91))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], far_end)
    argv = ["setsid", "--ctty", *site.argv(*words)]
    with subprocess.Popen(argv, cwd=site.cwd, env=site.environment, **streams) as job:
        shown = b""
        while job.poll() is None or select.select([screen], [], [], 0)[0]:
            if select.select([screen], [], [], 0.05)[0]:
                shown += os.read(screen, 4096)
                typed = typed[os.write(screen, typed.encode()) :]  # once something has prompted
    os.close(far_end)
    os.close(screen)
    return job.returncode, shown.decode()


def log_of_last_job(site):
    return (site.state_dir / site.jobs("-a")[-1]["name"] / "output.log").read_bytes()


def test_a_terminal_stays_a_terminal_and_is_logged(tmp_path):
    site = Site(tmp_path)
    code = r"import os; print(os.isatty(2), os.get_terminal_size().columns, end='\r'); print(input())"
    status, shown = at_a_terminal(site, ["csrun_wse", "python", "-uc", code], "typed\n")
    assert status == 0
    assert shown.replace("typed\r\n", "") == "True 91\r"
    assert log_of_last_job(site) == b"True 91\rtyped\n"


@pytest.mark.parametrize("scheduler", ["local", "slurm"])
def test_a_shell_has_job_control(tmp_path, scheduler, request):
    is_slurm = scheduler == "slurm"
    environment = request.getfixturevalue("slurm").environment if is_slurm else {}
    site = Site(tmp_path, environment, scheduler=SCHEDULER if is_slurm else {})
    status, shown = at_a_terminal(site, ["csrun_cpu", "bash", "--norc"], "[[ $- = *m* ]] && exit 5; exit 6\n")
    assert status == 5, shown
    assert "no job control" not in shown


def test_one_stream_keeps_its_order_and_its_bytes(tmp_path):
    site = Site(tmp_path)
    script = r"for i in $(seq 200); do printf 'o\377'; printf e >&2; done"
    argv = site.argv("csrun_cpu", "sh", "-c", script)
    printed = subprocess.check_output(argv, cwd=site.cwd, env=site.environment, stderr=subprocess.STDOUT)
    assert printed == log_of_last_job(site) == b"o\xffe" * 200


def test_a_full_log_keeps_its_start_and_its_end(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(output, "MAX_LOG_BYTES", 1000)
    monkeypatch.setattr(output, "TAIL_BYTES", 100)
    (log := tmp_path / "output.log").touch()
    with output.logged_to(log):
        subprocess.run(["seq", "100000"], check=True)
    printed = capfd.readouterr().out
    start, end = log.read_text().split("\n[The log is full, so output is left out here.]\n")
    assert printed.split() == [str(number + 1) for number in range(100000)]
    assert start == printed[:1000]
    assert printed.endswith(end) and 100 <= len(end) <= 200


def test_a_closed_pipe_ends_the_command(tmp_path):
    with Site(tmp_path).running("csrun_cpu", "yes") as launcher:
        launcher.stdout.close()
        assert launcher.wait() == 141
