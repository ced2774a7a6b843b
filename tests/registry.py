"""Keeps what a test registers from other tests."""

import sys
from collections import defaultdict

import pytest

from modelzoo.common import discovery
from modelzoo.common.registry import registry as the_registry


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(the_registry, "_user", defaultdict(dict))
    monkeypatch.setattr(the_registry, "_folders", discovery.UserFolders())
    monkeypatch.delenv(discovery.PATHS_VARIABLE, raising=False)
    yield the_registry
    for name in [name for name in sys.modules if name.startswith("_registered_")]:
        del sys.modules[name]
