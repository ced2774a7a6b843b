"""An interpreter for the IR. It evaluates guards and masks, and lets the planner time torch's kernels."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from csrun.compiler.ir.buffers import Buffer, Symbolic, View
from csrun.compiler.ir.graph import Kernel, Op
from csrun.runtime.ops import basic, masked


def value_of(tensors: dict[Buffer, Tensor], argument: Any) -> Any:
    """Return an op's argument with each view replaced by its tensor."""
    if isinstance(argument, View):
        place: Any = argument.shape, argument.strides, argument.offset
        return basic.view(
            tensors[argument.buffer], *(place if argument.is_static else value_of(tensors, place))
        )
    if isinstance(argument, Symbolic):  # the template is the compiler's own text
        numbers = (f"scalars[{index}]" for index in range(len(argument.scalars)))
        scalars = [tensors[scalar].item() for scalar in argument.scalars]
        return eval(argument.template.format(*numbers), {"math": math, "torch": torch, "scalars": scalars})
    return [value_of(tensors, item) for item in argument] if isinstance(argument, list | tuple) else argument


def run_ops(
    ops: Iterable[Op], tensors: dict[Buffer, Tensor], kernel: Kernel = Kernel.TORCH, micro_batch: int = 0
) -> None:
    """Run the ops as a stage program would, and add their results to `tensors`."""
    # A recursive closure would be a reference cycle that holds the tensors.
    value = partial(value_of, tensors)
    for op in ops:
        named = () if kernel is Kernel.ONEDNN else op.keyword_only
        values = {name: value(argument) for name, argument in op.args.items()}
        values |= {name: values[name].clone() for name in op.written}
        args = [argument for name, argument in values.items() if name not in named]
        function = basic.ONEDNN[op.name] if kernel is Kernel.ONEDNN else op.target
        if op.name in masked.MASKED:
            function = masked.under_masks(op.name, function, **{n: value(m) for n, m in op.masks.items()})
        if op.accumulates:
            function(tensors[op.result], micro_batch, *args)
            continue
        returned: Any = function(*args, **{name: values[name] for name in named})
        results = returned if isinstance(returned, list | tuple) else [returned]
        if op.written:
            results = [*results[: len(op.results) - len(op.written)], *(values[name] for name in op.written)]
        for position, axis, scalar in op.measures:
            tensors[scalar] = torch.tensor(results[position].shape[axis])
        for position, (buffer, result) in enumerate(zip(op.results, results, strict=True)):
            if buffer:
                shape, strides = buffer.shape, buffer.strides
                if not buffer.whole.is_static:
                    shape, strides = tuple(value(shape)), tuple(value(strides))
                tensors[buffer] = basic.conform(result, shape, strides)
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
