"""The compiler's driver: trace the model, find its regions, choose a plan and build the stage programs."""

import gc
import json
import logging
import math
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from csrun.compiler import cache
from csrun.compiler.cache import graph_key, plan_inputs, program_key
from csrun.compiler.codegen.cpp.library import find_compiler
from csrun.compiler.codegen.programs import build_programs
from csrun.compiler.compile_log import CompileLog, log_plan
from csrun.compiler.ir.graph import Graph
from csrun.compiler.ir.op_costs import require_kernels
from csrun.compiler.microbatching.split import CannotSplit
from csrun.compiler.passes.lowering import lower
from csrun.compiler.planning.live_tokens import batch_tensors
from csrun.compiler.planning.planner import Planner, adapt_plan
from csrun.compiler.planning.timing import describe_timings
from csrun.compiler.regions import find_regions
from csrun.compiler.request import CompileRequest
from csrun.compiler.tracing.assumptions import Assumptions
from csrun.compiler.tracing.python_state import Snapshot
from csrun.compiler.tracing.templates import Tracer
from csrun.compiler.tracing.trace import Trace, trace
from csrun.data.batch_layout import Layout, count_samples, describe, without_numbers
from csrun.errors import UserError
from csrun.model_api.host_calls import HostCalls
from csrun.model_api.model_state import named_state
from csrun.plan.plan import Plan, Region
from csrun.plan.wiring import Wiring, program_folder
from csrun.results.compile_files import write_compile_files
from csrun.system import host
from csrun.wafer.placement import placement_of

log = logging.getLogger(__name__)

PLAN_FILE, PLACES_FILE = "plan.json", "places.json"
LOGGED_SHAPES = 4


class Specialised(NamedTuple):
    """The stage programs for one batch shape."""

    key: int
    layout: Layout  # the layout asked for, without its Python numbers if the model ignores them
    wiring: Wiring
    host_calls: HostCalls
    assumptions: Assumptions
    places: tuple[str, ...]  # the model's file and line for each op, as they are today


