"""A stage's process: it takes batches through its program, and updates the weights that it owns."""

import ctypes
import itertools
import resource
import runpy
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from csrun.engine.link import Link, sum_over_stages
from csrun.engine.memory import SharedMemory
from csrun.engine.stream import DRAIN, END, Header, Stream
from csrun.engine.updater import StateRecord, Updater
from csrun.errors import UserError
from csrun.plan.schedule import Action, backlog, schedule
from csrun.plan.wiring import CONSTANTS_FILE, LIBRARY_FILE, Wiring, program_file, program_folder
from csrun.state.batches import derive_seed
from csrun.state.update import UpdateRule

REPORT_SECONDS = 0.05  # results go to the chief in bundles, so that it does not wake for every step


@dataclass(frozen=True)
class StageSetup:
    """What all the stages of a pipeline have in common."""

    compiled: Path
    key: int  # of the programs that are loaded at the start
    state: dict[str, Tensor]
    update: UpdateRule | None
    seed: int
    inputs: list[Stream]
    links: list[Link]
    stopping: Any  # a shared byte


class BatchReport(NamedTuple):
    header: Header
    outputs: list[Any]  # packed tensors
    squared_norms: tuple[float, float] | None  # of this stage's gradients and weights, when a step ends


class Idle(NamedTuple):
    """The stage has ended its steps. Times are totals."""

    optimizer_state: StateRecord
    busy: float
    waiting: float
    waiting_for_input: float
    peak_memory: int  # bytes resident, with the pages that it shares


class _Program(NamedTuple):
    set_up: Callable[..., Any]
    wiring: Wiring
    actions: list[Action]


