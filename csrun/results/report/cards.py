"""The cards of the page. Each says whether its figures are measured, predicted or simulated."""

from collections.abc import Iterator

from csrun.plan.plan import Plan
from csrun.results.curves import Curves, Points
from csrun.results.diagnosis import TimeBreakdown, diagnose
from csrun.results.labels import layers_of, plural, short_names
from csrun.results.performance import Performance
from csrun.results.placement_picture import draw_fabric
from csrun.results.report.charts import Series, line_chart, timeline_chart
from csrun.results.report.markup import Markup, duration, layer_name, number, prose, swatch, table, tag
from csrun.results.run_record import Compiled, RunRecord

ACTIVITY = {"train": "training", "eval": "evaluation"}
COLOURS = 10  # style.css has the classes run0 to run9
SHORT_STEPS, SHORT_SECONDS = 10, 1.0  # a shorter run gets a caveat
PREDICTION_TOLERANCE = 0.25  # a larger relative error in the predicted throughput gets a caveat


def card(name: str, title: str, source: str, *content: str | None) -> Markup:
    return tag(f"section.card.{name}", tag("h3", title, tag(f"span.badge.{source}", source)), *content)


def limits(record: RunRecord, times: TimeBreakdown) -> Markup:
    items = [
        tag(
            "li",
            tag("h4", title, None if share is None else tag("span.share", f"{share:.0%} of the time")),
            None if share is None else _bar("measured", share),
            tag("p", prose(cause)),
            tag("p.advice", prose(advice)),
        )
        for title, share, cause, advice in diagnose(times)
    ]
    caveat, measured = None, record.performance
    if measured and (measured.total_steps < SHORT_STEPS or measured.total_time < SHORT_SECONDS):
        caveat = tag("p.note", "This run was short, so its first steps, which are slower, weigh heavily.")
    return card("limits", f"What limits {ACTIVITY[record.mode]}", "measured", tag("ol", *items), caveat)


def throughput(measured: Performance | None, plan: Plan | None, times: TimeBreakdown | None) -> Markup:
    rates = {
        "measured": measured and measured.samples_per_sec,
        "predicted": plan and plan.est_samples_per_sec,
    }
    known = {name: value for name, value in rates.items() if value}
    parts = []
    for name, value in known.items():
        label = tag("h4", name.title(), tag("span.share", f"{number(value)} samples/s"))
        parts += [label, _bar(name, value / max(known.values()))]
    if len(known) == 2:
        ratio = known["measured"] / known["predicted"]
        text = f"That is {ratio:.0%} of the rate that the compiler predicted for this host."
        if abs(ratio - 1) > PREDICTION_TOLERANCE:
            text += " It timed the kernels alone, on the machine as it was then."
        parts.append(tag("p", text))
    skipped = measured.skipped_token_share if measured else plan and plan.est_skipped_token_share
    if skipped:
        parts.append(tag("p", f"{skipped:.0%} of the arithmetic was on dead tokens, and was skipped."))
    if plan:
        parts.append(_stage_table(plan, times))
    if measured:
        seconds = {
            f"{plural(measured.total_samples, 'sample')} in": measured.total_time,
            "of which checkpoints took": measured.checkpoint_time,
            "after compiling for": measured.compile_time,
        }
        sentence = ", ".join(f"{words} {duration(time)}" for words, time in seconds.items() if time)
        parts.append(tag("p.note", f"{sentence}."))
    return card("rate", "Rate on this host", "measured" if measured else "predicted", *parts)


def _stage_table(plan: Plan, times: TimeBreakdown | None) -> Markup:
    names = short_names(plan)
    header, rows = ["Stage", "Layers", "Threads"], []
    for index, stage in enumerate(plan.stages):
        layers = layer_name(layers_of(plan, stage, names))
        rows.append([tag("span", swatch(index), str(index)), layers, str(stage.threads)])
        if times:
            rows[-1].append(f"{times.busy[index]:.0%}")
    return table([*header, "Busy"] if times else header, rows)


def _bar(style: str, share: float) -> Markup:
    return tag("div.bar", tag(f"i.{style}", style=f"width:{share:.1%}"))


