"""A copy-on-write view of the file system, in which a drilled job runs.

Whatever the job's Python writes, renames or deletes happens under `SCRATCH/files`, and it reads its
own changes back. So a job can resume, save and rotate its checkpoints, where the sandbox alone
would stop it. A *place* is a file's real, full name, and its *copy* is in the scratch folder.
A deleted place has a *tombstone*. A renamed file is not copied: its new copy is a *stand-in*, which
is a link to the real file.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import threading
from typing import Any, Iterator, NamedTuple

#: The flags with which opening a file may change it.
WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

#: A larger file is not copied for a job that opens it to change it. The sandbox refuses instead.
_LARGEST_COPY = 2**30

#: The sandbox passes a path that starts so to the real file, whatever the job has done to it.
_REAL = "/proc/self/root"

_MOST_LINKS = 40

_ABOUT_A_FILE = re.compile(
    r"no such file|exist|not found|not a dir|exit status|(not|unable to) (open|find|stat)", re.I
)

_root = ""


class _Bypass(threading.local):
    """While this module is at work, the file functions are the real ones."""

    is_set = False


bypass = _Bypass()


@contextlib.contextmanager
def real_file_functions() -> Iterator[None]:
    before, bypass.is_set = bypass.is_set, True
    try:
        yield
    finally:
        bypass.is_set = before


def failure(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))


def copy_of(place: str) -> str:
    return f"{_root}/files{place}"


def tombstone(place: str) -> str:
    return f"{_root}/deleted{place}/is deleted"


def without_scratch(text: str) -> str:
    """With each copy's name changed to that of its place."""
    return text.replace(copy_of("/"), "/") if _root else text


def is_really_there(place: str) -> bool:
    is_under_a_link = _real_folder(folder := os.path.dirname(place)) != folder
    return not is_under_a_link and os.path.lexists(place) and not os.path.lexists(tombstone(place))


def _link_text(path: str) -> str | None:
    return os.readlink(path) if os.path.islink(path) else None


# Every import and every image asks, and the job cannot change the answers.
_real_folder = functools.lru_cache(maxsize=4096)(os.path.realpath)
_real_link_text = functools.lru_cache(maxsize=4096)(_link_text)


def _is_direct(place: str) -> bool:
    """Devices and the scratch folder are not part of the overlay."""
    is_device = place.startswith("/dev/") and not place.startswith("/dev/shm/")
    return is_device or f"{place}/".startswith((f"{_root}/", "/proc/"))


def source_of(place: str) -> str:
    """Where the file that the job sees at `place` is, or would be."""
    copy = copy_of(place)
    if _is_direct(place):
        return place
    if (text := _link_text(copy)) is not None:
        return text if text.startswith(f"{_REAL}/") else copy
    if os.path.lexists(copy):
        return place if os.path.isdir(copy) and is_really_there(place) else copy
    return place if is_really_there(place) else copy


class _Found(NamedTuple):
    place: str
    #: Whether the system would find the same file by itself.
    is_as_given: bool


def _find(path: Any, follow: bool) -> _Found | None:
    """As `os.path.realpath`, with the links that the job sees. None for a descriptor."""
    if not (_root and isinstance(path, (str, bytes, os.PathLike)) and (name := os.fsdecode(path))):
        return None
    if name.startswith(("/dev/std", "/dev/fd/", "/proc/", copy_of("/"))):
        return None
    if not os.path.isabs(name):
        name = os.path.join(without_scratch(os.getcwd()), name)
    place, parts, links = "", name.split("/")[::-1], 0
    is_as_given = has_copy = True
    while parts:
        if (part := parts.pop()) in ("", ".", ".."):
            if part == "..":
                place, has_copy = place.rpartition("/")[0], True
            continue
        source = inner = f"{place}/{part}"
        if has_copy:  # nothing under a folder with no copy has changed
            source, has_copy = source_of(inner), os.path.isdir(copy_of(inner))
        is_fixed = source == inner and not _is_direct(inner)
        text = (_real_link_text if is_fixed else _link_text)(source) if parts or follow else None
        is_as_given &= source == inner or not (os.path.lexists(source) or os.path.lexists(inner))
        if text is None:
            place = inner
        elif (links := links + 1) > _MOST_LINKS:
            raise failure(errno.ELOOP, path)
        else:
            place, has_copy = "" if text.startswith("/") else place, True
            parts += text.split("/")[::-1]
    return _Found(place or "/", is_as_given)


def place_of(path: Any, follow: bool = True) -> str | None:
    """The real, full name of `path`, or None if it is not part of the overlay."""
    found = _find(path, follow)
    return None if found is None or _is_direct(found.place) else found.place


def readable(path: Any, follow: bool = True) -> Any:
    """Where to read `path` from."""
    with real_file_functions():
        found = _find(path, follow)
        return path if found is None or found.is_as_given else source_of(found.place)


def writable(path: Any, keep: bool = False, follow: bool = True) -> Any:
    """Where to write `path`. With `keep`, what it holds has been copied there."""
    with real_file_functions():
        place = place_of(path, follow)
        if place is None:
            return readable(path, follow)
        if not os.path.isdir(source_of(os.path.dirname(place))):
            raise failure(errno.ENOENT, path)
        source, copy = source_of(place), copy_of(place)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if os.path.isdir(source) and follow:
            os.makedirs(copy, exist_ok=True)
        elif source != copy and follow:
            is_kept = keep and os.path.exists(source)
            is_special = os.path.exists(source) and not os.path.isfile(source)  # a pipe or a socket
            if is_special or (is_kept and is_too_large(source)):
                return source
            if os.path.islink(copy):
                os.remove(copy)
            if is_kept:
                copy_file(source, copy)
        return copy


def make_stand_in(source: str, copy: str) -> None:
    os.symlink(source if source.startswith(_REAL) else f"{_REAL}{source}", copy)


def mark_deleted(place: str) -> None:
    if os.path.lexists(place):
        for folder in (tombstone(place), os.path.dirname(copy_of(place))):
            os.makedirs(folder, exist_ok=True)


def is_too_large(source: str) -> bool:
    return os.path.getsize(source) > _LARGEST_COPY


def copy_file(source: str, copy: str) -> None:
    """Several ranks may open one file at once. The first whole copy stays."""
    import shutil

    draft = f"{_root}/copy-{os.getpid()}-{threading.get_ident()}"
    shutil.copy2(source, draft, follow_symlinks=False)
    with contextlib.suppress(FileExistsError):
        os.link(draft, copy, follow_symlinks=False)
    os.remove(draft)


def require(path: Any, to_exist: bool) -> None:
    if os.path.lexists(readable(path, follow=False)) != to_exist:
        raise failure(errno.ENOENT if to_exist else errno.EEXIST, path)


def changed_place_in(error: str) -> str | None:
    """A changed place that `error` is about. Native code can open such files, but not list them."""
    if not _ABOUT_A_FILE.search(error):
        return None
    quoted = re.findall(r"(?<!\w)['\"]([^'\"\0]+)['\"]", error)
    words = [*quoted, *" ".join(quoted).split(), *re.findall(r"[\w.-]*/[\w./-]*\w", error)]
    if "exit status" in error:  # a command such as git may have run in a folder that is a copy
        words.insert(0, os.curdir)
    with real_file_functions(), contextlib.suppress(OSError):
        found = filter(None, (_find(word, follow=True) for word in words))
        return next((x.place for x in found if not x.is_as_given), None)
    return None


def start(scratch: str) -> None:
    global _root
    _root = scratch
