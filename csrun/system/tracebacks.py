"""Tracebacks that show the user's code, and not the frames of csrun that lead to it."""

import contextlib
import traceback
from pathlib import Path
from types import TracebackType

_ROOT = Path(__file__).parents[2]
_OURS = (f"{_ROOT}/csrun/", f"{_ROOT}/modelzoo/common/pytorch/run_utils.py")
_WRAPPERS = ("/torch/nn/modules/module.py", contextlib.__file__)
_TRACING = ("/torch/_subclasses/", "/torch/utils/_stats.py", "/torch/_ops.py", "/torch/_compile.py")


def user_traceback(whole: TracebackType | None) -> TracebackType | None:
    """Return the traceback without our frames. If one of ours raised, that may be our bug, so it is whole."""
    entries = []
    entry = whole
    while entry:
        entries.append((entry, entry.tb_frame.f_code.co_filename))
        entry = entry.tb_next
    if not entries or entries[-1][1].startswith(_OURS):
        return whole
    kept = None
    for entry, file in reversed(entries):
        if not (file.startswith(_OURS) or any(part in file for part in (*_WRAPPERS, *_TRACING))):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept or whole


def format_user_traceback(error: BaseException) -> str:
    return "".join(
        traceback.format_exception(type(error), error, user_traceback(error.__traceback__))
    ).rstrip()
