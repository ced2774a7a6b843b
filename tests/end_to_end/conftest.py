import pytest

from tests.end_to_end.model_folder import ModelFolder


@pytest.fixture
def folder(tmp_path):
    return ModelFolder(tmp_path / "my model")
