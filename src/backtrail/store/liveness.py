"""Tells whether the process behind a running run is still alive, where that can be known."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from hashlib import blake2s
from pathlib import Path

from backtrail.trace.records import Span


def this_process() -> str:
    return f"{process_table()}:{os.getpid()}"


def process_of(spans: Iterable[Span]) -> str:
    """Return the process that recorded these spans, or "" if none of them says."""
    return next((span.info.process for span in spans if span.info and span.info.process), "")


def has_died(process: str | None) -> bool:
    """Return whether a process on this host has ended. For another host's, only its silence tells."""
    table, _, pid = (process or "").partition(":")
    if table != process_table() or not pid.isdecimal():
        return False
    import psutil

    try:
        return bool(psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE)
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


@cache
def process_table() -> str:
    """Return a name for this boot of this host or container, within which process ids are unique."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return blake2s("".join(parts).encode(), digest_size=6).hexdigest()
