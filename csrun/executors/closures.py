"""Runs step closures after a compiled batch, and notices if plain PyTorch would have given another result.

Plain PyTorch calls a closure in the middle of `forward`. A compiled batch calls it afterwards. That is the
same, unless the closure changes something that the batch uses, or reads something that the batch changes.
"""

from typing import Any

from torch import Tensor, nn

from csrun.compiler.compilation import Specialised
from csrun.compiler.tracing.assumptions import closure_state
from csrun.compiler.tracing.python_state import Snapshot
from csrun.compiler.tracing.schemas import named_arguments
from csrun.model_api.model_state import named_state
from csrun.system import torch_private
from csrun.system.torch_private import TorchDispatchMode, storage_id, tree_leaves


def run_closures_or_find_conflict(
    programs: Specialised,
    outputs: list[Tensor],
    model: nn.Module,
    python_inputs: Snapshot,
    *,
    is_current: bool,
) -> str | None:
    """Run the batch's host calls. If that changes the result, undo them and return the name of the cause.

    `is_current` says whether the model's tensors are still as this batch left them. If not, any use counts.
    """
    assumptions = programs.assumptions
    if not assumptions.closures_reach_model:
        programs.host_calls.make(outputs)
        return None
    before = closure_state(programs.host_calls)
    with _TensorUses() as uses:
        programs.host_calls.make(outputs)
    causes = [change.name for change in python_inputs.changes()]
    causes += [
        name for i, name in assumptions.tensors_passed.items() if storage_id(outputs[i]) in uses.written
    ]
    causes += [name for storage, name in assumptions.constants_read.items() if storage in uses.written]
    for name, tensor in named_state(model).items():
        is_outdated = name in assumptions.state_written or not is_current
        if (storage_id(tensor) in uses.used and is_outdated) or (
            storage_id(tensor) in uses.written and name in assumptions.state_read
        ):
            causes.append(name)
    if causes:
        uses.undo()
        before.restore()
    return next(iter(causes), None)


class _TensorUses(TorchDispatchMode):
    """Notes the storages that ops use and write to, and keeps the values that they overwrite."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[int] = set()
        self.written: set[int] = set()
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        named = named_arguments(func, args, kwargs)
        for argument in torch_private.schema_of(func).arguments:
            for tensor in tree_leaves(named.get(argument.name)):
                if isinstance(tensor, Tensor) and not tensor.is_sparse:
                    self.used.add(storage_id(tensor))
                    if argument.alias_info and argument.alias_info.is_write:
                        self.written.add(storage_id(tensor))
                        self._overwritten.append((tensor.detach(), tensor.detach().clone()))
        return func(*args, **kwargs)

    def undo(self) -> None:
        for tensor, values in reversed(self._overwritten):
            tensor.data.copy_(values)
