"""Clears the drafts that killed jobs left. A job locks its draft before it writes anything into it."""

import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from csrun import locks

FORGOTTEN_SECONDS = 24 * 3600


def clear(drafts: Iterable[Path], *, trust_locks: bool = True) -> None:
    for draft in drafts:
        with suppress(OSError):  # it is finished by now, or another user's
            if _is_abandoned(draft, trust_locks):
                remove = shutil.rmtree if draft.is_dir() else Path.unlink
                remove(draft)


def _is_abandoned(draft: Path, trust_locks: bool) -> bool:
    status = draft.stat()
    is_forgotten = time.time() - status.st_mtime > FORGOTTEN_SECONDS
    has_content = any(draft.iterdir()) if draft.is_dir() else status.st_size > 0
    try:
        return not locks.is_held(draft) and (is_forgotten or (trust_locks and has_content))
    except OSError:  # no locks here
        return is_forgotten