class Compilation:
    """Compiles one model. The constructor traces and validates it, and `build` plans and builds it.

    Example:
        compiled = Compilation(model, layout, CompileRequest(settings, optimizer))
        compiled.build()
        folder = compiled.programs.find(compiled.program_key)  # stage_0.py, stage_1.py, ...
        longer = compiled.specialise(longer_layout)  # programs for another batch shape

    Raises:
        CannotCompile: If the model cannot be traced, or uses an op without a kernel.
        UserError: If it does not fit, or the cache cannot be written.
    """

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        request: CompileRequest,
        example: Sequence[Tensor] | None = None,
    ) -> None:
        """With the tensors of an `example` batch, the model may branch on values. See tracing/guards.py."""
        self._model, self._layout, self._request = model, layout, request
        self.settings = settings = request.settings
        self._log = CompileLog(settings.compile_dir)
        self._codegen = settings.codegen and find_compiler() is not None
        self._cores = settings.target_cores or host.usable_cores()
        self._tracer = Tracer(model, request)
        self._attributes = Snapshot.of(model)
        self._shapes_built = 0
        with self._compiling():
            self._log.note(f"tracing {type(model).__name__} for {request.mode} on {describe(layout)}")
            self._trace = trace(
                model, layout, request, example=example, twice=True, harmless=self._tracer.harmless
            )
            self.regions = self._analyse(self._trace, layout)
        self.key = graph_key(self._trace)
        inputs = plan_inputs(self.key, layout, request, codegen=self._codegen)
        # The scope omits the cores and csrun's version, so a checkpoint's plan stays valid when they change.
        self._plan_scope = str(cache.digest(json.dumps(inputs)))
        self._inputs = inputs | {"cores": str(self._cores), "csrun": cache.compiler_version()}
        self.folder = cache.cache_folder(settings.compile_dir, self._inputs)

    def write_log(self) -> Path:
        """Write the log of a compile that only validates the model, and return its path."""
        return self._log.write(self.settings.compile_dir / "cs_validated", self._trace.graph)

    def build(self, batches: Sequence[Sequence[Tensor]] = ()) -> None:
        """Choose a plan and build its programs, or reuse them from the cache.

        `batches` holds the tensors of the first few batches, in which the planner counts live tokens.
        """
        cache.clear_leftovers(self.settings.compile_dir)
        memory = host.tensor_memory()
        required = self._plan_of_node_0() or self._resumed_plan(memory)
        self.plan = self._find_in_cache(required, memory) or self._compile(required, memory, batches)
        self.program_key = program_key(self.key, self.plan)
        self.programs = cache.ProgramFolders(self.folder)
        # The programs may be missing even after a compile, if another job published its folder first.
        if not cache.is_intact(programs := program_folder(self.folder, self.program_key)):
            with self._compiling():
                self._build_programs(programs, self._trace, self.plan)
        self.first = _specialised(self.program_key, self._layout, programs, self._trace)
        log_plan(self.plan, self.settings)

    @property
    def plan_record(self) -> dict[str, Any]:
        """The plan as checkpoints store it, so that a resumed job computes the same numbers."""
        return {"scope": self._plan_scope, "plan": json.dumps(self.plan.to_record())}

    @property
    def node_plan(self) -> dict[str, Any]:
        """The plan that node 0 sends to the other nodes, without its regions to keep the message small."""
        return {"graph": self.key, "plan": replace(self.plan, regions=()).to_record()}

    @property
    def simulated_samples_per_sec(self) -> float:
        placement = placement_of(self.plan, self.settings.fabric)
        return placement.simulated_samples_per_sec * self.plan.num_systems

    def specialise(self, layout: Layout, example: Sequence[Tensor] | None = None) -> Specialised:
        """Build programs for another batch shape, or for the path that `example` takes, on these stages."""
        if layout == self._layout and not self.first.assumptions.guards:
            return self.first
        try:
            with self._compiling():
                layout, traced = self._trace_new_shape(layout, example)
                key = program_key(graph_key(traced), self.plan)
                if not cache.is_intact(folder := self.programs.find(key)):
                    self._build_new_shape(folder := self.programs.place(key), traced, layout)
        except UserError as error:
            if layout != self._layout:
                error.args = (f"A batch is {describe(layout)}, not {describe(self._layout)}. {error}",)
            raise
        return _specialised(key, layout, folder, traced)

    def with_current_lines(self, message: str, programs: Specialised) -> str:
        """Correct the model's line in a stage's error. The programs may be older than the source file."""
        with suppress(OSError, ValueError):
            stored = json.loads((self.programs.find(programs.key) / PLACES_FILE).read_bytes())
            for old, new in zip(stored, programs.places, strict=True):
                if f" at {old}," in message:
                    return message.replace(f" at {old},", f" at {new},")
        return message

    def is_current(self) -> bool:
        """Return whether the model still traces to the compiled graph. A step closure may have changed it."""
        # A changed number may affect only other batch shapes, which the trace below would not reveal.
        changes = (
            change for change in self._attributes.changes() if change.name.split(".")[-1] != "training"
        )
        if any(isinstance(change.new, int | float | str) for change in changes):
            return False
        with suppress(UserError):
            traced = trace(self._model, self._layout, self._request)
            return graph_key(traced) == self.key and traced.host_calls == self._trace.host_calls
        return False

    def _trace_new_shape(self, layout: Layout, example: Sequence[Tensor] | None) -> tuple[Layout, Trace]:
        self._log.note(f"tracing again on {describe(layout)}")
        if (general := without_numbers(layout)) != layout:
            # Python numbers that the model never reads, such as sample ids, may vary.
            with suppress(UserError):
                return general, self._tracer.trace(general, example)
        return layout, self._tracer.trace(layout, example)

    def _build_new_shape(self, folder: Path, traced: Trace, layout: Layout) -> None:
        self._shapes_built += 1
        if self._shapes_built <= LOGGED_SHAPES:
            more = " Further shapes are not logged." if self._shapes_built == LOGGED_SHAPES else ""
            log.info("Compiling for another shape of batch: %s.%s", describe(layout), more)
        regions = self._analyse(traced, layout)
        # Each weight must stay with the stage that holds its optimizer state. Evaluation has no owners.
        owners = {}
        if first_owners := self.first.wiring.owners:
            owners = {name: first_owners.get(name, 0) for name in traced.graph.parameters}
        plan = adapt_plan(self.plan, traced.graph, regions, count_samples(layout), owners)
        self._build_programs(folder, traced, plan, owners=owners)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """Pause garbage collection, and write the log on failure.

        A graph is many small objects that stay alive, so collecting while it is built only costs time.
        """
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            with self._log.written_on_failure():
                yield
        finally:
            if was_enabled:
                gc.enable()

    def _analyse(self, traced: Trace, layout: Layout) -> tuple[Region, ...]:
        require_kernels(traced.graph.ops)
        regions = find_regions(traced.graph, count_samples(layout), self._request.optimizer_state_copies())
        self._log.note(f"matched {len(traced.graph.ops)} ops to kernels, in {len(regions)} regions")
        return regions

    def _find_in_cache(self, required: Plan | None, memory: int) -> Plan | None:
        """Return the cached plan, if there is a suitable one.

        The first plan for a set of inputs takes their cache folder. A job that needs another plan, because
        of its checkpoint, node 0 or its memory, points `self.folder` at a folder with a more specific key.
        """
        plan = self._cached_plan()
        if required:
            is_suitable = plan == required
            more_inputs = {"given plan": str(cache.digest(repr(required)))}
        else:
            is_suitable = plan is not None and self._is_still_suitable(plan, memory)
            more_inputs = {"memory": str(memory), "execution_strategy": str(self.settings.strategy)}
        if plan and not is_suitable:
            self._inputs |= more_inputs
            self.folder = cache.cache_folder(self.settings.compile_dir, self._inputs)
            plan = self._cached_plan()
        if plan:
            log.info("Reusing the cached compile in %s", self.folder)
        return plan

    def _is_still_suitable(self, plan: Plan, memory: int) -> bool:
        """The plan must fit in memory. If it fell back to weight streaming, the reason must still hold."""
        if plan.overflow and (self.settings.strategy or (plan.overflow.memory_needed or math.inf) <= memory):
            return False
        return plan.est_bytes <= memory

    def _compile(self, required: Plan | None, memory: int, batches: Sequence[Sequence[Tensor]]) -> Plan:
        """Choose a plan unless one is required, and write its programs and reports to the cache."""
        settings, graph, size = self.settings, self._trace.graph, count_samples(self._layout)
        reason = cache.explain_miss(settings.compile_dir, self._inputs)
        log.info("Compiling for %s; %s.", self._request.mode, reason)
        with (
            self._compiling(),
            cache.building(self.folder) as draft,
            tempfile.TemporaryDirectory(dir=draft, ignore_cleanup_errors=True) as scratch,
        ):
            inputs = batch_tensors(graph, batches, self._trace.constants, named_state(self._model))
            planner = Planner(graph, self.regions, size, settings, self._codegen, self._cores, memory, inputs)
            plan = required or planner.choose(Path(scratch))
            placement = placement_of(plan, settings.fabric)
            self._log.note(f"placed the regions on a {placement.fabric.name} fabric")
            self._log.note(f"planned {plan.num_stages} stage(s) and {plan.num_micro_batches} micro-batch(es)")
            folder = program_folder(draft, program_key(self.key, plan))
            lowered = planner.lowered.get(plan.num_micro_batches)
            self._build_programs(folder, self._trace, plan, lowered, libraries=[Path(scratch)])
            self._log.note("built the stage programs")
            (draft / PLAN_FILE).write_text(json.dumps(plan.to_record(), indent=1))
            (draft / cache.INPUTS_FILE).write_text(json.dumps(self._inputs, indent=1))
            write_compile_files(draft, plan, placement, describe_timings(plan.kernels, planner.timings))
            self._log.write(draft, graph)
        # Read the plan back, because another job may have published a different one first.
        return required or self._read_plan()

    def _build_programs(
        self,
        folder: Path,
        traced: Trace,
        plan: Plan,
        lowered: Graph | None = None,
        owners: dict[str, int] | None = None,
        libraries: Sequence[Path] = (),
    ) -> None:
        """Write the programs to `folder`. `lowered` is the planner's graph for this plan, if it has one."""
        graph, size, skips = traced.graph, plan.batch_size, self.settings.skip_dead_tokens
        try:
            lowered = lowered or lower(graph, size, plan.num_micro_batches, skips_dead_tokens=skips)
        except CannotSplit:  # a new batch shape may not split, although the planned shape did
            lowered, plan = lower(graph, size, 1, skips_dead_tokens=skips), replace(plan, num_micro_batches=1)
        with cache.building(folder) as draft:
            build_programs(draft, lowered, traced.constants, plan, owners or {}, libraries)
            (draft / PLACES_FILE).write_text(json.dumps(_places(traced)))

    def _cached_plan(self) -> Plan | None:
        return self._read_plan() if cache.is_intact(self.folder) else None

    def _read_plan(self) -> Plan:
        return Plan.from_record(json.loads((self.folder / PLAN_FILE).read_bytes()))

    def _resumed_plan(self, memory: int) -> Plan | None:
        record = self.settings.resumed_plan or {}
        try:
            plan = Plan.from_record(json.loads(record["plan"]))
        except (KeyError, TypeError, ValueError):  # an unreadable plan is replaced by a new one
            return None
        if record.get("scope") != self._plan_scope or len(plan.stage_of_region) != len(self.regions):
            log.warning(
                "The checkpoint's plan is for other settings, another model, another kind of processor or "
                "another torch, so a new one is made. Rounding and random numbers may differ from here on."
            )
            return None
        if plan.est_bytes > memory:
            log.warning("The checkpoint's plan needs more memory than this job has, so a new one is made.")
        return plan if self._is_still_suitable(plan, memory) else None

    def _plan_of_node_0(self) -> Plan | None:
        if not (record := self.settings.node_plan):
            return None
        if record["graph"] != self.key:
            raise UserError(
                "This node's model or first batch differs from that of node 0. Give every node the same "
                "code, params and data, at the same paths, and the same kind of processor."
            )
        plan = replace(Plan.from_record(record["plan"]), regions=self.regions)
        return replace(plan, generated_code=plan.generated_code and self._codegen)


def _specialised(key: int, layout: Layout, folder: Path, traced: Trace) -> Specialised:
    wiring = Wiring.read(folder)
    return Specialised(key, layout, wiring, traced.host_calls, traced.assumptions, _places(traced))


def _places(traced: Trace) -> tuple[str, ...]:
    return tuple(sys.intern(op.origin.place) for op in traced.graph.ops)
