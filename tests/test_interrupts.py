"""A request to stop ends the work wherever it lands, and is taken for nothing else."""

import gc
import itertools
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
import torch

from csrun import interrupts
from csrun.state.checkpoint import load, save
from csrun.training.exits import Terminated, on_sigterm, reported_exits, terminate

STATE = {"weight": torch.ones(2)}


def finalize_with(action, *arguments):
    weakref.finalize(torch.nn.Module(), action, *arguments)  # the module is dropped at once


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_that_lands_in_a_finalizer_still_ends_the_run(number, status):
    went_on = []
    with pytest.raises(SystemExit) as ending, on_sigterm(terminate), reported_exits():
        finalize_with(signal.raise_signal, number)
        went_on.append(True)
    assert (ending.value.code, went_on, sys.getprofile()) == (status, [], None)


def test_an_ordinary_error_in_a_finalizer_is_only_reported(monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", reported.append)
    with interrupts.never_lost():
        finalize_with(int, "one")
    assert [report.exc_type for report in reported] == [ValueError]


def test_a_deferred_signal_waits_for_its_turn_or_for_the_end():
    events = []
    with on_sigterm(lambda: events.append("signal")):
        with interrupts.deferred() as deliver:
            signal.raise_signal(signal.SIGTERM)
            events.append("first")
            deliver()
            signal.raise_signal(signal.SIGTERM)
            events.append("second")
        signal.raise_signal(signal.SIGTERM)
    assert events == ["first", "signal", "second", "signal", "signal"]


def test_another_thread_can_save_and_load(tmp_path):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(save, STATE, tmp_path / "a.mdl").result()
        torch.testing.assert_close(thread.submit(load, tmp_path / "a.mdl").result(), STATE)


def signalling_at(call):
    """A trace function that sends SIGTERM as the Python function call of this number starts."""
    calls = itertools.count()

    def trace(*_):
        if next(calls) == call:
            signal.raise_signal(signal.SIGTERM)

    return trace, calls


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("work", [partial(save, STATE), load], ids=["save", "load"])
def test_a_signal_at_any_call_stops_a_save_or_a_load_and_harms_nothing(tmp_path, work):
    save(STATE, path := tmp_path / "a.mdl")
    gc.collect()  # or the finalizers of other tests' garbage could get the signal
    for call in itertools.count():
        trace, calls = signalling_at(call)
        with suppress(Terminated), on_sigterm(terminate), interrupts.never_lost():
            sys.settrace(trace)
            try:
                work(path)
            finally:
                sys.settrace(None)
            break
        assert list(tmp_path.iterdir()) == [path]
        assert torch.equal(load(path)["weight"], STATE["weight"])
    assert 100 < next(calls) <= call  # only a run with no signal came to its end
