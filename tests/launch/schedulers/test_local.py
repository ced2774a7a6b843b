import itertools
from pathlib import Path

from csrun.launch.schedulers.local import QueueEntry, systems_of
from tests.launch.sites import WAIT_FOR, Site


def test_twenty_jobs_share_two_systems(tmp_path):
    site = Site(tmp_path, systems={"count": 2})
    # The first waits for a second, which shows that both systems are used.
    script = "echo 1 >> events; until [ $(wc -l < events) -gt 1 ]; do sleep 0.05; done"
    script += "; sleep 0.1; echo -1 >> events"
    launchers = [site.start("csrun_wse", "sh", "-c", script) for _ in range(20)]
    for launcher in launchers:
        launcher.communicate()
    assert max(itertools.accumulate(map(int, (site.cwd / "events").read_text().split()))) == 2
    assert site.phases() == ["SUCCEEDED"] * 20
    assert not list(site.state_dir.glob("ticket*"))


def test_first_come_first_served_and_csrun_cpu_does_not_wait(tmp_path):
    site = Site(tmp_path, systems={"count": 1})
    with site.running("csrun_wse", *WAIT_FOR, "go"):
        for number in range(5):
            site.detach("sh", "-c", f"echo {number} >> order")
        site.output("csrun_cpu", "touch", "go")
        assert site.reaches(*["SUCCEEDED"] * 7)
    assert (site.cwd / "order").read_text().split() == list("01234")


def test_a_job_waits_for_all_of_its_systems_and_is_not_overtaken(tmp_path):
    entries = [QueueEntry(tmp_path, f"job{number}", systems) for number, systems in enumerate((2, 4, 1))]
    for waiting in ([False, True, True], [False, True], [False]):
        assert [bool(entry.position(4)) for entry in entries] == waiting
        entries.pop(0).leave()
    assert systems_of([Path("ticket.host@wsjob-123"), Path("ticket.host@wsjob-456+4")]) == 5
