"""Python's file functions, on the overlay.

Whatever gets past them, such as a path that is relative to a descriptor, meets the sandbox.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import stat
import sys
from typing import Any

from tritonsafe._code.wrapping import Function, wrap
from tritonsafe._drill import overlay
from tritonsafe._drill.overlay import (
    copy_of,
    failure,
    place_of,
    readable,
    require,
    source_of,
    without_scratch,
    writable,
)


def _open_descriptor(stock: Function, path: Any, flags: int, *args: Any, **options: Any) -> Any:
    if not flags & overlay.WRITES:
        return stock(readable(path, follow=not flags & os.O_NOFOLLOW), flags, *args, **options)
    if flags & os.O_EXCL and flags & os.O_CREAT and place_of(path):
        require(path, to_exist=False)
    keep = not flags & os.O_TRUNC or not flags & os.O_CREAT
    return stock(writable(path, keep), flags, *args, **options)


def _opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


def _open(stock: Function, *args: Any, **options: Any) -> Any:
    """With an opener, the file keeps its name. An opener of the job's calls `os.open` too."""
    if len(args) < 8 and options.get("opener") is None:
        options["opener"] = _opener
    return stock(*args, **options)


def _names(path: Any) -> list[str] | None:
    """What a folder holds, or None if the system would list the same."""
    place = place_of(path)
    if place is None or (not os.path.isdir(copy_of(place)) and readable(path) is path):
        return None
    folders = dict.fromkeys(filter(os.path.isdir, (source_of(place), copy_of(place))))
    names = dict.fromkeys(name for folder in folders for name in os.listdir(folder))
    seen = [name for name in names if os.path.lexists(source_of(os.path.join(place, name)))]
    return seen if folders else None


def _listdir(stock: Function, path: Any = ".") -> Any:
    names = _names(path := "." if path is None else path)
    if names is None:
        return stock(readable(path))
    return list(map(os.fsencode, names)) if isinstance(path, bytes) else names


