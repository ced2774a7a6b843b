import sys
import time

import psutil
import pytest

from benchmarks.job import Job
from csrun.errors import UserError

COUNTER = """
import itertools, os, pathlib, time
pathlib.Path("pid").write_text(str(os.getpid()))
for step in itertools.count(1):
    time.sleep(0.01)
    print(f"Step={step},", flush=True)
"""


def python(code):
    return [sys.executable, "-c", code]


def as_grandchild(code):
    return ["sh", "-c", '"$@"; echo done', "sh", *python(code)]


def wait_until(condition):
    while not condition():  # pytest-timeout ends a wait that is in vain
        time.sleep(0.01)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.timeout(60)
def test_a_jobs_children_are_paused_between_turns_and_killed_with_it(tmp_path):
    with Job(as_grandchild(COUNTER), tmp_path) as job:
        job.run_to(2)
        counter = psutil.Process(int((tmp_path / "pid").read_text()))
        wait_until(lambda: counter.status() == psutil.STATUS_STOPPED)
        before = job.step
        assert job.take_turn(0.05) > 0
        assert job.step > before >= 2
        wait_until(lambda: counter.status() == psutil.STATUS_STOPPED)
    wait_until(lambda: has_ended(counter))


def test_a_paused_job_can_finish_its_work_when_terminated(tmp_path):
    handler = "import signal, sys; signal.signal(15, lambda *_: (open('saved', 'w'), sys.exit(143)))"
    with Job(python(handler + COUNTER), tmp_path) as job:
        job.run_to(1)
        job.terminate()
    assert (tmp_path / "saved").exists()


def test_a_step_that_is_split_between_two_reads_is_counted_once_whole(tmp_path):
    code = "import os, time; os.write(1, b'Step=9, Step=1'); time.sleep(0.1); os.write(1, b'0,')"
    with Job(python(code), tmp_path) as job:
        job.wait()
    assert job.step == 10


@pytest.mark.parametrize("action", [Job.wait, lambda job: job.run_to(5), lambda job: job.take_turn(60)])
def test_a_failure_shows_the_output_and_the_exit_status(tmp_path, action):
    failure = pytest.raises(UserError, match=r"out of memory\s+Exit status 3")
    with Job(python("print('out of', 'memory'); raise SystemExit(3)"), tmp_path) as job, failure:
        action(job)


def test_the_peak_counts_the_memory_of_children(tmp_path):
    with Job(as_grandchild("held = b'x' * 100_000_000" + COUNTER), tmp_path) as job:
        job.run_to(1)
        job.take_turn(0.01)
    assert 100e6 < job.peak_bytes < 150e6
