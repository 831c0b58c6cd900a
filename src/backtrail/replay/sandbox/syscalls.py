"""Lists the Linux system calls that can reach outside a process, and what the sandbox does with each.

Calls that need a capability, such as `mount`, are not listed: the sandbox drops its capabilities.
"""

import errno
import os
import platform
import socket
from typing import Literal, NamedTuple

FIRST_UNKNOWN = 452  # this call and all newer ones fail as if the kernel lacked them
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

Check = Literal["open", "create", "remove", "modify", "connect", "bind", "message", "process", "refuse"]
PathArguments = tuple[int | None, int | None]
"""Which arguments hold a folder's descriptor and a path. With no path, the descriptor is the file."""


class Architecture(NamedTuple):
    column: int  # in `Syscall.numbers`
    audit: int  # AUDIT_ARCH_*
    seccomp: int
    capset: int


ARCHITECTURES = {
    "x86_64": Architecture(0, 0xC000003E, 317, 126),
    "aarch64": Architecture(1, 0xC00000B7, 277, 91),
}


class Syscall(NamedTuple):
    numbers: tuple[int | None, int | None]  # on x86-64 and on arm64
    action: Check | int  # what the supervisor checks, or the error number that the kernel returns at once
    paths: tuple[PathArguments, ...] = ()
    argument: int = 0  # the one that holds the flags, the address or the process id
    unless: tuple[int, tuple[int, ...]] | None = None  # it is allowed if this argument has one of the values
    what: str = ""


_PATH: tuple[PathArguments, ...] = ((None, 0),)
_AT: tuple[PathArguments, ...] = ((0, 1),)
_DESCRIPTOR: tuple[PathArguments, ...] = ((0, None),)
_SIGNAL, _CONTROL = "a signal to a process", "a change to another process"
_IPC, _KEYRING = "shared memory or a message queue", "access to the kernel's keyring"
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
# TCGETS, TCGETS2, TIOCGPGRP, TIOCGWINSZ, FIONREAD, FIONBIO, FIONCLEX and FIOCLEX
_HARMLESS_IOCTLS = (0x5401, 0x802C542A, 0x540F, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451)

