"""The errors of checkpoint files, and how they become messages for the user."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from csrun.errors import UserError
from csrun.user_input import messages
from csrun.user_input.hdf5_file import UnsafeFile

REMEDY = "Copy it again, or use another checkpoint."
_SYSTEM_ERRORS = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOENT, errno.ENOMEM, errno.ESTALE)


class FormatError(Exception):
    """State that cannot be saved, or a file that cannot be read. The caller adds the file's name."""


class DamageError(FormatError):
    """A file that is empty, truncated, corrupt or unfinished."""


class DamagedCheckpoint(UserError):
    """Damage as the user sees it, with the file's name. A run may fall back to an earlier checkpoint."""


@contextmanager
def as_user_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn any failure to load `path` into a UserError, or into a DamagedCheckpoint if it shows damage."""
    try:
        yield
    except UserError:
        raise
    except DamageError as error:
        raise DamagedCheckpoint(f"Cannot load {path}: {_printable(error)}") from None
    except (FormatError, UnsafeFile) as error:
        raise UserError(f"Cannot load {path}: {_printable(error)}") from None
    except MemoryError:
        raise UserError(f"Cannot load {path}: it needs more memory than this job has.") from None
    except Exception as error:  # h5py and torch raise many types of exception for damaged bytes
        if reason := system_error(error):
            raise UserError(f"Cannot load {path}: {reason}. Try again.") from None
        raise DamagedCheckpoint(
            f"Cannot load {path}: it is truncated or damaged ({cause_of(error)}). {REMEDY}"
        ) from None


def system_error(error: Exception) -> str | None:
    """Describe an error that is the machine's fault and not the file's, such as too many open files."""
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno in _SYSTEM_ERRORS else None


def cause_of(error: Exception) -> str:
    """The first sentence of a library's error message."""
    return _printable(str(error).partition("\n")[0].partition(". ")[0]) or type(error).__name__


def _printable(text: object) -> str:
    """Shorten and clean a message, since the names that it quotes from a file can be any bytes."""
    return messages.printable(str(text)[:1000])
