"""Watching a loader's samples being loaded, in its own process or in a worker."""

from __future__ import annotations

import functools
import operator
import os
from time import monotonic, time
from typing import Any, Callable, Sequence

from torch.utils.data import Subset

from tritonsafe._code import callers
from tritonsafe._data import labels, naming, sharing
from tritonsafe._data.inputs import BoxFormat, Inputs
from tritonsafe._data.notes import Layout
from tritonsafe._data.samples import MOST_SAMPLES, small_keys
from tritonsafe._dispatch.modes import call_outside_graph, never_compile
from tritonsafe._record import memory, slots
from tritonsafe._record.writing import Record, RecordFile, WorkersRecord
from tritonsafe._reporting.samples import Notes
from tritonsafe_kernels.errors import reraise_interruption

#: A worker may spend this share of its time looking for NaN, and as much reading its memory.
_SHARE_OF_TIME = 0.02

#: In a larger batch, samples that load in fewer seconds are not noted one by one in the record.
_SMALL_BATCH, _QUICK_SAMPLE = 64, 1e-4

#: In a worker, the observer of its own loader.
in_this_worker: WorkersObserver | None = None


class Observer:
    """Takes notes of one fetcher's samples, by standing in for its `collate_fn` and its data set.

    Args:
        record: where each sample is noted before it is loaded.
        loader: the iterator's number in that record.
        counts: whether the data set may be stood in for. Another library's iterator may need it.
    """

    def __init__(
        self, fetcher: Any, record: Record | WorkersRecord | None, loader: int, counts: bool = True
    ) -> None:
        self._collate, self.is_batched = fetcher.collate_fn, fetcher.auto_collation
        self._record = record
        self._progress_offset = record.slot.offset - slots.PROGRESS.size if record else 0
        self._place: dict[str, Any] = {"loader": loader, "pid": os.getpid(), "worker": None}
        self._layout: Layout | None = None
        self._lister: labels.Lister | None = None
        self._batches, self._start = 0, 0.0
        self._notes_each = self._are_samples_slow = True
        #: How many of this batch's samples have been begun. It is 0 once all are loaded.
        self.begun = 0
        #: Those of the last batch.
        self.notes = Notes()
        self.inputs: Inputs | None = None
        fetcher.collate_fn = self.collate
        for function in _CALLED_BY_TORCH:
            never_compile(function)
        if not hasattr(fetcher, "dataset_iter"):
            self._lister = labels.Lister(fetcher.dataset)
            if counts:
                fetcher.dataset = _CountingDataSet(fetcher.dataset, self)

    def release(self) -> None:
        """Drop what came from the fetcher, since it holds the data set."""
        self._collate = self._lister = None

    def begin_batch(self, number: int, keys: list[Any]) -> None:
        self.begun, self.inputs, self._start = 0, None, monotonic()
        self._notes_each = 0 < len(keys) <= _SMALL_BATCH or self._are_samples_slow
        self.notes = listed = self._lister.notes(keys) if self._lister else Notes()
        if record := self._record:
            columns = {
                "indices": keys,
                "inner_indices": listed.inner_indices,
                "names": listed.names,
            }
            text = slots.encode({**self._place, "number": number, "notes": columns})
            progress = slots.PROGRESS.pack(slots.WHOLE_BATCH, time())
            record.put(self._progress_offset, progress + slots.frame(record.slot, text))

    def notice_batch(self) -> None:
        """The fetcher is at work. In the main process, the tracker has called `begin_batch`."""

    def begin_sample(self) -> None:
        self.begun += 1
        if self._record and self._notes_each:
            self._record.put(self._progress_offset, slots.PROGRESS.pack(self.begun, time()))

    def change_samples(self, keys: list[Any]) -> None:
        """The batch will have these, and not those that it was begun with."""
        self.notice_batch()
        self.notes = self._lister.notes(keys) if self._lister else Notes()

    def _set_progress(self, count: int) -> None:
        if self._record:
            self._record.put(self._progress_offset, slots.PROGRESS.pack(count, time()))

    def collate(self, loaded: Any) -> Any:
        call_outside_graph(self._before_collating, loaded)
        batch = self._collate(loaded)
        call_outside_graph(self._after_collating, batch)
        return batch

    @naming.hook
    def _before_collating(self, loaded: Any) -> None:
        self.notice_batch()
        self._are_samples_slow = monotonic() - self._start > self.begun * _QUICK_SAMPLE
        self.begun = 0
        self._set_progress(slots.WHOLE_BATCH)
        samples = loaded if self.is_batched else [loaded]
        if type(samples) is list and 0 < len(samples) <= MOST_SAMPLES:
            self._read(samples)

    @naming.hook
    def _after_collating(self, batch: Any) -> None:
        if self.inputs and self.is_batched:
            self.inputs.add_collated(batch, len(self.notes.indices))
        self.end_batch()

    def end_batch(self) -> None:
        """The batch is ready, or has failed. In the main process, the tracker takes the notes."""

    def _read(self, samples: Sequence[Any]) -> None:
        """Take notes. An empty sample may hide its layout, so that is sought again now and then."""
        if len(self.notes.indices) not in (0, len(samples)):  # the data set has left some out
            return
        self._batches += 1
        is_power_of_two = self._batches.bit_length() > (self._batches - 1).bit_length()
        try:
            if self._layout is None or is_power_of_two:
                self._layout = Layout(samples[0])
            self.notes, self.inputs = self._layout.read(samples, self.notes)
        except (LookupError, RuntimeError, TypeError) as error:
            # A tensor may have no plain shape, as a nested one, or other axes than its batch-mates.
            reraise_interruption(error)


