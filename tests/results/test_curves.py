import itertools
import math
import time

import pytest

from csrun.results import curves
from csrun.results.curves import read_curves
from csrun.results.events import EventFile


def log(folder, steps, loss):
    events = EventFile(folder)
    for step in steps:
        events.add_scalars(step, {"loss": loss, "avg_samples_per_sec": 80, "avg_steps_per_sec": 10})
    return events.path


def test_a_resumed_run_replaces_the_steps_from_its_first_on(tmp_path):
    log(tmp_path, [10, 20, 30, 40, 50], 1)
    log(tmp_path, [], 0)
    log(tmp_path, [30, 40], 2)
    read = read_curves(tmp_path, rewinds=True)
    assert read.by_tag["loss"] == {10: 1, 20: 1, 30: 2, 40: 2}
    assert read.resumes == [20]
    assert read_curves(tmp_path, rewinds=False).by_tag["loss"] == {10: 1, 20: 1, 30: 2, 40: 2, 50: 1}

    log(tmp_path, [10], 3)
    read = read_curves(tmp_path, rewinds=True)
    assert (read.by_tag["loss"], read.rates, read.resumes) == ({10: 3}, {10: 80}, [])


def test_of_many_steps_a_sample_is_read_with_both_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "MAX_EVENTS_READ", 50)
    log(tmp_path, range(1, 1000), 1)
    steps = list(read_curves(tmp_path, rewinds=True).by_tag["loss"])
    assert steps == [*range(1, 1000, 20), 999]


def test_results_that_come_in_bundles_give_an_even_rate(tmp_path, monkeypatch):
    ticks = itertools.count(-1)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: next(ticks) // 25 * 0.05)  # 500 steps of 8 a second
        log(tmp_path, range(1, 2001), 1)
    first, *rates = read_curves(tmp_path, rewinds=True).rates.values()
    assert first == 80
    assert rates == pytest.approx([4000] * len(rates), rel=0.1)
    assert len(rates) > 5


def test_a_file_that_is_cut_or_damaged_gives_what_is_whole(tmp_path):
    path = log(tmp_path, [1, 2, 3], math.inf)
    whole = path.read_bytes()
    for content, steps, is_faulty in [
        (whole[:-1], [1, 2], False),
        (whole + bytes(100), [1, 2, 3], True),
        (whole + b"\xff" * 100, [1, 2, 3], True),
        (whole[:-30] + b"\xff" * 30, [1, 2], True),
        (b"", [], False),
    ]:
        path.write_bytes(content)
        read = read_curves(tmp_path, rewinds=True)
        assert list(read.by_tag.get("loss", {})) == steps
        assert read.faulty == ({path} if is_faulty else set())


def test_no_changed_byte_gives_a_wrong_point_or_loses_one_unsaid(tmp_path):
    whole = (path := log(tmp_path, [1, 2, 3], 0.25)).read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x40]) + whole[place + 1 :])
        read = read_curves(tmp_path, rewinds=True)
        points, logged = read.by_tag.get("loss", {}), dict.fromkeys([1, 2, 3], 0.25)
        assert points.items() <= logged.items()
        assert points == logged or read.faulty == {path}