class StageRunner:
    def __init__(
        self, index: int, setup: StageSetup, optimizer_memory: SharedMemory, chief: Connection
    ) -> None:
        self.index, self.setup, self.chief = index, setup, chief
        self.before = setup.links[index - 1] if index else None
        self.after = setup.links[index] if index < len(setup.links) else None
        self.sources = itertools.cycle([self.before.down] if self.before else setup.inputs)
        self.latest_key = setup.key
        self.backlog = backlog(index)
        self.programs: dict[int, _Program] = {}
        self.updater: Updater | None = None
        if setup.update:
            library = _open_library(program_folder(setup.compiled, setup.key))
            self.updater = Updater(
                setup.update, setup.state, library, optimizer_memory, self._sum_over_stages
            )
        self._program(setup.key)

    def serve(self) -> None:
        torch.set_grad_enabled(False)
        elapsed = 0.0
        while True:
            self.chief.send(self._idle(elapsed))
            steps = self.chief.recv()
            start = sent = time.perf_counter()
            reports = []
            for report in self._run(steps):
                reports.append(report)
                if time.perf_counter() - sent > REPORT_SECONDS:
                    self.chief.send(reports)
                    reports, sent = [], time.perf_counter()
            self.chief.send(reports)
            elapsed += time.perf_counter() - start

    def _run(self, steps: range) -> Iterator[BatchReport]:
        """The first stage decides where the steps end, and tells the others."""
        per_step = self.setup.update.batches_per_step if self.setup.update else 1
        for number in itertools.count():
            step, within = steps.start + number // per_step, number % per_step
            if not self.before and not within and (step >= steps.stop or self.setup.stopping[0]):
                break
            if (source := self._next_source()) is None:
                break
            header = source.header
            outputs, gradients = self._batch(source, header, derive_seed(self.setup.seed, step, within))
            norms = self.updater.take(gradients, step, within) if self.updater else None
            del gradients
            yield BatchReport(header, list(map(pack, outputs)), norms)
        if self.after:
            self.after.down.signal(END)

    def _next_source(self) -> Stream | None:
        """The stream that holds the next batch, if there is one."""
        source = next(self.sources)
        source.open()
        source.receive()
        key = source.header.key
        if key in (END, DRAIN):
            source.release()
        # Other programs may share out the model's state in another way, so the batch before must end first.
        if key == DRAIN or (not self.before and key not in (END, self.latest_key)):
            if self.after:
                self.after.down.signal(DRAIN)
            self._sum_over_stages(0.0)
            self.latest_key = key
        return None if key == END else self._next_source() if key == DRAIN else source

    def _batch(self, source: Stream, header: Header, seed: int) -> tuple[list[Tensor], dict[str, Tensor]]:
        before, after, key = self.before, self.after, header.key
        set_up, wiring, actions = self._program(key)
        count = wiring.num_micro_batches
        # The last message of each list is the setup's or the finish's.
        nothing: list[list[Tensor]] = [[]] * (count + 1)
        to_after = from_after = to_before = nothing
        if before:
            near = wiring.boundaries[self.index - 1]
            before.up.claim()
            from_before, to_before = (
                before.down_tensors(key, near, count),
                before.up_tensors(key, near, count),
            )
        else:
            from_before = [*nothing[:count], *source.tensors(key, [wiring.batch])]
        if after:
            far = wiring.boundaries[self.index]
            after.down.claim()
            after.up.open()
            to_after, from_after = after.down_tensors(key, far, count), after.up_tensors(key, far, count)
            after.down.header = header

        micro_batch, finish = set_up(
            seed, from_before[-1], to_after[-1], after.down.send if after else lambda: None
        )
        passes = [
            micro_batch(j, from_before[j], to_after[j], from_after[j], to_before[j]) for j in range(count)
        ]
        self._take_passes(passes, actions)
        if after and far.finish is not None:
            after.up.receive()
        results = finish(from_after[-1], to_before[-1])
        if before and near.finish is not None:
            before.up.send()

        source.release()
        if after:
            after.up.release()
        return results

    def _take_passes(self, passes: list[Iterator[None]], actions: list[Action]) -> None:
        """When weight gradients are taken depends on timing, but their order, and so their sum, does not."""
        before, after = self.before, self.after
        delayed: deque[Iterator[None]] = deque()

        def take_a_weight_gradient() -> None:
            if next(delayed[0], "ended") == "ended":
                delayed.popleft()

        for backward, j in actions:
            incoming = (after and after.up) if backward else (before and before.down)
            outgoing = (before and before.up) if backward else (after and after.down)
            while len(delayed) > self.backlog or (delayed and incoming and not incoming.has_message()):
                take_a_weight_gradient()
            if incoming:
                incoming.receive()
            next(passes[j])
            if outgoing:
                outgoing.send()
            if backward:
                delayed.append(passes[j])
            elif not self.updater:
                passes[j] = iter(())  # frees its tensors
        while delayed:
            take_a_weight_gradient()

    def _program(self, key: int) -> _Program:
        if key not in self.programs:
            folder = program_folder(self.setup.compiled, key)
            wiring = Wiring.read(folder)
            constants = folder / CONSTANTS_FILE
            set_up = runpy.run_path(str(program_file(folder, self.index)))["load"](
                self.setup.state,
                torch.load(constants, weights_only=True, mmap=True) if constants.exists() else {},
                _open_library(folder),
            )
            stages, training = len(self.setup.links) + 1, self.setup.update is not None
            actions = schedule(self.index, stages, wiring.num_micro_batches, training=training)
            self.programs[key] = _Program(set_up, wiring, actions)
        return self.programs[key]

    def _sum_over_stages(self, own: float) -> float:
        return sum_over_stages(own, self.before, self.after)

    def _idle(self, elapsed: float) -> Idle:
        for_input = sum(stream.waited for stream in self.setup.inputs)
        waiting = for_input + sum(link.down.waited + link.up.waited for link in self.setup.links)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        state = self.updater.share_state() if self.updater else {}
        return Idle(state, elapsed - waiting, waiting, for_input, peak)


def run_stage(index: int, setup: StageSetup, optimizer_memory: SharedMemory, chief: Connection) -> None:
    try:
        StageRunner(index, setup, optimizer_memory, chief).serve()
    except Exception as error:
        # Each line of a program ends with the line of the model that it came from.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.line or "" for frame in frames if Path(frame.filename).name == f"stage_{index}.py"]
        if lines and "  # " in lines[-1]:
            place = lines[-1].partition("  # ")[2][1:-1]
            raise UserError(
                f"The model failed at {place}, in stage {index}. {type(error).__name__}: {error}"
            ) from None
        raise


def _open_library(folder: Path) -> ctypes.CDLL | None:
    path = folder.absolute() / LIBRARY_FILE
    try:
        return ctypes.CDLL(str(path)) if path.exists() else None
    except OSError as error:
        raise UserError(
            f"Cannot load the generated code: {error}. Give --compile_dir a folder whose file system "
            "allows programs, or set runconfig.codegen to false."
        ) from None


def pack(tensor: Tensor) -> Any:
    """A form that pickles quickly, and not through /dev/shm as a tensor would."""
    if tensor.dim() == 0:
        return tensor.item(), tensor.dtype
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(), tensor.dtype


def unpack(packed: Any) -> Tensor:
    values, dtype = packed
    return torch.as_tensor(values, dtype=dtype)
