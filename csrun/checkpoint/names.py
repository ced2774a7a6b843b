"""Matches a checkpoint's weights to a model's, by name and shape. No values are read."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from csrun.checkpoint.lazy import AnyTensor, shape_of


@dataclass(frozen=True)
class Match:
    """The result of `match_weights`."""

    fitting: dict[str, Any]  # the saved weights that match, by the model's names, in the checkpoint's order
    moved: dict[str, str]  # maps a weight's older name in the checkpoint to its name in the model
    missing: list[str]  # only in the model
    extra: list[str]  # only in the checkpoint
    reshaped: list[str]  # a description of each weight whose shape differs

    def report(self) -> str:
        """Describe the mismatches, one line for each kind. Empty if there are none."""
        kinds = {
            "only in the model": self.missing,
            "only in the checkpoint": self.extra,
            "of another shape": self.reshaped,
        }
        return "".join(f"\n  {kind}: {some(names)}" for kind, names in kinds.items() if names)


def weights_in(content: Any) -> Mapping[str, Any] | None:
    """Find the weights in a checkpoint, which is either a state_dict or has one under `model`."""
    if not isinstance(content, Mapping):
        return None
    if content and all(isinstance(value, AnyTensor) for value in content.values()):
        return content
    return content["model"] if isinstance(content.get("model"), Mapping) else None


def match_weights(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> Match:
    """Match `saved` to `wanted`, the model's `state_dict(keep_vars=True)`, where ties are one object."""
    saved = _with_best_prefix(saved, wanted)
    moved = _wrapped_names(saved, wanted)
    saved = {moved.get(name, name): value for name, value in saved.items()}
    common = {name: value for name, value in saved.items() if name in wanted}
    fitting = {name: value for name, value in common.items() if shape_of(value) == shape_of(wanted[name])}
    loaded = {id(wanted[name]) for name in fitting}  # one name of a tied weight is enough
    return Match(
        fitting,
        moved,
        missing=[name for name in wanted if name not in saved and id(wanted[name]) not in loaded],
        extra=[name for name in saved if name not in wanted],
        reshaped=[
            f"{name} ({shape_of(value)} in the checkpoint, {shape_of(wanted[name])} in the model)"
            for name, value in common.items()
            if name not in fitting
        ],
    )


def some(names: Collection[str], limit: int = 4) -> str:
    """List the first few names, as in "a, b and 7 more"."""
    listed = ", ".join(list(names)[:limit])
    return f"{listed} and {len(names) - limit} more" if len(names) > limit else listed


def _with_best_prefix(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Add or strip the prefix `model.`, whichever lets the most names match."""
    present = {str(name): value for name, value in saved.items() if value is not None}
    candidates = [
        present,
        {name.removeprefix("model."): value for name, value in present.items()},
        {f"model.{name}": value for name, value in present.items()},
    ]
    return max(candidates, key=lambda each: len(each.keys() & wanted) + len(_wrapped_names(each, wanted)))


def _wrapped_names(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, str]:
    """Find the layers that the model has wrapped in another module since the checkpoint was saved.

    A saved `a.weight` maps to the model's `a.b.weight` if no other child of `a` has a `weight`.
    """
    candidates = defaultdict(list)
    for name in wanted:
        parts = name.split(".")
        if len(parts) > 2:
            candidates[".".join([*parts[:-2], parts[-1]])].append(name)
    moved = {}
    for old, (new, *others) in candidates.items():
        is_unmatched = old in saved and old not in wanted and new not in saved
        if is_unmatched and not others and shape_of(saved[old]) == shape_of(wanted[new]):
            moved[old] = new
    return moved
