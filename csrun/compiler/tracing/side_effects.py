"""Decides whether a model is static: whether its Python would do the same for the next batch.

The model is traced twice. It is static if the second run changes nothing and does the same work as the first.
The first run may fill a cache, and both may store tensors that the next run does not read.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from csrun.compiler.ir.buffers import View, leaves_of
from csrun.compiler.ir.graph import Graph, InputKind, Op
from csrun.compiler.tracing.origins import find_source_line, is_framework_file
from csrun.compiler.tracing.python_state import Change
from csrun.compiler.tracing.state_holders import PLAIN, is_same
from csrun.errors import CannotCompile
from csrun.system.torch_private import FakeTensor

_MAX_DEPTH = 8


def carried_state_error(name: str, place: str) -> CannotCompile:
    return CannotCompile(
        f"The model carries the tensor `{name}` from one batch to the next at {place}, where neither the "
        "compiler nor a checkpoint can follow it. Make it a buffer of a fixed shape with `register_buffer`."
    )


def changed_state_error(change: Change, place: str) -> CannotCompile:
    if change.is_random_draw:
        return CannotCompile(
            f"The model draws random numbers from `{change.name}` at {place}, and a compiled model's Python "
            "runs only once. Draw them with torch, or turn the feature off, as with apply_spec_augment=False."
        )
    return CannotCompile(
        f"The model changes `{change.name}` in every batch at {place}, and a compiled model's Python runs "
        "only once. Keep that state in a buffer."
    )


def only_stores_tensors(old: Any, new: Any, depth: int = 0) -> bool:
    """Return whether a change replaces a value with an equal one, apart from the traced tensors in it."""
    if is_same(old, new) or (isinstance(old, FakeTensor) and isinstance(new, FakeTensor)):
        return True
    if type(old) is not type(new) or isinstance(new, (*PLAIN, Tensor)) or depth > _MAX_DEPTH:
        return False
    if isinstance(new, torch.device | torch.dtype | range | slice):
        return old == new
    if isinstance(new, list | tuple):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    elif not isinstance(new, dict):
        if not getattr(new, "__dict__", None):
            return False
        old, new = vars(old), vars(new)
    return old.keys() == new.keys() and all(only_stores_tensors(old[k], new[k], depth + 1) for k in new)


def first_difference(first: list[Op], second: list[Op]) -> Op | None:
    """Return the first op in which two runs differ: in its operator, shapes or Python arguments."""
    for one, other in zip(first, second, strict=False):
        if _signature(one) != _signature(other):
            return other
    return next(iter(first[len(second) :] + second[len(first) :]), None)


def work_on_inputs(graph: Graph) -> list[Op]:
    """Return the ops that depend on the batch or the weights. The others may be left to a cache."""
    varying = graph.downstream_of(graph.inputs_of(InputKind.BATCH, InputKind.PARAMETER))
    return [op for op in graph.ops if not varying.isdisjoint(op.outputs)]


def _signature(op: Op) -> str:
    def describe(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(describe, value))
        if isinstance(value, View):
            return describe([value.shape, value.offset if value.buffer.whole.is_static else 0])
        return "data-dependent" if leaves_of([value]) else value

    return repr([op.name, describe(list(op.args.values()))])


def place_of(change: Change, run_again: Callable[[], object]) -> str:
    """Return the line that makes this change, by running the model again and watching after each line."""
    places = ["the model's forward"]

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        if is_framework_file(frame.f_code.co_filename):
            return None
        if not change.is_undone():
            raise _Found
        if event == "line":
            places[0] = find_source_line(traceback.walk_stack(frame))
        return on_event

    with suppress(_Found, CannotCompile), _watching_lines(on_event):
        run_again()
    return places[0]


class _Found(BaseException):
    """Ends the run that `place_of` watches."""


@contextmanager
def _watching_lines(on_event: Any) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(on_event)
    try:
        yield
    finally:
        sys.settrace(previous)
