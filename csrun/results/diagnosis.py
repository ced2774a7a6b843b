"""Finds what limits a job's speed, and advises what to change. The report shows the findings."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple, Self

from csrun.plan.plan import Plan
from csrun.results.labels import layers_of
from csrun.results.performance import BOTTLENECK_SHARE, Performance
from csrun.results.timeline import ALL_REDUCE, INPUT, WAIT, Span, Timeline, share_of, with_waits

MIN_SHARE = 0.1  # an overhead that takes less of the time is not reported
HIGH_UPDATE_SHARE = 0.25
HIGH_SLOWDOWN = 2  # no lower, since the prediction itself can be off by half
INPUT_ADVICE = (
    "Raise the loader's `num_workers` if there are cores to spare, fetch whole batches with `__getitems__`, "
    "or prepare the data ahead."
)
COMPILE_ADVICE = (
    "Pad batches to fewer lengths, such as multiples of 16, and keep `--compile_dir` for the next run."
)
LONG_COMPILE_SECONDS = 10


class Finding(NamedTuple):
    title: str
    share: float | None  # of the run's time; None for a note, whose cost was not measured
    cause: str  # here and in `advice`, backticks mark code
    advice: str


@dataclass(frozen=True)
class TimeBreakdown:
    """Where a run's time went.

    `compiling` is a fraction of the whole time, and `checkpoints` a fraction of the rest. The other fractions
    are of what remains after both.
    """

    device: str
    plan: Plan | None
    busy: tuple[float, ...]  # for each stage
    input: float = 0.0
    checkpoints: float = 0.0
    all_reduce: float = 0.0  # the mean over the stages; included in `busy`
    all_reduce_wait: float = 0.0  # not included in `busy`
    update: float = 0.0
    slowdown: float = 1.0  # the busiest stage's working time divided by the predicted time
    compiling: float = 0.0
    other_compile_seconds: float = 0.0  # before the first step or in the background; 0 if minor
    eager_share: float = 0.0  # of the steps, on CSX
    eager_reason: str = ""

    @classmethod
    def of(cls, performance: Performance, plan: Plan | None, timeline: Timeline | None) -> Self | None:
        """Use the stages' totals, or the one timed step until they report those. None if there is neither."""
        running = performance.total_time - performance.checkpoint_time
        if running <= 0:
            return None
        rows = [row for name, row in timeline.rows.items() if "system" not in name] if timeline else []
        waited, busy = min(performance.input_wait_time / running, 1), performance.busy_shares
        if performance.device != "CSX" or performance.is_eager:
            busy = (1 - waited,)
        elif not busy:
            if not rows or (plan and len(rows) != plan.num_stages):
                return None
            waited, busy = share_of(rows[0], {INPUT}), tuple(1 - share_of(row, {INPUT, WAIT}) for row in rows)
        saving = performance.checkpoint_time / performance.total_time
        times = cls(performance.device, plan, busy, waited, saving, compiling=performance.compile_wait_share)
        if eager_steps := performance.details.get("eager_steps"):
            reason = str(performance.details.get("eager_reason")).partition("\n")[0]
            times = replace(times, eager_share=eager_steps / performance.total_steps, eager_reason=reason)
        if (other := performance.compile_time - performance.compile_wait_time) > BOTTLENECK_SHARE * running:
            times = replace(times, other_compile_seconds=other)
        if plan and performance.total_samples:
            predicted = performance.total_samples / plan.est_samples_per_sec
            times = replace(times, slowdown=max(busy) * running / predicted)
        if not rows:
            return times
        return replace(
            times,
            all_reduce=fmean(share_of(row, {ALL_REDUCE}) for row in rows),
            all_reduce_wait=fmean(map(_all_reduce_wait, rows)),
            update=fmean(share_of(row, {"update"}) for row in rows),
        )


def _all_reduce_wait(row: Sequence[Span]) -> float:
    pairs = pairwise(with_waits(row))
    seconds = sum(a.end - a.start for a, b in pairs if (a.kind, b.kind) == (WAIT, ALL_REDUCE))
    return seconds / (row[-1].end - row[0].start) if seconds else 0


