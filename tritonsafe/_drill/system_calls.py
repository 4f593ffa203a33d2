"""The system calls that open or change a file, and the paths that one of them was given."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import socket
import struct
from typing import NamedTuple

from tritonsafe._drill.kernel import Request

#: What a call does to its last path. The first two follow a link there, unless a flag forbids it.
OPENS, ALTERS, ALTERS_LINK, MAKES, REPLACES = "opens", "alters", "alters link", "makes", "replaces"

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _LONGEST_PATH = -100, 0x100, 4096


class Call(NamedTuple):
    x86_64: int
    aarch64: int | None
    effect: str
    #: Its arguments: a `path`, a `folder` that the next path starts from, a `descriptor`,
    #: a socket's `address` and its `length`, `flags`, and `_` for any other.
    signature: str


CALLS = {
    "open": Call(2, None, OPENS, "path flags"),
    "openat": Call(257, 56, OPENS, "folder path flags"),
    "creat": Call(85, None, OPENS, "path"),
    "truncate": Call(76, 45, ALTERS, "path"),
    "mkdir": Call(83, None, MAKES, "path"),
    "mkdirat": Call(258, 34, MAKES, "folder path"),
    "mknod": Call(133, None, MAKES, "path"),
    "mknodat": Call(259, 33, MAKES, "folder path"),
    "symlink": Call(88, None, MAKES, "_ path"),
    "symlinkat": Call(266, 36, MAKES, "_ folder path"),
    "link": Call(86, None, MAKES, "path path"),
    "linkat": Call(265, 37, MAKES, "folder path folder path"),
    "bind": Call(49, 200, MAKES, "_ address length"),
    "rename": Call(82, None, REPLACES, "path path"),
    "renameat": Call(264, 38, REPLACES, "folder path folder path"),
    "renameat2": Call(316, 276, REPLACES, "folder path folder path"),
    "rmdir": Call(84, None, ALTERS_LINK, "path"),
    "unlink": Call(87, None, ALTERS_LINK, "path"),
    "unlinkat": Call(263, 35, ALTERS_LINK, "folder path"),
    # Landlock has no right for any of the rest.
    "chmod": Call(90, None, ALTERS, "path"),
    "fchmod": Call(91, 52, ALTERS, "descriptor"),
    "fchmodat": Call(268, 53, ALTERS, "folder path"),
    "fchmodat2": Call(452, 452, ALTERS, "folder path _ flags"),
    "chown": Call(92, None, ALTERS, "path"),
    "lchown": Call(94, None, ALTERS_LINK, "path"),
    "fchown": Call(93, 55, ALTERS, "descriptor"),
    "fchownat": Call(260, 54, ALTERS, "folder path _ _ flags"),
    "utime": Call(132, None, ALTERS, "path"),
    "utimes": Call(235, None, ALTERS, "path"),
    "futimesat": Call(261, None, ALTERS, "folder path"),
    "utimensat": Call(280, 88, ALTERS, "folder path _ flags"),
    "setxattr": Call(188, 5, ALTERS, "path"),
    "lsetxattr": Call(189, 6, ALTERS_LINK, "path"),
    "fsetxattr": Call(190, 7, ALTERS, "descriptor"),
    "removexattr": Call(197, 14, ALTERS, "path"),
    "lremovexattr": Call(198, 15, ALTERS_LINK, "path"),
    "fremovexattr": Call(199, 16, ALTERS, "descriptor"),
}

#: Newer ways to do the same, which programs can do without: io_uring_setup, openat2, setxattrat,
#: removexattrat and file_setattr.
NEWER = 425, 437, 463, 466, 469


def by_number() -> dict[int, Call]:
    """Those that this machine has."""
    numbered = ((getattr(call, platform.machine()), call) for call in CALLS.values())
    return {number: call for number, call in numbered if number is not None}


class Named(NamedTuple):
    """A path, as a process gave it."""

    #: Where it starts from. It is empty for an absolute path.
    folder: str
    name: str


def _for_us(name: str, thread: int) -> str:
    """Some paths mean the process that uses them."""
    for number, stream in enumerate(("/dev/stdin", "/dev/stdout", "/dev/stderr")):
        if name == stream:
            return f"/proc/{thread}/fd/{number}"
    name = re.sub("^/dev/fd/", "/proc/self/fd/", name)
    return re.sub("^/proc/(thread-)?self/", f"/proc/{thread}/", name)


def _text(data: bytes) -> str:
    return os.fsdecode(data.partition(b"\0")[0])


def _named(request: Request, descriptor: int, name: str) -> Named:
    if name.startswith("/"):
        return Named("", _for_us(name, request.thread))
    link = "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}"
    if not name:
        return Named("", f"/proc/{request.thread}/{link}")
    return Named(os.readlink(f"/proc/{request.thread}/{link}"), name)


def paths_of(call: Call, request: Request) -> list[Named]:
    found, folder = [], _AT_FDCWD
    for role, value in zip(call.signature.split(), request.arguments):
        if role == "folder":
            folder = ctypes.c_int(value).value
        elif role == "descriptor":
            found.append(_named(request, ctypes.c_int(value).value, ""))
        elif role == "path":
            name = _text(request.read(value, _LONGEST_PATH)) if value else ""
            if name or folder != _AT_FDCWD:
                found.append(_named(request, folder, name))
        elif role == "address":
            address = request.read(value, min(request.arguments[2], _LONGEST_PATH))
            is_local = address[:2] == struct.pack("=H", socket.AF_UNIX)
            if is_local and (name := _text(address[2:])):  # an abstract socket has no file
                found.append(_named(request, folder, name))
    return found


def flags_of(call: Call, request: Request) -> int:
    default = os.O_WRONLY | os.O_CREAT if call.effect == OPENS else 0
    flags = dict(zip(call.signature.split(), request.arguments)).get("flags", default)
    return ctypes.c_int(flags).value


def follows_links(call: Call, flags: int) -> bool:
    if call.effect == OPENS:
        return not flags & os.O_NOFOLLOW
    return call.effect == ALTERS and not flags & _AT_SYMLINK_NOFOLLOW
