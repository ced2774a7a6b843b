"""Reads the copy of the params that a run leaves in its model_dir."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from csrun.errors import UserError
from csrun.results.model_dir import ModelDir
from csrun.user_input.yaml_file import read_yaml


def read_saved_params(model_dir: ModelDir, mode: str) -> dict[str, Any]:
    """Return the newest params of this mode, or nothing if there are none that can be read."""
    with suppress(OSError, ValueError, UserError):
        return read_yaml(
            max(model_dir.folder(mode).glob("params_*.yaml"), key=lambda path: path.stat().st_mtime)
        )
    return {}


def params_as_text(model_dir: ModelDir) -> dict[str, str]:
    """Return the params of training, or else of evaluation, by their dotted keys."""
    params = read_saved_params(model_dir, "train") or read_saved_params(model_dir, "eval")
    return {key: text for key, text in _flattened(params, "") if key != "version"}


def _flattened(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flattened(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value if isinstance(value, str) else json.dumps(value, default=str)
