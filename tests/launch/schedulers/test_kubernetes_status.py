import pytest

status_of = pytest.importorskip("csrun.launch.schedulers.kubernetes_status").status_of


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
