"""A copy-on-write view of the file system, for Python's file functions.

Whatever the job writes, renames or deletes happens under `SCRATCH/files`, and it reads its own
changes back. So a job can resume, save and rotate its checkpoints, and no real file changes.
An audit hook refuses any change that gets past these functions. Native code is not seen.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import io
import os
import stat
import sys
import threading
from typing import Any, Callable, Iterator

#: A larger file is not copied for a job that opens it to change it.
_LARGEST_COPY = 2**30

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

#: Native code reads what Python downloads or compiles into these, so they are written for real.
_CACHES = "torch", "huggingface", "torch_extensions", "triton", "tritonsafe", "matplotlib"
_CACHE_VARIABLES = (
    *("TORCH_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITONSAFE_CACHE"),
)

#: The audited events that change a file, each with the places of its paths among its arguments.
_CHANGES = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.utime"), (0,)),
    **dict.fromkeys(("os.chmod", "os.chown", "os.setxattr", "os.removexattr", "open"), (0,)),
    "os.rename": (0, 1),
    "os.link": (0, 1),
    "os.symlink": (1,),
}

_root = ""
_real: tuple[str, ...] = ()


class _Busy(threading.local):
    """While this module is at work, the file functions are the real ones."""

    is_so = False
    #: `open` has been given a path that only its opener will use.
    has_opener = False


_busy = _Busy()


@contextlib.contextmanager
def really() -> Iterator[None]:
    before, _busy.is_so = _busy.is_so, True
    try:
        yield
    finally:
        _busy.is_so = before


def _error(number: int, path: Any, text: str = "") -> OSError:
    return OSError(number, text or os.strerror(number), os.fspath(path))


def _place(path: Any, follow: bool = True) -> str | None:
    """Its full name. None for a descriptor, and for a place that may really be written."""
    if not isinstance(path, (str, bytes, os.PathLike)) or not (name := os.fsdecode(path)):
        return None
    if os.path.abspath(name).startswith(("/dev/std", "/dev/fd/", "/proc/")):
        return None
    folder, last = os.path.split(name.rstrip("/"))
    is_whole = follow or last in ("", ".", "..")
    full = os.path.realpath(name) if is_whole else os.path.join(os.path.realpath(folder), last)
    if full.startswith("/dev/"):  # an old run may be in shared memory, and so may a loader's batch
        return full if full.startswith("/dev/shm/") and full.count("/") > 3 else None
    if f"{full}/".startswith(_real):
        return None
    # The job may have made a link to a real folder, which only the copy shows.
    folder, last = os.path.split(_copy_of(full))
    if (target := os.path.realpath(folder)) != folder:
        is_copy = target.startswith(_copy_of("/"))
        inner = os.path.join(target[len(_copy_of("")) :] if is_copy else target, last)
        return _place(inner, follow) or inner
    return full


def _copy_of(place: str) -> str:
    return f"{_root}/files{place}"


def _tombstone(place: str) -> str:
    return f"{_root}/deleted{place}.deleted"


def _is_really_there(place: str) -> bool:
    return os.path.lexists(place) and not os.path.lexists(_tombstone(place))


def _visible(place: str) -> str:
    copy = _copy_of(place)
    is_replaced = os.path.lexists(copy) and not os.path.isdir(copy)
    return place if _is_really_there(place) and not is_replaced else copy


def readable(path: Any, follow: bool = True) -> Any:
    """Where to read `path` from."""
    with really():
        place = _place(path, follow)
        if place is None:
            return path
        is_changed = os.path.lexists(_copy_of(place)) or os.path.lexists(_tombstone(place))
        return path if not is_changed or _visible(place) == place else _copy_of(place)


def writable(path: Any, keep: bool = False, follow: bool = True) -> Any:
    """Where to write `path`. With `keep`, what it holds has been copied there."""
    with really():
        place = _place(path, follow)
        if place is None:
            return path
        if not os.path.isdir(_visible(os.path.dirname(place))):
            raise _error(errno.ENOENT, path)
        source, copy = os.path.realpath(_visible(place)), _copy_of(place)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if os.path.isdir(source) and follow:
            os.makedirs(copy, exist_ok=True)
        elif source != copy and follow:
            if os.path.exists(source) and not os.path.isfile(source):  # a pipe or a socket
                return path
            if os.path.islink(copy):  # it stands for a real file that was renamed
                os.remove(copy)
            if keep and os.path.exists(source):
                _copy(source, copy)
        return copy


def _copy(source: str, copy: str) -> None:
    import shutil

    if os.path.getsize(source) > _LARGEST_COPY:
        raise _error(errno.EPERM, source, "a drill cannot open a file of over 1 GiB for changing")
    shutil.copyfile(source, copy)


def _require(path: Any, to_exist: bool) -> None:
    if os.path.lexists(readable(path, follow=False)) != to_exist:
        raise _error(errno.ENOENT if to_exist else errno.EEXIST, path)


def _for_flags(path: Any, flags: int) -> Any:
    if not flags & _WRITES or flags & getattr(os, "O_TMPFILE", 0) == getattr(os, "O_TMPFILE", -1):
        return readable(path)
    if flags & os.O_EXCL and _place(path):
        _require(path, to_exist=False)
    return writable(path, keep=not flags & os.O_TRUNC or not flags & os.O_CREAT)


def _open(stock: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
    letters = {
        "w": os.O_CREAT | os.O_TRUNC,
        "x": os.O_CREAT | os.O_EXCL,
        "a": os.O_APPEND,
        "+": os.O_RDWR,
    }
    if options.get("opener") is None:  # an opener calls `os.open` itself
        with really():
            file = _for_flags(file, sum(letters.get(letter, 0) for letter in set(mode)))
        return stock(file, mode, *args, **options)
    _busy.has_opener = True
    try:
        return stock(file, mode, *args, **options)
    finally:
        _busy.has_opener = False


def _names(path: Any) -> list[str] | None:
    """What a folder holds, or None if nothing in it has been changed."""
    place = _place(path)
    if place is None or not os.path.isdir(_copy_of(place)):
        return None
    real = os.listdir(place) if _is_really_there(place) and os.path.isdir(place) else []
    kept = (name for name in real if _is_really_there(os.path.join(place, name)))
    return list(dict.fromkeys([*kept, *os.listdir(_copy_of(place))]))


def _listdir(stock: Any, path: Any = ".") -> Any:
    names = _names(path := "." if path is None else path)
    if names is None:
        return stock(readable(path))
    return list(map(os.fsencode, names)) if isinstance(path, bytes) else names


class _Entry:
    """As `os.DirEntry`."""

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


def _scandir(stock: Any, path: Any = ".") -> Any:
    if _names(path := "." if path is None else path) is None:
        return stock(readable(path))
    return _Entries([_Entry(path, name) for name in _listdir(os.listdir, path)])


def _create(stock: Any, path: Any, *args: Any, **options: Any) -> Any:
    if _place(path, follow=False):
        _require(path, to_exist=False)
    return stock(writable(path, follow=False), *args, **options)


def _delete(stock: Any, path: Any, **_: Any) -> None:
    if (place := _place(path, follow=False)) is None:
        stock(path)
        return
    _require(path, to_exist=True)
    is_folder = stat.S_ISDIR(os.lstat(_visible(place)).st_mode)
    if is_folder != (stock.__name__ == "rmdir"):
        raise _error(errno.EISDIR if is_folder else errno.ENOTDIR, path)
    if is_folder and _listdir(os.listdir, place):
        raise _error(errno.ENOTEMPTY, path)
    if os.path.lexists(copy := writable(place, follow=False)):
        stock(copy)
    _bury(place)


def _bury(place: str) -> None:
    if os.path.lexists(place):
        os.makedirs(os.path.dirname(_tombstone(place)), exist_ok=True)
        os.close(os.open(_tombstone(place), os.O_CREAT))


def _rename(stock: Any, src: Any, dst: Any, **_: Any) -> None:
    """A real file is not copied. A link stands for it under its new name."""
    old, new = _place(src, follow=False), _place(dst, follow=False)
    if old is None and new is None:
        stock(src, dst)
        return
    _require(src, to_exist=True)
    source = readable(src, follow=False)
    if old == new:
        return
    is_folder = stat.S_ISDIR(os.lstat(source).st_mode)
    target = readable(dst, follow=False)
    if os.path.lexists(target) and (is_folder or stat.S_ISDIR(os.lstat(target).st_mode)):
        _delete(os.rmdir if is_folder else os.remove, dst)  # only an empty folder gives way
    if is_folder:
        os.makedirs(writable(dst, follow=False), exist_ok=True)
        for name in _listdir(os.listdir, os.fsdecode(src)):
            _rename(stock, *(os.path.join(os.fsdecode(x), name) for x in (src, dst)))
        _delete(os.rmdir, src)
    elif old is None or _visible(old) != old:
        stock(source, writable(dst, follow=False))
        _bury(old) if old else None
    elif new is None:  # `shutil.move` then copies it
        raise _error(errno.EXDEV, src)
    else:
        if os.path.lexists(target := writable(dst, follow=False)):
            os.remove(target)
        os.symlink(old, target)
        _delete(os.remove, src)


def _symlink(stock: Any, src: Any, dst: Any, *_: Any, **__: Any) -> None:
    target = os.path.abspath(os.path.join(os.path.dirname(os.fsdecode(dst)), os.fsdecode(src)))
    _create(lambda path: stock(readable(target), path), dst)


def _link(_: Any, src: Any, dst: Any, **__: Any) -> None:
    _create(lambda path: _copy(readable(src), path), dst)


def _reading(stock: Any, path: Any, *args: Any, **options: Any) -> Any:
    follow = options.get("follow_symlinks", stock.__name__ not in ("lstat", "readlink"))
    return stock(readable(path, follow), *args, **options)


def _changing(stock: Any, path: Any, *args: Any, **options: Any) -> Any:
    return stock(writable(path, keep=True), *args, **options)


_OF_OS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("stat", "lstat", "access", "readlink", "chdir", "statvfs", "listxattr"), _reading
    ),
    **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr", "removexattr"), _changing),
    **dict.fromkeys(("remove", "unlink", "rmdir"), _delete),
    **dict.fromkeys(("rename", "replace"), _rename),
    "listdir": _listdir,
    "scandir": _scandir,
    "mkdir": _create,
    "mkfifo": _create,
    "symlink": _symlink,
    "link": _link,
    "open": lambda stock, path, flags, *x, **y: stock(_for_flags(path, flags), flags, *x, **y),
}


class _Function:
    """Like a built-in, and unlike a function, it does not become a method in a class's body."""

    def __init__(self, stock: Any, handler: Callable[..., Any]) -> None:
        self._stock, self._handler = stock, handler
        self.__name__ = self.__qualname__ = stock.__name__
        self.__wrapped__, self.__doc__ = stock, stock.__doc__

    def __reduce__(self) -> Any:
        return getattr, (_Module("io" if self._handler is _open else "os"), self.__name__)

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        is_relative = any(key.endswith("dir_fd") and x is not None for key, x in options.items())
        if _busy.is_so or is_relative:
            return self._stock(*args, **options)
        if self._handler is _open:  # it runs the job's own code, such as a codec or an opener
            return _open(self._stock, *args, **options)
        with really():
            return self._handler(self._stock, *args, **options)


