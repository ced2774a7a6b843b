"""Makes `print` in a traced `forward` show each batch's values.

Formatting a value gives a placeholder. A `print` whose text has placeholders becomes a host call that fills
them in. If the user's code sends one anywhere else, such as to a log or a file, the model is not compiled.
"""

import builtins
import logging
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from csrun.compiler.tracing.origins import current_line, is_framework_file
from csrun.compiler.tracing.symbols import SYMBOLIC, depends_on_values, number_as_tensor
from csrun.errors import CannotCompile
from csrun.model_api.host_calls import call_on_host
from csrun.system.threads import patched_in_this_thread
from csrun.system.torch_private import tree_leaves

_PLACEHOLDER = "<value {}, which csrun does not have while it compiles>"
_INSTALLED = sysconfig.get_path("purelib")
_PATTERN = re.compile(_PLACEHOLDER.format(r"(\d+)"))


class PrintRecorder:
    def __init__(self) -> None:
        self._values: list[tuple[Tensor, bool, str | None]] = []  # see `_print_with_values`
        self._unprinted: dict[int, str] = {}  # the user's line that formatted each
        self._print, self._is_printing = print, False

    @contextmanager
    def recording(self) -> Iterator[None]:
        handle = logging.Logger.handle

        def handle_record(logger: logging.Logger, record: logging.LogRecord) -> None:
            if any(map(_has_no_value, tree_leaves(record.args))) or _PATTERN.search(str(record.msg)):
                raise _not_printed(current_line())
            handle(logger, record)

        with ExitStack() as stack:
            stack.enter_context(patched_in_this_thread(builtins, "print", self._record_print))
            stack.enter_context(patched_in_this_thread(logging.Logger, "handle", handle_record))
            for kind in (torch.Tensor, *SYMBOLIC):
                for name in ("__format__", "__repr__"):
                    stack.enter_context(
                        patched_in_this_thread(kind, name, self._formatter(getattr(kind, name)))
                    )
            yield
        if self._unprinted:
            raise _not_printed(next(iter(self._unprinted.values())))

    def _formatter(self, original: Callable[..., str]) -> Callable[..., str]:
        def to_text(value: Any, spec: str | None = None, **options: Any) -> str:
            file = sys._getframe(2).f_code.co_filename
            if is_framework_file(file) and not self._is_printing:
                return original(value, **options) if spec is None else original(value, spec)
            if not _has_no_value(value):  # a size that varies; this adds a guard on it
                return format(value.node.pytype(value), spec or "")
            is_tensor = isinstance(value, Tensor)
            is_library = file.startswith(_INSTALLED)
            if (
                is_library
                and is_tensor
                and spec is not None
                and (value.dim(), value.dtype) == (0, torch.int64)
            ):
                return format(int(value), spec)  # as in `self[f"expert_{index}"]`
            self._values.append((value.clone() if is_tensor else number_as_tensor(value), is_tensor, spec))
            # A library formats messages for errors that it may never raise.
            if not (is_library or self._is_printing):
                self._unprinted[len(self._values)] = current_line()
            return _PLACEHOLDER.format(len(self._values))

        return to_text

    def _record_print(self, *args: Any, sep: str | None = None, file: Any = None, **options: Any) -> None:
        if file not in (None, sys.stdout, sys.stderr):
            raise CannotCompile(
                f"The model prints to a file at {current_line()}. Do that outside its forward."
            )
        self._is_printing = True
        try:
            text = (" " if sep is None else sep).join(map(str, args))
        finally:
            self._is_printing = False
        parts = _PATTERN.split(text)
        if len(parts) == 1:
            return self._print(text, file=file, **options)
        numbers = list(map(int, parts[1::2]))
        for number in numbers:
            self._unprinted.pop(number, None)
        return call_on_host(
            _print_with_values,
            parts[::2],
            [self._values[n - 1] for n in numbers],
            file is sys.stderr,
            **options,
        )


def _has_no_value(value: Any) -> bool:
    return isinstance(value, Tensor) or depends_on_values(value)


def _not_printed(place: str) -> CannotCompile:
    return CannotCompile(
        f"The model turns a tensor's value into text at {place}. To have that compiled, show the text with "
        "`print`, or make it outside forward."
    )


def _print_with_values(
    texts: list[str], values: list[tuple[Tensor, bool, str | None]], to_stderr: bool, **options: Any
) -> None:
    """Each value says whether it was a tensor or a number, and has its format, or None for `repr`."""
    line = texts[0]
    for (tensor, is_tensor, spec), text in zip(values, texts[1:], strict=True):
        value = tensor if is_tensor else tensor.item()
        line += (repr(value) if spec is None else format(value, spec)) + text
    print(line, file=sys.stderr if to_stderr else None, **options)