SYSCALLS = {
    # Landlock refuses these. The supervisor only reports them.
    "open": Syscall((2, None), "open", _PATH, argument=1),
    "openat": Syscall((257, 56), "open", _AT, argument=2),
    "mkdir": Syscall((83, None), "create", _PATH),
    "mkdirat": Syscall((258, 34), "create", _AT),
    "mknod": Syscall((133, None), "create", _PATH),
    "mknodat": Syscall((259, 33), "create", _AT),
    "link": Syscall((86, None), "create", ((None, 1),)),
    "linkat": Syscall((265, 37), "create", ((2, 3),)),
    "symlink": Syscall((88, None), "create", ((None, 1),)),
    "symlinkat": Syscall((266, 36), "create", ((1, 2),)),
    "rmdir": Syscall((84, None), "remove", _PATH),
    "unlink": Syscall((87, None), "remove", _PATH),
    "unlinkat": Syscall((263, 35), "remove", _AT),
    # Landlock lets most of these through, so the supervisor refuses them outside the scratch folder.
    "creat": Syscall((85, None), "modify", _PATH),
    "rename": Syscall((82, None), "modify", ((None, 0), (None, 1))),
    "renameat": Syscall((264, 38), "modify", ((0, 1), (2, 3))),
    "renameat2": Syscall((316, 276), "modify", ((0, 1), (2, 3))),
    "truncate": Syscall((76, 45), "modify", _PATH),
    "chmod": Syscall((90, None), "modify", _PATH),
    "fchmod": Syscall((91, 52), "modify", _DESCRIPTOR),
    "fchmodat": Syscall((268, 53), "modify", _AT),
    "chown": Syscall((92, None), "modify", _PATH),
    "fchown": Syscall((93, 55), "modify", _DESCRIPTOR),
    "lchown": Syscall((94, None), "modify", _PATH),
    "fchownat": Syscall((260, 54), "modify", _AT),
    "utime": Syscall((132, None), "modify", _PATH),
    "utimes": Syscall((235, None), "modify", _PATH),
    "futimesat": Syscall((261, None), "modify", _AT),
    "utimensat": Syscall((280, 88), "modify", _AT),
    "setxattr": Syscall((188, 5), "modify", _PATH),
    "lsetxattr": Syscall((189, 6), "modify", _PATH),
    "fsetxattr": Syscall((190, 7), "modify", _DESCRIPTOR),
    "removexattr": Syscall((197, 14), "modify", _PATH),
    "lremovexattr": Syscall((198, 15), "modify", _PATH),
    "fremovexattr": Syscall((199, 16), "modify", _DESCRIPTOR),
    # A socket may be created, as many clients do on import, but it never gets an address or a peer.
    "socket": Syscall((41, 198), errno.EACCES, unless=(0, _FAMILIES)),
    "connect": Syscall((42, 203), "connect", argument=1),
    "sendto": Syscall((44, 206), "connect", argument=4, unless=(5, (0,))),
    "sendmsg": Syscall((46, 211), "message", argument=1),
    "sendmmsg": Syscall((307, 269), "refuse", what="a network message"),
    "bind": Syscall((49, 200), "bind", argument=1),
    "listen": Syscall((50, 201), "refuse", what="a listening port"),
    # These may act only on the sandbox's own processes.
    "kill": Syscall((62, 129), "process", unless=(1, (0,)), what=_SIGNAL),
    "tkill": Syscall((200, 130), "process", what=_SIGNAL),
    "tgkill": Syscall((234, 131), "process", what=_SIGNAL),
    "rt_sigqueueinfo": Syscall((129, 138), "process", what=_SIGNAL),
    "rt_tgsigqueueinfo": Syscall((297, 240), "process", what=_SIGNAL),
    "prlimit64": Syscall((302, 261), "process", unless=(0, (0,)), what=_CONTROL),
    "sched_setaffinity": Syscall((203, 122), "process", what=_CONTROL),
    "sched_setscheduler": Syscall((144, 119), "process", what=_CONTROL),
    "sched_setparam": Syscall((142, 118), "process", what=_CONTROL),
    "sched_setattr": Syscall((314, 274), "process", what=_CONTROL),
    "setpriority": Syscall((141, 140), 0),
    "ioprio_set": Syscall((251, 30), 0),
    "setsid": Syscall((112, 157), 0),  # it only seems to work: the session marks the sandbox's processes
    "ptrace": Syscall((101, 117), "refuse", what=_CONTROL),
    "process_vm_writev": Syscall((311, 271), "refuse", what=_CONTROL),
    "shmget": Syscall((29, 194), "refuse", what=_IPC),
    "shmat": Syscall((30, 196), "refuse", what=_IPC),
    "shmctl": Syscall((31, 195), "refuse", what=_IPC),
    "semget": Syscall((64, 190), "refuse", what=_IPC),
    "semop": Syscall((65, 193), "refuse", what=_IPC),
    "semctl": Syscall((66, 191), "refuse", what=_IPC),
    "semtimedop": Syscall((220, 192), "refuse", what=_IPC),
    "msgget": Syscall((68, 186), "refuse", what=_IPC),
    "msgsnd": Syscall((69, 189), "refuse", what=_IPC),
    "msgrcv": Syscall((70, 188), "refuse", what=_IPC),
    "msgctl": Syscall((71, 187), "refuse", what=_IPC),
    "mq_open": Syscall((240, 180), "refuse", what=_IPC),
    "mq_unlink": Syscall((241, 181), "refuse", what=_IPC),
    "add_key": Syscall((248, 217), "refuse", what=_KEYRING),
    "request_key": Syscall((249, 218), "refuse", what=_KEYRING),
    "keyctl": Syscall((250, 219), "refuse", what=_KEYRING),
    "ioctl": Syscall((16, 29), errno.ENOTTY, unless=(1, _HARMLESS_IOCTLS)),
    # A filter cannot see what these do. Their users fall back on the calls above.
    "io_uring_setup": Syscall((425, 425), errno.ENOSYS),
    "openat2": Syscall((437, 437), errno.ENOSYS),
    "pidfd_send_signal": Syscall((424, 424), errno.ENOSYS),
    "pidfd_getfd": Syscall((438, 438), errno.ENOSYS),
}


def by_number() -> dict[int, Syscall]:
    """Return the calls that this machine's architecture has."""
    column = ARCHITECTURES[platform.machine()].column
    return {number: call for call in SYSCALLS.values() if (number := call.numbers[column]) is not None}
