"""What this process writes to the run's record, and when."""

from __future__ import annotations

import os
import socket
import sys
import zlib
from time import time
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from tritonsafe._data import current, naming, steps, tracking
from tritonsafe._data.tracking import BatchTracker
from tritonsafe._record import memory, slots, writing
from tritonsafe._record.writing import Record
from tritonsafe._reporting import closing, deaths, log
from tritonsafe_kernels.errors import ignoring

#: It is written at every step, where a dict would take several times as long to encode.
_BATCH = b'{"serial":%d,"earlier":[%d,%d,%d,%d,%d],"batch":%s}'


def count_ranks() -> int:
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
    attempt = [os.environ.get(name) for name in ("SLURM_JOB_ID", "TORCHELASTIC_RESTART_COUNT")]
    return zlib.crc32(os.fsencode(f"{place} {attempt}"))


def _program() -> str:
    main = vars(sys.modules["__main__"])
    spec = main.get("__spec__")
    return str(getattr(spec, "name", None) or os.path.basename(main.get("__file__") or "python"))


class Journal:
    """Keeps one record up to date."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._trend = memory.Trend()
        self._ranks = 0
        self._held, self._request, self._loader = current.NOTHING, tracking.Request(), 0
        self._phase, self._worker = slots.IDLE, (0, 0)
        self.has_ended = self.has_told_of_nan = False

    def write_header(self) -> None:
        """A program may read a loader before it has joined its ranks, or after it has left them."""
        record, rank, ranks = self.record, log.rank(), count_ranks()
        if ranks > self._ranks:
            self._ranks = ranks
            run = {"id": record.id, "program": _program()[:200], "started": record.started}
            run["born"] = memory.process_start()
            machine = {"host": socket.gethostname(), "boot": memory.boot_id(), "pid": os.getpid()}
            place = {"rank": rank, "ranks": ranks, "job": _job(), "is_locked": record.is_locked}
            record.write(slots.HEADER, slots.encode({**run, **machine, **place}))

    def on_request(self, tracker: BatchTracker) -> None:
        self._request, self._loader = tracker.request, tracker.number
        if self.has_ended:  # the program has caught its error, or its exit
            self.write_ending(None)
        if tracker.thread != steps.thread and current.is_read_by_a_thread(tracker):
            self.write_status(self._phase, self._held)
        elif tracker.has_workers and tracker.sent:
            self._worker = tracker.awaited_worker() or (0, 0)
            self.write_status(slots.WAITING, current.NOTHING)
        elif tracker.reads_ahead or tracker.fetches_before_backward or tracker.stride != 1:
            self.on_release(tracker)
        else:  # its pass has ended, or its observer is about to say what it loads
            self.write_status(slots.IDLE, current.NOTHING)

    def on_batch(self, tracker: BatchTracker) -> None:
        batch = tracker.batches[-1]
        noted, serial = batch.noted, batch.request.serial
        if not (noted and isinstance(noted, bytes)):
            notes = batch.notes()
            noted = slots.encode({"notes": dict(zip(notes._fields, notes[:6]))})
        slot = slots.BATCHES[serial % len(slots.BATCHES)]
        status = self._status(slots.RUNNING, current.after_batch(tracker))
        text = slots.frame(slot, _BATCH % (serial, *batch.earlier, noted))
        self.record.put(slot.offset - len(status), status + text)
        if time() >= self._trend.due:
            shared = filter(None, (x.shared for x in tracking.all_trackers()))
            reading = self._trend.read(steps.begun, steps.epochs, sum(x.memory() for x in shared))
            self.record.write(slots.MEMORY, slots.encode(reading))

    def on_release(self, tracker: BatchTracker) -> None:
        """One that an error has dropped stays as it was, to show where the program stopped."""
        if not (
            self._phase == slots.WAITING and tracker in tracking.all_trackers()[:1] and tracker.sent
        ):
            held = current.held(current.in_use())
            self.write_status(slots.RUNNING if held.batches else slots.IDLE, held)

    def on_phase(self, phase: int, held: current.Held | None) -> None:
        """A write takes some microseconds, and phases matter only between ranks."""
        if self._ranks > 1 or (held is not None and held is not self._held):
            self.write_status(phase, held or self._held)

    def write_status(self, phase: int, held: current.Held) -> None:
        self.record.put(slots.STATUS_OFFSET, self._status(phase, held))

    def _status(self, phase: int, held: current.Held) -> bytes:
        self._phase, request, bits = phase, self._request, 0
        batches, role, is_certain = self._held = held
        for batch in batches:
            if 0 <= (age := request.serial - batch.request.serial) < 64:
                bits |= 1 << age
        progress = steps.begun, steps.epochs, request.serial, self._loader, request.has_gradients
        of_batches = bits, slots.ROLES.index(role), is_certain
        return slots.STATUS.pack(time(), phase, *progress, *of_batches, *self._worker)

    def write_finding(self, slot: slots.Slot, finding: dict[str, Any]) -> None:
        """With as many of its batches' samples as fit."""
        for most in (1024, 64, 8, 0):
            batches = [{**x, "samples": x["samples"][:most]} for x in finding.get("batches", ())]
            if slots.fits(slot, text := slots.encode({**finding, "batches": batches})):
                self.record.write(slot, text)
                return

    def write_ending(self, ending: dict[str, Any] | None) -> None:
        self.has_ended = ending is not None
        if ending:
            self.write_finding(slots.ENDING, {**ending, "time": time(), "step": steps.begun})
        else:
            self.record.write(slots.ENDING, b"")
            closing.at_exit(_close)


_journal: Journal | None = None


@naming.hook
def start(_: None) -> Journal | None:
    """A pass over a loader is about to begin. One within a worker is its data set's own affair."""
    global _journal
    if get_worker_info() is None and (record := writing.start(count_ranks())):
        _journal = _journal or Journal(record)
        _journal.write_header()
        closing.at_exit(_close)
        return _journal
    return None


def on_phase(phase: int, held: current.Held | None) -> None:
    if _journal:
        _journal.on_phase(phase, held)


@naming.hook
def on_nan(finding: dict[str, Any], is_told: bool) -> None:
    """A NaN that the user has been told of gives way only to another that is told."""
    if _journal and (is_told or not _journal.has_told_of_nan):
        _journal.write_finding(slots.NAN, finding)
        _journal.has_told_of_nan = is_told


@naming.hook
def on_skips(totals: dict[str, Any]) -> None:
    """With as many of the last as fit. Errors' messages may hold secrets, and are left out."""
    for most in (256, 32, 4, 1) if _journal else ():
        last = [{k: x for k, x in skip.items() if k != "detail"} for skip in totals["last"][-most:]]
        if _journal and slots.fits(slots.SKIPS, text := slots.encode({**totals, "last": last})):
            _journal.record.write(slots.SKIPS, text)
            return


@naming.hook
def on_ending(ending: dict[str, Any]) -> None:
    if _journal:
        _journal.write_ending(ending)


def _close() -> None:
    deaths.finish()
    if _journal and not _journal.has_ended:
        is_ctrl_c = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        on_ending({"how": "interrupted" if is_ctrl_c else "exited"})


def _forget() -> None:
    global _journal
    _journal = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
