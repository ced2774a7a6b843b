"""The pieces of a graph that are given a kernel, and timed, as one: an op, or a run that fuses."""

import itertools
import math
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy
import torch
from torch import Tensor

from csrun.compiler.codegen.cpp.pointwise import fused_runs
from csrun.compiler.codegen.cpp.steps import has_native_kernel, read_after
from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, Kernel, Op
from csrun.compiler.ir.op_costs import count_flops
from csrun.runtime.ops.masked import MASKED

# A rough machine. It shortlists plans, and stands in for ops that cannot be timed.
FLOPS_PER_CORE = 70e9
TORCH_CALL_SECONDS = 8e-6
SECONDS_PER_THREAD = 100e-6  # less than this is not shared out
_BANDWIDTHS = ((2**20, 40e9), (2**23, 20e9), (2**63, 10e9))  # by a buffer's size, for the cache that holds it
_MATMULS = ("mm", "addmm", "accumulate_matmul")
SAME_SHARE = 1.1  # live shares within this factor of each other are timed once

Workload = tuple[str, int]  # a signature, and a grade of its live share


@dataclass(frozen=True, eq=False)
class Unit:
    ops: tuple[Op, ...]
    stored: list[Buffer]  # the results that other ops read
    is_generated: bool  # whether generated code is one of its kernels
    masks: Mapping[View, Tensor]  # the typical values of any masks

    @cached_property
    def live_shares(self) -> dict[str, float]:
        known = {name: self.masks[mask] for name, mask in self.ops[0].masks.items() if mask in self.masks}
        return {name: numpy.count_nonzero(mask.numpy()) / mask.numel() for name, mask in known.items()}

    @cached_property
    def workload(self) -> Workload:
        """Units with one workload take about the same time."""
        share = math.prod(self.live_shares.values())
        return self.signature, round(math.log(share + 1e-3, SAME_SHARE))

    @cached_property
    def signature(self) -> str:
        """Its ops and their shapes."""
        made = {op.result for op in self.ops}
        operands = [view for op in self.ops for view in op.operands if view.buffer not in made]
        views = " ".join(map(_geometry, operands))
        return f"{'+'.join(op.name for op in self.ops)} {views} -> {_geometry(self.ops[-1].result.whole)}"

    @property
    def kernels(self) -> list[Kernel]:
        """The first is taken unless another proves faster."""
        op = self.ops[0]
        has_dropout = any("dropout" in member.name for member in self.ops)
        if self.is_generated and (has_dropout or ("rows" in op.masks and op.name not in MASKED)):
            return [Kernel.GENERATED]  # torch would make several passes, or compute the dead rows
        is_product = op.name in _MATMULS and op.is_static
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
        live, weights = math.prod(self.live_shares.values()), self._weights()
        moving = sum(
            memory_seconds(n) * (live > 0 if buffer is weights else live) for buffer, n in touched.items()
        )
        return live * sum(map(count_flops, self.ops)) / FLOPS_PER_CORE + moving

    def reload_seconds(self, weight_bytes: int) -> float:
        """A timed matmul finds its weights in the cache. In a step, the other weights have evicted them."""
        weights = self._weights()
        if not weights or 0 in self.live_shares.values():
            return 0.0
        return max(0.0, weights.nbytes / _bandwidth(weight_bytes) - memory_seconds(weights.nbytes))

    def _weights(self) -> Buffer | None:
        """The matrix that a linear layer or its gradient passes over whole, however few tokens are live."""
        op = self.ops[0]
        if op.name not in _MATMULS:
            return None
        return op.result if "inner" in op.masks else op.operands[-1].buffer

    def rough_seconds(self, threads: int) -> float:
        calls = 0 if self.is_generated else len(self.ops) * TORCH_CALL_SECONDS
        return calls + shared_among(self.rough_work, threads)


def memory_seconds(nbytes: int) -> float:
    return nbytes / _bandwidth(nbytes)


def _bandwidth(working_set: int) -> float:
    return next(bandwidth for limit, bandwidth in _BANDWIDTHS if working_set <= limit)


def shared_among(seconds: float, threads: int) -> float:
    """Threads wait for the slowest of them after every op, which processes in a pipeline do not."""
    used = max(1, min(threads, int(seconds / SECONDS_PER_THREAD)))
    return seconds / used**0.85


def units_of(graph: Graph, masks: Mapping[View, Tensor], *, generates_code: bool) -> list[Unit]:
    units, readers = [], graph.readers()
    ops = sorted(graph.ops, key=lambda op: op.phase)  # as they will run, which decides what fuses
    for is_generated, members in itertools.groupby(ops, lambda op: generates_code and has_native_kernel(op)):
        run = list(members)
        groups = fused_runs(run) if is_generated else [[op] for op in run]
        units += [Unit(tuple(group), read_after(group, readers), is_generated, masks) for group in groups]
    return units


def assign_kernels(units: list[Unit], winners: Mapping[str, str]) -> None:
    """A shape that was never timed gets the kernel of the most similar one.

    That is its own twin at another sequence length, so every length can use one library of generated code.
    """
    timed: dict[str, list[str]] = {}
    for signature in winners:
        timed.setdefault(signature.split()[0], []).append(signature)

    @cache
    def winner(signature: str) -> str | None:
        candidates = timed.get(signature.split()[0], [])
        return winners.get(max(candidates, key=partial(_similarity, signature), default=""))

    for unit in units:
        offered = unit.kernels
        kernel = next((kernel for kernel in offered if kernel == winner(unit.signature)), offered[0])
        for op in unit.ops:
            op.kernel = kernel


def _similarity(first: str, second: str) -> tuple[bool, int]:
    """Whether two signatures differ in their numbers only, and how many of those agree."""
    one, other = (re.split(r"(\d+)", signature) for signature in (first, second))
    return one[::2] == other[::2], sum(map(operator.eq, one[1::2], other[1::2]))


def _geometry(view: View) -> str:
    kind = str(view.dtype).removeprefix("torch.").replace("float32", "")
    if not view.is_static:
        return f"{kind}[?]"
    shape = "x".join(map(str, view.shape))
    if view.is_contiguous:
        return f"{kind}[{shape}]"
    return f"{kind}[{shape}/{','.join(map(str, view.strides))}]"
