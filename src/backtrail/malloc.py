"""Tunes glibc's allocator for commands that handle large values. Elsewhere it does nothing."""

import gc
import sys

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8  # from glibc's malloc.h


def share_between_threads() -> None:
    """By default each thread keeps the memory that it has freed, so large bodies add up across threads."""
    _call("mallopt", _M_ARENA_MAX, 1)


def release_large_blocks() -> None:
    """By default a freed block of up to 32 MiB is kept, though a growing history never fits in it again."""
    _call("mallopt", _M_MMAP_THRESHOLD, 2**20)


def trim() -> None:
    """Give the freed memory between blocks that are in use back to the system."""
    # Python's cache of methods holds on to names that were made among the freed objects.
    if sys.version_info >= (3, 13):
        sys._clear_internal_caches()
    else:
        sys._clear_type_cache()
    gc.collect()  # which empties Python's lists of free objects too
    _call("malloc_trim", 0)


def _call(function: str, *arguments: int) -> None:
    import ctypes  # which every command would otherwise load
    import platform

    if platform.libc_ver()[0] == "glibc":
        getattr(ctypes.CDLL(None), function)(*arguments)
