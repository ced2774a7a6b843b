"""A tensor whose values are computed only if the script uses them."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from csrun.system import torch_private
from csrun.system.torch_private import tree_map_only

# These read a tensor's memory or show its class, without going through the dispatcher.
_DIRECT = {
    *(Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.numpy, Tensor.tolist),
    *(Tensor.__deepcopy__, Tensor.__reduce_ex__, Tensor.storage, Tensor.untyped_storage),
    *(Tensor.__format__, Tensor.__repr__, Tensor.share_memory_, Tensor.apply_),
}


class LazyTensor(Tensor):
    """Has the layout of `like`, and its own place in autograd. Ops on it give ordinary tensors."""

    _compute: Callable[[], Tensor] | None
    _computed: Tensor

    def __new__(cls, like: Tensor, compute: Callable[[], Tensor]) -> Self:
        tensor = torch_private.tensor_without_memory(cls, like)
        tensor._compute = compute
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.ignoring_tensor_subclasses():
            if func in _DIRECT:
                args = (args[0]._read().detach().requires_grad_(args[0].requires_grad), *args[1:])
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain_args, plain_kwargs = tree_map_only(LazyTensor, LazyTensor._read, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], LazyTensor):
            torch_private.copy_layout(args[0], result)
        return result

    def _read(self) -> Tensor:
        if self._compute:
            with torch_private.outside_any_op():
                values = self._compute()
                self._computed = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype).copy_(
                    values
                )
            self._compute = None
        return self._computed
