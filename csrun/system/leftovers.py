"""Clears the drafts that killed jobs left. A job locks its draft before it writes anything into it."""

import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from csrun.system import locks

NEW_SECONDS = 2  # an empty draft this young may be about to be locked
FORGOTTEN_SECONDS = 24 * 3600


def clear(drafts: Iterable[Path], *, trust_locks: bool = True) -> None:
    for draft in drafts:
        with suppress(OSError):  # it is finished by now, or another user's
            if _is_abandoned(draft, trust_locks):
                remove = shutil.rmtree if draft.is_dir() else Path.unlink
                remove(draft)


def _is_abandoned(draft: Path, trust_locks: bool) -> bool:
    status = draft.stat()
    age = time.time() - status.st_mtime
    was_locked = age > NEW_SECONDS or (any(draft.iterdir()) if draft.is_dir() else status.st_size > 0)
    try:
        return not locks.is_held(draft) and (was_locked if trust_locks else age > FORGOTTEN_SECONDS)
    except OSError:  # no locks here
        return age > FORGOTTEN_SECONDS
