"""A copy-on-write view of the file system, in which a drilled job runs.

Whatever the job writes, renames or deletes happens under `SCRATCH/files`, and it reads its own
changes back. So a job can resume, save and rotate its checkpoints, and no real file changes.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from typing import Any, Iterator

#: A larger file is not copied for a job that opens it to change it.
_LARGEST_COPY = 2**30

#: Native code reads what Python downloads or compiles into these, so they are written for real.
_CACHES = "torch", "huggingface", "torch_extensions", "triton", "tritonsafe", "matplotlib"
_CACHE_VARIABLES = (
    *("TORCH_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITONSAFE_CACHE"),
)

_root = ""
_real: tuple[str, ...] = ()


class _Busy(threading.local):
    """While this module is at work, the file functions are the real ones."""

    is_so = False
    #: `open` has been given a path that only its opener will use.
    has_opener = False


busy = _Busy()


@contextlib.contextmanager
def really() -> Iterator[None]:
    before, busy.is_so = busy.is_so, True
    try:
        yield
    finally:
        busy.is_so = before


def failure(number: int, path: Any, text: str = "") -> OSError:
    return OSError(number, text or os.strerror(number), os.fspath(path))


def place_of(path: Any, follow: bool = True) -> str | None:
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
    folder, last = os.path.split(copy_of(full))
    if (target := os.path.realpath(folder)) != folder:
        is_copy = target.startswith(copy_of("/"))
        inner = os.path.join(target[len(copy_of("")) :] if is_copy else target, last)
        return place_of(inner, follow) or inner
    return full


def copy_of(place: str) -> str:
    return f"{_root}/files{place}"


def tombstone(place: str) -> str:
    return f"{_root}/deleted{place}.deleted"


def is_really_there(place: str) -> bool:
    return os.path.lexists(place) and not os.path.lexists(tombstone(place))


def visible(place: str) -> str:
    copy = copy_of(place)
    is_replaced = os.path.lexists(copy) and not os.path.isdir(copy)
    return place if is_really_there(place) and not is_replaced else copy


def readable(path: Any, follow: bool = True) -> Any:
    """Where to read `path` from."""
    with really():
        place = place_of(path, follow)
        if place is None:
            return path
        is_changed = os.path.lexists(copy_of(place)) or os.path.lexists(tombstone(place))
        return path if not is_changed or visible(place) == place else copy_of(place)


def writable(path: Any, keep: bool = False, follow: bool = True) -> Any:
    """Where to write `path`. With `keep`, what it holds has been copied there."""
    with really():
        place = place_of(path, follow)
        if place is None:
            return path
        if not os.path.isdir(visible(os.path.dirname(place))):
            raise failure(errno.ENOENT, path)
        source, copy = os.path.realpath(visible(place)), copy_of(place)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if os.path.isdir(source) and follow:
            os.makedirs(copy, exist_ok=True)
        elif source != copy and follow:
            if os.path.exists(source) and not os.path.isfile(source):  # a pipe or a socket
                return path
            if os.path.islink(copy):  # it stands for a real file that was renamed
                os.remove(copy)
            if keep and os.path.exists(source):
                copy_file(source, copy)
        return copy


def copy_file(source: str, copy: str) -> None:
    import shutil

    if os.path.getsize(source) > _LARGEST_COPY:
        raise failure(errno.EPERM, source, "a drill cannot open a file of over 1 GiB for changing")
    shutil.copyfile(source, copy)


def require(path: Any, to_exist: bool) -> None:
    if os.path.lexists(readable(path, follow=False)) != to_exist:
        raise failure(errno.ENOENT if to_exist else errno.EEXIST, path)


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
