"""--set section.key=value, which changes any key of the params."""

import logging
from typing import Any

from csrun.errors import UserError
from csrun.user_input.messages import did_you_mean
from csrun.user_input.yaml_file import parse_value

log = logging.getLogger(__name__)


def apply_override(params: dict[str, Any], text: str) -> dict[str, Any]:
    """Return the params with one value changed. A number in the path picks an entry of a list."""
    path, equals, value = text.partition("=")
    keys = path.strip().split(".")
    if not equals or len(keys) < 2 or not all(keys):
        raise UserError(f"--set {text}: write section.key=value, as in optimizer.learning_rate=1e-3.")
    return _with_value(params, keys, 0, parse_value(value, f"--set {text}"))


def _with_value(parent: Any, keys: list[str], depth: int, value: Any) -> Any:
    """Copy each level, since YAML aliases let two sections share one dict."""
    if depth == len(keys):
        return value
    key, flag, above = keys[depth], f"--set {'.'.join(keys)}", ".".join(keys[:depth])
    if isinstance(parent, list):
        if not (key.isdecimal() and int(key) < len(parent)):
            raise UserError(
                f"{flag}: {above} is a list of {len(parent)}. Pick an entry by its number, from 0."
            )
        changed = _with_value(parent[int(key)], keys, depth + 1, value)
        return [*parent[: int(key)], changed, *parent[int(key) + 1 :]]
    if not isinstance(parent, dict | None):
        raise UserError(f"{flag}: {above} is {parent!r}, which has no keys. Set all of it, as in {{a: 1}}.")
    parent = parent or {}
    # The keys of these sections are the user's, so nothing else may notice a typo.
    is_open = keys[0] != "runconfig" and depth > 0
    if is_open and key not in parent and (hint := did_you_mean(key, map(str, parent))):
        log.warning(f"{flag}: the params have no {key} in {above}, so it is added.{hint}")
    return parent | {key: _with_value(parent.get(key), keys, depth + 1, value)}
