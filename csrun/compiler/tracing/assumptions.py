"""What must hold for a trace to be right for another batch, apart from the batch's layout."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from torch import nn

from csrun.compiler.tracing.guards import Guards
from csrun.compiler.tracing.python_state import AttributesRead, Snapshot
from csrun.model_api.host_calls import HostCalls


@dataclass(frozen=True)
class Assumptions:
    guards: Guards
    attributes_read: AttributesRead
    state_read: frozenset[str]  # the weights and buffers that the graph reads
    state_written: frozenset[str]
    constants_read: Mapping[int, str]  # by storage id, the names of the other tensors that it reads
    tensors_passed: Mapping[int, str]  # the arguments of step closures that are the model's own, by position
    closures_reach_model: bool  # whether a step closure could read or change what `forward` uses
    has_dropout: bool
    unused_draws: int  # how many numbers plain PyTorch would take from torch's generator, to no effect


def python_inputs(model: nn.Module, attributes_read: AttributesRead, host_calls: HostCalls) -> Snapshot:
    """Record the Python state that `forward` may have read. The trace is stale once that changes."""
    return Snapshot.of(model, attributes=attributes_read, skipped_code=host_calls.code)


def closure_state(host_calls: HostCalls) -> Snapshot:
    """Record the Python state that the step closures and metrics can reach."""
    return Snapshot(("", value) for value in host_calls.python_objects)


@contextmanager
def recording_attribute_reads() -> Iterator[dict[int, set[str]]]:
    reads: dict[int, set[str]] = defaultdict(set)

    def read(module: nn.Module, name: str) -> Any:
        reads[id(module)].add(name)
        return object.__getattribute__(module, name)

    with patch.object(nn.Module, "__getattribute__", read):
        yield reads