class _Entry:
    """Stands in for `os.DirEntry`."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


def _scandir(stock: Function, path: Any = ".") -> Any:
    if _names(path := "." if path is None else path) is None:
        return stock(readable(path))
    return _Entries([_Entry(path, name) for name in _listdir(os.listdir, path)])


def _create(stock: Function, path: Any, *args: Any, **options: Any) -> Any:
    if place_of(path, follow=False):
        require(path, to_exist=False)
    return stock(writable(path, follow=False), *args, **options)


def _is_folder(path: Any) -> bool:
    return stat.S_ISDIR(os.lstat(readable(path, follow=False)).st_mode)


def _delete(stock: Function, path: Any, **_: Any) -> None:
    if (place := place_of(path, follow=False)) is None:
        stock(readable(path, follow=False))
        return
    require(path, to_exist=True)
    is_folder = _is_folder(path)
    if is_folder != (stock.__name__ == "rmdir"):
        raise failure(errno.EISDIR if is_folder else errno.ENOTDIR, path)
    if is_folder and _listdir(os.listdir, place):
        raise failure(errno.ENOTEMPTY, path)
    if os.path.lexists(copy_of(place)):
        stock(copy_of(place))
    overlay.mark_deleted(place)


def _rename(stock: Function, src: Any, dst: Any, **_: Any) -> None:
    old, new = place_of(src, follow=False), place_of(dst, follow=False)
    source = readable(src, follow=False)
    if old is None and new is None:
        stock(source, readable(dst, follow=False))
        return
    require(src, to_exist=True)
    if old == new:
        return
    is_folder, exists = _is_folder(src), os.path.lexists(readable(dst, follow=False))
    if exists and (is_folder or _is_folder(dst)):
        _delete(os.rmdir if is_folder else os.remove, dst)  # only an empty folder gives way
    target = writable(dst, follow=False)
    if is_folder:
        os.makedirs(target, exist_ok=True)
        for name in _listdir(os.listdir, os.fsdecode(src)):
            _rename(stock, *(os.path.join(os.fsdecode(x), name) for x in (src, dst)))
        _delete(os.rmdir, src)
    elif old is None:
        stock(source, target)
    elif source_of(old) == copy_of(old):
        stock(source, target)
        overlay.mark_deleted(old)
    else:
        if os.path.lexists(target):
            os.remove(target)
        (overlay.make_stand_in if new else overlay.copy_file)(source_of(old), target)
        _delete(os.remove, src)


def _symlink(stock: Function, src: Any, dst: Any, *_: Any, **__: Any) -> None:
    _create(lambda path: stock(src, path), dst)


def _link(stock: Function, src: Any, dst: Any, **_: Any) -> None:
    require(src, to_exist=True)
    place = place_of(src)
    if place is None or source_of(place) == copy_of(place):
        _create(lambda path: stock(readable(src), path), dst)
    else:
        make = overlay.make_stand_in if place_of(dst, follow=False) else overlay.copy_file
        _create(lambda path: make(source_of(place), path), dst)


def _getcwd(stock: Function) -> Any:
    """The job may have gone into a folder that is only a copy."""
    return without_scratch(stock())


def _reading(stock: Function, path: Any, *args: Any, **options: Any) -> Any:
    follow = options.get("follow_symlinks", stock.__name__ not in ("lstat", "readlink"))
    return stock(readable(path, follow), *args, **options)


def _changing(stock: Function, path: Any, *args: Any, **options: Any) -> Any:
    follow = options.get("follow_symlinks", stock.__name__ != "lchown")
    is_link = not follow and os.path.islink(readable(path, follow=False))
    if not is_link:  # a link's own owner and times are of no use to a job
        return stock(writable(path, keep=True), *args, **options)
    return None


_OF_OS: dict[str, Function] = {
    **dict.fromkeys(
        ("stat", "lstat", "access", "readlink", "chdir", "statvfs", "listxattr"), _reading
    ),
    **dict.fromkeys(
        ("chmod", "chown", "lchown", "utime", "truncate", "setxattr", "removexattr"), _changing
    ),
    **dict.fromkeys(("remove", "unlink", "rmdir"), _delete),
    **dict.fromkeys(("rename", "replace"), _rename),
    "getcwd": _getcwd,
    "getcwdb": lambda _: os.fsencode(_getcwd(os.getcwd)),
    "listdir": _listdir,
    "scandir": _scandir,
    "mkdir": _create,
    "mkfifo": _create,
    "symlink": _symlink,
    "link": _link,
    "open": _open_descriptor,
}


def _retrying(stock: Function) -> Function:
    """A signal can interrupt a call while it waits for the sandbox, before it has done anything."""

    @functools.wraps(stock)
    def call(*args: Any, **options: Any) -> Any:
        while True:
            with contextlib.suppress(InterruptedError):
                return stock(*args, **options)

    return call


class _FileFunction:
    """A file function on the overlay. Like a built-in, it is no method in a class's body."""

    def __init__(self, stock: Function, handler: Function) -> None:
        self._stock, self._handler = stock if handler is _open else _retrying(stock), handler

    def __reduce__(self) -> Any:
        return getattr, (_Module("io" if self._handler is _open else "os"), self._stock.__name__)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        is_relative = any(key.endswith("dir_fd") and x is not None for key, x in options.items())
        if overlay.bypass.is_set or is_relative:
            return self._stock(*args, **options)
        if self._handler is _open:  # it runs the job's own code, such as a codec or an opener
            return _open(self._stock, *args, **options)
        try:
            with overlay.real_file_functions():
                return self._handler(self._stock, *args, **options)
        except OSError as error:
            if args and str(error.filename).startswith(copy_of("/")):
                error.filename = os.fspath(args[0])
            raise


class _Module:
    """Unpickles as the module of that name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> Any:
        return __import__, (self.name,)


def start() -> None:
    for name, handler in _OF_OS.items():
        if stock := getattr(os, name, None):
            wrap(os, name, functools.partial(_FileFunction, handler=handler))
            for supported in (
                os.supports_fd,
                os.supports_follow_symlinks,
                os.supports_effective_ids,
            ):
                if stock in supported:
                    supported.add(getattr(os, name))
    wrap(io, "open", functools.partial(_FileFunction, handler=_open))
    builtins.open = io.open
    if shutil := sys.modules.get("shutil"):
        shutil._use_fd_functions = False  # type: ignore[attr-defined]
    importer: Any = sys.modules["_frozen_importlib_external"]
    importer._os = os  # in the place of `posix`, so that it finds the code which torch.hub unpacks
