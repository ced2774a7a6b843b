import pytest

from csrun.launch.schedulers.interface import Status

module = pytest.importorskip("csrun.launch.schedulers.kubernetes.status")
status_of = module.status_of


@pytest.mark.parametrize(
    ("cpus", "message", "event", "waits"),
    [
        ("4", "1 Insufficient cpu.", "FailedScheduling", True),
        ("3500m", "1 Insufficient cpu.", "FailedScheduling", False),
        ("3500m", "1 Insufficient cpu.", "TriggeredScaleUp", True),
        ("4", "1 node(s) had untolerated taint.", "FailedScheduling", False),
    ],
)
def test_a_pod_waits_only_for_a_node_that_could_take_it(cpus, message, event, waits):
    condition = {"type": "PodScheduled", "reason": "Unschedulable", "message": message}
    pod = {
        "spec": {"containers": [{"resources": {"requests": {"cpu": "4"}}}]},
        "status": {
            "phase": "Pending",
            "conditions": [condition | {"lastTransitionTime": "2020-01-01T00:00:00Z"}],
        },
    }
    status = status_of({}, pod, [{"reason": event}], [{"status": {"allocatable": {"cpu": cpus}}}])
    assert (status.started, status.ended is None) == (None, waits)
    assert message.rstrip(".") in status.reason


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (Status(1), Status(reason="Waiting"), Status(reason="Waiting")),
        (Status(1), Status(2, 3, 0), Status(2)),
        (Status(1), Status(2, 1e12, 137), Status(2)),  # pod 0 has yet to say what it lost
        (Status(1, 4, 1), Status(2, 3, 137, "No memory"), Status(2, 4, 1, "No memory")),
        (Status(1), Status(2, 3, 1), Status(2, 3, 1)),  # pod 0's node has been silent for long
    ],
)
def test_a_job_of_two_pods(first, second, expected):
    assert module.status_of_all([first, second], [None, None], grace_sec=30) == expected