def wafer(compiled: Compiled) -> Markup:
    plan, placement = compiled.plan, compiled.placement()
    simulated = placement.simulated_samples_per_sec * plan.num_systems
    systems = f" on {plan.num_systems} systems" if plan.num_systems > 1 else ""
    layout = "has the whole fabric in turn" if placement.takes_turns else "has an area that follows its work"
    return card(
        "wafer",
        f"On a simulated {placement.fabric.name}",
        "simulated",
        Markup(draw_fabric(plan, placement)),
        tag("div.legend", *(tag("span", swatch(n), f"stage {n}") for n in range(plan.num_stages))),
        tag("h4", f"Simulated rate{systems}", tag("span.share", f"{number(simulated)} samples/s")),
        tag(
            "p.note",
            f"Each layer {layout}, and the colour of the stage that runs it on this host. "
            "The wafer is a model: nothing in this box is measured.",
        ),
    )


def one_step(record: RunRecord) -> Markup | None:
    if not (timeline := record.timeline):
        return None
    text = "A hatched part is a wait. One step can differ from the average."
    if len(timeline.rows) > 1:
        text += (
            " Numbers are micro-batches. Where a row is blank, its process is on the step before or after."
        )
    if record.plan and record.plan.num_nodes > 1:
        text += " These are the processes of node 0."
    return card(
        "step",
        f"One {'step' if record.mode == 'train' else 'batch'}: number {timeline.step:,}, "
        f"in {duration(timeline.seconds)}",
        "measured",
        timeline_chart(timeline),
        tag("p.note", prose(f"{text} Perfetto opens the same from `{record.mode}/trace.json`.")),
    )


def training_curves(training: Curves, evaluation: Curves, predicted: float | None) -> Iterator[Markup]:
    note = None
    if training.stride > 1:
        note = tag("p.note", f"Drawn from one logged step in {training.stride:,}. TensorBoard has the rest.")
    losses = [
        Series("training", "measured", training.by_tag.get("loss", {})),
        Series("evaluation", "evaluated", evaluation.by_tag.get("loss", {})),
    ]
    yield card("loss", "Loss", "measured", line_chart(losses, training.resumes), note)
    rates = [Series("measured", "measured", training.rates)]
    level = Series("predicted for the latest run", "predicted", {0: predicted}) if predicted else None
    chart = line_chart(rates, training.resumes, from_zero=True, level=level)
    note = tag("p.note", "By the clock, so checkpoints and evaluations show as dips.")
    yield card("speed", "Samples a second", "measured", chart, note)
    if groups := learning_rates(training):
        lines = [Series(name, f"run{n % COLOURS}", points) for n, (name, points) in enumerate(groups.items())]
        yield card("lr", "Learning rate", "measured", line_chart(lines, training.resumes, from_zero=True))


def learning_rates(training: Curves) -> dict[str, Points]:
    """Return each distinct curve, named by the parameter groups that follow it."""
    distinct: list[tuple[list[str], Points]] = []
    for name, points in training.by_tag.items():
        if name.startswith("lr/"):
            if not (numbers := next((numbers for numbers, other in distinct if other == points), [])):
                distinct.append((numbers, points))
            numbers.append(name.removeprefix("lr/"))
    return {f"group{'s' * (len(numbers) > 1)} {', '.join(numbers)}": points for numbers, points in distinct}


def params(by_key: dict[str, str]) -> Markup | None:
    if not by_key:
        return None
    rows = ([layer_name(key), text] for key, text in by_key.items())
    return tag(
        "details", tag("summary", "The params"), tag("section.card.params", table(["Key", "Value"], rows))
    )


def metrics(evaluation: Curves) -> Markup | None:
    """A table of the evaluation metrics at the last four evaluated steps."""
    if not (by_tag := evaluation.by_tag):
        return None
    steps = sorted({step for points in by_tag.values() for step in points})[-4:]
    rows = [
        [name, *(number(points[step]) if step in points else "" for step in steps)]
        for name, points in sorted(by_tag.items())
    ]
    return card("metrics", "Results", "measured", table(["Step", *(f"{step:,}" for step in steps)], rows))
