"""Makes a model's random ops deterministic, so that two executors can be compared."""

from typing import Any

import torch
from torch import Tensor

from csrun.system.torch_private import TorchDispatchMode, disable_dispatch_modes, tree_map_only

aten = torch.ops.aten


class FixedNoise(TorchDispatchMode):
    """A dispatch mode that turns dropout off and makes other random ops return the same values each time."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or "attention" in func.name():
            return func(*args, **kwargs)
        if func is aten.bernoulli_.float:  # dropout divides its mask by p, so a mask of p changes nothing
            return args[0].fill_(args[1] if len(args) > 1 else 0.5)
        if func is aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        with disable_dispatch_modes(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            # Tensors have no values while tracing, so the noise must not depend on them.
            constant_args = tree_map_only(Tensor, lambda x: torch.full(x.shape, 0.5, dtype=x.dtype), args)
            noise = func(*constant_args, **kwargs)
        is_in_place = func.name().partition(".")[0].endswith("_")
        return args[0].copy_(noise) if is_in_place else noise.clone()
