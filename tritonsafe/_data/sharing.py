"""The memory in which a loader's workers leave their notes for the main process.

So the batches travel as they always do, and a worker that is killed has already said which sample
it was on.
"""

from __future__ import annotations

import ast
import functools
import itertools
import json
import mmap
import multiprocessing.heap
import struct
from typing import Any, Callable, NamedTuple

from torch.utils.data import dataloader

from tritonsafe import _skip
from tritonsafe._code import callers, changes
from tritonsafe._data import naming
from tritonsafe._data.samples import MOST_SAMPLES
from tritonsafe._errors import Mismatch
from tritonsafe._record import writing
from tritonsafe._record.slots import encode
from tritonsafe._reporting import log
from tritonsafe._reporting.samples import Notes
from tritonsafe_kernels.errors import ignoring

#: The attribute of an iterator that has its `SharedNotes`, and of what its workers are sent.
SHARED = "_tritonsafe_shared"

_BYTES_PER_SAMPLE, _USUAL_BATCH = 512, 64

#: For each worker: how many samples it has begun, and its private memory.
_COUNT = struct.Struct("Q")

#: Before a batch's JSON: its length, and the batch's `Notes.largest`.
_HEAD = struct.Struct("QQQ")

#: Each iterator's number in the run's record.
loader_numbers = itertools.count()


class Link(NamedTuple):
    """What a worker is sent. It goes as a plain tuple, and nothing in it is of a class of ours."""

    #: The arguments of `SharedNotes`.
    parts: tuple[Any, ...]
    rank: int | None
    loader: int
    #: The arguments of each worker's `WorkersRecord`.
    records: list[tuple[str, str, int]]
    #: The main process's `TRITONSAFE_SKIP`, since it must expect what skipping sends.
    skip: int


class SharedNotes:
    """Two counts for each worker, and then a slot for each batch under way."""

    def __init__(
        self,
        memory: mmap.mmap | multiprocessing.heap.Arena,
        workers: int,
        slots: int,
        slot_bytes: int,
    ) -> None:
        self.parts = memory, workers, slots, slot_bytes
        self._bytes: Any = getattr(memory, "buffer", memory)
        #: In the main process, what the workers were sent.
        self.link: Link | None = None

    def _start(self, number: int) -> int:
        _, workers, slots, slot_bytes = self.parts
        return 2 * _COUNT.size * workers + number % slots * slot_bytes

    def write(self, number: int, notes: Notes) -> None:
        text, start = encode({"number": number, "notes": notes._asdict()}), self._start(number)
        text = text if _HEAD.size + len(text) <= self.parts[3] else b""
        data = _HEAD.pack(len(text), *notes.largest()) + text
        self._bytes[start : start + len(data)] = data

    def read(self, number: int) -> tuple[bytes, tuple[int, int]]:
        """A batch's JSON, which most never need decoded, and its `Notes.largest`.

        With `in_order=False`, a later batch may have taken its slot. The JSON is then empty.
        """
        start = self._start(number)
        length, objects, pixels = _HEAD.unpack_from(self._bytes, start)
        text = self._bytes[start + _HEAD.size : start + min(_HEAD.size + length, self.parts[3])]
        return text if text.startswith(b'{"number":%d,' % number) else b"", (objects, pixels)

    def set_begun(self, worker: int, count: int) -> None:
        _COUNT.pack_into(self._bytes, 2 * worker * _COUNT.size, count)

    def begun(self, worker: int) -> int:
        return int(_COUNT.unpack_from(self._bytes, 2 * worker * _COUNT.size)[0])

    def set_memory(self, worker: int, size: int) -> None:
        _COUNT.pack_into(self._bytes, (2 * worker + 1) * _COUNT.size, size)

    def memory(self) -> int:
        """The bytes that all the workers last said that they hold."""
        return int(sum(struct.unpack_from(f"{2 * self.parts[1]}Q", self._bytes)[1::2]))


def decode(text: bytes, keys: list[Any]) -> Notes:
    """The notes that a worker took of the batch with those indices."""
    with ignoring(LookupError, TypeError, ValueError):
        notes = Notes(**json.loads(text)["notes"])
        return notes._replace(indices=keys or notes.indices)
    return Notes(keys)


@naming.hook
def share_with_workers(_: None) -> None:
    """From now on, torch's iterators send their workers `_with_shared_notes`."""

    def select(definition: ast.FunctionDef) -> list[tuple[ast.expr, changes.Hook]]:
        reads = (x for x in ast.walk(definition) if isinstance(x, ast.Attribute))
        own = [x for x in reads if x.attr == "_collate_fn" and isinstance(x.ctx, ast.Load)]
        return [(x, _with_shared_notes) for x in own]

    with ignoring(Mismatch):  # torch has no source here, so workers note nothing
        changes.intercept_once(dataloader._MultiProcessingDataLoaderIter.__init__, "torch", select)


class _CollateWithNotes(functools.partial):  # type: ignore[type-arg]
    """A `collate_fn` with attributes. multiprocessing would drop those of a plain `partial`."""

    def __reduce__(self) -> Any:
        """As a plain one, which a worker can unpickle though tritonsafe has been uninstalled."""
        return functools.partial, (self.func,), (self.func, self.args, self.keywords, vars(self))


@naming.hook
def _with_shared_notes(collate: Callable[..., Any]) -> Callable[..., Any]:
    iterator, loader = next(callers.variables("self", "loader"))
    if SHARED not in vars(iterator):
        vars(iterator)[SHARED] = _allocate(loader)
    if shared := vars(iterator)[SHARED]:
        shared.link = shared.link or _link(shared, loader.num_workers)
        collate = _CollateWithNotes(collate)
        vars(collate)[SHARED] = tuple(shared.link)
    return collate


def _link(shared: SharedNotes, workers: int) -> Link:
    record, records = writing.current, []
    if record:
        records = [(str(record.path), record.spare, x) for x in record.places_for(workers, shared)]
    return Link(shared.parts, log.rank(), next(loader_numbers), records, _skip.limit())


def _allocate(loader: Any) -> SharedNotes | None:
    workers, context = loader.num_workers, loader.multiprocessing_context or multiprocessing
    slots = workers * loader.prefetch_factor + 1
    samples = min(max(loader.batch_size or 0, _USUAL_BATCH), MOST_SAMPLES)
    slot_bytes = _BYTES_PER_SAMPLE * samples
    size, method = 2 * _COUNT.size * workers + slots * slot_bytes, context.get_start_method()
    with ignoring(OSError):
        if method == "fork":  # this takes no descriptor, and no room in /dev/shm
            return SharedNotes(mmap.mmap(-1, size), workers, slots, slot_bytes)
        if method in ("spawn", "forkserver"):
            arena = multiprocessing.heap.Arena(size)
            arena.buffer.write(bytes(size))  # or a /dev/shm that fills up would fail our write
            return SharedNotes(arena, workers, slots, slot_bytes)
    return None


def received(collate: object) -> Link | None:
    """In a worker, what came with its `collate_fn`."""
    if type(collate) not in (_CollateWithNotes, functools.partial) or SHARED not in vars(collate):
        return None
    link = Link(*vars(collate)[SHARED])
    log.remember_rank(link.rank)  # a spawned worker has no process group to ask
    return link
