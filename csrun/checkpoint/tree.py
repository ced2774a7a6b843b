"""Flattens nested state into a list of leaves and a JSON spec, and rebuilds it from them."""

import json
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from csrun.checkpoint.errors import FormatError

MAX_DEPTH = 100

Spec = dict[str, Any]
_LEAF: Spec = {"type": None, "context": None, "children_spec": []}
_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    "collections.OrderedDict": OrderedDict,
    "builtins.dict": dict,
    "builtins.list": list,
    "builtins.tuple": tuple,
}


def flatten(state: Any) -> tuple[list[Any], list[tuple[str, Any]]]:
    """Return the spec, and each leaf with its dotted path, depth first. Two leaves may have the same path."""
    leaves: list[tuple[str, Any]] = []

    def visit(value: Any, path: tuple[str, ...]) -> Spec:
        _check_depth(path)
        if isinstance(value, Mapping):
            for key in value:
                if not isinstance(key, str | int | float | None):
                    raise FormatError(
                        f"the key {key!r} in '{'.'.join(path)}' is a {type(key).__name__}. "
                        "Use strings or numbers as keys."
                    )
            kind = "collections.OrderedDict" if isinstance(value, OrderedDict) else "builtins.dict"
            context, items = list(value), list(value.items())
        elif isinstance(value, list | tuple):
            kind = "builtins.list" if isinstance(value, list) else "builtins.tuple"
            context, items = None, list(enumerate(value))
        else:
            leaves.append((".".join(path), value))
            return _LEAF
        children = [visit(child, (*path, str(key))) for key, child in items]
        return {"type": kind, "context": json.dumps(context), "children_spec": children}

    return [None, json.dumps([1, visit(state, ())])], leaves


def unflatten(spec: list[Any], read_leaf: Callable[[str], Any]) -> Any:
    """Rebuild the state, calling `read_leaf` with each dotted path in the order that `flatten` gave."""
    _preview, tree = spec
    _version, root = json.loads(tree)
    return _rebuild(root, (), read_leaf)


def _rebuild(node: Spec, path: tuple[str, ...], read_leaf: Callable[[str], Any]) -> Any:
    _check_depth(path)
    if node["type"] is None:
        return read_leaf(".".join(path))
    container = _CONTAINERS.get(node["type"])
    if container is None:
        raise FormatError(
            f"'{'.'.join(path)}' is a {node['type']}; only dicts, lists and tuples can be read."
        )
    children, is_sequence = node["children_spec"], container in (list, tuple)
    keys = range(len(children)) if is_sequence else json.loads(node["context"])
    values = [
        _rebuild(child, (*path, str(key)), read_leaf) for key, child in zip(keys, children, strict=True)
    ]
    return container(values if is_sequence else zip(keys, values, strict=True))


def _check_depth(path: tuple[str, ...]) -> None:
    if len(path) > MAX_DEPTH:
        raise FormatError(f"'{path[0]}' contains itself or is nested more than {MAX_DEPTH} levels deep.")
