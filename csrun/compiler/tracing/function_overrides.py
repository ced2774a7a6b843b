"""Calls that never reach the dispatcher as they are, spelled so that they do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from csrun.errors import UserError
from csrun.system import interrupts
from csrun.system.torch_private import tree_flatten, tree_leaves, tree_map_only, tree_unflatten


class FunctionOverrides(TorchFunctionMode):
    """The model keeps its real weights while it is traced, so no read of their values may slip past.

    The mode's presence also turns off the inference fast paths of torch.nn.
    """

    def __init__(self, rebind: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self._rebind = rebind

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._rebind(*args)
        if func is Tensor.tolist:
            return _items(args[0])
        if func in (Tensor.numpy, Tensor.__array__):
            raise UserError("It hands a tensor to NumPy, which is not compiled. Use torch's ops.")
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and _lists_tensors(args[-1:]):
            dtype = kwargs.get("dtype") or (args[0].dtype if func is Tensor.new_tensor else None)
            return _stacked(args[-1]).to(dtype=dtype)
        if func is nn.functional.embedding:
            kwargs["sparse"] = False
        with interrupts.deferred():  # torch aborts on what some of its calls back to Python raise
            return func(*args, **kwargs)


def _items(tensor: Tensor) -> Any:
    return list(map(_items, tensor.unbind())) if tensor.dim() else tensor.item()


def _lists_tensors(args: Sequence[Any]) -> bool:
    return any(isinstance(arg, list | tuple) for arg in args) and any(map(torch.is_tensor, tree_leaves(args)))


def _stacked(nested: Any) -> Tensor:
    if isinstance(nested, list | tuple):
        return torch.stack(list(map(_stacked, nested)))
    return nested.detach().reshape(()) if isinstance(nested, Tensor) else torch.full((), nested)


def both_branches(choice: Any, if_true: Any, if_false: Any, operands: Any = ()) -> Any:
    """torch.cond."""
    if not isinstance(choice, Tensor):
        return (if_true if choice else if_false)(*operands)
    choice = choice.reshape(()).bool()
    with _GradientsOnlyIf(choice):
        results, spec = tree_flatten(if_true(*operands))
    with _GradientsOnlyIf(~choice):
        others = tree_leaves(if_false(*operands))
    return tree_unflatten([torch.where(choice, *pair) for pair in zip(results, others, strict=True)], spec)


class _GradientsOnlyIf(TorchFunctionMode):
    """Keeps a NaN in the branch that is not taken out of the gradients of what it reads."""

    def __init__(self, taken: Tensor) -> None:
        super().__init__()
        self._taken, self._own = taken, set[Any]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def guarded(x: Tensor) -> Tensor:
            return torch.where(self._taken, x, x.detach()) if x.requires_grad and x not in self._own else x

        args, kwargs = tree_map_only(Tensor, guarded, (args, kwargs or {}))
        result = func(*args, **kwargs)
        self._own.update(filter(torch.is_tensor, tree_leaves(result)))
        return result
