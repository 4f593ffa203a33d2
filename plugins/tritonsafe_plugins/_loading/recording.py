"""Watching a loader's samples being loaded, in its own process or in a worker.

A worker leaves its notes in memory that it shares with the main process, so the batches travel as
they always do, and a worker that is killed has already said which sample it was on.
"""

from __future__ import annotations

import ast
import functools
import json
import mmap
import multiprocessing.heap
import operator
import struct
from typing import Any, Callable, Sequence

from torch.utils.data import Subset, dataloader, get_worker_info

from tritonsafe._code import changes
from tritonsafe._dispatch.modes import call_outside_graph, never_compile
from tritonsafe._errors import Mismatch
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import ignoring
from tritonsafe_plugins._families import batches
from tritonsafe_plugins._loading import labels, naming
from tritonsafe_plugins._loading.notes import Layout, Notes
from tritonsafe_plugins._loading.samples import MOST_SAMPLES, small_key, small_keys

#: The attribute of an iterator that has its `SharedNotes`, and of what its workers are sent.
SHARED = "_tritonsafe_shared"

_BYTES_PER_SAMPLE, _USUAL_BATCH = 512, 64

#: In a worker, the recorder of its own loader.
in_this_worker: Recorder | None = None


class SharedNotes:
    """Each worker's count of begun samples, and then a slot of JSON for each batch under way."""

    def __init__(self, memory: Any, workers: int, slots: int, slot_bytes: int) -> None:
        #: All that it is made from, none of which is of a class of ours.
        self.parts = memory, workers, slots, slot_bytes
        self._bytes = getattr(memory, "buffer", memory)

    def _start(self, number: int) -> int:
        _, workers, slots, slot_bytes = self.parts
        return 4 * workers + number % slots * slot_bytes

    def write(self, number: int, notes: Notes | None) -> None:
        text, start = json.dumps([number, notes]).encode(), self._start(number)
        text = text if len(text) + 4 <= self.parts[3] else b""
        struct.pack_into(f"I{len(text)}s", self._bytes, start, len(text), text)

    def read(self, number: int) -> bytes:
        """For `decode`, which most batches never need."""
        start = self._start(number)
        (length,) = struct.unpack_from("I", self._bytes, start)
        return self._bytes[start + 4 : start + min(4 + length, self.parts[3])]  # type: ignore[no-any-return]

    def set_begun(self, worker: int, count: int) -> None:
        struct.pack_into("I", self._bytes, 4 * worker, min(count, MOST_SAMPLES + 1))

    def begun(self, worker: int) -> int:
        return struct.unpack_from("I", self._bytes, 4 * worker)[0]  # type: ignore[no-any-return]


def decode(text: bytes, number: int) -> Notes | None:
    """With `in_order=False`, a later batch may have taken the slot of a slow one."""
    with ignoring(TypeError, ValueError):
        own, columns = json.loads(text)
        return Notes(*columns) if own == number else None
    return None


class Recorder:
    """Stands in one fetcher for its `collate_fn`, which is given the loaded samples."""

    def __init__(self, fetcher: Any, shared: SharedNotes | None = None) -> None:
        self._collate, self._is_batched = fetcher.collate_fn, fetcher.auto_collation
        self.shared, self._worker = shared, getattr(get_worker_info(), "id", 0)
        self._layout: Layout | None = None
        self._batches = 0
        #: How many of this batch's samples have been begun. It is 0 once all are loaded.
        self.begun = 0
        #: Those of the last batch, if there are no workers.
        self.notes: Notes | None = None
        fetcher.collate_fn = self.collate
        never_compile(Recorder.collate)
        if not hasattr(fetcher, "dataset_iter"):
            fetcher.dataset = _Counted(fetcher.dataset, self)

    def set_begun(self, count: int) -> None:
        self.begun = count
        if self.shared:
            self.shared.set_begun(self._worker, count)

    def let_go(self) -> None:
        """Its fetcher is gone, and a `collate_fn` may be a method of the data set."""
        self._collate = None

    def collate(self, loaded: Any) -> Any:
        call_outside_graph(self._note, loaded)
        return self._collate(loaded)

    @naming.hook
    def _note(self, loaded: Any) -> None:
        self.set_begun(0)
        samples = loaded if self._is_batched else [loaded]
        is_usual = type(samples) is list and 0 < len(samples) <= MOST_SAMPLES
        self.notes = self._read(samples) if is_usual else None
        if self.shared:
            # These are the variables of torch's `_worker_loop`.
            found = next(batches.variables("idx", "index", "dataset", "persistent_workers"))
            number, indices, data_set, is_persistent = found
            if is_persistent and self.notes and not any(self.notes.names):
                # The main process may have reordered its own list since this copy was made.
                keys = small_keys(indices) if self._is_batched else [small_key(indices)]
                if len(keys) == len(samples):
                    self.notes.names[:] = [x.name for x in labels.look_up(data_set, keys)]
            self.shared.write(number, self.notes)

    def _read(self, samples: Sequence[Any]) -> Notes | None:
        """An empty sample may hide its layout, so that is sought again, ever less often."""
        self._batches += 1
        is_power_of_two = self._batches.bit_length() > (self._batches - 1).bit_length()
        # A tensor may have no plain shape, as a nested one, or other axes than its batch-mates.
        with ignoring(LookupError, RuntimeError, TypeError):
            if self._layout is None or is_power_of_two:
                self._layout = Layout(samples[0])
            return self._layout.read(samples)
        return None


