"""What this process writes to the run's record, and when."""

from __future__ import annotations

import os
import socket
import sys
import time
import zlib
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from tritonsafe._data import current, steps, tracking
from tritonsafe._data.tracking import Batch, BatchTracker
from tritonsafe._dispatch.switch import Switch
from tritonsafe._record import memory, slots, writing
from tritonsafe._record.writing import Record
from tritonsafe._reporting import closing, log
from tritonsafe_kernels.errors import ignoring

recording = Switch("the run's record")

# These two are written at every step, where a dict would take several times as long to encode.
_STATUS = (
    b'{"time":%.6f,"phase":"%s","step":%d,"epoch":%d,"requests":%d,"loader":%d,'
    b'"held":%a,"role":"%s","certain":%d,"gradients":%d}'
)
_BATCH = b'{"serial":%d,"earlier":%a,"batch":%s}'


def _ranks() -> int:
    if dist.is_available() and dist.is_initialized():
        return int(dist.get_world_size())
    text = os.environ.get("WORLD_SIZE", "")
    return int(text) if text.isdecimal() else 1


def _job() -> int:
    """A number that one job's ranks share: a checksum of the port or file at which they met."""
    place = os.environ.get("MASTER_PORT")
    with ignoring(AttributeError, RuntimeError, ValueError):  # there is no group, or torch is old
        store: Any = dist.distributed_c10d._get_default_store()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        place = str(store.port if hasattr(store, "port") else store.path)
    return zlib.crc32(os.fsencode(f"{place} {os.environ.get('SLURM_JOB_ID')}"))


def _program() -> str:
    main = vars(sys.modules["__main__"])
    spec = main.get("__spec__")
    return str(getattr(spec, "name", None) or os.path.basename(main.get("__file__") or "python"))


class Journal:
    """Keeps one record up to date."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._trend = memory.Trend()
        self._identity: tuple[int | None, int] | None = None
        self._held, self._request, self._loader = current.NOTHING, tracking.Request(), 0
        self._last_serial = 0
        self.has_ended = self.has_told_of_nan = False

    def write_header(self) -> None:
        """A program may read a loader before it has joined its ranks, or after it has left them."""
        record, rank, ranks = self.record, log.rank(), _ranks()
        if self._identity is None or ranks > self._identity[1]:
            self._identity = rank, ranks
            run = {"id": record.id, "program": _program()[:200], "started": record.started}
            machine = {"host": socket.gethostname(), "boot": memory.boot_id(), "pid": os.getpid()}
            place = {"rank": rank, "ranks": ranks, "job": _job(), "is_locked": record.is_locked}
            record.write(slots.HEADER, slots.encode({**run, **machine, **place}))

    def _write_batch(self, batch: Batch) -> None:
        noted, serial = batch.noted, batch.request.serial
        if not (noted and isinstance(noted, bytes)):
            notes = batch.notes()
            noted = slots.encode({"notes": dict(zip(notes._fields, notes[:6]))})
        slot = slots.BATCHES[serial % len(slots.BATCHES)]
        self.record.write(slot, _BATCH % (serial, list(batch.earlier), noted))

    def on_change(self, tracker: BatchTracker) -> None:
        """A loader has been asked for a batch, has given one, or has gone."""
        if tracker.request.serial > self._request.serial:
            self._request, self._loader = tracker.request, tracker.number
            if self.has_ended:  # the program has caught its error, or its exit
                self.write_ending(None)
        if tracker.batches and tracker.batches[-1].request.serial > self._last_serial:
            self._last_serial = tracker.batches[-1].request.serial
            self._write_batch(tracker.batches[-1])
        is_blocked = tracker.is_waiting and tracker.has_workers and tracker.sent
        if is_blocked and not current.is_read_by_a_thread(tracker):
            self.write_status(b"loading", current.NOTHING)
        else:
            held = current.held(current.in_use())
            self.write_status(b"running" if held.batches else b"idle", held)

    def write_status(self, phase: bytes, held: current.Held | None = None) -> None:
        held = self._held = held or self._held
        serials = [x.request.serial for x in held.batches[-len(slots.BATCHES) :]]
        now, request = time.time(), self._request
        progress = steps.begun, steps.epochs, request.serial, self._loader
        batches = serials, held.role.encode(), held.is_certain, request.has_gradients
        self.record.write(slots.STATUS, _STATUS % (now, phase, *progress, *batches))
        if now >= self._trend.due and phase == b"running":
            shared = filter(None, (x.shared for x in tracking.all_trackers()))
            reading = self._trend.read(steps.begun, steps.epochs, sum(x.memory() for x in shared))
            self.record.write(slots.MEMORY, slots.encode(reading))

    def write_ending(self, ending: dict[str, Any] | None) -> None:
        self.has_ended = ending is not None
        text = slots.encode({**ending, "time": time.time()}) if ending else b""
        self.record.write(slots.ENDING, text)
        if not ending:
            closing.at_exit(_close)


_journal: Journal | None = None


@recording.hook
def start(_: object) -> None:
    """A pass over a loader is about to begin. One within a worker is its data set's own affair."""
    global _journal
    if get_worker_info() is None and (record := writing.start(_ranks())):
        _journal = _journal or Journal(record)
        _journal.write_header()
        closing.at_exit(_close)


@recording.hook
def on_change(tracker: BatchTracker) -> None:
    if _journal:
        _journal.on_change(tracker)


@recording.hook
def on_phase(phase: bytes, held: current.Held | None) -> None:
    """`phase` is "forward", "backward" or "updating". With no `held`, the batches are as before."""
    if _journal:
        _journal.write_status(phase, held)


@recording.hook
def on_nan(finding: dict[str, Any], is_told: bool) -> None:
    """A NaN that the user has been told of gives way only to one that ruins the weights."""
    if _journal and (finding["weights_ruined"] or not _journal.has_told_of_nan):
        _journal.record.write(slots.NAN, slots.encode(finding))
        _journal.has_told_of_nan = is_told


@recording.hook
def on_ending(ending: dict[str, Any]) -> None:
    if _journal:
        _journal.write_ending(ending)


def _close() -> None:
    if _journal and not _journal.has_ended:
        is_ctrl_c = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        on_ending({"how": "interrupted" if is_ctrl_c else "exited"})


def _forget() -> None:
    global _journal
    _journal = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
