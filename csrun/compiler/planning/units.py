"""Divides a graph into units, estimates their time roughly, and assigns their kernels."""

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
from csrun.compiler.codegen.cpp.segments import has_cpp_kernel, read_after
from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Graph, Kernel, Op
from csrun.compiler.ir.op_costs import count_flops
from csrun.runtime.ops.masked import MASKED

# A rough model of a CPU, used to shortlist candidates and for ops that cannot be timed.
FLOPS_PER_CORE = 70e9
TORCH_CALL_SECONDS = 8e-6
SECONDS_PER_THREAD = 100e-6  # the least work that is worth another thread
# (largest working set in bytes, bytes per second) for L2, L3 and main memory.
_BANDWIDTHS = ((2**20, 40e9), (2**23, 20e9), (2**63, 10e9))
_MATMULS = ("mm", "addmm", "accumulate_matmul")
LIVE_FRACTION_STEP = 1.1  # live fractions within this factor of each other are timed only once

TimingKey = tuple[str, int]  # a signature, and the bucket of its live fraction


@dataclass(frozen=True, eq=False)
class Unit:
    """One op, or a fused run of ops, that is timed as a whole and gets one kernel."""

    ops: tuple[Op, ...]
    stored: list[Buffer]  # the results that other ops read
    is_generated: bool  # whether generated C++ can run it
    masks: Mapping[View, Tensor]  # the typical values of any masks

    @cached_property
    def live_fractions(self) -> dict[str, float]:
        known = {name: self.masks[mask] for name, mask in self.ops[0].masks.items() if mask in self.masks}
        return {name: numpy.count_nonzero(mask.numpy()) / mask.numel() for name, mask in known.items()}

    @cached_property
    def timing_key(self) -> TimingKey:
        """A key that is equal for units that take about the same time."""
        fraction = math.prod(self.live_fractions.values())
        return self.signature, round(math.log(fraction + 1e-3, LIVE_FRACTION_STEP))

    @cached_property
    def signature(self) -> str:
        """The unit's ops and shapes. Checkpoints key their kernels by this text, so its spelling is fixed."""
        made = {op.result for op in self.ops}
        operands = [view for op in self.ops for view in op.operands if view.buffer not in made]
        names = "+".join(op.name for op in self.ops).replace("accumulate_matmul", "accumulate_product")
        return f"{names} {' '.join(map(_geometry, operands))} -> {_geometry(self.ops[-1].result.whole)}"

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels that can run this unit. The first is used unless another is timed as faster."""
        op = self.ops[0]
        has_dropout = any("dropout" in member.name for member in self.ops)
        if self.is_generated and (has_dropout or ("rows" in op.masks and op.name not in MASKED)):
            return [Kernel.GENERATED]  # torch would make several passes, or compute the dead rows
        kernels = [Kernel.GENERATED, Kernel.TORCH] if self.is_generated else [Kernel.TORCH]
        return [*kernels, Kernel.ONEDNN] if _suits_onednn(op) else kernels

    @cached_property
    def single_core_seconds(self) -> float:
        """The rough model's time for the arithmetic plus the memory traffic."""
        # An embedding reads only the rows that it looks up, which its result already counts.
        read = [] if self.ops[0].name == "embedding" else [view for op in self.ops for view in op.operands]
        touched = {view.buffer: min(view.size, view.buffer.size) * view.dtype.itemsize for view in read}
        touched |= {buffer: buffer.nbytes for op in self.ops for buffer in op.outputs}
        live, weights = math.prod(self.live_fractions.values()), self._weights()
        weights_read = 1 if live > 0 else 0  # in full, however few tokens are live
        moving = sum(
            memory_seconds(n) * (weights_read if buffer is weights else live) for buffer, n in touched.items()
        )
        return live * sum(map(count_flops, self.ops)) / FLOPS_PER_CORE + moving

    def reload_seconds(self, weight_bytes: int) -> float:
        """Return the extra time to load a matmul's weights, given `weight_bytes` in the whole model.

        While a matmul is timed, its weights stay in the CPU cache. In a real step, other weights evict them.
        """
        weights = self._weights()
        if not weights or 0 in self.live_fractions.values():
            return 0.0
        return max(0.0, weights.nbytes / _bandwidth(weight_bytes) - memory_seconds(weights.nbytes))

    def _weights(self) -> Buffer | None:
        """Return the weight matrix of a linear layer's matmul, or the weight gradient that it writes."""
        op = self.ops[0]
        if op.name not in _MATMULS:
            return None
        return op.result if "inner" in op.masks else op.operands[-1].buffer

    def rough_seconds(self, threads: int) -> float:
        calls = 0 if self.is_generated else len(self.ops) * TORCH_CALL_SECONDS
        return calls + parallel_seconds(self.single_core_seconds, threads)


def _suits_onednn(op: Op) -> bool:
    """Return whether the op is an unscaled float32 matmul with at most a bias vector."""
    return (
        op.name in _MATMULS
        and op.is_static
        and op.args.get("alpha", 1) == op.args.get("beta", 1) == 1
        and all(view.dtype == torch.float32 and view.size for view in op.operands)
        and (op.name != "addmm" or op.operands[0].shape == op.result.shape[-1:])
        and torch.backends.mkldnn.is_available()
    )


def memory_seconds(nbytes: int) -> float:
    return nbytes / _bandwidth(nbytes)


def _bandwidth(working_set: int) -> float:
    return next(bandwidth for limit, bandwidth in _BANDWIDTHS if working_set <= limit)


def parallel_seconds(seconds: float, threads: int) -> float:
    """Estimate how long `seconds` of work take on several threads.

    The speed-up is less than linear, because the threads wait for the slowest one after every op.
    """
    used = max(1, min(threads, int(seconds / SECONDS_PER_THREAD)))
    return seconds / used**0.85


def units_of(graph: Graph, masks: Mapping[View, Tensor], *, codegen: bool) -> list[Unit]:
    units, readers = [], graph.readers()
    ops = sorted(graph.ops, key=lambda op: op.phase)  # as they will run, which decides what fuses
    for is_generated, members in itertools.groupby(ops, lambda op: codegen and has_cpp_kernel(op)):
        run = list(members)
        groups = fused_runs(run) if is_generated else [[op] for op in run]
        units += [Unit(tuple(group), read_after(group, readers), is_generated, masks) for group in groups]
    return units


def assign_kernels(units: list[Unit], winners: Mapping[str, str]) -> None:
    """Set `op.kernel` from the plan's winners. An untimed shape gets the kernel of the most similar one.

    That is usually the same op at another sequence length, so all lengths can use one generated library.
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
    """Return whether two signatures differ only in their numbers, and how many of the numbers agree."""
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
