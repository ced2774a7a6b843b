"""The pieces of a graph that are given a kernel, and timed, as one: an op, or a run that fuses."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from csrun.compiler.buffers import View
from csrun.compiler.graph import Kernel, Op
from csrun.compiler.kernels import count_flops
from csrun.compiler.native.library import has_native_kernel
from csrun.compiler.native.pointwise import fused_runs

# A rough machine. It shortlists plans, and stands in for ops that cannot be timed.
FLOPS_PER_CORE = 70e9
TORCH_CALL_SECONDS = 8e-6
SECONDS_PER_THREAD = 100e-6  # less than this is not shared out
_BANDWIDTHS = ((2**20, 40e9), (2**23, 20e9), (2**63, 10e9))  # by a buffer's size, for the cache that holds it


@dataclass(frozen=True, eq=False)
class Unit:
    ops: tuple[Op, ...]
    is_generated: bool  # whether generated code is one of its kernels

    @cached_property
    def signature(self) -> str:
        """Units with one signature take the same time."""
        made = {op.result for op in self.ops}
        operands = [view for op in self.ops for view in op.operands if view.buffer not in made]
        views = " ".join(map(_geometry, operands))
        return f"{'+'.join(op.name for op in self.ops)} {views} -> {_geometry(self.ops[-1].result.whole)}"

    @property
    def kernels(self) -> list[Kernel]:
        """The first is taken unless another proves faster."""
        op = self.ops[0]
        is_product = op.name in ("mm", "addmm", "accumulate_product") and op.is_static
        onednn = is_product and op.args.get("alpha", 1) == op.args.get("beta", 1) == 1
        onednn &= all(view.dtype == torch.float32 and view.size for view in op.operands)
        onednn &= op.name != "addmm" or op.operands[0].shape == op.result.shape[-1:]
        onednn &= torch.backends.mkldnn.is_available()
        return [Kernel.GENERATED] * self.is_generated + [Kernel.TORCH] + [Kernel.ONEDNN] * onednn

    @cached_property
    def rough_work(self) -> float:
        """Seconds on one core."""
        touched = {
            v.buffer: min(v.size, v.buffer.size) * v.dtype.itemsize for op in self.ops for v in op.operands
        }
        if self.ops[0].name == "embedding":
            touched = {}
        touched |= {buffer: buffer.nbytes for op in self.ops for buffer in op.outputs}
        return sum(map(count_flops, self.ops)) / FLOPS_PER_CORE + sum(map(memory_seconds, touched.values()))

    def rough_seconds(self, threads: int) -> float:
        calls = 0 if self.is_generated else len(self.ops) * TORCH_CALL_SECONDS
        return calls + shared_among(self.rough_work, threads)


def memory_seconds(nbytes: int) -> float:
    return nbytes / next(bandwidth for limit, bandwidth in _BANDWIDTHS if nbytes <= limit)


def shared_among(seconds: float, threads: int) -> float:
    """Threads wait for the slowest of them after every op, which processes in a pipeline do not."""
    used = max(1, min(threads, int(seconds / SECONDS_PER_THREAD)))
    return seconds / used**0.85


def units_of(ops: Iterable[Op], *, generates_code: bool) -> list[Unit]:
    units = []
    for is_generated, members in itertools.groupby(ops, lambda op: generates_code and has_native_kernel(op)):
        run = list(members)
        groups = fused_runs(run) if is_generated else [[op] for op in run]
        units += [Unit(tuple(group), is_generated) for group in groups]
    return units


def assign_kernels(units: list[Unit], winners: Mapping[str, str]) -> None:
    """A shape that was never timed gets the kernel that mostly won for such ops."""
    usual: dict[str, Counter[str]] = {}
    for signature, kernel in winners.items():
        usual.setdefault(signature.split()[0], Counter())[kernel] += 1
    for unit in units:
        ranked = [
            winners.get(unit.signature),
            *(k for k, _ in usual.get(unit.signature.split()[0], Counter()).most_common()),
        ]
        offered = unit.kernels
        kernel = Kernel(next((name for name in ranked if name in offered), offered[0]))
        for op in unit.ops:
            op.kernel = kernel


def _geometry(view: View) -> str:
    kind = str(view.dtype).removeprefix("torch.").replace("float32", "")
    if not view.is_static:
        return f"{kind}[?]"
    shape = "x".join(map(str, view.shape))
    if view.is_contiguous:
        return f"{kind}[{shape}]"
    return f"{kind}[{shape}/{','.join(map(str, view.strides))}]"
