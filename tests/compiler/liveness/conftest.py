import ctypes

import pytest

from csrun.compiler.codegen import variables

M_PERTURB = -6


@pytest.fixture(autouse=True)
def skipped_memory_is_nan(monkeypatch):
    """malloc fills what it hands out with ones, which is NaN. The stages inherit that."""
    monkeypatch.setattr(variables, "MAX_FIXED_BYTES", 0)  # or they would allocate only once
    ctypes.CDLL(None).mallopt(M_PERTURB, 256)
    yield
    ctypes.CDLL(None).mallopt(M_PERTURB, 0)
