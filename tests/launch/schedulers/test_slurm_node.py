import json
import subprocess
import sys

from tests.launch.back_ends import ROOT
from tests.launch.job.test_record import FIRST_RELEASE, stored
from tests.launch.sites import Site


def test_a_job_that_the_first_release_queued_runs_and_records_its_end(tmp_path):
    site = Site(tmp_path)
    queued = {"scheduler": "slurm", "detached": True, "started": None, "ended": None, "exit_code": None}
    folder = stored(site, json.dumps(json.loads(FIRST_RELEASE) | queued))
    work = {
        "argv": [
            sys.executable,
            "-I",
            "-S",
            str(ROOT / "csrun/launch/job_init.py"),
            "/bin/sh",
            "-c",
            "exit 3",
        ],
        "environment": {},
        "paths": [str(site.cwd)],
        "time_limit_sec": None,
        "grace_sec": 30,
        "meeting": None,
        "network": None,
        "gpus": 0,
        "through_daemon": False,
    }
    environment = {"CSRUN_SLURM_WORK": json.dumps(work), "CSRUN_SLURM_RECORD": str(folder)}
    argv = [sys.executable, "-m", "csrun.launch.schedulers.slurm_node"]
    assert subprocess.run(argv, env=environment, cwd=ROOT).returncode == 3
    assert json.loads((folder / "job.json").read_text())["exit_code"] == 3
