"""Keeps freed memory for the next step, which allocates the same tensors, instead of faulting it in again."""

import ctypes
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_USUAL = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_MAX: 65536}


@contextmanager
def keeping_freed_memory(expected_bytes: int = 0) -> Iterator[None]:
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)
    if expected_bytes:
        _prefer_huge_pages(expected_bytes)
    try:
        yield
    finally:
        for setting, value in _USUAL.items():
            _libc.mallopt(setting, value)
        return_freed_memory()


def return_freed_memory() -> None:
    """By itself malloc returns only the heap's end, and small objects pin what large tensors have freed."""
    _libc.malloc_trim(0)


def _prefer_huge_pages(size: int) -> None:
    """Mark the stretch that the heap will grow into. It takes no memory until it is used."""
    _libc.malloc.restype = ctypes.c_void_p
    if address := _libc.malloc(ctypes.c_size_t(size)):
        page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        _libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        _libc.free(ctypes.c_void_p(address))
