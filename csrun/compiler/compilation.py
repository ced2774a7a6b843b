"""One model's way through the compiler: trace, match kernels | place, cut stages, build."""

import gc
import json
import logging
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from csrun.compiler import cache
from csrun.compiler.codegen.cpp.library import find_compiler
from csrun.compiler.codegen.programs import build_programs
from csrun.compiler.compile_log import CompileLog
from csrun.compiler.identity import graph_key, plan_inputs, program_key
from csrun.compiler.ir.op_costs import require_kernels
from csrun.compiler.microbatching.split import CannotSplit
from csrun.compiler.notices import announce
from csrun.compiler.passes.lowering import lower
from csrun.compiler.planning.adapting import adapt
from csrun.compiler.planning.planner import Planner
from csrun.compiler.planning.samples import Sample, samples_of
from csrun.compiler.planning.timing import describe_timings
from csrun.compiler.regions import assign_regions, describe_regions
from csrun.compiler.request import CompileRequest
from csrun.compiler.tracing.side_effects import Snapshot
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

PLAN_FILE = "plan.json"
LOGGED_SHAPES = 4


class Specialised(NamedTuple):
    key: int  # of the programs
    layout: Layout  # that they serve: the one asked for, or that without its Python numbers
    wiring: Wiring
    host_calls: HostCalls


