"""Reading records, and putting the ranks of each job together."""

from __future__ import annotations

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple

from tritonsafe._record import folders, memory, slots
from tritonsafe._record.slots import Status
from tritonsafe._reporting.causes import Sizes
from tritonsafe._reporting.samples import Notes, Sample, Suspects

#: The ranks of one job begin to read their loaders within so many seconds of each other.
_LONGEST_START = 3600


class Loading(NamedTuple):
    """A batch that is being loaded, by a worker or by the process itself."""

    loader: int
    number: int
    worker: int | None
    pid: int
    #: When its present sample was begun.
    since: float
    batch: Suspects


class Batch(NamedTuple):
    samples: list[Sample]
    earlier: Sizes


@dataclass
class Process:
    """One record. `header`, `nan`, `skips` and `ending` are as `journal` wrote them."""

    header: dict[str, Any]
    status: Status
    #: By their serials.
    batches: dict[int, Batch]
    loading: list[Loading]
    trend: list[memory.Point]
    #: At the trend's last reading: the bytes that were free, and `memory.kills`.
    free: int | None
    kills: int | None
    nan: dict[str, Any] | None
    skips: dict[str, Any] | None
    ending: dict[str, Any] | None
    #: None if it is on another machine, whose locks do not show here.
    is_alive: bool | None

    @property
    def rank(self) -> int:
        return int(self.header["rank"] or 0)

    @property
    def step(self) -> int:
        """The backward passes that it is known to have begun."""
        return int(self.ending["step"]) if self.ending else self.status.step

    @property
    def updated(self) -> float:
        ended = self.ending["time"] if self.ending else 0
        awaited = self.awaited()
        return max(self.status.time, ended, awaited.since if awaited else 0)

    def awaited(self) -> Loading | None:
        """The batch that it is waiting for, if that has been begun."""
        status = self.status
        found = [x for x in self.loading if x.loader == status.loader]
        if (
            status.phase != slots.WAITING
        ):  # it may be loading one itself, which it does not announce
            found = [x for x in found if x.worker is None and x.since >= status.time]
        return min(found, key=lambda x: x.number, default=None)

    @property
    def phase(self) -> str:
        return "loading" if self.awaited() else slots.PHASES[self.status.phase]

    def held(self) -> list[Batch]:
        """The batches that it may be running."""
        bits = 0 if self.phase == "loading" else self.status.held
        ages = {self.status.requests - serial: x for serial, x in sorted(self.batches.items())}
        return [x for age, x in ages.items() if age >= 0 and bits >> age & 1]


def _notes(value: dict[str, Any]) -> list[Sample]:
    return Notes(**value["notes"]).samples()


def _loading(record: bytes) -> Iterator[Loading]:
    for slot in slots.LOADING:
        if value := slots.read(record, slot):
            begun, since = slots.PROGRESS.unpack_from(record, slot.offset - slots.PROGRESS.size)
            samples = _notes(value)
            culprit = samples[begun - 1] if 0 < begun <= len(samples) else None
            place = (value[name] for name in ("loader", "number", "worker", "pid"))
            if begun and samples:
                yield Loading(*place, since, Suspects("loading", True, samples, culprit))  # type: ignore[call-arg]


def _is_alive(header: dict[str, Any], is_free: bool | None) -> bool | None:
    """`is_free` is whether its lock could be taken from here."""
    if is_free is False:
        return True
    is_same_host = header["host"] == socket.gethostname()
    if header["boot"] and header["boot"] != memory.boot_id():
        return False if is_same_host else None  # it has restarted since
    can_tell = header["is_locked"] and is_free and (header["boot"] or is_same_host)
    return False if can_tell else None


def _parse(record: bytes, is_free: bool | None) -> Process:
    header = slots.read(record, slots.HEADER)
    padded = record.ljust(slots.LOADING[0].offset, b"\0")
    statuses = (Status(*slots.STATUS.unpack_from(padded, x)) for x in slots.STATUS_OFFSETS)
    status = max(statuses, key=lambda x: (x.requests, x.time))
    if not status.time:  # it has asked for no batch yet
        status = status._replace(time=header["started"], phase=slots.WAITING)
    if status.phase >= len(slots.PHASES) or status.role >= len(slots.ROLES):
        raise LookupError
    batches = filter(None, (slots.read(record, slot) for slot in slots.BATCHES))
    reading = slots.read(record, slots.MEMORY) or {"points": [], "free": None, "kills": None}
    return Process(
        header,
        status,
        {x["serial"]: Batch(_notes(x["batch"]), Sizes(*x["earlier"])) for x in batches},
        list(_loading(record)),
        list(map(memory.Point._make, reading["points"])),
        reading["free"],
        reading["kills"],
        slots.read(record, slots.NAN),
        slots.read(record, slots.SKIPS),
        slots.read(record, slots.ENDING),
        _is_alive(header, is_free),
    )


def read(path: Path) -> Process:
    """Raises `OSError`, or `ValueError` with the reason why it is no record that can be read."""
    with open(path, "rb") as file:
        is_free = folders.lock(file.fileno(), is_shared=True)
        record = file.read(slots.MOST_BYTES)
    version = record[len(slots.MAGIC) : slots.STATUS_OFFSET].partition(b"\n")[0]
    if not (record.startswith(slots.MAGIC) and version.isdigit()):
        raise ValueError("it is not a record")
    if int(version) != slots.VERSION:
        raise ValueError(f"it has version {int(version)}, which needs a newer tritonsafe")
    try:
        return _parse(record, is_free)
    except (LookupError, TypeError):
        raise ValueError("it is damaged") from None


def paths_in(folder: Path | None, pattern: str = folders.PATTERN) -> list[Path]:
    return [x for x in folder.glob(pattern) if x.is_file()] if folder else []


def _belongs(process: Process, ranks: list[Process]) -> bool:
    """A job that is started again has the same port, but repeats a rank, or follows an end."""
    own, first = process.header, ranks[0].header
    is_alike = (own["job"], own["ranks"]) == (first["job"], first["ranks"])
    gone = (x for x in ranks if x.ending or x.is_alive is False)
    has_ended = any(x.updated < own["born"] for x in gone)
    is_near = own["started"] - first["started"] < _LONGEST_START and not has_ended
    return is_alike and is_near and all(x.rank != process.rank for x in ranks)


def runs(processes: Iterable[Process]) -> list[list[Process]]:
    """The processes of each job, by rank."""
    found: list[list[Process]] = []
    for process in sorted(processes, key=lambda x: x.header["started"]):
        same_job = [x for x in found if x[0].header["job"] == process.header["job"]]
        if process.header["ranks"] > 1 and same_job and _belongs(process, same_job[-1]):
            same_job[-1].append(process)
        else:
            found.append([process])
    return [sorted(ranks, key=lambda x: x.rank) for ranks in found]
