"""Joins runs of ops into C++ functions, and builds those of all stages into one shared library."""

import errno
import hashlib
import itertools
import os
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from csrun.compiler.buffers import Buffer
from csrun.compiler.graph import Kernel, Op, Readers
from csrun.compiler.native.arguments import C_TYPES, Arguments
from csrun.compiler.native.calls import CALLS
from csrun.compiler.native.pointwise import fused_runs, is_pointwise, pointwise_loop
from csrun.errors import UserError
from csrun.plan.wiring import LIBRARY_FILE

HEADERS = Path(__file__).parent
SOURCE_FILE = "kernels.cpp"
FLAGS = ("-std=c++17", "-O2", "-march=native", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math")
MAX_OPS_PER_SEGMENT = 64  # ctypes passes 1,024 arguments at most
MIN_OPS_PER_SEGMENT = 12  # unless an op in torch ends it; each segment is a call from Python


class Segment(NamedTuple):
    name: str
    numbers: tuple[int, ...]
    pointers: list[Buffer]
    outputs: list[Buffer]  # those that are read afterwards, which the caller allocates
    place: str  # of the op that can fail, if there is one


def find_compiler() -> str | None:
    return next(filter(None, map(shutil.which, (os.environ.get("CXX", "g++"), "c++", "clang++"))), None)


def has_native_kernel(op: Op) -> bool:
    buffers = [*op.inputs, *op.outputs]
    if not op.is_static or op.draw is not None or any(b.dtype not in C_TYPES or not b.size for b in buffers):
        return False
    if any(view.size == 0 for view in op.operands) or op.written:
        return False
    return is_pointwise(op) or (op.name in CALLS and CALLS[op.name](op, Arguments()) is not None)


class Library:
    def __init__(self) -> None:
        self._functions: dict[str, str] = {}  # named by their text, so that equal layers are built once

    def group(
        self, ops: list[Op], readers: Readers, longest: int = MAX_OPS_PER_SEGMENT
    ) -> Iterator[Op | Segment]:
        for kernel, members in itertools.groupby(ops, lambda op: op.kernel):
            if kernel is not Kernel.GENERATED:
                yield from members
                continue
            # Each large region is a function, so that equal layers are built once however deep the model.
            segment: list[Op] = []
            for run in fused_runs(list(members)):
                is_large = len(segment) >= MIN_OPS_PER_SEGMENT
                if len(segment) >= longest or (is_large and run[0].region != segment[-1].region):
                    yield self.segment(segment, readers)
                    segment = []
                segment += run
            yield self.segment(segment, readers)

    def segment(self, ops: list[Op], readers: Readers) -> Segment:
        def read_outside(buffer: Buffer, group: list[Op]) -> bool:
            return any(reader not in group for reader in readers.get(buffer, []))

        made = [buffer for op in ops for buffer in op.outputs]
        totals = [op.result for op in ops if op.gathers]
        outputs = [buffer for buffer in dict.fromkeys(made) if buffer in totals or read_outside(buffer, ops)]
        pointers = list(dict.fromkeys([*(b for op in ops for b in op.inputs if b not in made), *outputs]))
        arguments = Arguments()
        names = arguments.names
        parameters = "".join(f", {C_TYPES[b.dtype]}* __restrict {names[b]}" for b in pointers)
        runs = fused_runs(ops)
        last_run = {buffer: index for index, run in enumerate(runs) for op in run for buffer in op.inputs}
        lines, scratch = [], []
        for index, run in enumerate(runs):
            fused = is_pointwise(run[0])
            stored = [
                b for op in run for b in op.outputs if not fused or b in outputs or read_outside(b, run)
            ]
            for buffer in (buffer for buffer in stored if buffer not in names):
                scratch.append(buffer)
                kind, name, size = C_TYPES[buffer.dtype], names[buffer], arguments.size(buffer.size)
                lines.append(f"Scratch<{kind}> {name}_memory({size}); {kind}* {name} = {name}_memory;")
            if not fused:
                lines.append(str(CALLS[run[0].name](run[0], arguments)))
            elif stored:
                lines.append(pointwise_loop(run, stored, arguments))
            lines += _clears(run[-1], arguments)
            lines += [f"{names[b]}_memory.release();" for b in scratch if last_run.get(b, index) <= index]
            scratch = [buffer for buffer in scratch if last_run.get(buffer, index) > index]
        body = [" ".join(arguments.declarations), *"\n".join(lines).splitlines(), "return 0;"]
        text = "\n  ".join([f"(long j, const long* numbers{parameters}) {{", *body]) + "\n}"
        name = f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        self._functions[name] = f'extern "C" int {name}{text}'
        place = next((op for op in ops if op.name == "cross_entropy"), ops[0]).origin.place
        return Segment(name, tuple(arguments.numbers), pointers, outputs, place)

    def build(self, folder: Path, *, with_update: bool, others: Iterable[Path] = ()) -> Path:
        """If one of the folders `others` has a library with all these functions, that is taken instead."""
        headers = ["attention.hpp", "matmul.hpp", "rows.hpp"] + ["update.hpp"] * with_update
        pieces = [*(f'#include "{header}"' for header in headers), *self._functions.values()]
        for other in others:
            with suppress(OSError):  # it has no library, or another job has just removed it
                if set(pieces) <= set((other / SOURCE_FILE).read_text().split("\n\n")):
                    shutil.copy(other / SOURCE_FILE, folder)
                    return Path(shutil.copy(other / LIBRARY_FILE, folder.absolute()))
        source = folder / SOURCE_FILE
        source.write_text("\n\n".join([*pieces, ""]))
        compiler = str(find_compiler())
        command = [compiler, *FLAGS, "-shared", "-fPIC", f"-I{HEADERS}", "-o", LIBRARY_FILE, source.name]
        # Its temporary files go with the draft, even if it is killed.
        environment = {**os.environ, "TMPDIR": str(folder.absolute()), "LC_ALL": "C"}
        built = subprocess.run(command, cwd=folder, env=environment, capture_output=True, errors="replace")
        if built.returncode:
            for full in (errno.ENOSPC, errno.EDQUOT):
                if os.strerror(full) in built.stderr:
                    raise OSError(full, os.strerror(full))
            raise UserError(
                f"{compiler} could not build the generated kernels:\n{built.stderr[:2000].rstrip()}\n"
                "Name another compiler in CXX, or set runconfig.codegen to false to run without them."
            )
        return folder.absolute() / LIBRARY_FILE


def _clears(op: Op, arguments: Arguments) -> Iterator[str]:
    for index, mask in op.clears.items():
        if result := op.results[index]:
            sizes = arguments.sizes(mask.size, result.size // mask.size)
            yield f"clear({arguments.address(mask)}, {sizes}, {arguments.address(result.whole)});"
