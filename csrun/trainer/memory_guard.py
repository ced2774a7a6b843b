"""Stops a model's constructor with a clear error before its weights get the process killed for memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from csrun.errors import UserError


class TooLarge(UserError):
    """The weights that were created so far exceed the limit."""


@contextmanager
def weights_within(limit: int) -> Iterator[None]:
    seen: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()
    total_bytes = 0

    def count(_: nn.Module, __: str, weight: nn.Parameter) -> None:
        nonlocal total_bytes
        if id(weight) not in seen and weight.is_cpu and not nn.parameter.is_lazy(weight):
            seen[id(weight)] = weight
            total_bytes += weight.numel() * weight.itemsize
        if total_bytes > limit:
            raise TooLarge(
                f"The model's weights take over {limit / 2**30:.1f} GiB, which is all the memory that this "
                "job has. Check the sizes in the params, or train it on CSX, which can stream them."
            )

    with register_module_parameter_registration_hook(count):
        yield
