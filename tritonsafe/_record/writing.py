"""Writing a record, on a disk that may be full, slow or read-only.

Each write is one `pwrite` to the system's cache. A mapped file would be quicker, but a disk that
fails would then kill the process with SIGBUS. If writes fail or are slow, it moves to memory.
"""

from __future__ import annotations

import itertools
import os
import weakref
from pathlib import Path
from time import perf_counter, time

from tritonsafe import _boot, _settings
from tritonsafe._record import folders, slots
from tritonsafe._record.slots import Slot
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import ignoring, reraise_interruption

#: A disk is slow once its writes have taken `_PATIENCE` seconds more than `_QUICK` each. One write
#: counts for `_HICCUP` at most, since the process itself may have been stopped.
_QUICK, _HICCUP, _PATIENCE = 0.002, 0.1, 0.15

#: The position that marks a descriptor as ours. `pwrite` does not use it.
_MARK = 0x7A6B5C4D


class RecordFile:
    """A record as one process writes to it. A worker writes to that of its main process."""

    def __init__(self, path: Path, spare: str) -> None:
        """`spare` is its name in memory. It is closed until `_open` is called."""
        self.path, self.spare = path, spare
        self._descriptor = -1
        self._delay = 0.0
        #: The last bytes at each offset, with which another file can be started.
        self._written: dict[int, bytes] = {}
        _open_files.add(self)

    def _open(self, flags: int = 0) -> bool:
        self._descriptor = -1
        with ignoring(OSError):
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_NOFOLLOW | flags, 0o600)
            os.lseek(self._descriptor, _MARK, os.SEEK_SET)
        return self._descriptor >= 0

    def _is_ours(self) -> bool:
        """A program may close all descriptors, and then get our number for a file of its own."""
        try:
            return os.lseek(self._descriptor, 0, os.SEEK_CUR) == _MARK
        except OSError as error:
            reraise_interruption(error)
            return False

    def close(self) -> None:
        with ignoring(OSError):
            if self._is_ours():
                os.close(self._descriptor)
        self._descriptor = -1

    def write(self, slot: Slot, text: bytes) -> None:
        self.put(slot.offset, slots.frame(slot, text))

    def put(self, offset: int, data: bytes) -> None:
        if self._descriptor < 0:
            return
        if not self._is_ours():
            if not self._open():
                return
            self._begin()
        self._written[offset] = data
        start = perf_counter()
        try:
            is_whole = os.pwrite(self._descriptor, data, offset) == len(data)
        except OSError as error:
            reraise_interruption(error)
            is_whole = False
        delay = perf_counter() - start - _QUICK
        if not is_whole:
            self._move("a write failed")
        elif delay > 0 or self._delay:
            self._delay = max(self._delay + min(delay, _HICCUP), 0)
            if self._delay > _PATIENCE and self.path.name != self.spare:
                self._move("the disk is slow")

    def _move(self, reason: str) -> None:
        """Go on in memory. What stayed behind would name the wrong batch, so it is taken away."""
        with ignoring(OSError):
            self._abandon(reason)
        self.close()
        if self.path.name != self.spare and (folder := folders.in_memory(makes=True)):
            self.path, self._delay = folder / self.spare, 0
            if self._open(os.O_CREAT):
                self._begin()
                for offset, data in list(self._written.items()):
                    self.put(offset, data)

    def _begin(self) -> None:
        """Called once a file has been opened."""

    def _abandon(self, reason: str) -> None:
        raise NotImplementedError


class WorkersRecord(RecordFile):
    """A worker's view of its main process's record. It writes only one loading slot."""

    def __init__(self, path: str, spare: str, place: int) -> None:
        super().__init__(Path(path), spare)
        self.slot = slots.LOADING[place]
        if not self._open():
            self._move("it has moved")

    def _abandon(self, reason: str) -> None:
        start = self.slot.offset - slots.PROGRESS.size
        os.pwrite(self._descriptor, slots.PROGRESS.pack(0, 0), start)


class Record(RecordFile):
    """This process's own record."""

    slot = slots.LOADING[0]

    def __init__(self, ranks: int) -> None:
        self.id, self.started = os.urandom(4).hex(), time()
        name, folder = f"run-{self.id}.record", folders.wanted()
        super().__init__(Path(folder or "", name), folders.tag(folder) + name)
        self._ranks = ranks
        self.is_locked = False
        #: What each worker's slot was given to. It is free again when that has gone.
        self._owners: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        with ignoring(OSError):
            if folder:
                os.makedirs(
                    folder, mode=0o777 if _settings.current.report else 0o700, exist_ok=True
                )
        if folder and self._open(os.O_CREAT | os.O_EXCL):
            self._begin()
        else:
            self._move("the folder cannot be written to")
        self.put(0, b"%s%d\n" % (slots.MAGIC, slots.VERSION))
        if _settings.current.report and self.path.name == name:
            self._link()

    def _begin(self) -> None:
        self.is_locked = bool(folders.lock(self._descriptor))
        with ignoring(OSError):
            folders.clear_old(self.path.parent, self._ranks)

    def _link(self) -> None:
        """So that `tritonsafe why` finds this run, and not an older one, without the setting."""
        with ignoring(OSError):
            if usual := folders.usual():
                os.makedirs(usual, mode=0o700, exist_ok=True)
                folders.clear_old(usual, self._ranks)
                (usual / self.path.name).symlink_to(self.path)

    def _abandon(self, reason: str) -> None:
        if _settings.current.report:
            log.warn_once("record", f"the run's record is not in TRITONSAFE_REPORT: {reason}")
        if self._descriptor >= 0:
            self.path.unlink()

    def places_for(self, workers: int, owner: object) -> list[int]:
        """Free loading slots for as many of the workers as there is room for."""
        free = (x for x in range(1, len(slots.LOADING)) if x not in self._owners)
        places = list(itertools.islice(free, workers))
        self._owners.update(dict.fromkeys(places, owner))
        return places


_open_files: weakref.WeakSet[RecordFile] = weakref.WeakSet()

#: This process's record, once `start` has made it.
current: Record | None = None


def start(ranks: int) -> Record | None:
    """Make this process's record, unless it has one. A drill is not a run, and writes no file."""
    global current
    if not _settings.current.record or _boot.DRILL in os.environ or not hasattr(os, "pwrite"):
        return None
    current = current or Record(ranks)
    return current


def _in_a_forked_child() -> None:
    """Its copy of the descriptor would keep the lock, and so make a dead parent seem alive."""
    global current
    current = None
    for file in list(_open_files):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_a_forked_child)
