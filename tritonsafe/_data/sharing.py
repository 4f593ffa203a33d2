"""The memory in which a loader's workers leave their notes for the main process.

So the batches travel as they always do, and a worker that is killed has already said which sample
it was on.
"""

from __future__ import annotations

import ast
import functools
import json
import mmap
import multiprocessing.heap
import struct
from typing import Any, Callable

from torch.utils.data import dataloader

from tritonsafe._code import callers, changes
from tritonsafe._data import naming
from tritonsafe._data.notes import Notes
from tritonsafe._data.samples import MOST_SAMPLES
from tritonsafe._errors import Mismatch
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import ignoring

#: The attribute of an iterator that has its `SharedNotes`, and of what its workers are sent.
SHARED = "_tritonsafe_shared"

_BYTES_PER_SAMPLE, _USUAL_BATCH = 512, 64


class SharedNotes:
    """Each worker's count of begun samples, and then a slot of JSON for each batch under way."""

    def __init__(
        self,
        memory: mmap.mmap | multiprocessing.heap.Arena,
        workers: int,
        slots: int,
        slot_bytes: int,
    ) -> None:
        #: All that it is made from, none of which is of a class of ours.
        self.parts = memory, workers, slots, slot_bytes
        self._bytes: Any = getattr(memory, "buffer", memory)

    def _start(self, number: int) -> int:
        _, workers, slots, slot_bytes = self.parts
        return 4 * workers + number % slots * slot_bytes

    def write(self, number: int, notes: Notes | None) -> None:
        text, start = json.dumps([number, notes]).encode(), self._start(number)
        text = text if len(text) + 4 <= self.parts[3] else b""
        struct.pack_into(f"I{len(text)}s", self._bytes, start, len(text), text)

    def read(self, number: int) -> bytes:
        """The JSON in a batch's slot. Most batches never need it decoded."""
        start = self._start(number)
        (length,) = struct.unpack_from("I", self._bytes, start)
        return self._bytes[start + 4 : start + min(4 + length, self.parts[3])]  # type: ignore[no-any-return]

    def set_begun(self, worker: int, count: int) -> None:
        struct.pack_into("I", self._bytes, 4 * worker, min(count, MOST_SAMPLES + 1))

    def begun(self, worker: int) -> int:
        return struct.unpack_from("I", self._bytes, 4 * worker)[0]  # type: ignore[no-any-return]


def decode(text: bytes, number: int) -> Notes | None:
    """The notes of batch `number`. With `in_order=False`, a later one may have taken its slot."""
    with ignoring(TypeError, ValueError):
        own, columns = json.loads(text)
        return Notes(*columns) if own == number else None
    return None


@naming.hook
def share_with_workers(_: None) -> None:
    """From now on, torch's iterators send their workers `_with_shared_notes`."""

    def select(definition: ast.FunctionDef) -> list[tuple[ast.expr, changes.Hook]]:
        reads = (x for x in ast.walk(definition) if isinstance(x, ast.Attribute))
        own = [x for x in reads if x.attr == "_collate_fn" and isinstance(x.ctx, ast.Load)]
        return [(x, _with_shared_notes) for x in own]

    for function in changes.functions_of(dataloader._MultiProcessingDataLoaderIter.__init__):
        if not changes.is_intercepted(function):
            with ignoring(Mismatch):  # torch has no source here, so workers note nothing
                changes.intercept(function, "torch", select)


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
        collate = _CollateWithNotes(collate)
        vars(collate)[SHARED] = shared.parts, log.rank()
    return collate


def _allocate(loader: Any) -> SharedNotes | None:
    workers, context = loader.num_workers, loader.multiprocessing_context or multiprocessing
    slots = workers * loader.prefetch_factor + 1
    samples = min(max(loader.batch_size or 0, _USUAL_BATCH), MOST_SAMPLES)
    slot_bytes = _BYTES_PER_SAMPLE * samples
    size, method = 4 * workers + slots * slot_bytes, context.get_start_method()
    with ignoring(OSError):
        if method == "fork":  # this takes no descriptor, and no room in /dev/shm
            return SharedNotes(mmap.mmap(-1, size), workers, slots, slot_bytes)
        if method in ("spawn", "forkserver"):
            arena = multiprocessing.heap.Arena(size)
            arena.buffer.write(bytes(size))  # or a /dev/shm that fills up would fail our write
            return SharedNotes(arena, workers, slots, slot_bytes)
    return None


def received(collate: object) -> SharedNotes | None:
    """In a worker, the shared memory that came with its `collate_fn`."""
    if type(collate) not in (_CollateWithNotes, functools.partial) or SHARED not in vars(collate):
        return None
    parts, rank = vars(collate)[SHARED]
    log.remember_rank(rank)  # a spawned worker has no process group to ask
    return SharedNotes(*parts)
