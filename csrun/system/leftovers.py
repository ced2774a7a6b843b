"""Removes the drafts (half-written files and folders) that killed jobs left behind.

A job locks its draft before writing to it, so a draft that has content and no lock is abandoned.
"""

import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from csrun.system import locks

NEW_SECONDS = 2  # an empty draft that is younger than this may be about to be locked
FORGOTTEN_SECONDS = 24 * 3600  # where locks cannot be trusted, a draft that is older than this is abandoned


def clear(drafts: Iterable[Path], *, trust_locks: bool = True) -> None:
    for draft in drafts:
        with suppress(OSError):  # the draft has been finished meanwhile, or is another user's
            if _is_abandoned(draft, trust_locks):
                remove = shutil.rmtree if draft.is_dir() else Path.unlink
                remove(draft)


def _is_abandoned(draft: Path, trust_locks: bool) -> bool:
    status = draft.stat()
    age = time.time() - status.st_mtime
    has_content = any(draft.iterdir()) if draft.is_dir() else status.st_size > 0
    try:
        if locks.is_held(draft):
            return False
    except OSError:  # this file system has no locks
        trust_locks = False
    if trust_locks:
        return has_content or age > NEW_SECONDS
    return age > FORGOTTEN_SECONDS
