"""csctl behaves alike on every scheduler, here with one system."""

import json
import os
import re
import signal
import zipfile

import pytest

from tests.launch.clusters.slurm import SCHEDULER
from tests.launch.sites import IGNORE_SIGTERM, SAVE_SLOWLY, WAIT_FOR, Site


@pytest.fixture(params=["local", "slurm"])
def site(request, tmp_path):
    if request.param == "local":
        site = Site(tmp_path, systems={"count": 1})
    else:
        site = Site(tmp_path, request.getfixturevalue("slurm").environment, scheduler=SCHEDULER)
    yield site
    site.cancel_all()


def test_two_jobs_queue_for_one_system(site):
    first = site.detach("--job-labels=team=a", *WAIT_FOR, "go")
    assert re.fullmatch("wsjob-[a-z0-9]{22}", first)
    assert site.reaches("RUNNING")
    with site.start("csrun_wse", "sh", "-c", "echo out; echo err >&2; exit 3") as second:
        assert site.reaches("RUNNING", "QUEUED")
        nodes = json.loads(site.output("csctl", "get", "cluster", "-o", "json"))["nodes"]
        assert (nodes[0]["state"], nodes[0]["systems"], nodes[0]["systems_in_use"]) == ("up", 1, 1)
        header, row = map(str.split, site.output("csctl", "get", "jobs", "-l", "team=a").splitlines())
        assert header == ["NAME", "AGE", "DURATION", "PHASE", "SYSTEMS", "USER", "LABELS"]
        assert (row[0], row[3], row[4], row[6]) == (first, "RUNNING", "1", "team=a")

        with site.running("csctl", "logs", "-f", first) as follower:
            (site.cwd / "go").touch()
            assert (follower.stdout.read(), follower.wait()) == ("done\n", 0)
        assert second.stdout.read() == "out\n"
        assert second.stderr.read().endswith("err\n")
        assert second.wait() == 3

    jobs = site.jobs("-a", "--my-jobs")
    assert [(job["phase"], job["exit_code"]) for job in jobs] == [("SUCCEEDED", 0), ("FAILED", 3)]
    assert jobs[0]["ended"] <= jobs[1]["started"]
    assert {"out", "err"} <= set(site.output("csctl", "logs", jobs[1]["name"]).split())
    assert site.jobs() == []


def test_cancel_drops_a_queued_job_and_lets_a_running_one_save(site):
    running = site.detach(*SAVE_SLOWLY)
    assert site.prints(running, "ready")
    queued = site.detach("touch", "ran")
    with site.start("csrun_wse", "touch", "ran") as attached:
        assert site.reaches("RUNNING", "QUEUED", "QUEUED")
        site.output("csctl", "cancel", "job", queued, site.jobs()[-1]["name"])
        assert attached.wait() == 143
    site.output("csctl", "cancel", "job", running)
    assert site.phases() == ["CANCELLED"] * 3
    assert site.output("csctl", "logs", running) == "ready\nsaved\n"
    assert not (site.cwd / "ran").exists()
    assert "already ended" in site.output("csctl", "cancel", "job", running)


def test_sigterm_and_the_time_limit_let_the_job_save(site):
    with site.running("csrun_wse", *SAVE_SLOWLY) as launcher:
        launcher.terminate()
        assert (launcher.stdout.read(), launcher.wait()) == ("saved\n", 143)
    result = site.run("csrun_wse", "--job-time-sec=1", *SAVE_SLOWLY)
    assert (result.stdout, result.returncode) == ("ready\nsaved\n", 124)
    assert site.phases() == ["CANCELLED", "FAILED"]


def test_sigkill_follows_the_grace_period(site):
    site.configure(grace_sec=1)
    with site.running("csrun_wse", *IGNORE_SIGTERM) as launcher:
        site.output("csctl", "cancel", "job", site.jobs()[0]["name"])
        assert launcher.wait() == 137
        assert "grace_sec" in launcher.stderr.read()
    assert site.phases() == ["CANCELLED"]


def test_a_killed_launcher_frees_its_system_and_its_job_is_over(site):
    with site.running("csrun_wse", *WAIT_FOR, "never") as launcher:
        site.detach("true")
        assert site.phases() == ["RUNNING", "QUEUED"]
        os.kill(launcher.pid, signal.SIGKILL)
    assert site.reaches("FAILED", "SUCCEEDED")


def test_labels_and_the_export(tmp_path):
    site = Site(tmp_path, job_labels=["site=x"])
    site.output("csrun_cpu", "--job-labels", "a=1,b=2", "echo", "hello")
    [name] = [job["name"] for job in site.jobs("-a")]
    site.output("csctl", "label", "job", name[6:12].upper(), "a-", "c=3.0")
    assert site.job(name)["labels"] == {"site": "x", "b": "2", "c": "3.0"}
    assert site.jobs("-a", "-l", "b=2", "-l", "a=1") == []
    assert "not a label" in site.refusal("csctl", "label", "job", name, "a=-b")
    with zipfile.ZipFile(site.output("csctl", "log-export", name).strip()) as archive:
        assert archive.read("output.log") == b"hello\n"
        assert json.loads(archive.read("job.json"))["command"] == ["echo", "hello"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("logs ../../etc", "There is no job"),
        ("get jobs --my-job", "--my-job"),
        ("get", "required"),
        ("get jobs --admin-defaults=none.yaml", "none.yaml"),
    ],
)
def test_mistakes(tmp_path, line, message):
    assert message in Site(tmp_path).refusal("csctl", *line.split())


def test_an_edited_record_neither_breaks_a_view_nor_reaches_the_terminal(tmp_path):
    site = Site(tmp_path)
    site.output("csrun_cpu", "true")
    [path] = tmp_path.rglob("job.json")
    labels = {"a": "1e3", "b": "two\nlines\x1b[2J"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"labels": labels}))
    path.with_name("private.json").write_text("[]")
    assert site.output("csctl", "get", "jobs", "-a").splitlines()[1].endswith("a=1e3,b=two?lines?[2J")
    assert "a: '1e3'" in site.output("csctl", "get", "job", path.parent.name)
