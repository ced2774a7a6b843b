"""The executor for a model that is not static. It decides for each batch whether to use compiled programs."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from csrun.compiler.compilation import Compilation, Specialised
from csrun.compiler.request import CompileRequest, PipelineSettings
from csrun.compiler.tracing.assumptions import python_inputs
from csrun.compiler.tracing.python_state import Snapshot
from csrun.data.batch_layout import Layout, take_apart, without_numbers
from csrun.errors import CannotCompile, UserError
from csrun.executors.closures import run_closures_or_find_conflict
from csrun.executors.eager import EagerExecutor
from csrun.executors.interface import Measurements, StepResult, Workload
from csrun.executors.pipeline import plan_measurements, unpack_outputs
from csrun.model_api.model_state import named_state
from csrun.runtime.coordinator import Coordinator, RuntimeContext
from csrun.runtime.stage import Programs
from csrun.system.supervisor import WorkerLost

log = logging.getLogger(__name__)

MAX_PATHS = 8  # through the model's branches, compiled for one batch layout
FAILURES_PER_PATH = 3  # after this many failed guards in a row, the path that the model takes now is traced
SETTLING_BATCHES = 8  # how long changed Python state must stay the same before the model is compiled again
MAX_WAIT = 1024  # eager batches between two attempts at a compiled one

_warned: WeakSet[torch.nn.Module] = WeakSet()  # each evaluation has a new executor


class _Declined(Exception):
    """This batch must run eagerly, and the model is as it was before the batch. The message says why."""


class LockstepExecutor(EagerExecutor):
    """An eager executor that hands a batch's forward and backward passes to the pipeline where it can.

    The stages return the gradients and update nothing. So this process can test the batch's guards and run
    its step closures before any weight changes. It may then discard the result and run the batch eagerly.
    """

    def __init__(self, workload: Workload, settings: PipelineSettings, runtime: RuntimeContext) -> None:
        super().__init__(workload)
        self._poll_nodes = runtime.nodes.poll if runtime.nodes else lambda: None
        self._runtime = runtime._replace(nodes=None)
        if settings.num_nodes > 1:
            log.warning("The model is not static, so it trains on node 0 alone.")
        settings = replace(settings, num_systems=settings.num_systems // settings.num_nodes, num_nodes=1)
        optimizer = workload.update.optimizer if workload.update else None
        self._request = CompileRequest(settings, optimizer, workload.autocast)
        self._pipeline: _CompiledModel | None = None
        self._python_inputs: Snapshot | None = None  # of the latest pipeline, even after it has been closed
        self._wait = 0  # how many more batches run eagerly without an attempt
        self._has_given_up = False  # whether all of them do
        self._failures = 0  # in a row: batches whose guard failed, or whose closure had a conflict
        self._recompiles = self._compiled_batches = 0
        self._compile_time = self._skipped_sum = 0.0
        self._eager_steps: set[int] = set()
        self._eager_threads = torch.get_num_threads()
        self._reason = ""  # for the latest eager batch

    def run(self, steps: range) -> Iterator[StepResult]:
        try:
            for result in super().run(steps):
                self._poll_nodes()
                yield result
        finally:
            torch.set_num_threads(self._eager_threads)

    def measurements(self) -> Measurements:
        measured = super().measurements()
        if self._pipeline and self._compiled_batches:
            compiled = plan_measurements(
                self._pipeline.compiled,
                self._pipeline.coordinator,
                self._skipped_sum / self._compiled_batches,
            )
            measured = replace(compiled, input_wait_time=measured.input_wait_time, timeline=measured.timeline)
        details = {
            "execution_strategy": "pipeline" if self._compiled_batches else "eager",
            **measured.details,
        }
        details |= {"eager_steps": len(self._eager_steps), "eager_reason": self._reason or None}
        return replace(
            measured, compile_time=self._compile_time, stalled_time=self._compile_time, details=details
        )

    def close(self) -> None:
        super().close()
        self._close_pipeline()

    def _run_batch(self, batch: Any, step: int, index: int, scale: float | None) -> float:
        try:
            return self._run_compiled(batch, step, index, scale)
        except _Declined as declined:
            self._reason = str(declined) or self._reason
        self._refuse_if_no_fallback()
        torch.set_num_threads(self._eager_threads)
        loss = super()._run_batch(batch, step, index, scale)
        self._eager_steps.add(step)
        self._warn_once()  # only now, so that a model with a bug shows just its own exception
        return loss

    def _run_compiled(self, batch: Any, step: int, index: int, scale: float | None) -> float:
        if self._has_given_up:
            raise _Declined
        self._notice_python_changes()
        if self._wait > 0:
            self._wait -= 1
            raise _Declined
        layout, tensors = take_apart(batch)
        pipeline, programs = self._find_programs(layout, tensors)
        state = named_state(self._workload.model)
        saved = {name: state[name].detach().clone() for name in programs.assumptions.state_written}
        per_step = self._workload.update.batches_per_step if self._workload.update else 1
        try:
            outputs, gradients = self._run_programs(pipeline, programs, tensors, step * per_step + index)
            self._lap("forward")
            self._seed_generators(step, index)
            assert self._python_inputs
            if name := run_closures_or_find_conflict(
                programs, outputs[1:], self._workload.model, self._python_inputs, is_current=True
            ):
                if name in programs.assumptions.constants_read.values():  # the programs have their own copy
                    self._close_pipeline()
                raise _Declined(
                    f"A step closure and the model's forward both use `{name}`, and one changes it. To have "
                    "that compiled, keep it in a buffer or weight, and change it in forward under no_grad."
                )
        except _Declined:
            for name, values in saved.items():
                state[name].data.copy_(values)
            self._wait = max(self._wait, min(2**self._failures // 2, MAX_WAIT))
            self._failures += 1
            raise
        for name, gradient in gradients.items():
            weight = state[name]
            if scale is not None and per_step > 1:  # the stages overwrite their gradients in the next batch
                gradient = gradient * scale
            weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)
        torch.set_num_threads(1)  # after the optimizer's step, idle threads would spin on the stages' cores
        self._failures = 0
        self._compiled_batches += 1
        return float(outputs[0])

    def _run_programs(
        self, pipeline: "_CompiledModel", programs: Specialised, tensors: list[Tensor], number: int
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        try:
            reports, gradients = pipeline.coordinator.run_batch(
                programs.key, programs.wiring, tensors, number
            )
        except WorkerLost:
            raise
        except UserError as error:  # perhaps on a path that a guard would have ruled out
            message = pipeline.compiled.with_current_lines(str(error), programs)
            self._close_pipeline()
            raise _Declined(message) from None
        outputs, skipped = unpack_outputs(programs.wiring, reports)
        self._skipped_sum += skipped
        if guard := programs.assumptions.guards.first_failure(outputs):
            if guard.is_random:  # retrying would favour this path, as the eager batch draws other numbers
                self._close_pipeline()
                self._has_given_up = True
                raise _Declined(
                    f"The path that the model takes at {guard.place} depends on dropout or other random "
                    "numbers, and has changed. Choose between the results with torch.where."
                )
            if self._failures + 1 >= FAILURES_PER_PATH:
                pipeline.forget(programs)
            raise _Declined(f"The model takes another path at {guard.place} than the one that was compiled.")
        return outputs, gradients

    def _find_programs(self, layout: Layout, tensors: list[Tensor]) -> tuple["_CompiledModel", Specialised]:
        start = time.perf_counter()
        try:
            if not self._pipeline:
                self._pipeline = self._compile(layout, tensors)
                programs = self._pipeline.compiled.first
            elif found := self._pipeline.find(layout, tensors):
                return self._pipeline, found
            else:
                programs = self._pipeline.add(layout, tensors)
        except CannotCompile as error:
            self._compile_time += time.perf_counter() - start
            self._has_given_up = not self._pipeline
            raise _Declined(str(error)) from None
        self._watch_python_inputs()
        self._compile_time += time.perf_counter() - start
        return self._pipeline, programs

    def _compile(self, layout: Layout, tensors: list[Tensor]) -> "_CompiledModel":
        compiled = Compilation(self._workload.model, layout, self._request, tensors)
        compiled.build([tensors])
        if compiled.plan.streams_weights:
            raise UserError(_needs_streaming("The model branches on the values of tensors."))
        self.plan_record = compiled.plan_record
        return _CompiledModel(compiled, self._workload, self._runtime)

    def _watch_python_inputs(self) -> None:
        assert self._pipeline
        reads, calls = self._pipeline.attributes_read, self._pipeline.compiled.first.host_calls
        self._python_inputs = python_inputs(self._workload.model, reads, calls)

    def _notice_python_changes(self) -> None:
        """The programs are stale once an attribute that they depend on changes. Wait for it to settle."""
        if self._python_inputs and (change := self._python_inputs.first_change()):
            if self._pipeline:
                self._close_pipeline()
                self._recompiles += 1
            self._reason = (
                f"`{change.name}` has changed since the model was compiled, and its forward reads it. "
                "Keep it in a buffer."
            )
            self._wait = SETTLING_BATCHES * 2 ** (self._recompiles - 1)
            self._python_inputs = self._python_inputs.retaken()

    def _close_pipeline(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            pipeline.close()

    def _refuse_if_no_fallback(self) -> None:
        settings = self._request.settings
        if not settings.eager_fallback:
            raise UserError(
                f"{self._reason}\nTo run it in plain PyTorch, set runconfig.eager_fallback to true."
            )
        if self._runtime.store.is_used or settings.strategy == "weight_streaming":
            raise UserError(_needs_streaming(self._reason))

    def _warn_once(self) -> None:
        if (model := self._workload.model) not in _warned:
            _warned.add(model)
            what = "the model" if self._has_given_up else "such batches"
            log.warning(
                f"{self._reason}\nSo plain PyTorch runs {what}, without the compiler's speed-up. "
                "Checkpoints do not save Python state outside state_dict. To make this an error, set "
                "runconfig.eager_fallback to false."
            )


def _needs_streaming(reason: str) -> str:
    return (
        f"{reason}\nThat needs plain PyTorch as a fallback, which weight streaming cannot offer. Change the "
        "model, or give the job enough memory for a pipeline and name no strategy."
    )


class _CompiledModel:
    """A running pipeline, with its programs for each batch layout and each path through the model."""

    def __init__(self, compiled: Compilation, workload: Workload, runtime: RuntimeContext) -> None:
        self.compiled = compiled
        self.attributes_read: dict[int, set[str]] = {}
        self._paths: dict[Layout, list[Specialised]] = {}
        self._refusals: dict[Layout, str] = {}
        self._num_traces: Counter[Layout] = Counter()
        self._remember(compiled.first)
        programs = Programs(compiled.programs.find, compiled.plan, compiled.program_key)
        self.coordinator = Coordinator(programs, None, workload.model, None, workload.seed, runtime)

    def find(self, layout: Layout, tensors: list[Tensor]) -> Specialised | None:
        known = [*self._paths.get(layout, ()), *self._paths.get(without_numbers(layout), ())]
        return next((programs for programs in known if programs.assumptions.guards.admit(tensors)), None)

    def add(self, layout: Layout, tensors: list[Tensor]) -> Specialised:
        """Compile the path that this batch takes. Raises CannotCompile if that fails or is not worth it."""
        general = without_numbers(layout)
        self._num_traces[general] += 1
        if self._num_traces[general] >= MAX_PATHS:
            too_many = f"Batches of one shape take more than {MAX_PATHS} different paths through the model."
            raise CannotCompile(self._refusals.get(general, too_many))
        try:
            return self._remember(self.compiled.specialise(layout, tensors))
        except CannotCompile as error:
            self._refusals[general] = str(error)
            raise

    def forget(self, programs: Specialised) -> None:
        paths = self._paths[programs.layout]
        paths[:] = [other for other in paths if other is not programs]

    def close(self) -> None:
        self.coordinator.close()
        self.compiled.programs.close()

    def _remember(self, programs: Specialised) -> Specialised:
        self._paths.setdefault(programs.layout, []).append(programs)
        for module, names in programs.assumptions.attributes_read.items():
            self.attributes_read.setdefault(module, set()).update(names)
        return programs
