"""Which of a checkpoint's weights are which of a model's. Only names and shapes are looked at."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from csrun.checkpoint.lazy import AnyTensor, shape_of


@dataclass(frozen=True)
class Match:
    fitting: dict[str, Any]  # under the model's names, in the checkpoint's order
    moved: dict[str, str]  # from an older name to the model's
    missing: list[str]
    extra: list[str]
    reshaped: list[str]

    def report(self) -> str:
        """A line for each kind of difference."""
        kinds = {
            "only in the model": self.missing,
            "only in the checkpoint": self.extra,
            "of another shape": self.reshaped,
        }
        return "".join(f"\n  {kind}: {some(names)}" for kind, names in kinds.items() if names)


def weights_in(content: Any) -> Mapping[str, Any] | None:
    """A checkpoint is a state_dict, or has one under `model`."""
    if not isinstance(content, Mapping):
        return None
    if content and all(isinstance(value, AnyTensor) for value in content.values()):
        return content
    return content["model"] if isinstance(content.get("model"), Mapping) else None


def match_weights(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> Match:
    """`wanted` is the model's `state_dict(keep_vars=True)`, in which tied weights are one object."""
    saved = _with_best_prefix(saved, wanted)
    moved = _moved_inwards(saved, wanted)
    saved = {moved.get(name, name): value for name, value in saved.items()}
    shared = {name: value for name, value in saved.items() if name in wanted}
    fitting = {name: value for name, value in shared.items() if shape_of(value) == shape_of(wanted[name])}
    loaded = {id(wanted[name]) for name in fitting}  # one name of a tied weight is enough
    return Match(
        fitting,
        moved,
        missing=[name for name in wanted if name not in saved and id(wanted[name]) not in loaded],
        extra=[name for name in saved if name not in wanted],
        reshaped=[
            f"{name} ({shape_of(value)} in the checkpoint, {shape_of(wanted[name])} in the model)"
            for name, value in shared.items()
            if name not in fitting
        ],
    )


def some(names: Collection[str], limit: int = 4) -> str:
    return ", ".join(list(names)[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _with_best_prefix(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Add or strip the prefix `model.`, whichever lets the most names match."""
    present = {str(name): value for name, value in saved.items() if value is not None}
    candidates = [
        present,
        {name.removeprefix("model."): value for name, value in present.items()},
        {f"model.{name}": value for name, value in present.items()},
    ]
    return max(candidates, key=lambda each: len(each.keys() & wanted) + len(_moved_inwards(each, wanted)))


def _moved_inwards(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, str]:
    """A layer that has since been wrapped: `a.weight` is `a.b.weight`, if that is all that `a` holds."""
    inside = defaultdict(list)
    for name in wanted:
        parts = name.split(".")
        if len(parts) > 2:
            inside[".".join([*parts[:-2], parts[-1]])].append(name)
    return {
        old: new[0]
        for old, new in inside.items()
        if old in saved and old not in wanted and len(new) == 1 and new[0] not in saved
        if shape_of(saved[old]) == shape_of(wanted[new[0]])
    }
