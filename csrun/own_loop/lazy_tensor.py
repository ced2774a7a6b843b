"""A tensor whose values are computed only if the script uses them."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from csrun.system import torch_private
from csrun.system.torch_private import tree_map_only

_PROPERTIES = ("device", "dtype", "grad_fn", "is_cpu", "is_cuda", "layout", "ndim", "requires_grad", "shape")
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.__len__, Tensor.dim, Tensor.is_floating_point, Tensor.numel, Tensor.size),
}


class LazyTensor(Tensor):
    """Has a shape, a dtype and a place in autograd. Any other use gets an ordinary tensor in its place."""

    _compute: Callable[[], Tensor] | None
    _computed: Tensor
    _plain: Tensor | None

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, compute: Callable[[], Tensor]) -> Self:
        tensor = torch_private.tensor_without_memory(cls, shape, dtype)
        tensor._compute, tensor._plain = compute, None
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.ignoring_tensor_subclasses():
            if func not in _NEEDS_NO_VALUES:
                args, kwargs = tree_map_only(LazyTensor, LazyTensor._as_plain, (args, kwargs))
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Serve the calls that bypass `__torch_function__`, such as `torch.tensor(lazy)`."""
        args, kwargs = tree_map_only(LazyTensor, LazyTensor._read, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _read(self) -> Tensor:
        if self._compute:
            self._computed, self._compute = self._compute(), None
        return self._computed

    def _as_plain(self) -> Tensor:
        if self._plain is None:
            with torch.inference_mode(False):  # with gradients, which a later use may need
                self._plain = _Read.apply(self)
        return self._plain


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyTensor) -> Tensor:
        return lazy._read().detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]
