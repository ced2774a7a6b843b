"""What `csctl metrics` reports. Only a job that has not ended has series of its own."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from csrun.errors import UserError
from csrun.launch.csctl.progress import progress_of
from csrun.launch.csctl.prometheus import Sample, exposition
from csrun.launch.csctl.views import user_name
from csrun.launch.records.phases import PHASES, JobState, observe
from csrun.launch.records.state_dir import read_records
from csrun.launch.schedulers.choice import choose_scheduler
from csrun.launch.site_file import Site

MEANINGS = {
    "csrun_jobs": "Jobs in each phase. One that has ended counts for 24 hours.",
    "csrun_queue_systems": "Systems that the queued jobs ask for.",
    "csrun_queue_wait_seconds": "How long the oldest queued job has waited.",
    "csrun_node_up": "1 if the node can take jobs, else 0.",
    "csrun_systems": "Systems on the node.",
    "csrun_systems_in_use": "Systems on the node that jobs hold.",
    "csrun_job_info": "1 for each job that has not ended.",
    "csrun_job_label": "1 for each of the job's labels.",
    "csrun_job_systems": "Systems that the job holds or waits for.",
    "csrun_job_duration_seconds": "How long the job has run.",
    "csrun_job_step": "The job's last logged step.",
    "csrun_job_loss": "The loss of that step.",
    "csrun_job_samples_per_second": "The measured rate between the last two logged steps.",
    "csrun_job_average_samples_per_second": "The measured rate since training or evaluation began.",
    "csrun_collection_errors": "Records, logs and schedulers that could not be read.",
    "csrun_collection_timestamp_seconds": "When these figures were taken, since the epoch.",
}
_DAY_SEC = 86400


def collect(site: Site, state_dir: Path, warn: Callable[[str], None]) -> bytes:
    """What cannot be read is left out and counted, and costs nothing else."""
    faults: list[str] = []
    now = time.time()
    records = read_records(state_dir, faults.append, ended_since=now - _DAY_SEC)
    states = observe(records, site, faults.append)
    samples = [*_totals(states, now)]
    for source in [_nodes(site), *(_job(state, site, now) for state in states if not state.is_over)]:
        try:
            for sample in source:
                samples.append(sample)
        except UserError as error:
            faults.append(str(error))
        except FileNotFoundError:  # the job has just ended, and its record was removed
            pass
    for fault in faults:
        warn(fault)
    samples.append(Sample("csrun_collection_errors", {}, len(set(faults))))
    samples.append(Sample("csrun_collection_timestamp_seconds", {}, round(now)))
    return exposition(MEANINGS, samples)


def _totals(states: Sequence[JobState], now: float) -> Iterator[Sample]:
    counts = Counter(state.phase for state in states if not state.is_over or _end(state) > now - _DAY_SEC)
    yield from (Sample("csrun_jobs", {"phase": phase}, counts[phase]) for phase in PHASES)
    queued = [state.record for state in states if state.phase == "QUEUED"]
    yield Sample("csrun_queue_systems", {}, sum(record.systems for record in queued))
    yield Sample("csrun_queue_wait_seconds", {}, round(max([0, *(now - each.submitted for each in queued)])))


def _end(state: JobState) -> float:
    """A killed job records no end, so its last output stands for that."""
    try:
        return state.status.ended or state.record.path("output.log").stat().st_mtime
    except OSError:
        return state.record.submitted


def _nodes(site: Site) -> Iterator[Sample]:
    for node in choose_scheduler(site).nodes():
        labels = {"node": node.name}
        yield Sample("csrun_node_up", labels, int(node.state == "up"))
        if node.systems is not None:
            yield Sample("csrun_systems", labels, node.systems)
            yield Sample("csrun_systems_in_use", labels, node.systems_in_use or 0)


def _job(state: JobState, site: Site, now: float) -> Iterator[Sample]:
    record = state.record
    labels = {"job_id": record.id, "user": user_name(record.uid)}  # Prometheus keeps "job" for itself
    yield Sample("csrun_job_info", labels | {"phase": state.phase, "scheduler": record.scheduler}, 1)
    for key, value in record.labels.items():
        yield Sample("csrun_job_label", labels | {"key": key, "value": value}, 1)
    yield Sample("csrun_job_systems", labels, record.systems)
    if state.phase != "RUNNING":
        return
    yield Sample("csrun_job_duration_seconds", labels, round(max(now - (state.status.started or now), 0)))
    if progress := progress_of(record, site):
        labels = labels | {"mode": progress.mode}
        yield Sample("csrun_job_step", labels, progress.step)
        yield Sample("csrun_job_loss", labels, progress.loss)
        yield Sample("csrun_job_samples_per_second", labels, progress.rate)
        yield Sample("csrun_job_average_samples_per_second", labels, progress.global_rate)
