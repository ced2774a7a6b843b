from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from csrun.plan.plan import Overflow
from csrun.results.diagnosis import TimeBreakdown, diagnose
from csrun.results.performance import Performance
from csrun.results.timeline import INPUT, Span, Timeline
from tests.plan.example_regions import fc_mnist, plan_of

ONE, TWO = plan_of(fc_mnist(), []), plan_of(fc_mnist(), [1])
WHOLE = plan_of(fc_mnist(), [1], 1, "batch_norm mixes rows at model.py:12")
SYSTEMS = replace(ONE, num_systems=4)


@pytest.mark.parametrize(
    ("times", "title", "share", "words"),
    [
        (TimeBreakdown("CSX", TWO, (0.97, 0.93)), "Arithmetic", 0.95, "more cores"),
        (TimeBreakdown("CPU", None, (0.95,), input=0.05), "Arithmetic", 0.95, "csrun_wse"),
        (TimeBreakdown("GPU", None, (0.7,), input=0.3), "Waiting for input", 0.3, "num_workers"),
        (TimeBreakdown("CSX", TWO, (0.2, 0.2), input=0.8), "Waiting for input", 0.8, "num_workers"),
        (TimeBreakdown("CSX", TWO, (0.9, 1.0), input=0.1), "Arithmetic", 0.95, "more cores"),
        (
            TimeBreakdown("CSX", TWO, (1.0, 0.2)),
            "An unbalanced stage",
            0.4,
            "(model.fc_layers.0) sets the pace",
        ),
        (TimeBreakdown("CSX", TWO, (1.0, 0.2)), "An unbalanced stage", 0.4, "One layer cannot be cut"),
        (
            TimeBreakdown("CSX", TWO, (0.2, 1.0)),
            "An unbalanced stage",
            0.4,
            "Try another `runconfig.num_stages`",
        ),
        (
            TimeBreakdown("CSX", TWO, (0.6, 0.6)),
            "Pipeline bubbles",
            0.4,
            "Lower `train_input.micro_batch_size`",
        ),
        (
            TimeBreakdown("CSX", replace(TWO, batch_size=4), (0.6, 0.6)),
            "Pipeline bubbles",
            0.4,
            "Raise `batch_size`",
        ),
        (TimeBreakdown("CSX", WHOLE, (0.5, 0.5)), "The batch cannot be split", 0.5, "model.py:12"),
        (TimeBreakdown("CSX", ONE, (1.0,), checkpoints=0.6), "Saving checkpoints", 0.6, "checkpoint_steps"),
        (TimeBreakdown("CSX", ONE, (1.0,), compiling=0.7), "Compiling", 0.7, "fewer lengths"),
        (
            TimeBreakdown("CSX", SYSTEMS, (0.8,), all_reduce=0.1, all_reduce_wait=0.2),
            "Adding up between systems",
            0.3,
            "--num_csx",
        ),
        (
            TimeBreakdown("CSX", replace(SYSTEMS, num_micro_batches=5), (0.6,), all_reduce_wait=0.4),
            "Adding up between systems",
            0.4,
            "multiple of 4",
        ),
        (
            TimeBreakdown("CSX", replace(SYSTEMS, num_nodes=2), (1.0,), all_reduce=0.5),
            "Adding up between nodes",
            0.5,
            "faster network",
        ),
    ],
)
def test_what_limits_a_job_comes_first(times, title, share, words):
    first, *others = diagnose(times)
    assert (first.title, first.share) == (title, pytest.approx(share))
    assert words in first.cause + first.advice
    assert [other.title for other in others] == ["Arithmetic"] * (title != "Arithmetic")


@pytest.mark.parametrize(
    ("changes", "title", "words"),
    [
        ({"generated_code": False}, "No generated code", "g++"),
        ({"streams_weights": True}, "Weight streaming", "Name no strategy"),
        ({"streams_weights": True, "overflow": Overflow("It needs 9 GB.", 9)}, "Weight streaming", "9 GB"),
        ({"recomputes": True}, "Activations are computed twice", "memory"),
        ({"split_obstacle": "a sort at m.py:3"}, "The batch cannot be split", "m.py:3"),
    ],
)
def test_what_slows_the_arithmetic_follows_it(changes, title, words):
    arithmetic, note = diagnose(TimeBreakdown("CSX", replace(ONE, **changes), (1.0,)))
    assert (arithmetic.title, note.title, note.share) == ("Arithmetic", title, None)
    assert words in note.cause + note.advice


def test_work_that_is_slow_for_other_reasons_is_noted():
    _, slow, small = diagnose(TimeBreakdown("CSX", ONE, (1.0,), update=0.4, slowdown=3))
    assert "3.0 times" in slow.cause
    assert (small.title, "40%" in small.cause) == ("A small batch", True)


@pytest.mark.parametrize(("seconds", "notes"), [(50.0, ["Compiling"]), (500.0, [])])
def test_compiling_that_no_stage_waited_for_is_noted_if_it_weighs(seconds, notes):
    stages = {"stages": [{"busy_time": seconds, "waiting_time": 0}]}
    times = TimeBreakdown.of(
        Performance("train", "CSX", 5, 100, seconds, 20.0, 0, 0, 1.0, stages), None, None
    )
    assert [finding.title for finding in diagnose(times)] == ["Arithmetic", *notes]


SHARES = st.floats(0, 1)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.tuples(SHARES, SHARES), SHARES, SHARES, SHARES, SHARES, SHARES)
def test_no_time_is_counted_twice(busy, waited, saving, adding, awaiting, compiling):
    times = TimeBreakdown(
        "CSX", replace(TWO, num_systems=2), busy, waited, saving, adding * min(busy), awaiting
    )
    shares = [finding.share for finding in diagnose(replace(times, compiling=compiling))]
    assert min(shares) >= 0
    assert sum(shares) <= 1 + 1e-9


def test_until_the_stages_give_their_totals_the_timed_step_speaks():
    rows = {
        "stage 0": [Span(INPUT, None, 0, 5), Span("forward", 0, 5, 7), Span("add up", None, 9, 10)],
        "stage 0 of system 1": [Span("forward", 1, 5, 9)],
    }
    running = Performance("train", "CSX", 5, 100, 10.0, 0, 0, 0, 1.0, {"stages": []}, checkpoint_time=2.0)
    times = TimeBreakdown.of(running, ONE, Timeline(4, rows))
    assert (times.input, *times.busy, times.all_reduce, times.all_reduce_wait) == pytest.approx(
        (0.5, 0.3, 0.1, 0.2)
    )
    assert TimeBreakdown.of(running, ONE, None) is None

    ended = replace(running, input_wait_time=2.0, details={"stages": [{"busy_time": 6, "waiting_time": 2}]})
    times = TimeBreakdown.of(ended, ONE, Timeline(4, rows))
    assert (times.input, times.busy, times.checkpoints) == (0.25, (0.75,), 0.2)
    assert times.slowdown == pytest.approx(6 / (100 / ONE.est_samples_per_sec))
