"""Which kernel runs an op, and how long it takes on this host."""

from dataclasses import dataclass

from csrun.compiler.graph import Op
from csrun.compiler.kernels import count_bytes, count_flops
from csrun.compiler.native.library import has_native_kernel

FLOPS_PER_CORE = 60e9
BYTES_PER_CORE = 20e9
TORCH_CALL_SECONDS = 8e-6
MESSAGE_SECONDS = 40e-6
PARALLEL_SECONDS = 50e-6  # an op shorter than this gains nothing from threads


@dataclass(frozen=True)
class Costs:
    generates_code: bool

    def runs_native(self, op: Op, threads: int) -> bool:
        """Generated kernels use one thread, so with more the long ops go to torch."""
        return (
            self.generates_code
            and (threads == 1 or _work(op) < 4 * PARALLEL_SECONDS)
            and has_native_kernel(op)
        )

    def seconds(self, op: Op, threads: int) -> float:
        work = _work(op)
        if self.runs_native(op, threads):
            return work
        return TORCH_CALL_SECONDS + (work if work < PARALLEL_SECONDS else work / threads**0.7)


def _work(op: Op) -> float:
    return max(count_flops(op) / FLOPS_PER_CORE, count_bytes(op) / BYTES_PER_CORE)
