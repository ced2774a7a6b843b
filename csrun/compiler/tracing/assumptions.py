"""What must hold for a trace to be right for another batch, apart from the batch's layout."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from torch import nn

from csrun.compiler.ir.graph import Graph, Phase
from csrun.compiler.tracing.guards import Guards
from csrun.compiler.tracing.python_state import AttributesRead, Snapshot
from csrun.errors import CannotCompile
from csrun.model_api.host_calls import HostCalls

_NOT_LINEAR = (
    *("abs", "amax", "clamp", "clamp_max", "clamp_min", "ge", "gt", "le", "lt", "linalg_vector_norm", "max"),
    *(
        "maximum",
        "min",
        "minimum",
        "pow",
        "round",
        "rsqrt",
        "sgn",
        "sign",
        "sort",
        "sqrt",
        "std",
        "tanh",
        "topk",
        "var",
    ),
)


@dataclass(frozen=True)
class Assumptions:
    guards: Guards
    attributes_read: AttributesRead
    state_read: frozenset[str]  # the weights and buffers that the graph reads
    state_written: frozenset[str]
    constants_read: Mapping[int, str]  # by storage id, the names of the other tensors that it reads
    tensors_passed: Mapping[int, str]  # the arguments of step closures that are the model's own, by position
    closures_reach_model: bool  # whether a step closure could read or change what `forward` uses
    is_backward_linear: bool  # whether the gradients of a scaled loss are the scaled gradients
    has_dropout: bool
    unused_draws: int  # how many numbers plain PyTorch would take from torch's generator, to no effect


def is_backward_linear(graph: Graph) -> bool:
    """Torch's own backward ops are linear in the gradient. A hook or a custom function may clip it."""
    seeds = [
        op.result for op in graph.ops if op.phase is Phase.BACKWARD and not op.forward and op.name == "ones"
    ]
    gradients = graph.downstream_of(seeds)
    return not any(op.name in _NOT_LINEAR and gradients & set(op.inputs) for op in graph.ops)


def python_inputs(model: nn.Module, attributes_read: AttributesRead, host_calls: HostCalls) -> Snapshot:
    """Record the Python state that `forward` may have read. The trace is stale once that changes."""
    return Snapshot.of(model, attributes=attributes_read, skipped_code=host_calls.code)


def closure_state(host_calls: HostCalls) -> Snapshot:
    """Record the Python state that the step closures and metrics can reach."""
    return Snapshot(("", value) for value in host_calls.python_objects)


@contextmanager
def hiding_iterators(model: nn.Module) -> Iterator[AttributesRead]:
    """Take away each attribute that leads to an iterator, since a step of one cannot be undone.

    Yield their names, by module. Lightning's `_trainer` is one, and `forward` seldom reads it.
    """
    hidden: dict[int, set[str]] = defaultdict(set)
    modules = dict(model.named_modules())
    with ExitStack() as stack:
        while iterators := Snapshot.of(model).iterators:
            parts = iterators[0].split(".")
            depth = max(n for n in range(len(parts) + 1) if ".".join(parts[:n]) in modules)
            module, name = modules[".".join(parts[:depth])], parts[min(depth, len(parts) - 1)]
            if name not in vars(module) or name in vars(nn.Module()):  # it is a global, or in a hook
                raise iterator_error(iterators[0])
            stack.callback(vars(module).__setitem__, name, vars(module).pop(name))
            hidden[id(module)].add(name)
        yield hidden


def iterator_error(name: str) -> CannotCompile:
    return CannotCompile(
        f"The model's forward can reach an iterator through `{name}`, and a compiled model's Python runs "
        "only once. Put its values in the batch."
    )


@contextmanager
def recording_attribute_reads(hidden: AttributesRead) -> Iterator[dict[int, set[str]]]:
    reads: dict[int, set[str]] = defaultdict(set)

    def read(module: nn.Module, name: str) -> Any:
        if name in hidden.get(id(module), ()):
            raise iterator_error(name)
        reads[id(module)].add(name)
        return object.__getattribute__(module, name)

    with patch.object(nn.Module, "__getattribute__", read):
        yield reads
