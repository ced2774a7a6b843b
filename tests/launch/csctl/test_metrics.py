import json
import os
import pwd
import re
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from csrun.launch.csctl.metrics import HELP_TEXTS, collect
from csrun.launch.site.file import Site as Settings
from csrun.system import locks
from tests.launch.back_ends import ROOT, eventually
from tests.launch.clusters.slurm import SCHEDULER
from tests.launch.prometheus import LINE, Scrape, printing, promtool, scrape
from tests.launch.sites import Site

NOBODY = 65534
AWKWARD = '<script>"a\\n"\n} 1\r é'


@pytest.fixture
def state_dir():
    with tempfile.TemporaryDirectory() as name:  # pytest's own is closed to other users
        Path(name).chmod(0o1777)
        yield Path(name)


@pytest.fixture
def add_job(state_dir):
    """Writes the record of a running local job, or with `alive=False` of one that is over."""
    held = []

    def add_job(log="", alive=True, **keys):
        folder = state_dir / f"wsjob-{len(list(state_dir.iterdir())):022}"
        folder.mkdir(0o755)
        record = {"version": 1, "id": folder.name, "scheduler": "local", "submitted": 1, "started": 2}
        (folder / "job.json").write_text(json.dumps(record | keys))
        with os.fdopen(locks.create(folder / "output.log", 0o600), "w") as file:
            file.write(log)
        if "ended" not in keys:
            held.append(locks.create(folder / "launcher", 0o644))
        if alive:
            locks.hold(held[-1])
        return folder

    yield add_job
    for descriptor in held:
        os.close(descriptor)


def collected(state_dir, warn=pytest.fail):
    return Scrape(collect(Settings(), state_dir, warn).decode())


@pytest.mark.parametrize("scheduler", ["local", "slurm"])
def test_jobs_are_followed_from_the_queue_to_their_end(tmp_path, scheduler, request):
    if scheduler == "local":
        site = Site(tmp_path, systems={"count": 1})
    else:
        site = Site(tmp_path, request.getfixturevalue("slurm").environment, scheduler=SCHEDULER)
    request.addfinalizer(site.cancel_all)
    lines = [LINE.format("Train", step, "2.50000") for step in (10, 20)]
    first = site.detach("--job-labels=team=a", *printing(*lines))
    assert site.prints(first, "Step=20")
    with site.start("csrun_wse", *printing(LINE.format("Eval", 3, "nan"))) as attached:
        try:
            assert site.reaches("RUNNING", "QUEUED")
            now = scrape(site)
            site.output("csctl", "cancel", "job", first)
            assert attached.stdout.readline() and eventually(lambda: scrape(site).values("csrun_job_step"))
            later = scrape(site)
        finally:
            attached.terminate()

    assert now.phases() == {"RUNNING": 1, "QUEUED": 1}
    for name in ("queue_systems", "systems", "systems_in_use"):
        assert sum(now.values(f"csrun_{name}")) == 1
    assert now.values("csrun_job_label", job_id=first, key="team", value="a") == [1]
    figures = {"step": 20, "loss": 2.5, "samples_per_second": 20.5, "average_samples_per_second": 10.25}
    for name, value in figures.items():
        assert now.values(f"csrun_job_{name}", job_id=first, mode="train") == [value]

    assert later.phases() == {"RUNNING": 1, "CANCELLED": 1}
    assert str(later.values("csrun_job_loss", mode="eval")) == "[nan]"
    assert first not in str(later.series)


def test_ended_jobs_add_no_series_and_count_for_a_day(state_dir, add_job):
    before, now = collected(state_dir), time.time()
    for age in (3600, 90000):
        add_job(alive=False, ended=now - age, exit_code=0)
        killed = add_job(LINE.format("Train", 1, "1.00000"), alive=False)
        os.utime(killed / "output.log", (now - age, now - age))
    os.utime(add_job(alive=False, version="too old to be read", ended=1), (1, 1))
    after = collected(state_dir)
    assert after.series.keys() == before.series.keys()
    assert after.phases() == {"SUCCEEDED": 1, "FAILED": 1}


def test_the_queue_has_the_longest_wait(state_dir, add_job):
    for age, systems in ((5000, 2), (1000, 3)):
        add_job(started=None, submitted=time.time() - age, systems=systems)
    found = collected(state_dir)
    assert found.values("csrun_queue_systems") == [5]
    assert 5000 <= found.values("csrun_queue_wait_seconds")[0] < 6000


def test_names_stay_text(state_dir, add_job, monkeypatch):
    add_job(labels={AWKWARD: AWKWARD, "a.b": "\udcff", "a-b": ""})
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name=AWKWARD))
    found = collected(state_dir).labels("csrun_job_label")
    assert {each["key"]: each["value"] for each in found} == {AWKWARD: AWKWARD, "a.b": r"\udcff", "a-b": ""}
    assert {each["user"] for each in found} == {AWKWARD}


