"""Where records are kept, and clearing the old ones."""

from __future__ import annotations

import os
import stat
import zlib
from pathlib import Path

from tritonsafe import _settings
from tritonsafe_kernels.errors import ignoring

#: In memory, a `tag` comes before this.
PATTERN = "run-????????.record"

#: A folder keeps this many records of one user's, or two jobs' if that is more.
KEPT = 50


def usual() -> Path | None:
    cache = _settings.cache_folder()
    return Path(cache, "runs") if cache else None


def wanted() -> Path | None:
    report = _settings.current.report
    return Path(report) if report else usual()


def in_memory(makes: bool = False) -> Path | None:
    """The folder for records that a disk will not take. Anyone could have made one of this name."""
    folder = Path(f"/dev/shm/tritonsafe-{os.getuid()}")
    with ignoring(OSError):
        if makes:
            folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid():
            return folder
    return None


def tag(folder: Path | None) -> str:
    """What begins the name of a record in memory, to show which folder it was meant for."""
    return f"{zlib.crc32(os.fsencode(os.path.realpath(folder or os.sep))):08x}-"


def lock(descriptor: int, is_shared: bool = False) -> bool | None:
    """Whether the lock was taken, or None if this file system has no locks.

    A process holds its record's lock until it ends, however that happens.
    """
    import fcntl

    with ignoring(OSError):
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
    return None


def _is_in_use(path: Path) -> bool:
    with ignoring(OSError), open(path, "rb") as file:
        return lock(file.fileno(), is_shared=True) is False
    return False


def clear_old(folder: Path, ranks: int) -> None:
    """Leave room for one more record. Those of running processes and of other users stay."""
    own = []
    for path in folder.glob(f"*{PATTERN}"):
        with ignoring(OSError):  # another process has cleared it
            if (found := path.lstat()).st_uid == os.getuid():
                own.append((found.st_mtime, path))
    for _, path in sorted(own, reverse=True)[max(KEPT, 2 * ranks) - 1 :]:
        with ignoring(OSError):
            if not _is_in_use(path):
                path.unlink()
