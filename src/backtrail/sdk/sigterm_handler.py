"""Catches SIGTERM below Python, so that it works inside a C call and `signal.getsignal` does not show it."""

import ctypes
import os
import signal
from ctypes import c_int, c_void_p

from backtrail.sdk.machine_code import Call, allocate, assemble, libc
from backtrail.workspace import STALL_SECONDS

_SECONDS_FOR_THE_GIL = 1  # longer than a slow import or a garbage collection holds it
_SEMAPHORE_BYTES = 256

_get_handler = ctypes.PYFUNCTYPE(c_void_p, c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(c_void_p, c_int, c_void_p)(("PyOS_setsig", ctypes.pythonapi))


class SigtermHandler:
    """Wakes the thread that is in `wait`. Raises `OSError` where it cannot be made.

    If `is_fatal`, it also raises SIGURG, and an alarm ends the process after a second unless
    `extend_deadline` is called. POSIX allows each of its calls in a handler.
    """

    def __init__(self, *, is_fatal: bool) -> None:
        self._unseen = allocate(_SEMAPHORE_BYTES)
        libc.sem_init(c_void_p(self._unseen), 0, 0)
        self._do_nothing = assemble()
        calls: list[Call] = [(libc.sem_post, self._unseen)]
        if is_fatal:
            terminate = assemble(
                (libc.signal, signal.SIGTERM, signal.SIG_DFL),
                (libc.sigrelse, signal.SIGTERM),
                (libc["raise"], signal.SIGTERM),
            )
            calls = [
                (libc.signal, signal.SIGTERM, self._do_nothing),  # or another would put off the alarm
                (libc.signal, signal.SIGALRM, terminate),
                (libc.alarm, _SECONDS_FOR_THE_GIL),
                *calls,
                (libc["raise"], signal.SIGURG),
            ]
        self._address = assemble(*calls)

    @staticmethod
    def has_default_action(number: int) -> bool:
        """Tell whether nothing handles a signal. Python does not know of a C library's handlers."""
        return not _get_handler(number)

    def install(self) -> None:
        """Take the place of the default action."""
        if self.has_default_action(signal.SIGTERM):
            _set_handler(signal.SIGTERM, self._address)
            signal.siginterrupt(signal.SIGTERM, False)

    def uninstall(self) -> None:
        """Restore the default action, and end the process if the signal has come."""
        if _get_handler(signal.SIGTERM) == self._address:
            _set_handler(signal.SIGTERM, None)
        if self.is_ending() or libc.sem_trywait(c_void_p(self._unseen)) == 0:
            self.terminate()

    def wait(self) -> None:
        while libc.sem_wait(c_void_p(self._unseen)):
            pass

    def is_ending(self) -> bool:
        """Tell whether a fatal SIGTERM has come."""
        return bool(_get_handler(signal.SIGTERM) == self._do_nothing)

    @staticmethod
    def extend_deadline() -> None:
        libc.alarm(int(STALL_SECONDS))

    @staticmethod
    def terminate() -> None:
        """End the process, whichever handler the agent has set since the signal came."""
        _set_handler(signal.SIGTERM, None)
        libc.sigrelse(signal.SIGTERM)  # by now, every other thread may be blocking it
        os.kill(os.getpid(), signal.SIGTERM)
