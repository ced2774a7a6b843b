import errno
import fcntl
import os
import time

import pytest

from csrun.system import leftovers, locks


@pytest.fixture(params=["file", "folder"])
def draft(request, tmp_path):
    path = tmp_path / ".draft"
    content = path if request.param == "file" else path / "inside"
    content.parent.mkdir(exist_ok=True)
    content.write_text("half")
    return path


def age(path):
    os.utime(path, (time.time() - leftovers.FORGOTTEN_SECONDS - 1,) * 2)


def survives(path, **options):
    leftovers.clear([path.with_name("gone"), path], **options)
    return path.exists()


def test_a_draft_stays_for_as_long_as_it_is_locked(draft):
    with locks.exclusively(draft):
        assert survives(draft)
        age(draft)
        assert survives(draft)
    assert not survives(draft)


def test_an_empty_draft_may_be_about_to_be_locked(tmp_path):
    (draft := tmp_path / ".draft").touch()
    assert survives(draft)
    age(draft)
    assert not survives(draft)


def test_where_a_lock_cannot_tell_only_age_does(draft, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    assert survives(draft, trust_locks=False)
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert survives(draft)
    age(draft)
    assert not survives(draft)
