"""Rewrite the generated parts of params.md from the config classes. `make docs` runs this."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from csrun.config.flags import FLAGS
from csrun.config.runconfig import RunConfig
from csrun.optim.config import DEFAULTS, PAIR_KEYS, GroupConfig, OptimizerConfig
from csrun.optim.lr_schedules import SCHEDULERS, SchedulerConfig
from csrun.user_input.keys import (
    IGNORED_INPUT_KEYS,
    IGNORED_MODEL_KEYS,
    IGNORED_OPTIMIZER_KEYS,
    IGNORED_RUN_KEYS,
)
from csrun.user_input.section import spellings
from modelzoo.common.config import InputSection, ModelSection
from modelzoo.common.registry import registry

PAGE = Path(__file__).with_name("params.md")

_PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_TYPE_NAMES = {
    bool: "true, false",
    int: "integer",
    float: "number",
    str: "text",
    Path: "path",
    dict: "mapping",
    SchedulerConfig: "scheduler",
    GroupConfig: "group",
}


def rewritten(page: str) -> str:
    """Return the page with new text between each `<!-- generated: name -->` and its `<!-- end -->`."""
    parts = {
        "shared": _shared,
        "runconfig": _runconfig,
        "optimizer": _optimizer,
        "optimizer_types": _optimizer_types,
        "groups": lambda: _table(GroupConfig, GroupConfig.model_fields),
        "scheduler": lambda: _table(SchedulerConfig, SchedulerConfig.model_fields),
        "scheduler_keys": _scheduler_keys,
        "ignored": _ignored_keys,
        "models": _models,
    }
    return _PART.sub(lambda match: match[1] + "\n".join(parts[match[2]]()).strip() + "\n" + match[3], page)


def _shared() -> Iterator[str]:
    yield from _table(ModelSection, ModelSection.model_fields)
    yield from list(_table(InputSection, InputSection.model_fields))[2:]


def _runconfig() -> Iterator[str]:
    helps = {names.rpartition("--")[2]: text for flags in FLAGS.values() for names, _, text in flags}
    return _table(
        RunConfig, RunConfig.model_fields, {key: text[0].upper() + text[1:] for key, text in helps.items()}
    )


def _optimizer() -> Iterator[str]:
    """Keys without a description belong to particular optimizers, and `_optimizer_types` lists them."""
    return _table(
        OptimizerConfig, [key for key, field in OptimizerConfig.model_fields.items() if field.description]
    )


def _optimizer_types() -> Iterator[str]:
    yield from ("| Type | Keys and defaults |", "|---|---|")
    for kind, defaults in DEFAULTS.items():
        keys = [
            f"{_key(OptimizerConfig, key)} {_value(value)}".strip()
            for key, value in defaults.items()
            if key != "weight_decay"
        ]
        note = "" if "weight_decay" in defaults else "; no weight decay"
        yield f"| {kind} | {', '.join(keys)}{note} |"
    pairs = "; ".join(f"`{pair}` as `{first}` and `{second}`" for pair, (first, second) in PAIR_KEYS.items())
    yield f"\nA pair may also be given as two keys: {pairs}."


def _scheduler_keys() -> Iterator[str]:
    yield from ("| `scheduler` | Needs | Optional keys and defaults |", "|---|---|---|")
    for name, formula in SCHEDULERS.items():
        _, *keys = inspect.signature(formula).parameters.values()
        names = {key.name: f"`{spellings(SchedulerConfig, key.name)[0]}`" for key in keys}
        names["decay_steps"] = "`T`"
        needed = [names[key.name] for key in keys if key.default is key.empty]
        optional = [f"{names[k.name]} {_value(k.default)}".strip() for k in keys if k.default is not k.empty]
        yield f"| {name} | {', '.join(needed)} | {', '.join(optional)} |"


def _ignored_keys() -> Iterator[str]:
    yield from ("| Section | Keys |", "|---|---|")
    yield "| The top level | `csconfig`, `description` |"
    yield f"| `runconfig` | {_keys(IGNORED_RUN_KEYS)}, and any that ends in `_memory_gi` |"
    yield f"| `optimizer` | {_keys(IGNORED_OPTIMIZER_KEYS)} |"
    yield f"| `model` | {_keys(IGNORED_MODEL_KEYS)} |"
    yield f"| `train_input`, `eval_input` | {_keys(IGNORED_INPUT_KEYS)} |"


def _models() -> Iterator[str]:
    """One table for each config class, titled with all the models or data processors that use it."""
    titles: dict[type[BaseModel], list[str]] = {}
    notes: dict[type[BaseModel], list[str]] = {}
    for name in registry.list_models():
        sections = registry.get_config_class(name).model_fields
        [model] = _sections_in(sections["model"].annotation)
        titles.setdefault(model, []).append(name)
        notes[model] = sorted({*notes.get(model, ()), *registry.list_datasetprocessor(name)})
        for inputs in _sections_in(sections["train_input"].annotation):
            if not registry.list_datasetprocessor(name):
                titles.setdefault(inputs, []).append(f"{name} input")
    for name in registry.list_datasetprocessor():
        titles.setdefault(registry.get_datasetprocessor_class(name).config_class, []).append(name)
    waiting = list(titles)
    for section in waiting:  # the list grows as nested sections are found
        for field in section.model_fields.values():
            for inner in _sections_in(field.annotation):
                if inner not in titles:
                    titles[inner] = [inner.__name__]
                    waiting.append(inner)

    shared = ModelSection.model_fields | InputSection.model_fields
    for section, names in titles.items():
        yield f"\n### {', '.join(names)}\n"
        if notes.get(section):
            yield f"Data processors: {', '.join(notes[section])}.\n"
        fields = section.model_fields
        own_keys = [key for key in fields if key not in shared or repr(fields[key]) != repr(shared[key])]
        yield from _table(section, own_keys)
        usual = IGNORED_MODEL_KEYS if issubclass(section, ModelSection) else IGNORED_INPUT_KEYS
        if ignored := getattr(section, "keys_without_effect", frozenset)() - usual:
            yield f"\nAlso accepted, with no effect: {_keys(ignored)}."


def _table(
    section: type[BaseModel], keys: Iterable[str], texts: dict[str, str] | None = None
) -> Iterator[str]:
    yield from ("| Key | Takes | Default | Meaning |", "|---|---|---|---|")
    for key in keys:
        field = section.model_fields[key]
        default = "required" if field.is_required() else _value(field.get_default(call_default_factory=True))
        text = (field.description or (texts or {}).get(key, "")).replace("|", "\\|")
        takes = _accepted_values(field.annotation, field.metadata)
        yield f"| {_key(section, key)} | {takes} | {default} | {text} |"


def _key(section: type[BaseModel], field: str) -> str:
    first, *others = (f"`{key}`" for key in spellings(section, field))
    return f"{first} ({', '.join(others)})" if others else first


def _keys(keys: Iterable[str]) -> str:
    return ", ".join(f"`{key}`" for key in sorted(keys))


def _value(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, float):
        return re.sub(r"e\+?(-?)0?", r"e\1", f"{value:g}")
    if isinstance(value, int) and value > 1 << 17 and value.bit_count() == 1:
        return f"2^{value.bit_length() - 1}"
    return json.dumps(value) if isinstance(value, int) else f"`{value}`"


def _accepted_values(annotation: Any, metadata: Iterable[Any] = ()) -> str:
    """Describe a field's type and bounds in words, such as "integer > 0 or `auto`"."""
    origin = get_origin(annotation)
    parts = [part for part in get_args(annotation) if part is not type(None)]
    if origin is Annotated:
        return _accepted_values(parts[0], [*metadata, *parts[1:]])
    if origin is Literal:
        return ", ".join(map(_value, parts))
    if origin in (list, tuple):
        return f"list of {_accepted_values(parts[0])}"
    if parts and origin is not dict:
        return " or ".join(dict.fromkeys(_accepted_values(part, metadata) for part in parts))
    rules = [rule for item in metadata for rule in (item.metadata if isinstance(item, FieldInfo) else [item])]
    bounds = [
        f"{sign} {_value(getattr(rule, name))}"
        for rule in rules
        for name, sign in _BOUNDS.items()
        if hasattr(rule, name)
    ]
    word = _TYPE_NAMES.get(origin or annotation, annotation.__name__)
    return f"{'anything' if annotation is Any else word} {', '.join(bounds)}".strip()


def _sections_in(annotation: Any) -> list[type[BaseModel]]:
    """The config classes that occur anywhere in a type annotation."""
    if inspect.isclass(annotation) and not get_origin(annotation) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for part in get_args(annotation) for section in _sections_in(part)]


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text()))
