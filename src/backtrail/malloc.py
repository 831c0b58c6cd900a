"""Tunes glibc's allocator for commands that handle large values. Elsewhere it does nothing."""

import ctypes
import platform

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8  # from glibc's malloc.h


def share_between_threads() -> None:
    """By default each thread keeps the memory that it has freed, so large bodies add up across threads."""
    _set(_M_ARENA_MAX, 1)


def release_large_blocks() -> None:
    """By default a freed block of up to 32 MiB is kept, though a growing history never fits in it again."""
    _set(_M_MMAP_THRESHOLD, 2**20)


def _set(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