class _Module:
    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> Any:
        return __import__, (self.name,)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in _CHANGES or _busy.is_so:
        return
    if event == "open":
        is_for_an_opener, _busy.has_opener = _busy.has_opener, False
        if is_for_an_opener or not args[2] & _WRITES:
            return
    with really():
        places = [_place(args[number], follow=event == "open") for number in _CHANGES[event]]
    for place in filter(None, places):
        if "__pycache__" not in place:
            raise _error(errno.EPERM, place, "a drill does not let its job change this file")


def start(scratch: str) -> None:
    global _root, _real
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    caches = [os.path.join(home, name) for name in _CACHES]
    caches += filter(os.path.isabs, (os.environ.get(name, "") for name in _CACHE_VARIABLES))
    caches.append(os.path.expanduser("~/.triton"))
    _root = os.path.realpath(scratch)
    _real = tuple(os.path.join(os.path.realpath(x), "") for x in (scratch, "/sys", *caches))
    with contextlib.suppress(OSError):
        os.makedirs(home, exist_ok=True)
    for name, handler in _OF_OS.items():
        if stock := getattr(os, name, None):
            setattr(os, name, ours := _Function(stock, handler))
            for supported in (
                os.supports_fd,
                os.supports_follow_symlinks,
                os.supports_effective_ids,
            ):
                if stock in supported:
                    supported.add(ours)
    builtins.open = io.open = _Function(io.open, _open)
    if shutil := sys.modules.get("shutil"):
        shutil._use_fd_functions = False  # type: ignore[attr-defined]
    sys.addaudithook(_audit)
