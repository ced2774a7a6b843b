import pytest

from tests.launch.clusters.images import apptainer_image, docker_daemon
from tests.launch.clusters.kubernetes import kubernetes_cluster
from tests.launch.clusters.slurm import slurm_cluster


@pytest.fixture(autouse=True)
def _private_job_records(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CSRUN_STATE_DIR", str(tmp_path_factory.getbasetemp() / "job-records"))


@pytest.fixture(scope="session")
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="session")
def docker():
    with docker_daemon() as daemon:
        yield daemon


@pytest.fixture(scope="session")
def apptainer(docker):
    with apptainer_image(docker) as image:
        yield image


@pytest.fixture(scope="session")
def kubernetes(docker):
    with kubernetes_cluster(docker) as cluster:
        yield cluster
