"""The labels and colours of layers and stages, shared by the reports and the placement picture."""

from collections.abc import Sequence
from html import escape

from csrun.plan.plan import Plan, Stage
from csrun.user_input.messages import printable

_COLOURS = ("#8ec3f0", "#ffc27d", "#93d9b0", "#f4a3b4", "#c2b0f0", "#f0e08a", "#86d6dc", "#d9b89c")


def stage_colour(stage: int) -> str:
    return _COLOURS[stage % len(_COLOURS)]


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def layers_of(plan: Plan, stage: Stage, names: Sequence[str] = ()) -> str:
    """Name a stage's layers, as in "fc1 to fc3". `names` replaces the regions' full names."""
    names = names or [region.name for region in plan.regions]
    first, last = names[stage.first_region], names[stage.first_region + stage.num_regions - 1]
    return first if stage.num_regions == 1 else f"{first} to {last}"


def short_names(plan: Plan) -> list[str]:
    """The regions' names without their common prefix, such as "model.". None is cut to a bare number."""
    paths = [region.name.split(".") for region in plan.regions]
    while all(len(path) > 1 and path[0] == paths[0][0] and not path[1].isdigit() for path in paths):
        paths = [path[1:] for path in paths]
    return [".".join(path) for path in paths]


def escaped(text: str) -> str:
    return escape(printable(text))
