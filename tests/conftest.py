import pytest

from tests.launch.clusters.slurm import slurm_cluster


@pytest.fixture(autouse=True)
def _private_job_records(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CSRUN_STATE_DIR", str(tmp_path_factory.getbasetemp() / "job-records"))


@pytest.fixture(scope="session")
def slurm():
    with slurm_cluster() as cluster:
        yield cluster
