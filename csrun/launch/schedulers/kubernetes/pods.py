"""Operations on all pods of a job: get their combined status, read their output and stop them."""

import contextlib
import queue
from collections.abc import Iterator
from functools import partial

from csrun.errors import UserError
from csrun.launch.job.output import start_thread
from csrun.launch.schedulers.interface import Status
from csrun.launch.schedulers.kubernetes.api import INDEX_ANNOTATION, Cluster, Object, Unreachable
from csrun.launch.schedulers.kubernetes.status import has_started, state_of, status_of, status_of_all

_QUIET_SEC = 10  # after this long without output, check whether the job has ended


def job_status(cluster: Cluster, job_id: str) -> Status | None:
    """Return the job's status, or None if the cluster does not know the job."""
    pods = cluster.pods(job_id)
    if (
        (pod := pods.get(0))
        and has_started(pod)
        and INDEX_ANNOTATION not in pod["metadata"].get("annotations", {})
    ):
        return status_of({}, pod, [], [])  # a single pod that has started needs no further queries
    if not (job := cluster.job(job_id)):
        return None
    in_order = [pods.get(node) for node in range(job["spec"].get("completions", 1))]
    statuses = [_status_of_pod(cluster, job, pod) for pod in in_order]
    if len(statuses) == 1:
        return statuses[0]
    return status_of_all(statuses, in_order, job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"])


def stop_job(cluster: Cluster, job_id: str) -> None:
    """Stop the job. If all of its pods have started, their output and exit codes are kept."""
    pods = cluster.pods(job_id).values()
    if pods and all(state_of(pod).keys() & {"running", "terminated"} for pod in pods):
        for pod in pods:
            cluster.stop(pod)
    else:
        cluster.delete(job_id)


def output_of(cluster: Cluster, job_id: str, follow: bool) -> Iterator[bytes]:
    """Yield the lines of all pods: interleaved as they arrive when following, and otherwise pod by pod."""
    outputs = [cluster.output(job_id, node, follow) for node in sorted(cluster.pods(job_id, retry=follow))]
    if len(outputs) == 1 or not follow:
        for output in outputs:
            yield from output
        return

    lines: queue.Queue[bytes | UserError | None] = queue.Queue(1024)
    for output in outputs:
        start_thread(partial(_copy_to_queue, output, lines))
    open_streams = len(outputs)
    while open_streams:
        try:
            line = lines.get(timeout=_QUIET_SEC)
        except queue.Empty:
            with contextlib.suppress(Unreachable):
                if not (status := job_status(cluster, job_id)) or status.ended:
                    return
            continue
        if isinstance(line, UserError):
            raise line
        if line is None:
            open_streams -= 1
        else:
            yield line


def _copy_to_queue(output: Iterator[bytes], lines: "queue.Queue[bytes | UserError | None]") -> None:
    try:
        for line in output:
            lines.put(line)
    except UserError as error:
        lines.put(error)
    finally:
        lines.put(None)


def _status_of_pod(cluster: Cluster, job: Object, pod: Object | None) -> Status:
    if pod and has_started(pod):
        return status_of(job, pod, [], [])
    is_unscheduled = pod and not pod["spec"].get("nodeName")
    return status_of(job, pod, cluster.events(pod or job), cluster.nodes() if is_unscheduled else [])
