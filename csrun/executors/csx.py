"""The executor for CSX. It runs the pipeline freely while the model is static, and otherwise in lockstep."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from csrun.compiler.request import PipelineSettings
from csrun.errors import CannotCompile, UserError
from csrun.executors.guarded import needs_streaming
from csrun.executors.interface import Measurements, StepResult, Workload
from csrun.executors.lockstep import LockstepExecutor
from csrun.executors.pipeline import PipelineExecutor
from csrun.optim.own_optimizers import describe
from csrun.optim.update_rule import is_separable
from csrun.runtime.coordinator import RuntimeContext


class CSXExecutor:
    """Starts as a `PipelineExecutor`, and changes to a `LockstepExecutor` when that raises CannotCompile."""

    def __init__(self, workload: Workload, settings: PipelineSettings, runtime: RuntimeContext) -> None:
        self._workload, self._settings, self._runtime = workload, settings, runtime
        self._position, self._steps_done = workload.start, 0
        self._is_stopping = False
        self._earlier = Measurements()  # of the pipeline, after a change
        self._current: PipelineExecutor | LockstepExecutor
        is_follower = bool(runtime.nodes and runtime.nodes.rank)  # it waits for a plan, which may never come
        if (reason := _lockstep_reason(workload)) and not is_follower:
            if runtime.store.is_used or settings.strategy == "weight_streaming":
                raise needs_streaming(reason)
        else:
            try:
                self._current = PipelineExecutor(workload, settings, runtime)
                return
            except CannotCompile:
                if is_follower:
                    raise
        self._current = LockstepExecutor(workload, settings, runtime)

    @property
    def plan_record(self) -> dict[str, Any] | None:
        return self._current.plan_record

    def run(self, steps: range) -> Iterator[StepResult]:
        try:
            for result in self._current.run(steps):
                self._position, self._steps_done, steps = result.position, self._steps_done + 1, steps[1:]
                yield result
            return
        except CannotCompile as error:
            if isinstance(self._current, PipelineExecutor) and self._current.plan.num_nodes > 1:
                raise UserError(
                    f"{error}\nOn several nodes, plain PyTorch cannot take over in the middle of a run. "
                    "Resume it on one node."
                ) from None
        self._change_to_lockstep()
        yield from self._current.run(steps)

    def rewind(self) -> bool:
        self._position, self._steps_done = self._workload.start, 0
        return isinstance(self._current, PipelineExecutor) and self._current.rewind()

    def stop_early(self) -> None:
        self._is_stopping = True
        self._current.stop_early()

    def measurements(self) -> Measurements:
        measured, earlier = self._current.measurements(), self._earlier
        if not earlier.details:
            return measured
        return replace(
            measured,
            compile_time=measured.compile_time + earlier.compile_time,
            stalled_time=measured.stalled_time + earlier.stalled_time,
            details=measured.details | {"execution_strategy": earlier.details["execution_strategy"]},
        )

    def close(self) -> None:
        self._current.close()

    def _change_to_lockstep(self) -> None:
        workload, self._earlier = self._workload, self._current.measurements()
        self._current.close()
        per_step = workload.update.batches_per_step if workload.update else 1
        remaining = workload.max_batches and workload.max_batches - self._steps_done * per_step
        workload = replace(workload, start=self._position, max_batches=remaining)
        self._current = LockstepExecutor(workload, self._settings, self._runtime)
        if self._is_stopping:
            self._current.stop_early()


def _lockstep_reason(workload: Workload) -> str | None:
    """Return why the stages must leave the update to this process, whatever the model does."""
    if workload.lockstep_reason or not workload.update:
        return workload.lockstep_reason
    optimizer = workload.update.optimizer
    if not is_separable(optimizer):
        return f"{describe(optimizer)} is not known to treat each weight separately."
    updated = {weight for group in optimizer.param_groups for weight in group["params"]}
    if any(weight.requires_grad and weight not in updated for weight in workload.model.parameters()):
        return "The optimizer leaves out weights that are not frozen."
    return None
