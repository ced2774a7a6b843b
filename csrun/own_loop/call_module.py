"""Presents a call of the user's model as the compiler expects one: a module from a batch to its loss."""

import io
import itertools
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from csrun.compiler.tracing.python_state import Snapshot
from csrun.compiler.tracing.symbols import SYMBOLIC, number_as_tensor
from csrun.errors import UserError
from csrun.model_api.host_calls import call_on_host
from csrun.model_api.model_call import find_loss
from csrun.system import torch_private
from csrun.system.torch_private import tree_leaves

Batch = tuple[tuple[Any, ...], dict[str, Any]]  # a call's args and kwargs
Rebuild = Callable[[Sequence[Tensor], Sequence[Any]], Any]


class Output(NamedTuple):
    """One tensor in what the model returns."""

    values: Tensor  # if it is not computed: an empty tensor, whose other axes give the shape
    axes: list[int]  # in the order in which they lie in memory, or empty for the usual order
    is_computed: bool
    is_loss: bool
    requires_grad: bool

    def like(self) -> Tensor:
        """Return a tensor without values that is laid out as the model's was."""
        shape = self.values.shape if self.is_computed else self.values.shape[1:]
        return torch.empty_permuted(
            shape, self.axes or [*range(len(shape))], dtype=self.values.dtype, device="meta"
        )

    def laid_out(self) -> Tensor:
        if not self.axes:
            return self.values.contiguous()
        return torch.empty_like(self.like(), device="cpu").copy_(self.values)


class Returned(NamedTuple):
    """What the model returned, in parts."""

    rebuild: Rebuild
    order: list[int]  # for each place that holds a tensor, the first place that holds the same one
    outputs: dict[int, Output]  # by that first place
    numbers: list[Tensor]


class CallModule(nn.Module):
    """Calls `model` with the batch `(args, kwargs)`. Its last host call builds a `Returned`.

    Only the loss, small outputs and those in `wanted` are computed. Any other would keep the padding alive.
    """

    def __init__(self, model: nn.Module, wanted: frozenset[int]) -> None:
        super().__init__()
        self.model, self.wanted, self.training = model, wanted, False

    def train(self, mode: bool = True) -> Self:
        """Do nothing, since the script sets the modes."""
        return self

    def forward(self, batch: Batch) -> Tensor:
        arguments = Snapshot([("", batch)])
        returned = self.call_model(batch)
        if (loss := find_loss(returned)) is None:
            raise UserError("It returns no loss.")
        if arguments.first_change():
            raise UserError("It changes a list, dict or object that it was given. Copy that first.")
        tensors, numbers, rebuild = split_output(returned)
        shapes = [leaf.shape for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.dim()]
        outputs, first_indices = {}, dict[Tensor, int]()
        order = [first_indices.setdefault(tensor, index) for index, tensor in enumerate(tensors)]
        for tensor, index in first_indices.items():
            is_computed = index in self.wanted or _is_small(tensor.shape, shapes)
            values = tensor if is_computed else torch.zeros(0, *tensor.shape, dtype=tensor.dtype)
            axes = (
                sorted(range(tensor.dim()), key=tensor.stride, reverse=True) if _is_permuted(tensor) else []
            )
            outputs[index] = Output(values, axes, is_computed, tensor is loss, tensor.requires_grad)
        call_on_host(Returned, rebuild, order, outputs, list(map(number_as_tensor, numbers)))
        return loss

    def call_model(self, batch: Batch) -> Any:
        args, kwargs = batch
        return torch_private.call_plainly(self.model, *args, **kwargs)


def _is_permuted(tensor: Tensor) -> bool:
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size != 1]
    return any(0 < earlier < later for earlier, later in itertools.pairwise(strides))


def _is_small(shape: torch.Size, input_shapes: list[torch.Size]) -> bool:
    """Whether an output has at most one row for each sample, and so no values for padding."""
    if not shape or not input_shapes:
        return not shape
    lengths = [length for other in input_shapes for length in other[1:]]
    return len(shape) <= 2 and shape[0] == input_shapes[0][0] and all(n not in lengths for n in shape[1:])


def split_output(returned: Any) -> tuple[list[Tensor], list[Any], Rebuild]:
    """Return an output's tensors, its numbers from `.item()`, and a function that puts others in their place.

    Pickle does the walk, because an output can be any object, such as a key/value cache.
    """
    splitter = _Splitter(file := io.BytesIO())
    splitter.dump(returned)
    tensors, numbers, kept = splitter.found
    return tensors, numbers, partial(_rebuild, file.getvalue(), tuple(kept))


def _rebuild(pickled: bytes, kept: Sequence[Any], tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Any:
    joiner = _Joiner(io.BytesIO(pickled))  # the bytes never leave this process
    joiner.found = tensors, numbers, kept
    return joiner.load()


class _Splitter(pickle.Pickler):
    KINDS: tuple[Any, ...] = Tensor, SYMBOLIC, (type, FunctionType, nn.Module)  # the last keep their identity

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.found: list[list[Any]] = [[] for _ in self.KINDS]

    def persistent_id(self, value: Any) -> tuple[int, int] | None:
        for number, kind in enumerate(self.KINDS):
            if isinstance(value, kind):
                self.found[number].append(value)
                return number, len(self.found[number]) - 1
        return None


class _Joiner(pickle.Unpickler):
    found: Sequence[Sequence[Any]]

    def persistent_load(self, key: tuple[int, int]) -> Any:
        return self.found[key[0]][key[1]]