class _Counted:
    """A data set as its fetcher sees it, which counts the samples that are begun.

    Its methods are properties that return the data set's own, so no frame of ours is running while
    a sample loads. Tracebacks and warnings are then stock's.
    """

    def __init__(self, data_set: Any, recorder: Recorder) -> None:
        self._data_set, self._recorder = data_set, recorder
        self._load = functools.partial(operator.getitem, data_set)

    @property
    def __getitem__(self) -> Callable[[Any], Any]:
        recorder = self._recorder
        recorder.begun += 1
        if recorder.shared:
            recorder.set_begun(recorder.begun)
        return self._load

    @property
    def __getitems__(self) -> Any:
        data_set: Any = self._data_set
        if type(data_set) is Subset:  # its own loop goes through the inner data set
            data_set = Subset(_Counted(data_set.dataset, self._recorder), data_set.indices)  # type: ignore[arg-type]
        return data_set.__getitems__


@naming.hook
def share_with_workers(_: Any) -> None:
    """From now on, torch's iterators send their workers `_with_shared_notes`."""

    def select(definition: ast.FunctionDef) -> list[tuple[ast.expr, changes.Hook]]:
        reads = (x for x in ast.walk(definition) if isinstance(x, ast.Attribute))
        own = [x for x in reads if x.attr == "_collate_fn" and isinstance(x.ctx, ast.Load)]
        return [(x, _with_shared_notes) for x in own]

    for function in changes.functions_of(dataloader._MultiProcessingDataLoaderIter.__init__):
        if not changes.is_intercepted(function):
            with ignoring(Mismatch):  # torch has no source here, so workers note nothing
                changes.intercept(function, "torch", select)


class _Carrier(functools.partial):  # type: ignore[type-arg]
    """A `collate_fn` with attributes. multiprocessing would drop those of a plain `partial`."""

    def __reduce__(self) -> Any:
        """As a plain one, which a worker can unpickle though tritonsafe has been uninstalled."""
        return functools.partial, (self.func,), (self.func, self.args, self.keywords, vars(self))


@naming.hook
def _with_shared_notes(collate: Any) -> Any:
    iterator, loader = next(batches.variables("self", "loader"))
    if SHARED not in vars(iterator):
        vars(iterator)[SHARED] = _allocate(loader)
    if shared := vars(iterator)[SHARED]:
        collate = _Carrier(collate)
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


def create_fetcher(stock: Callable[..., Any], /, *args: Any) -> Any:
    """The replacement. A worker makes a fetcher for each pass."""
    fetcher = stock(*args)
    return _record_in_worker(fetcher) if get_worker_info() else fetcher


@naming.hook
def _record_in_worker(fetcher: Any) -> None:
    global in_this_worker
    collate = fetcher.collate_fn
    if type(collate) in (_Carrier, functools.partial) and SHARED in vars(collate):
        parts, rank = vars(collate)[SHARED]
        log.remember_rank(rank)  # a spawned worker has no process group to ask
        in_this_worker = Recorder(fetcher, SharedNotes(*parts))
