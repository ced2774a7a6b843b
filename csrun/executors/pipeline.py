"""The pipeline executor, which joins the compiler to the runtime."""

import itertools
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from csrun.compiler.compilation import Compilation, Specialised
from csrun.compiler.request import CompileRequest, PipelineSettings
from csrun.data.batch_layout import Layout, take_apart, unpack, without_numbers
from csrun.data.batch_source import Position
from csrun.data.input_workers import InputSpec, first_batches
from csrun.errors import UserError
from csrun.executors.interface import Measurements, StepResult, Workload
from csrun.results.compile_files import forecast_table, layer_table
from csrun.results.run_record import Compiled
from csrun.runtime.coordinator import Coordinator, RuntimeContext
from csrun.runtime.inputs import Route
from csrun.runtime.reports import BatchReport
from csrun.runtime.stage import Programs
from csrun.runtime.weight_store import WeightStore

log = logging.getLogger(__name__)


class PipelineExecutor:
    """Compiles the model for its first batch, and runs the programs through a `Coordinator`.

    A batch with another shape is compiled when an input worker meets it, while the stages keep running.
    """

    def __init__(
        self, workload: Workload, settings: PipelineSettings, runtime: RuntimeContext | None = None
    ) -> None:
        runtime = runtime or RuntimeContext(WeightStore(settings.compile_dir), None)
        nodes = runtime.nodes
        if nodes and nodes.rank != 0:
            settings = replace(settings, resumed_plan=None, node_plan=nodes.receive()["plan"])
        self._update = update = workload.update
        optimizer = update.optimizer if update else None
        source = workload.batches
        layout, examples, shapes_vary = first_batches(source, runtime.stall_timeout())
        settings = replace(settings, shapes_vary=shapes_vary)
        start = time.perf_counter()
        self._compiled = compiled = Compilation(
            workload.model, layout, CompileRequest(settings, optimizer, workload.autocast)
        )
        compiled.build(examples)
        self.plan = compiled.plan
        self.plan_record: dict[str, Any] | None = compiled.plan_record
        self._fabric = settings.fabric
        # Node 0 sends its plan and its steps to the other nodes, if the plan uses them.
        self._followers = nodes if nodes and nodes.rank == 0 and self.plan.num_nodes > 1 else None
        if self._followers:
            self._followers.send(plan=compiled.node_plan)
        self._routes: dict[int, Specialised] = {}  # by number; only the routes that are still in use
        self._route_numbers = itertools.count(1)
        self._new_shapes = 0
        self._compile_time = time.perf_counter() - start
        self._stalled_time = 0.0
        self._running = False
        self._num_batches, self._skipped_sum = 0, 0.0

        num_workers = 1
        if source.is_indexed:
            num_workers = settings.input_workers or source.requested_workers or 1
        programs = Programs(compiled.programs.find, compiled.plan, compiled.program_key)
        inputs = InputSpec(source, workload.start, workload.max_batches, num_workers)
        self._coordinator = Coordinator(
            programs, self._route_for, workload.model, update, workload.seed, inputs, runtime
        )
        self._programming_time = time.perf_counter() - start - self._compile_time

    def run(self, steps: range) -> Iterator[StepResult]:
        self._running = True
        if self._followers:
            self._followers.send(steps=[steps.start, steps.stop])
        per_step = self._update.batches_per_step if self._update else 1
        loss, samples = 0.0, 0
        for count, reports in enumerate(self._coordinator.run(steps), start=1):
            batch_loss, batch_size = self._finish_batch(reports)
            loss, samples = loss + batch_loss, samples + batch_size
            if count % per_step == 0:
                position = Position(reports[0].header.epoch, reports[0].header.batch)
                ended = max(report.ended for report in reports)
                yield StepResult(loss / per_step, samples, position, *_norms(reports), ended)
                loss, samples = 0.0, 0

    def _finish_batch(self, reports: list[BatchReport]) -> tuple[float, int]:
        """Call the model's metrics and closures with the stages' outputs. Return the loss and batch size."""
        header = reports[0].header
        programs = self._routes[header.route]
        packed = {
            number: output
            for numbers, report in zip(programs.wiring.outputs, reports, strict=True)
            for number, output in zip(numbers, report.outputs, strict=True)
        }
        outputs = [unpack(packed[number]) for number in range(1, len(packed))]  # output 0 is the loss
        self._num_batches += 1
        if programs.wiring.tells_skipped_share:
            self._skipped_sum += outputs.pop().item()
        programs.host_calls.make(outputs)
        if header.evicted_route:
            self._evict_route(header.evicted_route)
        return packed[0].values, programs.wiring.batch_size

    def rewind(self) -> bool:
        start = time.perf_counter()
        if not (self._coordinator.can_rewind() and self._compiled.is_current()):
            return False
        self._compile_time = time.perf_counter() - start
        self._stalled_time, self._new_shapes, self._running = 0.0, 0, False
        self._num_batches, self._skipped_sum = 0, 0.0
        self._coordinator.rewind()
        self._programming_time = time.perf_counter() - start - self._compile_time
        return True

    def stop_early(self) -> None:
        self._coordinator.stop_early()

    def measurements(self) -> Measurements:
        plan, stages = self.plan, self._coordinator.summaries
        if not self._coordinator.is_idle:  # a stage reports its totals only when it becomes idle
            stages = {}
        # Compiling overlaps with the stages' work, so it costs at most the time that they wait for input.
        waited = stages[0].waiting_for_input if stages else self._stalled_time
        stalled = min(self._stalled_time, waited)
        return Measurements(
            compile_time=self._compile_time,
            programming_time=self._programming_time,
            stalled_time=stalled,
            input_wait_time=waited - stalled,
            est_samples_per_sec=plan.est_samples_per_sec,
            timeline=self._coordinator.timeline,
            compiled=Compiled(str(self._compiled.folder.absolute()), self._fabric, plan),
            details={
                "simulated_wafer_samples_per_sec": self._compiled.simulated_samples_per_sec,
                "execution_strategy": "weight_streaming" if plan.streams_weights else "pipeline",
                "num_systems": plan.num_systems,
                "num_nodes": plan.num_nodes,
                "num_stages": plan.num_stages,
                "num_micro_batches": plan.num_micro_batches,
                "skipped_token_share": self._skipped_sum / max(self._num_batches, 1),
                "skip_obstacle": plan.skip_obstacle,
                "num_shapes_compiled": self._new_shapes,
                "stages": [
                    {
                        "busy_time": stage.busy,
                        "waiting_time": max(stage.waiting - stalled, 0.0),
                        "peak_memory": stage.peak_memory,
                    }
                    for _, stage in sorted(stages.items())
                ],
            },
        )

    def close(self) -> None:
        self._coordinator.close()
        self._compiled.programs.close()

    def _route_for(self, layout: Layout) -> Route | UserError:
        """Find or compile the programs for a layout that is new to an input worker."""
        matching = (layout, without_numbers(layout))
        programs = next((known for known in self._routes.values() if known.layout in matching), None)
        if programs is None:
            start = time.perf_counter()
            try:
                programs = self._compiled.specialise(layout)
            except UserError as error:  # the worker reports a bad batch, so the earlier batches still run
                return UserError(str(error))
            spent = time.perf_counter() - start
            self._compile_time += spent
            if self._running:
                self._stalled_time += spent
            self._new_shapes += 1
        number = next(self._route_numbers)
        self._routes[number] = programs
        return Route(programs.key, number, programs.wiring, programs.layout)

    def _evict_route(self, number: int) -> None:
        key = self._routes.pop(number).key
        if all(programs.key != key for programs in self._routes.values()):
            self._compiled.programs.discard(key)


def _norms(reports: list[BatchReport]) -> tuple[float | None, float | None]:
    """Return the norm of all gradients, and that of all weights that have a gradient."""
    squares = [report.squared_norms for report in reports if report.squared_norms]
    if not squares:
        return None, None
    return math.sqrt(sum(gradient for gradient, _ in squares)), math.sqrt(
        sum(weight for _, weight in squares)
    )


def compile_only(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    example_batch: Any,
    settings: PipelineSettings,
    *,
    autocast: torch.dtype | None,
    validate_only: bool,
) -> None:
    """Do the work of --compile_only, or of --validate_only."""
    request = CompileRequest(settings, optimizer, autocast)
    layout, tensors = take_apart(example_batch)
    compiled = Compilation(model, layout, request)
    if validate_only:
        print(layer_table(compiled.regions), flush=True)
        log.info(f"Validation passed: every op has a kernel. The log is {compiled.write_log()}")
    else:
        compiled.build([tensors])
        if table := forecast_table(compiled.plan):
            print(f"On other machines (a prediction; nothing here is measured):\n{table}", flush=True)
        log.info(f"Compile completed successfully! The report is {compiled.folder / 'compile_report.txt'}")