def diagnose(times: TimeBreakdown) -> list[Finding]:
    """List the bottlenecks, then the model's own arithmetic, then smaller overheads, then the notes."""

    def of_whole_run(finding: Finding) -> Finding:
        return finding._replace(share=(finding.share or 0) * (1 - times.compiling))

    cause = "The stages wait while programs are built for a new shape of batch."
    compiling = Finding("Compiling", times.compiling, cause, COMPILE_ADVICE)
    overheads = [compiling, *map(of_whole_run, _overheads(times))]
    overheads.sort(key=lambda finding: -(finding.share or 0))
    bottlenecks = [finding for finding in overheads if (finding.share or 0) >= BOTTLENECK_SHARE]
    smaller = [finding for finding in overheads if MIN_SHARE <= (finding.share or 0) < BOTTLENECK_SHARE]
    findings = [*bottlenecks, of_whole_run(_arithmetic(times)), *smaller]
    titles = {finding.title for finding in findings}
    return findings + [note for note in _notes(times) if note.title not in titles]


def _overheads(times: TimeBreakdown) -> Iterator[Finding]:
    plan, running, busiest = times.plan, 1 - times.checkpoints, max(times.busy)
    # The job loses only the time in which even its busiest stage waits.
    starved = min(times.input, 1 - busiest)
    all_reduce_wait = min(times.all_reduce_wait, 1 - busiest - starved)
    cause = "The model takes batches faster than they load."
    yield Finding("Waiting for input", starved * running, cause, INPUT_ADVICE)
    yield Finding(
        "Saving checkpoints",
        times.checkpoints,
        "Training stands still while a checkpoint is written.",
        "Raise `runconfig.checkpoint_steps`, or put `model_dir` on a faster disk.",
    )
    if plan and plan.num_systems > 1:
        yield _all_reduce(plan, (times.all_reduce + all_reduce_wait) * running)
    if len(times.busy) > 1:
        yield _imbalance(times, (busiest - fmean(times.busy)) * running)
        yield _bubbles(times, (1 - busiest - starved - all_reduce_wait) * running)


def _all_reduce(plan: Plan, share: float) -> Finding:
    count, systems = plan.num_micro_batches, plan.num_systems
    cause = f"After each batch the {systems} systems wait for each other and add up their gradients"
    advice = "Raise `batch_size`, so that each sum follows more work"
    if count % systems:
        advice = (
            f"Make `batch_size` a multiple of {systems}, as {count} micro-batches do not share out evenly"
        )
    if plan.num_nodes > 1:
        cause += f", over the network between {plan.num_nodes} nodes."
        return Finding("Adding up between nodes", share, cause, f"{advice}, or use a faster network.")
    return Finding("Adding up between systems", share, f"{cause}.", f"{advice}, or lower `--num_csx`.")


def _imbalance(times: TimeBreakdown, share: float) -> Finding:
    plan, busy = times.plan, times.busy
    slowest, idlest = busy.index(max(busy)), busy.index(min(busy))
    layers = ""
    advice = "Try another `runconfig.num_stages`, or `auto`, which takes the fastest for this host."
    if plan:
        stage = plan.stages[slowest]
        layers = f" ({layers_of(plan, stage)})"
        if stage.num_regions == 1:
            advice = "One layer cannot be cut, so lower `runconfig.num_stages`."
            if plan.mode == "train":
                advice += " `--num_csx` can use the spare cores."
    cause = (
        f"Stage {slowest}{layers} sets the pace. It works {busy[slowest]:.0%} of the time, "
        f"and stage {idlest} only {busy[idlest]:.0%}."
    )
    return Finding("An unbalanced stage", share, cause, advice)


def _bubbles(times: TimeBreakdown, share: float) -> Finding:
    plan = times.plan
    if plan and plan.split_obstacle and plan.mode == "train":
        return _whole_batch(plan, share)
    cause = "Even the busiest stage waits for the others"
    advice = "Raise `batch_size`, or lower `runconfig.num_stages`."
    if plan and plan.mode == "train":
        count = math.ceil(plan.num_micro_batches / plan.num_systems)
        noun = "micro-batches" if count > 1 else "micro-batch"
        cause += f" as the pipeline fills and drains, with {count} {noun} for {plan.num_stages} stages"
        if plan.num_micro_batches < plan.batch_size and count < 4 * plan.num_stages:
            advice = "Lower `train_input.micro_batch_size` or `runconfig.num_stages`, or raise `batch_size`."
    cause += ". Stages also wait like this when other programs take their cores."
    return Finding("Pipeline bubbles", share, cause, advice)