class WorkersObserver(Observer):
    """It learns of a batch from the worker's loop, and leaves its notes in shared memory."""

    def __init__(self, fetcher: Any, link: sharing.Link, worker: int) -> None:
        self._shared, self._worker = sharing.SharedNotes(*link.parts), worker
        record = WorkersRecord(*link.records[worker]) if worker < len(link.records) else None
        super().__init__(fetcher, record, link.loader)
        self._place["worker"] = worker
        self._box_format = BoxFormat()
        #: The batch that is being loaded.
        self._number: int | None = None
        #: When each of the two slow jobs may next be done. The first may run a second in arrears.
        self._pixels_due, self._memory_due = monotonic() - 1 / _SHARE_OF_TIME, 0.0

    def close(self) -> None:
        if self._record:
            self._record.close()

    def notice_batch(self) -> None:
        if self._number is None:
            call_outside_graph(self._find_batch, None)

    @naming.hook
    def _find_batch(self, _: None) -> None:
        # These are the variables of torch's `_worker_loop`.
        number, indices, _ = next(callers.variables("idx", "index", "persistent_workers"))
        self._number = number
        self.begin_batch(number, small_keys(indices, self.is_batched) if self._lister else [])

    def begin_sample(self) -> None:
        self.notice_batch()
        super().begin_sample()
        self._shared.set_begun(self._worker, self.begun)

    def _set_progress(self, count: int) -> None:
        super()._set_progress(count)
        self._shared.set_begun(self._worker, 0)

    def end_batch(self) -> None:
        number, self._number, self.begun = self._number, None, 0
        if self.inputs:
            start = monotonic()
            faults = self.inputs.faults(self._box_format, reads_pixels=start >= self._pixels_due)
            self._pixels_due += (monotonic() - start) / _SHARE_OF_TIME
            self.notes = self.notes._replace(faults=faults)
        if number is not None:
            self._shared.write(number, self.notes)
        self._set_progress(0)
        if self._record and (start := monotonic()) >= self._memory_due:
            self._shared.set_memory(self._worker, memory.private_bytes())
            self._memory_due = start + (monotonic() - start) / _SHARE_OF_TIME


class _CountingDataSet:
    """A data set as its fetcher sees it, which counts the samples that are begun.

    Its methods are properties that return the data set's own, so no frame of ours is running while
    a sample loads. Tracebacks and warnings are then stock's.
    """

    def __init__(self, data_set: Any, observer: Observer) -> None:
        self._data_set, self._observer = data_set, observer
        self._load = functools.partial(operator.getitem, data_set)

    def __len__(self) -> int:
        return len(self._data_set)

    @property
    def __getitem__(self) -> Callable[[Any], Any]:
        self._observer.begin_sample()
        return self._load

    @property
    def __getitems__(self) -> Any:
        self._observer.notice_batch()
        data_set: Any = self._data_set
        if type(data_set) is Subset:  # its own loop goes through the inner data set
            data_set = Subset(_CountingDataSet(data_set.dataset, self._observer), data_set.indices)  # type: ignore[arg-type]
        return data_set.__getitems__


#: These run for each sample, where leaving `torch.compile`'s sight would cost too much.
_CALLED_BY_TORCH = Observer.collate, Observer.begin_sample, RecordFile.put, RecordFile._is_ours


def observe_in_worker(fetcher: Any, link: sharing.Link, worker: int) -> WorkersObserver:
    """A worker makes a fetcher for each pass."""
    global in_this_worker
    if in_this_worker:
        in_this_worker.close()
    in_this_worker = WorkersObserver(fetcher, link, worker)
    return in_this_worker
