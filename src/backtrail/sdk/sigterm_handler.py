"""Catches SIGTERM below Python, so that it works inside a C call and `signal.getsignal` does not show it."""

import ctypes
import os
import signal
from ctypes import c_int, c_long, c_void_p

from backtrail.native import signals_blocked
from backtrail.sdk.machine_code import Call, allocate, assemble, libc
from backtrail.workspace import STALL_SECONDS

_SECONDS_FOR_THE_GIL = 1  # longer than a slow import or a garbage collection holds it
_SEMAPHORE_BYTES = 256

_get_handler = ctypes.PYFUNCTYPE(c_void_p, c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(c_void_p, c_int, c_void_p)(("PyOS_setsig", ctypes.pythonapi))


class SigtermHandler:
    """Wakes the thread that is in `wait`. Raises `OSError` where it cannot be made.

    If `is_fatal`, it also has the main thread run the Python handler of the signal `interrupt`, and it ends
    the process after a second unless `extend_deadline` is called.
    """

    def __init__(self, interrupt: int, *, is_fatal: bool) -> None:
        self._arrived = _new_semaphore()
        self._extension = c_long.from_address(allocate(2 * ctypes.sizeof(c_long)))  # a `struct timespec`
        calls: list[Call] = [(libc.sem_post, self._arrived)]  # POSIX allows it in a handler
        if is_fatal:
            calls.append((libc.sem_post, self._start_deadline()))
            calls.append((ctypes.pythonapi.PyErr_SetInterruptEx, interrupt))  # and Python allows this
        self._address = assemble(*calls)

    def install(self) -> None:
        """Take the place of the default action. A handler that a C library has set is left alone."""
        if not _get_handler(signal.SIGTERM):
            _set_handler(signal.SIGTERM, self._address)
            signal.siginterrupt(signal.SIGTERM, False)

    def uninstall(self) -> None:
        """Restore the default action, and send again a signal that no thread has seen yet."""
        if _get_handler(signal.SIGTERM) == self._address:
            _set_handler(signal.SIGTERM, None)
        if libc.sem_trywait(c_void_p(self._arrived)) == 0:
            os.kill(os.getpid(), signal.SIGTERM)

    def wait(self) -> None:
        while libc.sem_wait(c_void_p(self._arrived)):
            pass

    def extend_deadline(self) -> None:
        self._extension.value = int(STALL_SECONDS)

    @staticmethod
    def terminate() -> None:
        """End the process, whichever handler the agent has set since the signal came."""
        _set_handler(signal.SIGTERM, None)
        libc.sigrelse(signal.SIGTERM)  # by now, every other thread may be blocking it
        os.kill(os.getpid(), signal.SIGTERM)

    def _start_deadline(self) -> int:
        """Start a thread that needs no GIL to end the process, and return the semaphore that it waits for."""
        started = _new_semaphore()
        thread = assemble(
            (libc.sem_wait, started),
            (libc.sleep, _SECONDS_FOR_THE_GIL),
            (libc.nanosleep, ctypes.addressof(self._extension), 0),
            (libc.signal, signal.SIGTERM, signal.SIG_DFL),
            (libc.sigrelse, signal.SIGTERM),
            (libc.kill, os.getpid(), signal.SIGTERM),
        )
        with signals_blocked(but=()):  # any signal would cut its first wait short
            if error := libc.pthread_create(ctypes.byref(c_void_p()), None, c_void_p(thread), None):
                raise OSError(error, "no thread can be started")
        return started


def _new_semaphore() -> int:
    address = allocate(_SEMAPHORE_BYTES)
    libc.sem_init(c_void_p(address), 0, 0)
    return address
