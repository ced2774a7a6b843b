"""Read a YAML file of settings the way its author meant it."""

import logging
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from csrun.errors import UserError

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_VALUES = 200_000  # counted with every alias written out
MAX_CHARACTERS = 16 << 20  # likewise
MAX_NUMBER_LENGTH = 100
_MAX_WARNINGS = 10

# Text pasted from a web page brings these where YAML wants a plain space: at a word's ends, or after : or -.
_ODD_SPACE = r"[\xa0\u2000-\u200b\u202f\u3000]"
_MISPLACED_SPACE = re.compile(rf"(?:^-?|:){_ODD_SPACE}|{_ODD_SPACE}(?:$|#)")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # which an escape can spell, but no path or log can hold
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_EXPONENT = re.compile(r"[-+]?(\d++(\.\d*+)?|\.\d++)[eE][-+]?\d+$")


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in the file, which is empty for an empty file."""
    try:
        content = _read_start(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a file of settings.")
    try:
        loader = _Loader(content)
        data = loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        raise UserError(f"{path}, {_describe(error)}.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{path} is not YAML text ({error.reason} at position {error.position}). Save it as UTF-8."
        ) from None
    for remark in loader.repeats[:_MAX_WARNINGS]:
        log.warning(f"{path}, {remark}.")
    if data is None:
        return {}
    if not isinstance(data, dict):
        raise UserError(f"{path} must consist of 'key: value' lines, with a space after each colon.")
    return data


def _read_start(path: Path) -> bytes:
    """A pipe is welcome, as in `--params <(...)`, but nothing waits for one to get a writer."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        if file.isatty():
            raise UserError(f"{path} is a terminal. Name a YAML file.")
        os.set_blocking(file.fileno(), True)
        content = file.read(MAX_BYTES + 1)
        if not content and stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
            raise UserError(f"{path} is a pipe that nothing was written to. Name a YAML file.")
    return content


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


class _Extent(NamedTuple):
    values: int
    characters: int
    levels: int


class Dumper(yaml.SafeDumper):
    """Quotes text such as `1e-3`, which `read_yaml` would take for a number."""


class _Loader(yaml.SafeLoader):
    """Checks each node as it is composed, so that nothing past a limit is ever built."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = self._values = self._characters = 0
        self._extents: dict[yaml.Node, _Extent] = {}  # of each finished node
        self.repeats: list[str] = []

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):  # how PyYAML fails on "\UFFFFFFFF"
            raise _fault("an escape or a directive holds an impossible number", self.get_mark()) from None

    def scan_plain(self) -> Any:
        token = super().scan_plain()
        if _MISPLACED_SPACE.search(token.value):
            problem = f"{token.value[:40]!r} has a no-break or other special space. Type a plain one"
            raise _fault(problem, token.start_mark)
        return token

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        values, characters = self._values, self._characters
        if isinstance(event, yaml.AliasEvent):
            node: Any = super().compose_node(parent, index)
            if node not in self._extents:
                raise _fault(f"the alias *{event.anchor} lies inside its own anchor", event.start_mark)
            self._add(self._extents[node], event.start_mark)
            return node

        self._add(_Extent(1, len(getattr(event, "value", "")), 1), event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            self.repeats += _repeated_keys(node)
            children = [child for pair in node.value for child in pair]
        elif isinstance(node, yaml.ScalarNode):
            _check_scalar(node)
        levels = 1 + max((self._extents[child].levels for child in children), default=0)
        self._extents[node] = _Extent(self._values - values, self._characters - characters, levels)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):  # how PyYAML fails on `!!int x`
            kind = node.tag.rpartition(":")[2]
            shown = repr(node.value[:40]) if isinstance(node, yaml.ScalarNode) else "this"
            raise _fault(f"{shown} is not a valid {kind}", node.start_mark) from None

    def _add(self, extent: _Extent, mark: Any) -> None:
        self._values += extent.values
        self._characters += extent.characters
        if self._depth + extent.levels > MAX_DEPTH:
            raise _fault(f"the nesting is deeper than the limit of {MAX_DEPTH} levels", mark)
        if self._values > MAX_VALUES:
            raise _fault(f"this expands to more than the limit of {MAX_VALUES:,} values", mark)
        if self._characters > MAX_CHARACTERS:
            raise _fault(f"this expands to more than the limit of {MAX_CHARACTERS:,} characters", mark)


def _check_scalar(node: yaml.ScalarNode) -> None:
    text, mark = node.value, node.start_mark
    if found := _NOT_TEXT.search(text):
        raise _fault(f"{found[0]!a} is not a character. For a backslash, use single quotes", mark)
    if node.tag in _NUMBER_TAGS and len(text) > MAX_NUMBER_LENGTH:
        raise _fault(f"a number is longer than the limit of {MAX_NUMBER_LENGTH} characters", mark)
    if node.tag in _NUMBER_TAGS and re.fullmatch(r"[-+]?0+[1-7][0-7]+", text):
        log.warning(f"YAML reads {text} on line {mark.line + 1} as the octal number {int(text, 8)}.")


def _repeated_keys(mapping: yaml.MappingNode) -> Iterator[str]:
    """Only another value is refused: some of the Model Zoo's own files repeat a line."""
    firsts: dict[str, tuple[int, Any]] = {}
    for key, value in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            continue
        content = (value.tag, value.value) if isinstance(value, yaml.ScalarNode) else object()
        if key.value not in firsts:
            firsts[key.value] = key.start_mark.line + 1, content
            continue
        line, first = firsts[key.value]
        problem = f"the key '{key.value}' is given twice, first on line {line}. Keep one"
        if first != content:
            raise _fault(problem, key.start_mark)
        yield f"line {key.start_mark.line + 1}: {problem}"


# YAML 1.1 wants both a dot and a signed exponent in a float, which nobody types in a learning rate.
for _kind in (_Loader, Dumper):
    _kind.add_implicit_resolver(_NUMBER_TAGS[1], _EXPONENT, list("-+.0123456789"))
# No setting is a date, but folders and labels are often named after one.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.yaml_constructors["tag:yaml.org,2002:str"])
