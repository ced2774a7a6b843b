"""Read a YAML file of settings the way its author meant it."""

import re
from pathlib import Path
from typing import Any

import yaml

from csrun.errors import UserError

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 200_000  # counted with every alias written out

# Text pasted from a web page brings these where YAML wants a plain space: at a word's ends, or after : or -.
_ODD_SPACE = r"[\xa0\u2000-\u200b\u202f\u3000]"
_MISPLACED_SPACE = re.compile(rf"(?:^-?|:){_ODD_SPACE}|{_ODD_SPACE}(?:$|#)")


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in the file, which is empty for an empty file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a file of settings.")
    try:
        data = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        raise UserError(f"{path}, {_describe(error)}.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{path} is not YAML text ({error.reason} at position {error.position}). Save it as UTF-8."
        ) from None
    if data is None:
        return {}
    if not isinstance(data, dict):
        raise UserError(f"{path} must consist of 'key: value' lines, with a space after each colon.")
    return data


def _describe(error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark or error.context_mark
    text = f"line {mark.line + 1 if mark else 1}: {error.problem}"
    if "'\\t'" in text:
        return f"{text}. Indent with spaces, not tabs"
    if error.context and error.context_mark:
        return f"{text} ({error.context} on line {error.context_mark.line + 1})"
    return text


def _fault(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """Checks each node as it is composed, so that nothing past a limit is ever built."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # values and levels in each finished node

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if _MISPLACED_SPACE.search(token.value):
            problem = f"{token.value[:40]!r} has a no-break or other special space. Type a plain one"
            raise _fault(problem, token.start_mark)
        return token

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self._depth += 1
        self._check_limits(0, self._depth, event.start_mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            if node not in self._extents:
                raise _fault(f"the alias *{event.anchor} lies inside its own anchor", event.start_mark)
            return node

        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
            children = [child for pair in node.value for child in pair]
        values = 1 + sum(self._extents[child][0] for child in children)
        levels = 1 + max((self._extents[child][1] for child in children), default=0)
        self._check_limits(values, levels, event.start_mark)
        self._extents[node] = values, levels
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # how PyYAML fails on `!!int x` and its like
            kind = node.tag.rpartition(":")[2]
            raise _fault(f"{str(node.value)[:40]!r} is not a valid {kind}", node.start_mark) from None

    @staticmethod
    def _check_limits(values: int, levels: int, mark: Any) -> None:
        if levels > MAX_DEPTH:
            raise _fault(f"the nesting is deeper than the limit of {MAX_DEPTH} levels", mark)
        if values > MAX_VALUES:
            raise _fault(f"this expands to more than the limit of {MAX_VALUES:,} values", mark)


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    """A line that is merely repeated leaves no doubt, and some of the Model Zoo's own files have one."""
    firsts: dict[str, tuple[int, Any]] = {}
    for key, value in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            continue
        content = (value.tag, value.value) if isinstance(value, yaml.ScalarNode) else object()
        line, first = firsts.setdefault(key.value, (key.start_mark.line + 1, content))
        if first != content:
            raise _fault(
                f"the key '{key.value}' is given twice, first on line {line}. Keep one", key.start_mark
            )


# YAML 1.1 wants both a dot and a signed exponent in a float, which nobody types in a learning rate.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
# No setting is a date, but folders and labels are often named after one.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
