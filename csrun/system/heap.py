"""Tunes malloc. Every step allocates the same tensors, so keeping freed memory avoids page faults."""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# After any `mallopt`, glibc no longer raises its thresholds by itself. These are the values that they reach.
_DEFAULTS = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_THRESHOLD: 2**25, _M_MMAP_MAX: 65536}


@contextmanager
def keeping_freed_memory(expected_bytes: int = 0) -> Iterator[None]:
    """Allocate everything on the heap and never shrink it. Use huge pages for `expected_bytes` of it."""
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)
    if expected_bytes:
        _prefer_huge_pages(expected_bytes)
    try:
        yield
    finally:
        for setting, value in _DEFAULTS.items():
            _libc.mallopt(setting, value)
        return_freed_memory()


def return_freed_memory() -> None:
    """Return all free pages to the kernel. By itself, malloc returns only those at the end of the heap."""
    _libc.malloc_trim(0)


def _prefer_huge_pages(size: int) -> None:
    """Mark the address range that the heap will grow into. The range takes no memory until it is used."""
    _libc.malloc.restype = ctypes.c_void_p
    if address := _libc.malloc(ctypes.c_size_t(size)):
        page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        _libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        _libc.free(ctypes.c_void_p(address))
