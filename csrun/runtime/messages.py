"""What a stage tells the coordinator."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from csrun.runtime.stream import BatchHeader
from csrun.runtime.updater import StateRecord


class BatchReport(NamedTuple):
    header: BatchHeader
    outputs: list[Any]  # packed tensors
    squared_norms: tuple[float, float] | None  # of this stage's gradients and weights, when a step ends
    ended: float  # on time.perf_counter, which the processes share


class StageSummary(NamedTuple):
    """The stage has ended its steps. Times are totals."""

    optimizer_state: StateRecord
    busy: float
    waiting: float
    waiting_for_input: float
    peak_memory: int  # bytes resident, with the pages that it shares


def pack(tensor: Tensor) -> Any:
    """A form that pickles quickly, and not through /dev/shm as a tensor would."""
    if tensor.dim() == 0:
        return tensor.item(), tensor.dtype
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(), tensor.dtype


def unpack(packed: Any) -> Tensor:
    values, dtype = packed
    return torch.as_tensor(values, dtype=dtype)
