"""Makes a C function out of a list of C calls, for code that must run without the GIL.

A ctypes callback takes the GIL, which a signal handler must not do. A function of the C library does not, but
as a handler it gets only the signal's number. The few instructions here supply other arguments.
"""

import ctypes
import mmap
import platform
import struct
import sys
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import Any, NamedTuple

Call = tuple[Any] | tuple[Any, int] | tuple[Any, int, int]
"""A ctypes function and its arguments, which are numbers or addresses."""

libc = ctypes.CDLL(None, use_errno=True)


class _Instructions(NamedTuple):
    enter: bytes
    loads: tuple[bytes, bytes, bytes]  # of the function and each argument, from the 8 bytes that follow
    call: bytes
    leave: bytes


def _words(*words: int) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


_PROCESSORS = {
    "x86_64": _Instructions(
        enter=b"\xf3\x0f\x1e\xfa\x53",  # endbr64; push rbx, which aligns the stack
        loads=(b"\x48\xb8", b"\x48\xbf", b"\x48\xbe"),  # mov rax; mov rdi; mov rsi
        call=b"\xff\xd0",  # call rax
        leave=b"\x5b\xc3",  # pop rbx; ret
    ),
    "aarch64": _Instructions(
        enter=_words(0xA9BF7BFD),  # stp x29, x30, [sp, -16]!
        loads=(
            _words(0x58000050, 0x14000003),  # ldr x16, +8; b +12
            _words(0x58000040, 0x14000003),  # ldr x0, +8; b +12
            _words(0x58000041, 0x14000003),  # ldr x1, +8; b +12
        ),
        call=_words(0xD63F0200),  # blr x16
        leave=_words(0xA8C17BFD, 0xD65F03C0),  # ldp x29, x30, [sp], 16; ret
    ),
}


def assemble(*calls: Call) -> int:
    """Return the address of a new function that makes these calls in order. It is never freed.

    Raises `OSError` on another system than 64-bit Linux, and where a policy forbids executable memory.
    """
    instructions = _PROCESSORS.get(platform.machine())
    if instructions is None or sys.platform != "linux" or sys.maxsize < 2**32:
        raise OSError("machine code needs a 64-bit Python on Linux, on x86-64 or arm64")
    code = instructions.enter
    for function, *arguments in calls:
        values = ctypes.cast(function, c_void_p).value, *arguments
        for load, value in zip(instructions.loads, values, strict=False):
            code += load + struct.pack("<Q", value)
        code += instructions.call
    code += instructions.leave
    address = allocate(len(code))
    ctypes.memmove(address, code, len(code))
    if libc.mprotect(c_void_p(address), c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(ctypes.get_errno(), "memory cannot be made executable")
    return address


def allocate(size: int) -> int:
    """Return the address of zeroed pages that, unlike a Python object's memory, outlive the interpreter."""
    libc.mmap.argtypes, libc.mmap.restype = (c_void_p, c_size_t, c_int, c_int, c_int, c_long), c_long
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address: int = libc.mmap(None, size, access, flags, -1, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), "no memory is left")
    return address
