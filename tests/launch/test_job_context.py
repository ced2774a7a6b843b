import pytest

from csrun.errors import UserError
from csrun.launch.job_context import VISIBLE_PATHS_VARIABLE, JobContext, mount_hint


@pytest.mark.parametrize("context", [JobContext(), JobContext("CSX", "CS-3", 8, 2)])
def test_a_context_survives_the_environment(monkeypatch, context):
    monkeypatch.setattr("os.environ", context.to_environment())
    assert JobContext.from_environment() == context


@pytest.mark.parametrize("variable", ["CSRUN_DEVICE", "CSRUN_TARGET_CORES"])
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "many")
    with pytest.raises(UserError, match=variable):
        JobContext.from_environment()


def test_mount_hint(monkeypatch):
    monkeypatch.delenv(VISIBLE_PATHS_VARIABLE, raising=False)
    assert mount_hint("/corpus/a") == ""
    monkeypatch.setenv(VISIBLE_PATHS_VARIABLE, '["/corpus"]')
    assert mount_hint("/corpus/a") == ""
    assert "add --mount-dirs '/corpus 2' " in mount_hint("/corpus 2/params.yaml")
