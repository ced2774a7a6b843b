"""An interpreter for the IR. The planner uses it to time torch's kernels and to evaluate masks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from csrun.compiler.ir.buffers import Buffer, View
from csrun.compiler.ir.graph import Kernel, Op
from csrun.runtime.ops import basic, masked


def value_of(tensors: dict[Buffer, Tensor], argument: Any) -> Any:
    """Return an op's argument with each view replaced by its tensor."""
    if isinstance(argument, View):
        return basic.view(tensors[argument.buffer], argument.shape, argument.strides, argument.offset)
    return [value_of(tensors, item) for item in argument] if isinstance(argument, list | tuple) else argument


def run_ops(
    ops: Iterable[Op], tensors: dict[Buffer, Tensor], kernel: Kernel = Kernel.TORCH, micro_batch: int = 0
) -> None:
    """Run the ops as a stage program would, and add their results to `tensors`."""
    # A recursive closure would be a reference cycle that holds the tensors.
    value = partial(value_of, tensors)
    for op in ops:
        named = () if kernel is Kernel.ONEDNN else op.keyword_only
        args = [value(argument) for name, argument in op.args.items() if name not in named]
        function = basic.ONEDNN[op.name] if kernel is Kernel.ONEDNN else op.target
        if op.name in masked.MASKED:
            function = masked.under_masks(op.name, function, **{n: value(m) for n, m in op.masks.items()})
        if op.accumulates:
            function(tensors[op.result], micro_batch, *args)
            continue
        returned: Any = function(*args, **{name: value(op.args[name]) for name in named})
        results = returned if isinstance(returned, list | tuple) else [returned]
        for position, (buffer, result) in enumerate(zip(op.results, results, strict=True)):
            if buffer:
                tensors[buffer] = basic.conform(result, buffer.shape, buffer.strides)
                if position in op.clears:
                    masked.clear(tensors[buffer], value(op.clears[position]))


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
