"""Renames, transposes, reorders, splits and joins weights between the zoo's layout and Hugging Face's.

One table of `WeightName` rows serves both directions. The zoo model's `state_dict` supplies the list of
weights, their shapes, and which of them are tied.
"""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from csrun.checkpoint.lazy import AnyTensor, LazyTensor, read, same_values
from csrun.errors import UserError

log = logging.getLogger(__name__)

Weights = dict[str, AnyTensor]


@dataclass(frozen=True)
class WeightName:
    """The two names of a layer or a weight. `*` is a layer number. `hf` may list several, with spaces."""

    zoo: str
    hf: str
    transposed: bool = False
    qkv_index: int | None = None  # which third it is of Hugging Face's fused query, key and value
    rotary_size: int | None = None  # a head's size, if rotary positions rotate this layer's output


def _find_row(table: Sequence[WeightName], name: str) -> WeightName:
    """Return the first row that matches the weight `name`, with the layer number and suffix filled in."""
    for row in table:
        layer = re.escape(row.zoo).replace(r"\*", r"(?P<number>\d+)")
        if found := re.fullmatch(rf"(?:model\.)?{layer}(?P<kind>\.weight|\.bias|)", name):
            number = found.groupdict().get("number", "")
            hf = [each.replace("*", number) + found["kind"] for each in row.hf.split()]
            return replace(row, zoo=name, hf=" ".join(hf))
    raise UserError(f"The Hugging Face model has no place for the weight {name}.")


def weights_from_hf(
    table: Sequence[WeightName], hf: Weights, expected: Mapping[str, torch.Tensor]
) -> tuple[Weights, list[str]]:
    """Return the `expected` weights that `hf` has, under the zoo's names, and the unused names in `hf`."""
    zoo: Weights = {}
    used: set[str] = set()
    for tied in tied_groups(expected):
        rows = [_find_row(table, name) for name in tied]
        present = [key for row in rows for key in row.hf.split() if key in hf]
        if not present:
            continue
        for other in present[1:]:
            if not same_values(hf[present[0]], hf[other]):
                raise UserError(
                    f"The config ties {other} to {present[0]}, but their values differ. "
                    "Set tie_word_embeddings to false in it."
                )
        used.update(present)
        log.debug("%s -> %s", present[0], ", ".join(tied))
        zoo |= dict.fromkeys(tied, _extract(hf[present[0]], rows[0]))
    return {name: zoo[name] for name in expected if name in zoo}, [key for key in hf if key not in used]


def weights_to_hf(table: Sequence[WeightName], zoo: Weights) -> Weights:
    """Return the weights under Hugging Face's names. Tied weights remain one object."""
    hf: Weights = {}
    qkv_parts: dict[str, list[tuple[WeightName, AnyTensor]]] = defaultdict(list)
    for name, tensor in zoo.items():
        row = _find_row(table, name)
        log.debug("%s -> %s", name, row.hf)
        if row.rotary_size:
            tensor = _reorder_heads(tensor, (row.rotary_size // 2, 2))
        if row.qkv_index is None:
            hf |= dict.fromkeys(row.hf.split(), _transpose(tensor) if row.transposed else tensor)
        else:
            qkv_parts[row.hf].append((row, tensor))
    for key, parts in qkv_parts.items():
        whole = _join([tensor for _, tensor in sorted(parts, key=lambda part: part[0].qkv_index or 0)])
        hf[key] = _transpose(whole) if parts[0][0].transposed else whole
    return hf


def tied_groups(expected: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """Group the names that refer to the same tensor."""
    names = defaultdict(list)
    for name, tensor in expected.items():
        names[id(tensor)].append(name)
    return list(names.values())


def _extract(tensor: AnyTensor, row: WeightName) -> AnyTensor:
    whole = _transpose(tensor) if row.transposed else tensor
    if row.rotary_size:
        return _reorder_heads(whole, (2, row.rotary_size // 2))
    if row.qkv_index is None or not whole.shape or whole.shape[0] % 3:  # a wrong shape is reported later
        return whole
    rows = whole.shape[0] // 3
    start = rows * row.qkv_index
    return LazyTensor(
        (rows, *whole.shape[1:]), whole.dtype, lambda: read(whole)[start : start + rows].clone()
    )


def _transpose(tensor: AnyTensor) -> AnyTensor:
    if len(tensor.shape) != 2:
        return tensor
    return LazyTensor(tuple(tensor.shape)[::-1], tensor.dtype, lambda: read(tensor).T.contiguous())


def _reorder_heads(tensor: AnyTensor, grid: tuple[int, int]) -> AnyTensor:
    """Lay out each head's rows as `grid`, and transpose that.

    The zoo rotates a head's rows 2i and 2i + 1 together, and Hugging Face its rows i and i + size / 2.
    """
    if not tensor.shape or tensor.shape[0] % math.prod(grid):  # a wrong shape is reported later
        return tensor
    return LazyTensor(
        tuple(tensor.shape),
        tensor.dtype,
        lambda: read(tensor).unflatten(0, (-1, *grid)).transpose(1, 2).flatten(0, 2),
    )


def _join(parts: list[AnyTensor]) -> AnyTensor:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return LazyTensor(shape, parts[0].dtype, lambda: torch.cat([read(part) for part in parts]))
