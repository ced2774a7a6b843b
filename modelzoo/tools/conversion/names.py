"""A table of weights' names, read in either direction.

"Ours" is the Model Zoo's side and "theirs" is Hugging Face's. The model's own `state_dict` says which
weights there are, their shapes, and which are tied.
"""

import logging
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
class Name:
    """A layer or one weight. `*` stands for a layer's number, and their name may be several, with spaces."""

    ours: str
    theirs: str
    transposed: bool = False
    third: int | None = None  # of a tensor in which they keep query, key and value together


def find(table: Sequence[Name], name: str) -> Name:
    """The first row that covers this weight, written out for it."""
    for row in table:
        layer = re.escape(row.ours).replace(r"\*", r"(?P<number>\d+)")
        if found := re.fullmatch(rf"(?:model\.)?{layer}(?P<kind>\.weight|\.bias|)", name):
            number = found.groupdict().get("number", "")
            theirs = [each.replace("*", number) + found["kind"] for each in row.theirs.split()]
            return replace(row, ours=name, theirs=" ".join(theirs))
    raise UserError(f"The Hugging Face model has no place for the weight {name}.")


def from_theirs(
    table: Sequence[Name], theirs: Weights, wanted: Mapping[str, torch.Tensor]
) -> tuple[Weights, list[str]]:
    """Those of `wanted` that they have, and their names that are left over."""
    ours: Weights = {}
    used: set[str] = set()
    for tied in ties(wanted):
        rows = [find(table, name) for name in tied]
        present = [key for row in rows for key in row.theirs.split() if key in theirs]
        if not present:
            continue
        for other in present[1:]:
            if not same_values(theirs[present[0]], theirs[other]):
                raise UserError(
                    f"The config ties {other} to {present[0]}, but their values differ. "
                    "Set tie_word_embeddings to false in it."
                )
        used.update(present)
        log.debug("%s -> %s", present[0], ", ".join(tied))
        ours |= dict.fromkeys(tied, _take(theirs[present[0]], rows[0]))
    return {name: ours[name] for name in wanted if name in ours}, [key for key in theirs if key not in used]


def to_theirs(table: Sequence[Name], ours: Weights) -> Weights:
    """A tied weight is one object under each of its names."""
    theirs: Weights = {}
    thirds: dict[str, list[tuple[Name, AnyTensor]]] = defaultdict(list)
    for name, tensor in ours.items():
        row = find(table, name)
        log.debug("%s -> %s", name, row.theirs)
        if row.third is None:
            theirs |= dict.fromkeys(row.theirs.split(), _transpose(tensor) if row.transposed else tensor)
        else:
            thirds[row.theirs].append((row, tensor))
    for key, parts in thirds.items():
        whole = _join([tensor for _, tensor in sorted(parts, key=lambda part: part[0].third or 0)])
        theirs[key] = _transpose(whole) if parts[0][0].transposed else whole
    return theirs


def ties(wanted: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """The names of each weight."""
    names = defaultdict(list)
    for name, tensor in wanted.items():
        names[id(tensor)].append(name)
    return list(names.values())


def _take(tensor: AnyTensor, row: Name) -> AnyTensor:
    whole = _transpose(tensor) if row.transposed else tensor
    if row.third is None or not whole.shape or whole.shape[0] % 3:  # a wrong shape is reported later
        return whole
    rows = whole.shape[0] // 3
    start = rows * row.third
    return LazyTensor(
        (rows, *whole.shape[1:]), whole.dtype, lambda: read(whole)[start : start + rows].clone()
    )


def _transpose(tensor: AnyTensor) -> AnyTensor:
    if len(tensor.shape) != 2:
        return tensor
    return LazyTensor(tuple(tensor.shape)[::-1], tensor.dtype, lambda: read(tensor).T.contiguous())


def _join(parts: list[AnyTensor]) -> AnyTensor:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return LazyTensor(shape, parts[0].dtype, lambda: torch.cat([read(part) for part in parts]))
