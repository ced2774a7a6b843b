"""What limits a job and what to change, in plain words: a pure function of its figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple, Self

from csrun.plan.plan import Plan
from csrun.results.labels import layers_of
from csrun.results.performance import INPUT_BOUND_SHARE, Performance
from csrun.results.timeline import INPUT, WAIT, Span, Timeline, share_of, with_waits

NOTICEABLE = 0.1  # a smaller share of the time is not worth a change
LIMITING = INPUT_BOUND_SHARE  # a loss of this share comes before the arithmetic
HEAVY_UPDATE = 0.25
SLOW = 2  # times the predicted work; the prediction itself can be off by half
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
    share: float | None  # of the time; None where it was not measured apart
    cause: str  # in this and the next, `backticks` mark code
    advice: str


@dataclass(frozen=True)
class Figures:
    """`compiling` is a share of the whole time, `checkpoints` of the rest, and the others of what is left."""

    device: str
    plan: Plan | None
    busy: tuple[float, ...]  # each stage's
    input: float = 0.0
    checkpoints: float = 0.0
    adding_up: float = 0.0  # the stages' mean, which is part of `busy`
    awaiting_sums: float = 0.0  # and this is not
    update: float = 0.0
    slowness: float = 1.0  # no share, but the busiest stage's work over the predicted time for it
    compiling: float = 0.0
    other_compiling: float = 0.0  # seconds before the first step or beside the stages, if they weigh

    @classmethod
    def of(cls, performance: Performance, plan: Plan | None, timeline: Timeline | None) -> Self | None:
        """The stages give their totals when they pause. Until then, the one timed step speaks for all."""
        running = performance.total_time - performance.checkpoint_time
        if running <= 0:
            return None
        rows = [row for name, row in timeline.rows.items() if "system" not in name] if timeline else []
        waited, busy = min(performance.input_wait_time / running, 1), performance.busy_shares
        if performance.device != "CSX":
            busy = (1 - waited,)
        elif not busy:
            if not rows or (plan and len(rows) != plan.num_stages):
                return None
            waited, busy = share_of(rows[0], {INPUT}), tuple(1 - share_of(row, {INPUT, WAIT}) for row in rows)
        saving = performance.checkpoint_time / performance.total_time
        figures = cls(
            performance.device, plan, busy, waited, saving, compiling=performance.compile_wait_share
        )
        if (other := performance.compile_time - performance.compile_wait_time) > LIMITING * running:
            figures = replace(figures, other_compiling=other)
        if plan and performance.total_samples:
            predicted = performance.total_samples / plan.est_samples_per_sec
            figures = replace(figures, slowness=max(busy) * running / predicted)
        if not rows:
            return figures
        return replace(
            figures,
            adding_up=fmean(share_of(row, {"add up"}) for row in rows),
            awaiting_sums=fmean(map(_awaiting_sums, rows)),
            update=fmean(share_of(row, {"update"}) for row in rows),
        )


def _awaiting_sums(row: Sequence[Span]) -> float:
    pairs = pairwise(with_waits(row))
    seconds = sum(a.end - a.start for a, b in pairs if (a.kind, b.kind) == (WAIT, "add up"))
    return seconds and seconds / (row[-1].end - row[0].start)


def diagnose(figures: Figures) -> list[Finding]:
    """What limits the job most comes first."""

    def of_the_whole(finding: Finding) -> Finding:
        return finding._replace(share=(finding.share or 0) * (1 - figures.compiling))

    cause = "The stages wait while programs are built for a new shape of batch."
    losses = [
        Finding("Compiling", figures.compiling, cause, COMPILE_ADVICE),
        *map(of_the_whole, _losses(figures)),
    ]
    losses.sort(key=lambda loss: -(loss.share or 0))
    limiting = [loss for loss in losses if (loss.share or 0) >= LIMITING]
    lesser = [loss for loss in losses if NOTICEABLE <= (loss.share or 0) < LIMITING]
    findings = [*limiting, of_the_whole(_arithmetic(figures)), *lesser]
    titles = {finding.title for finding in findings}
    return findings + [note for note in _notes(figures) if note.title not in titles]


def _losses(figures: Figures) -> Iterator[Finding]:
    plan, running, busiest = figures.plan, 1 - figures.checkpoints, max(figures.busy)
    # The job loses only the time in which even its busiest stage waits.
    starved = min(figures.input, 1 - busiest)
    awaiting_sums = min(figures.awaiting_sums, 1 - busiest - starved)
    yield Finding(
        "Waiting for input", starved * running, "The model takes batches faster than they load.", INPUT_ADVICE
    )
    yield Finding(
        "Saving checkpoints",
        figures.checkpoints,
        "Training stands still while a checkpoint is written.",
        "Raise `runconfig.checkpoint_steps`, or put `model_dir` on a faster disk.",
    )
    if plan and plan.num_systems > 1:
        yield _adding_up(plan, (figures.adding_up + awaiting_sums) * running)
    if len(figures.busy) > 1:
        yield _imbalance(figures, (busiest - fmean(figures.busy)) * running)
        yield _bubbles(figures, (1 - busiest - starved - awaiting_sums) * running)


def _adding_up(plan: Plan, share: float) -> Finding:
    parts, systems = plan.num_micro_batches, plan.num_systems
    cause = f"After each batch the {systems} systems wait for each other and add up their gradients"
    advice = "Raise `batch_size`, so that each sum follows more work"
    if parts % systems:
        advice = (
            f"Make `batch_size` a multiple of {systems}, as {parts} micro-batches do not share out evenly"
        )
    if plan.num_nodes > 1:
        cause += f", over the network between {plan.num_nodes} nodes."
        return Finding("Adding up between nodes", share, cause, f"{advice}, or use a faster network.")
    return Finding("Adding up between systems", share, f"{cause}.", f"{advice}, or lower `--num_csx`.")


def _imbalance(figures: Figures, share: float) -> Finding:
    plan, busy = figures.plan, figures.busy
    slowest, idlest = busy.index(max(busy)), busy.index(min(busy))
    layers = ""
    advice = "Try another `runconfig.num_stages`, or `auto`, which takes the fastest for this host."
    if plan:
        stage = plan.stages[slowest]
        layers = f" ({layers_of(plan, stage)})"
        if stage.num_regions == 1:
            advice = "One layer cannot be cut, so lower `runconfig.num_stages`."
            advice += " `--num_csx` can use the spare cores." * (plan.mode == "train")
    cause = (
        f"Stage {slowest}{layers} sets the pace. It works {busy[slowest]:.0%} of the time, "
        f"and stage {idlest} only {busy[idlest]:.0%}."
    )
    return Finding("An unbalanced stage", share, cause, advice)


def _bubbles(figures: Figures, share: float) -> Finding:
    plan = figures.plan
    if plan and plan.split_obstacle and plan.mode == "train":
        return _whole_batch(plan, share)
    cause = "Even the busiest stage waits for the others"
    advice = "Raise `batch_size`, or lower `runconfig.num_stages`."
    if plan and plan.mode == "train":
        parts = -(-plan.num_micro_batches // plan.num_systems)
        cause += f" as the pipeline fills and drains, with {parts} micro-batch{'es' * (parts > 1)} "
        cause += f"for {plan.num_stages} stages"
        if plan.num_micro_batches < plan.batch_size and parts < 4 * plan.num_stages:
            advice = "Lower `train_input.micro_batch_size` or `runconfig.num_stages`, or raise `batch_size`."
    cause += ". Stages also wait like this when other programs take their cores."
    return Finding("Pipeline bubbles", share, cause, advice)


def _whole_batch(plan: Plan, share: float | None) -> Finding:
    effect = "the stages take turns" if plan.num_stages > 1 else "more stages or systems would not help"
    return Finding(
        "The batch cannot be split",
        share,
        f"Splitting would change the result: {plan.split_obstacle}. So it runs whole, and {effect}.",
        "Change that part of the model so that samples stay independent, as with LayerNorm for BatchNorm"
        + (", or set `runconfig.num_stages` to 1." if plan.num_stages > 1 else "."),
    )


def _arithmetic(figures: Figures) -> Finding:
    share = max(fmean(figures.busy) - figures.adding_up, 0) * (1 - figures.checkpoints)
    advice = {
        "CPU": "This is plain PyTorch. Try `csrun_wse`, which compiles the model and runs it as a pipeline.",
        "GPU": "Try `model.mixed_precision`, a larger `batch_size`, or more GPUs under torchrun.",
    }.get(
        figures.device,
        "It shrinks with more cores or nodes, or with `model.mixed_precision` on a processor with bfloat16. "
        "`compile_report.txt` has a forecast for larger machines.",
    )
    return Finding("Arithmetic", share, "This is the time spent on the model itself.", advice)


def _notes(figures: Figures) -> Iterator[Finding]:
    """Why the job is slower than it could be, where no share of its time was measured."""
    plan = figures.plan
    if figures.other_compiling >= LONG_COMPILE_SECONDS:
        cause = (
            f"Compiling took {figures.other_compiling:.0f} s, before the first step or for new shapes of "
            "batch while the stages worked. It then takes their cores, if the job has none to spare."
        )
        yield Finding("Compiling", None, cause, "Keep `--compile_dir` for the next run, which reuses it.")
    if figures.slowness >= SLOW:
        yield Finding(
            "Slower than when compiled",
            None,
            f"The stages' own work took {figures.slowness:.1f} times as long as predicted.",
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
    if plan and plan.split_obstacle and plan.mode == "train":  # whole batches follow each other in evaluation
        yield _whole_batch(plan, None)
    if plan and plan.skip_obstacle:
        yield Finding(
            "Padding is computed",
            None,
            f"{plan.skip_obstacle}.",
            "If the batches are padded and the padding should not count, mask it out there.",
        )
    if figures.update >= HEAVY_UPDATE:
        cause = (
            f"Updating the weights took {figures.update:.0%} of the timed step, whatever the batch's size."
        )
        yield Finding("A small batch", None, cause, "Raise `batch_size` or `optimizer.grad_accum_steps`.")
