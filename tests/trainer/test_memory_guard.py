import pytest

from csrun.errors import UserError
from csrun.system import host
from tests.trainer import toy

WIDE = {"width": 2**26}  # 2.7 GB of weights


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(host, "usable_memory", lambda: host.PROCESS_BYTES + 2**28)


def test_plain_pytorch_refuses_weights_that_exceed_the_memory(tmp_path):
    with pytest.raises(UserError, match=r"weights take over 0.8 GiB.* on CSX"):
        toy.run_toy(tmp_path, model=WIDE)


def test_a_pipeline_by_name_is_refused_with_the_figures_before_its_weights_are_made(tmp_path):
    with pytest.raises(UserError, match=r"needs? .*\d.* weight streaming"):
        toy.run_toy(tmp_path, model=WIDE, target_device="CSX", execution_strategy="pipeline")
