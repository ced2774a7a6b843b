"""Compares two checkpoints, with only two tensors in memory at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from csrun import checkpoint
from csrun.checkpoint.errors import FormatError
from csrun.checkpoint.lazy import AnyTensor, read
from csrun.checkpoint.tree import flatten
from csrun.errors import UserError
from modelzoo.tools.conversion import hugging_face


def differences(left: Path, right: Path, *, exact: bool) -> Iterator[str]:
    first, second = _entries(left), _entries(right)
    for key in {**first, **second}:
        if key not in first or key not in second:
            yield f"{key}: only in {left if key in first else right}"
        elif _describe(first[key]) != _describe(second[key]):
            yield f"{key}: {_describe(first[key])} and {_describe(second[key])}"
        elif isinstance(first[key], AnyTensor) and (
            difference := _value_difference(read(first[key]), read(second[key]), exact)
        ):
            yield f"{key}: {difference}"


def _entries(path: Path) -> dict[str, Any]:
    load = hugging_face.read_weights if hugging_face.is_hf_only(path) else checkpoint.load_lazily
    content = load(path)
    try:
        return dict(flatten(content)[1])
    except FormatError as error:
        raise UserError(f"Cannot compare {path}: {error}") from None


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, AnyTensor) else repr(value)


def _value_difference(first: torch.Tensor, second: torch.Tensor, exact: bool) -> str | None:
    first, second = (each.detach().to_dense() for each in (first, second))
    if first.dtype.itemsize == 1:  # torch cannot compare float8
        first, second = first.float(), second.float()
    equal = (first == second) | (first.isnan() & second.isnan())
    if not exact and (first.is_floating_point() or first.is_complex()):
        equal |= torch.isclose(first, second)
    if equal.all():
        return None
    wide = torch.complex128 if first.is_complex() else torch.float64
    gaps = (first[~equal].to(wide) - second[~equal].to(wide)).abs()
    return f"{len(gaps)} of {first.numel()} values differ, by up to {gaps.max():.3g}"
