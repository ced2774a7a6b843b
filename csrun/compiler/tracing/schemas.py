"""What an operator's schema and tags say of a call: its arguments, what it changes, and whether it draws."""

from functools import cache
from typing import Any

import torch

from csrun.errors import UserError
from csrun.system import torch_private

aten = torch.ops.aten


def by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        argument.name: args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(torch_private.schema_of(func).arguments)
    }


def written_arguments(func: Any, named: dict[str, Any]) -> tuple[str, ...]:
    names = [
        a.name for a in torch_private.schema_of(func).arguments if a.alias_info and a.alias_info.is_write
    ]
    if func is aten.native_batch_norm.default and named["training"]:
        names = ["running_mean", "running_var"]  # its schema keeps quiet about them
    if any(isinstance(named[name], list | tuple) for name in names):
        raise UserError("It changes a list of tensors in place. Loop over them instead.")
    return tuple(name for name in names if named[name] is not None)


@cache
def functional_form(func: Any) -> Any:
    """The operator that returns what the in-place `func` writes, if there is one."""
    name = torch_private.schema_of(func).name
    if not (name.startswith("aten::") and name.endswith("_")) or torch.Tag.inplace_view in func.tags:
        return None
    stem = name.removeprefix("aten::").removesuffix("_")
    wanted = [(argument.name, argument.type) for argument in torch_private.schema_of(func).arguments]
    for packet in filter(None, (getattr(aten, stem + end, None) for end in ("", "_functional"))):
        for candidate in (getattr(packet, overload) for overload in packet.overloads()):
            schema = torch_private.schema_of(candidate)
            if not schema.is_mutable and [(a.name, a.type) for a in schema.arguments] == wanted:
                return candidate
    return None


def draw_number(func: Any, named: dict[str, Any]) -> int | None:
    if torch.Tag.nondeterministic_seeded not in func.tags or named.get("dropout_p") == 0:
        return None
    if named.get("generator") is not None:
        raise UserError("It draws from its own torch.Generator. Use torch's default one, or a buffer.")
    # Taken from the real generator, so that a checkpointed block, which rewinds it, repeats its masks.
    return int(torch.randint(2**62, ()))