def _whole_batch(plan: Plan, share: float | None) -> Finding:
    effect = "the stages take turns" if plan.num_stages > 1 else "more stages or systems would not help"
    return Finding(
        "The batch cannot be split",
        share,
        f"Splitting {plan.effect_of_splitting}: {plan.split_obstacle}. So it runs whole, and {effect}.",
        "Change that part of the model so that samples stay independent, as with LayerNorm for BatchNorm"
        + (", or set `runconfig.num_stages` to 1." if plan.num_stages > 1 else "."),
    )


def _arithmetic(times: TimeBreakdown) -> Finding:
    share = max(fmean(times.busy) - times.all_reduce, 0) * (1 - times.checkpoints)
    advice = {
        "CPU": "This is plain PyTorch. Try `csrun_wse`, which compiles the model and runs it as a pipeline.",
        "GPU": "Try `model.mixed_precision`, a larger `batch_size`, or more GPUs under torchrun.",
        "CSX": "It shrinks with more cores or nodes, or with `model.mixed_precision` on a processor with "
        "bfloat16. `compile_report.txt` has a forecast for larger machines.",
    }[times.device]
    return Finding("Arithmetic", share, "This is the time spent on the model itself.", advice)


def _notes(times: TimeBreakdown) -> Iterator[Finding]:
    """Yield the reasons for slowness whose cost in time is not measured."""
    plan = times.plan
    if times.eager_share:
        cause = f"Plain PyTorch ran {times.eager_share:.0%} of the steps. {times.eager_reason}"
        yield Finding(
            "Not compiled", None, cause, "Change that part of the model to get the compiler's speed."
        )
    if times.other_compile_seconds >= LONG_COMPILE_SECONDS:
        cause = (
            f"Compiling took {times.other_compile_seconds:.0f} s, before the first step or for new shapes of "
            "batch while the stages worked. It then takes their cores, if the job has none to spare."
        )
        yield Finding("Compiling", None, cause, "Keep `--compile_dir` for the next run, which reuses it.")
    if times.slowdown >= HIGH_SLOWDOWN:
        yield Finding(
            "Slower than when compiled",
            None,
            f"The stages' own work took {times.slowdown:.1f} times as long as predicted.",
            "See whether other programs share the job's cores, or its memory is short.",
        )
    if plan and not plan.generated_code:
        yield Finding(
            "No generated code",
            None,
            "The stages call PyTorch for each op, which costs most in small layers.",
            "Install `g++` where the job runs, and leave `runconfig.codegen` true.",
        )
    if plan and plan.streams_weights:
        cause = "Weights pass through a store on disk, and the backward pass computes activations again."
        advice = "Name no strategy, and a pipeline is used if the model fits."
        if overflow := plan.overflow:
            cause += f" {overflow.reason}"
            advice = "Give the job more memory." if overflow.memory_needed else "Raise `batch_size`."
        yield Finding("Weight streaming", None, cause, f"{advice} Keep `--store_dir` on a fast local disk.")
    elif plan and plan.recomputes:
        cause = "To fit in memory, the backward pass repeats the forward one."
        yield Finding("Activations are computed twice", None, cause, "Give the job more memory.")
    if plan and plan.split_obstacle and plan.mode == "train":  # evaluation can pipeline whole batches
        yield _whole_batch(plan, None)
    if plan and plan.skip_obstacle:
        yield Finding(
            "Padding is computed",
            None,
            f"{plan.skip_obstacle}.",
            "If the batches are padded and the padding should not count, mask it out there.",
        )
    if times.update >= HIGH_UPDATE_SHARE:
        cause = f"Updating the weights took {times.update:.0%} of the timed step, whatever the batch's size."
        yield Finding("A small batch", None, cause, "Raise `batch_size` or `optimizer.grad_accum_steps`.")