def test_any_loss_is_valid(state_dir, add_job):
    for loss in ("nan", "inf", "-inf", "-0.25000", f"{1e300:.5f}"):
        add_job(LINE.format("Train", 1, loss))
    losses = [value for name, value in collected(state_dir).series.items() if "_loss" in name]
    assert sorted(losses) == ["+Inf", "-0.25", "-Inf", "1e+300", "NaN"]


def test_only_the_end_of_a_log_is_read(state_dir, add_job):
    with (add_job() / "output.log").open("r+") as log:
        log.seek(1 << 40)
        log.write(LINE.format("Train", 7, "1.00000"))
    assert collected(state_dir).values("csrun_job_step") == [7]


def test_what_is_damaged_is_counted_and_hides_nothing_else(state_dir, add_job):
    good = add_job(LINE.format("Train", 7, "1.00000"))
    (add_job() / "job.json").write_text("{")
    for keys in ({"labels": {"a": [1]}}, {"started": float("nan")}, {"submitted": 10**400}):
        add_job(**keys)
    add_job(systems=10**400)
    for make in (os.mkfifo, os.mkdir, lambda path: path.symlink_to(good / "output.log")):
        (log := add_job() / "output.log").unlink()
        make(log)
    warnings = []
    found = collected(state_dir, warnings.append)
    assert found.values("csrun_job_step") == [7]
    assert found.values("csrun_collection_errors") == [len(warnings)] == [8]
    assert found.phases() == {"RUNNING": 4}


def test_a_silent_scheduler_is_counted_and_torch_is_never_imported(tmp_path, state_dir, add_job):
    add_job(scheduler="slurm")
    environment = {"PATH": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1"}
    result = Site(tmp_path, environment, state_dir=str(state_dir), scheduler=SCHEDULER).run(
        "csctl", "metrics"
    )
    found = Scrape(result.stdout)
    assert (result.returncode, found.phases()) == (0, {"UNKNOWN": 1})
    assert found.values("csrun_collection_errors") == [result.stderr.count("not on PATH")] == [2]
    assert "csctl.metrics" in result.stderr and "torch" not in result.stderr


@pytest.mark.skipif(os.getuid() != 0, reason="acting as a second user needs root")
def test_progress_is_as_private_as_the_log(state_dir, add_job):
    add_job(LINE.format("Train", 1, "1.00000"))
    own = add_job(LINE.format("Train", 2, "1.00000"))
    for path in (own, *own.iterdir()):
        os.chown(path, NOBODY, NOBODY)
    assert sorted(collected(state_dir).values("csrun_job_step")) == [1, 2]
    os.seteuid(NOBODY)
    try:
        text = collect(Settings(), state_dir, pytest.fail).decode()
    finally:
        os.seteuid(0)
    assert (Scrape(text).phases(), Scrape(text).values("csrun_job_step")) == ({"RUNNING": 2}, [2])


def test_every_query_of_the_dashboard_and_the_docs_finds_its_series(tmp_path, state_dir, add_job):
    add_job(LINE.format("Train", 7, "1.00000"))
    add_job(started=None)
    site = Site(tmp_path, state_dir=str(state_dir), systems={"count": 2})
    series = [
        {"series": (name if "{" in name else name + "{}").replace("{", '{instance="a",'), "values": values}
        for name, value in scrape(site).series.items()
        if (values := f"{value}+0x90")
    ]
    dashboard = json.loads((ROOT / "admin/grafana-dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    _, *variables = dashboard["templating"]["list"]
    for variable in variables:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(f"count by ({label}) ({selector}) unless count({selector})")
    page = (ROOT / "docs/monitoring.md").read_text()
    alerts = re.findall(r"\| `(.*)` \|\n", page.partition("## Alerts")[2])
    assert alerts and set(re.findall(r"`(csrun_(?!wse|cpu)\w+)`", page)) == HELP_TEXTS.keys()

    for variable in variables:
        queries = [query.replace(f"${variable['name']}", variable["allValue"]) for query in queries]
    cases = [
        {
            "expr": f"count({query}) > bool 0",
            "eval_time": "90m",
            "exp_samples": [{"labels": "{}", "value": 1}],
        }
        for query in [*queries, *(re.sub(r" (>|==) ", r" \1 bool ", alert) for alert in alerts)]
    ]
    tests = {"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": cases}]}
    (tmp_path / "queries.yaml").write_text(yaml.safe_dump(tests))
    promtool("test", "rules", tmp_path / "queries.yaml")
