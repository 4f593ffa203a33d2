"""Linux's Landlock and seccomp, which need no privilege, and which every child inherits.

The numbers and layouts are those of `linux/landlock.h`, `linux/seccomp.h` and `linux/filter.h`.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import platform
import struct
from typing import Iterable, NamedTuple

#: For each machine, its `AUDIT_ARCH` and its number for the `seccomp` call.
MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}

#: Some builds of Python lack it.
O_PATH = 0o10000000

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 36, 38

#: Landlock's rights to write (bit 1), and to remove, make, rename and truncate (bits 4 to 14).
_CHANGES = 0b111_1111_1111_0010
#: The first version of Landlock that can forbid truncating.
_OLDEST_LANDLOCK = 3

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
#: SPEC_ALLOW, NEW_LISTENER and WAIT_KILLABLE_RECV.
_FILTER_FLAGS = 4 | 8 | 32
_RECEIVE, _SEND, _ADD_FD = 0xC0502100, 0xC0182101, 0x40182103

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes | None) -> int:
    values = (ctypes.c_long(x) if isinstance(x, int) else x for x in arguments)
    result: int = getattr(_libc, function)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def adopt_orphans() -> None:
    """A descendant whose parent has gone becomes this process's child, and not init's."""
    _call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def why_no_landlock() -> str | None:
    try:
        version = _call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError as error:
        return f"Landlock is not available ({error.strerror})"
    if version < _OLDEST_LANDLOCK:
        return f"Landlock has version {version}, which cannot stop a file from being truncated"
    return None


def allow_changes_only_in(folders: Iterable[str]) -> None:
    """For the calling thread, and all that it starts."""
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("=Q", _CHANGES), 8, 0)
    for folder in folders:
        handle = os.open(folder, O_PATH)
        _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", _CHANGES, handle), 0)
        os.close(handle)
    _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def listen_to(watched: Iterable[int], missing: Iterable[int]) -> int:
    """From now on each `watched` system call waits for an answer, on the descriptor returned.

    The `missing` ones fail as they would on an older kernel. This too holds for the calling thread
    and all that it starts, and it needs `allow_changes_only_in` first.
    """
    architecture, seccomp = MACHINES[platform.machine()]
    # Each is an operation, how far to jump if true and if false, and a value.
    program = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _ALLOW)]
    program.append((_LOAD, 0, 0, 0))
    for numbers, action in ((watched, _NOTIFY), (missing, _FAIL | errno.ENOSYS)):
        for number in numbers:
            program += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, action)]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *x) for x in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return _call("syscall", seccomp, 1, _FILTER_FLAGS, header)


class Request(NamedTuple):
    """A system call that waits for its answer."""

    listener: int
    id: int
    thread: int
    number: int
    arguments: list[int]

    def let_through(self) -> None:
        fcntl.ioctl(self.listener, _SEND, struct.pack("=QqiI", self.id, 0, 0, 1))

    def fail(self, number: int) -> None:
        fcntl.ioctl(self.listener, _SEND, struct.pack("=QqiI", self.id, 0, -number, 0))

    def give(self, descriptor: int, flags: int) -> None:
        """The call returns a copy of our descriptor."""
        answer = struct.pack("=QIIII", self.id, 2, descriptor, 0, flags & os.O_CLOEXEC)
        fcntl.ioctl(self.listener, _ADD_FD, answer)

    def read(self, address: int, most: int) -> bytes:
        """From the caller's memory."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, most, address)
        finally:
            os.close(memory)


def receive(listener: int) -> Request:
    answer = fcntl.ioctl(listener, _RECEIVE, bytes(80))
    identity, thread, _, number, _, _, *arguments = struct.unpack("=QIIiIQ6Q", answer)
    return Request(listener, identity, thread, number, arguments)
