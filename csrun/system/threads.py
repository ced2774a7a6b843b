"""Tracing patches torch and Python for the whole process. This keeps that from a script's other threads."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

TRACING_LOCK = threading.RLock()  # or two threads could undo their patches in the wrong order


def patched_in_this_thread(
    owner: Any, name: str, replacement: Callable[..., Any]
) -> AbstractContextManager[Any]:
    original, thread = getattr(owner, name), threading.get_ident()

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    return patch.object(owner, name, choose)
