"""Stops a model's constructor once its weights are plainly too large, before the kernel would."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from csrun.errors import UserError


class TooLarge(UserError):
    pass


@contextmanager
def weights_within(limit: int) -> Iterator[None]:
    seen: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()
    made = 0

    def count(_: nn.Module, __: str, weight: nn.Parameter) -> None:
        nonlocal made
        if id(weight) not in seen and weight.is_cpu and not nn.parameter.is_lazy(weight):
            seen[id(weight)] = weight
            made += weight.numel() * weight.itemsize
        if made > limit:
            raise TooLarge(
                f"The model's weights take over {limit / 2**30:.1f} GiB, which is all the memory that this "
                "job has. Check the sizes in the params, or train it on CSX, which can stream them."
            )

    with register_module_parameter_registration_hook(count):
        yield