class Compilation:
    """Constructing it validates the model; `build` does the rest."""

    def __init__(self, model: nn.Module, layout: Layout, request: CompileRequest) -> None:
        self._model, self._layout, self._request = model, layout, request
        self._settings = settings = request.settings
        self._log = CompileLog(settings.compile_dir)
        self._generates_code = settings.codegen and find_compiler() is not None
        self._cores = settings.target_cores or host.usable_cores()
        self._tracer = Tracer(model, request)
        self._attributes = Snapshot(model)
        self._shapes_built = 0
        with self._working():
            self._log.note(f"tracing {type(model).__name__} for {request.mode} on {describe(layout)}")
            self._trace = trace(model, layout, request)
            self.regions = self._analyse(self._trace, layout)
        self.key = graph_key(self._trace)
        inputs = plan_inputs(self.key, layout, request, generates_code=self._generates_code)
        # A checkpoint's plan outlives an upgrade, and a move to another number of cores.
        self._plan_scope = str(cache.digest(json.dumps(inputs)))
        self._inputs = inputs | {"cores": str(self._cores), "csrun": cache.compiler_version()}
        self.folder = cache.cache_folder(settings.compile_dir, self._inputs)

    def write_log(self) -> Path:
        """For a compile that stops after matching kernels."""
        return self._log.write(self._settings.compile_dir / "cs_validated", self._trace.graph)

    def build(self, batches: Sequence[Sequence[Tensor]] = ()) -> None:
        """`batches` holds the tensors of the first few, in which the planner counts live tokens."""
        self._batches = batches
        cache.clear_leftovers(self._settings.compile_dir)
        memory = host.tensor_memory()
        given = self._first_nodes_plan() or self._resumed_plan(memory)
        self.plan = self._reuse(given, memory) or self._compile(given, memory)
        self.program_key = program_key(self.key, self.plan)
        self.programs = cache.ProgramFolders(self.folder)
        # Even after a compile: the folder is another job's, with other programs, if that got there first.
        if not cache.is_intact(programs := program_folder(self.folder, self.program_key)):
            with self._working():
                self._build_programs(programs, self._trace, self.plan)
        self._wiring = Wiring.read(programs)
        announce(self.plan, self._settings)

    @property
    def plan_record(self) -> dict[str, Any]:
        return {"scope": self._plan_scope, "plan": json.dumps(self.plan.to_record())}

    @property
    def node_plan(self) -> dict[str, Any]:
        """Short at any depth: a line whose busy reader lets it fill up would count as lost."""
        return {"graph": self.key, "plan": replace(self.plan, regions=()).to_record()}

    @property
    def simulated_samples_per_sec(self) -> float:
        placement = placement_of(self.plan, self._settings.fabric)
        return placement.simulated_samples_per_sec * self.plan.num_systems

    def specialise(self, layout: Layout) -> Specialised:
        """Build programs for another shape of batch, on the same stages."""
        if layout == self._layout:
            return Specialised(self.program_key, layout, self._wiring, self._trace.host_calls)
        try:
            with self._working():
                layout, traced = self._trace_another(layout)
                key = program_key(graph_key(traced), self.plan)
                if not cache.is_intact(folder := self.programs.find(key)):
                    self._build_another(folder := self.programs.place(key), traced, layout)
        except UserError as error:
            raise UserError(f"A batch is {describe(layout)}, not {describe(self._layout)}. {error}") from None
        return Specialised(key, layout, Wiring.read(folder), traced.host_calls)

    def is_current(self) -> bool:
        """Whether the model still does what was compiled. A step closure may have changed it since."""
        # A number could matter to other shapes of batch alone, which the trace below would not show.
        if any(isinstance(change.new, int | float | str) for change in self._attributes.changes()):
            return False
        with suppress(UserError):
            traced = trace(self._model, self._layout, self._request)
            return graph_key(traced) == self.key and traced.host_calls == self._trace.host_calls
        return False

    def _trace_another(self, layout: Layout) -> tuple[Layout, Trace]:
        self._log.note(f"tracing again on {describe(layout)}")
        if (general := without_numbers(layout)) != layout:
            with suppress(UserError):  # numbers that the model leaves alone, such as indices, may vary
                return general, self._tracer.trace(general)
        return layout, self._tracer.trace(layout)

    def _build_another(self, folder: Path, traced: Trace, layout: Layout) -> None:
        self._shapes_built += 1
        if self._shapes_built <= LOGGED_SHAPES:
            more = " Further shapes are not logged." if self._shapes_built == LOGGED_SHAPES else ""
            log.info("Compiling for another shape of batch: %s.%s", describe(layout), more)
        regions = self._analyse(traced, layout)
        first = self._wiring.owners
        owners = {name: first.get(name, 0) for name in traced.graph.parameters if first}
        plan = adapt(self.plan, traced.graph, regions, count_samples(layout), owners)
        self._build_programs(folder, traced, plan, owners)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Graphs are many small objects that stay alive, so collecting garbage meanwhile only costs time."""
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
        names = assign_regions(traced.graph)
        regions = describe_regions(
            traced.graph, names, count_samples(layout), self._request.optimizer_state_copies()
        )
        self._log.note(f"matched {len(traced.graph.ops)} ops to kernels, in {len(regions)} regions")
        return regions

    def _reuse(self, given: Plan | None, memory: int) -> Plan | None:
        """The cache's usual place is for the first plan made. One that must differ from it goes beside it."""
        plan = self._cached_plan()
        if plan and (plan != given if given else not self._would_choose(plan, memory)):
            self._inputs |= (
                {"given plan": str(cache.digest(repr(given)))}
                if given
                else {"memory": str(memory), "execution_strategy": str(self._settings.strategy)}
            )
            self.folder = cache.cache_folder(self._settings.compile_dir, self._inputs)
            plan = self._cached_plan()
        if plan:
            log.info("Reusing the cached compile in %s", self.folder)
        return plan

    def _would_choose(self, plan: Plan, memory: int) -> bool:
        if plan.overflow and (self._settings.strategy or (plan.overflow.memory_needed or math.inf) <= memory):
            return False
        return plan.est_bytes <= memory

    def _compile(self, given: Plan | None, memory: int) -> Plan:
        reason = cache.explain_miss(self._settings.compile_dir, self._inputs)
        log.info("Compiling for %s; %s.", self._request.mode, reason)
        with self._working(), cache.building(self.folder) as draft:
            self._build_all(draft, given, memory)
        return given or self._read_plan()  # which is another job's, if that got there first

    def _build_all(self, folder: Path, given: Plan | None, memory: int) -> None:
        graph, size = self._trace.graph, count_samples(self._layout)
        planner = Planner(
            graph,
            self.regions,
            size,
            self._settings,
            self._generates_code,
            self._cores,
            memory,
            self._samples(),
        )
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
            plan = given or planner.choose(Path(scratch))
            placement = placement_of(plan, self._settings.fabric)
            self._log.note(f"placed the regions on a {placement.fabric.name} fabric")
            self._log.note(f"planned {plan.num_stages} stage(s) and {plan.num_micro_batches} micro-batch(es)")
            programs = program_folder(folder, program_key(self.key, plan))
            self._build_programs(programs, self._trace, plan, libraries=[Path(scratch)])
        self._log.note("built the stage programs")
        (folder / PLAN_FILE).write_text(json.dumps(plan.to_record(), indent=1))
        (folder / cache.INPUTS_FILE).write_text(json.dumps(self._inputs, indent=1))
        write_compile_files(folder, plan, placement, describe_timings(plan.kernels, planner.timings))
        self._log.write(folder, graph)

    def _samples(self) -> list[Sample]:
        return samples_of(self._trace.graph, self._batches, self._trace.constants, named_state(self._model))

    def _build_programs(
        self,
        folder: Path,
        traced: Trace,
        plan: Plan,
        owners: dict[str, int] | None = None,
        libraries: Sequence[Path] = (),
    ) -> None:
        split = partial(
            lower, traced.graph, plan.batch_size, skips_dead_tokens=self._settings.skip_dead_tokens
        )
        try:
            graph = split(plan.num_micro_batches)
        except CannotSplit:  # only another shape of batch can fail where the plan's did not
            graph, plan = split(1), replace(plan, num_micro_batches=1)
        with cache.building(folder) as draft:
            build_programs(draft, graph, traced.constants, plan, owners, libraries)

    def _cached_plan(self) -> Plan | None:
        return self._read_plan() if cache.is_intact(self.folder) else None

    def _read_plan(self) -> Plan:
        return Plan.from_record(json.loads((self.folder / PLAN_FILE).read_bytes()))

    def _resumed_plan(self, memory: int) -> Plan | None:
        record = self._settings.resumed_plan or {}
        try:
            plan = Plan.from_record(json.loads(record["plan"]))
        except (KeyError, TypeError, ValueError):  # a plan that cannot be read is made afresh
            return None
        if record.get("scope") != self._plan_scope or len(plan.stage_of_region) != len(self.regions):
            log.warning(
                "The checkpoint's plan is for other settings, another model, another kind of processor or "
                "another torch, so a new one is made. Rounding and random numbers may differ from here on."
            )
            return None
        if plan.est_bytes > memory:
            log.warning("The checkpoint's plan needs more memory than this job has, so a new one is made.")
        return plan if self._would_choose(plan, memory) else None

    def _first_nodes_plan(self) -> Plan | None:
        if not (record := self._settings.node_plan):
            return None
        if record["graph"] != self.key:
            raise UserError(
                "This node's model or first batch differs from that of node 0. Give every node the same "
                "code, params and data, at the same paths, and the same kind of processor."
            )
        plan = replace(Plan.from_record(record["plan"]), regions=self.regions)
        return replace(plan, generated_code=plan.generated_code and self._generates_code)
