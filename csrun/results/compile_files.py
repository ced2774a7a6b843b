"""Writes the files that describe a compile: placement.json, placement.svg and compile_report.txt."""

import json
from collections.abc import Sequence
from pathlib import Path

from csrun.plan.plan import Plan, Region
from csrun.results.labels import layers_of
from csrun.results.placement_picture import draw_placement
from csrun.wafer.placement import Placement, memory_bytes

PLACEMENT_VERSION = 1


def write_compile_files(
    folder: Path, plan: Plan, placement: Placement, kernel_notes: Sequence[str] = ()
) -> None:
    files = {
        "placement.json": _placement_json(plan, placement),
        "placement.svg": draw_placement(plan, placement),
        "compile_report.txt": _report(plan, placement, kernel_notes),
    }
    for name, text in files.items():
        (folder / name).write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def layer_table(regions: Sequence[Region]) -> str:
    """A table of the layers, with their sizes and kernels."""
    rows = [[r.name, f"{r.parameters:,}", f"{r.flops:,.0f}", ", ".join(r.kernels)] for r in regions]
    total = ["Total", f"{sum(r.parameters for r in regions):,}", f"{sum(r.flops for r in regions):,.0f}", ""]
    return _table(["Layer", "Parameters", "FLOP/sample", "Kernels"], [*rows, total], "<>><")


def forecast_table(plan: Plan) -> str:
    """A table of the predicted throughput on larger machines. Empty if the plan has no forecasts."""
    rows = [[f.nodes, f.cores, f.num_systems, f.num_stages, _rate(f.samples_per_sec)] for f in plan.forecasts]
    header = ["Nodes", "Cores each", "--num_csx", "Stages", "Predicted samples/s"]
    return _table(header, rows, ">>>>>") if rows else ""


def _placement_json(plan: Plan, placement: Placement) -> str:
    fabric = placement.fabric
    content = {
        "version": PLACEMENT_VERSION,
        "fabric": {"name": fabric.name, "width": fabric.width, "height": fabric.height},
        "simulated_wafer_samples_per_sec": placement.simulated_samples_per_sec,
        "regions": [
            {"name": r.name, "x": r.x, "y": r.y, "width": r.width, "height": r.height, "stage": stage}
            for r, stage in zip(placement.regions, plan.stage_of_region, strict=True)
        ],
    }
    return json.dumps(content, indent=2)


def _report(plan: Plan, placement: Placement, kernel_notes: Sequence[str]) -> str:
    wafer = f"Simulated {placement.fabric.name} (a model of the wafer; nothing here is measured)"
    sections = {
        "This host (predicted; performance.json has the measured rate)": _host_section(plan),
        wafer: _wafer_section(plan, placement),
        "Larger machines (a prediction; nothing here is measured)": forecast_table(plan),
        "Layers": layer_table(plan.regions),
        "Kernels (timed on this host when compiling)": "\n".join(kernel_notes),
    }
    title = f"Compile report: {plan.mode}, batch size {plan.batch_size}"
    body = [f"{heading}\n{'-' * len(heading)}\n{text}" for heading, text in sections.items() if text]
    return "\n\n".join([title, *body])


def _host_section(plan: Plan) -> str:
    if plan.num_micro_batches > 1:
        batch = f"split into {plan.num_micro_batches} micro-batches"
    else:
        batch = "run whole, not split into micro-batches"
    facts = {
        "Predicted samples/s": _rate(plan.est_samples_per_sec),
        "Strategy": "weight streaming" if plan.streams_weights else "pipeline",
        "Systems": f"{plan.num_systems}, on {plan.num_nodes} node(s)",
        "Stages": str(plan.num_stages),
        "Generated code": "yes" if plan.generated_code else "no",
        "Batch": batch,
    }
    if plan.overflow:
        facts["Why not a pipeline"] = plan.overflow.reason
    if plan.split_obstacle:
        facts["Why it is not split"] = plan.split_obstacle
    elif plan.num_micro_batches == 1:
        facts["Why it is not split"] = "micro_batch_size asks for that, or it is fastest here"
    if plan.est_skipped_token_share is not None:
        facts["Dead tokens skipped"] = f"{plan.est_skipped_token_share:.0%} of the first batches' arithmetic"
    if plan.skip_obstacle:
        facts["Why padding is computed"] = plan.skip_obstacle
    facts["Activations"] = "computed again, to save memory" if plan.recomputes else "kept"
    facts["Predicted tensor memory"] = f"{plan.est_bytes / 2**20:,.0f} MiB"
    rows = [
        [number, stage.threads, f"{stage.est_seconds * 1000:,.3f}", stage.num_regions, layers_of(plan, stage)]
        for number, stage in enumerate(plan.stages)
    ]
    header = ["Stage", "Threads", "Predicted ms/batch", "Regions", "Layers"]
    return f"{_facts(facts)}\n\n{_table(header, rows, '>>>><')}"


def _wafer_section(plan: Plan, placement: Placement) -> str:
    fabric, placed, rate = placement.fabric, placement.regions, placement.simulated_samples_per_sec
    facts = {"Simulated samples/s": _rate(rate) + (" for each system" if plan.num_systems > 1 else "")}
    if placement.takes_turns:
        return _facts(facts | {"Active tiles": f"all {fabric.tiles:,}, for each region in turn"})
    tiles = sum(region.tiles for region in placed)
    facts |= {
        "Compute-bound samples/s": _rate(min(region.compute_bound_rate for region in placed)),
        "Transmission-bound samples/s": _rate(min(region.transmission_bound_rate for region in placed)),
        "Slowest region": placement.slowest.name,
        "Active tiles": f"{tiles:,} of {fabric.tiles:,} ({fabric.width} x {fabric.height})",
        "Utilisation": _percent(
            sum(rate / region.compute_bound_rate * region.tiles for region in placed) / tiles
        ),
        "Tile memory": f"{sum(map(memory_bytes, plan.regions)):,} of {fabric.memory_bytes:,} bytes",
    }
    rows = [
        [
            region.name,
            *map(_rate, (region.rate, region.compute_bound_rate, region.transmission_bound_rate)),
            f"{region.tiles:,}",
            _percent(rate / region.compute_bound_rate),
        ]
        for region in placed
    ]
    header = ["Region", "Simulated samples/s", "Compute-bound", "Transmission-bound", "Tiles", "Utilisation"]
    return f"{_facts(facts)}\n\n{_table(header, rows, '<>>>>>')}"


def _rate(samples_per_sec: float) -> str:
    return f"{samples_per_sec:,.0f}" if samples_per_sec >= 100 else f"{samples_per_sec:.3g}"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "<0.1%"


def _facts(facts: dict[str, str]) -> str:
    width = max(map(len, facts)) + 1
    return "\n".join(f"{name + ':':<{width}} {value}" for name, value in facts.items())


def _table(header: list[str], rows: Sequence[Sequence[object]], alignments: str) -> str:
    """Lay out a table as text. `alignments` has "<" (left) or ">" (right) for each column."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(header, *rows, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in [header, *rows])
