"""Following a `DataLoader`'s iterator: the indices that it has sent for, and has handed out.

This runs at every step. It keeps no batch, and nothing of the user's once the iterator is gone. It
adds no frame to a traceback, because its functions are chained to torch's by `map`, and have
returned before anything can fail.
"""

from __future__ import annotations

import collections
import itertools
import os
import sys
import threading
import time
import traceback
import weakref
from functools import partial
from types import FrameType
from typing import Any, Callable, Iterable, NamedTuple

import torch
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tritonsafe._data import labels, naming, recording, sharing
from tritonsafe._data.notes import Notes
from tritonsafe._data.samples import Sample, best_named, small_keys
from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe_kernels.errors import ignoring, may_be_failing

#: How many nodes autograd has made on this thread, which shows that a model has been trained.
autograd_node_count: Callable[[], int] = getattr(torch._C._autograd, "_get_sequence_nr", int)

#: Where autograd cannot show it, a longer pause between two batches means that one was run.
_LONGEST_PREFETCH_PAUSE = 0.02

_live: weakref.WeakSet[BatchTracker] = weakref.WeakSet()
#: Those whose loops an error may have left, until the next batch is asked for.
_dropped: list[BatchTracker] = []
_serials = itertools.count(1)


class Batch(NamedTuple):
    #: Its place in the iterator's pass, from 0.
    number: int
    #: Its samples' indices. It is empty for an iterable data set.
    keys: list[Any]
    #: The `autograd_node_count` when it was asked for.
    node_count: int
    #: Its place among all the batches of the process.
    serial: int
    #: Gives what was noted as it was loaded.
    notes: Callable[[], Notes | None]


class Unfinished(NamedTuple):
    """A batch that was being loaded."""

    keys: list[Any]
    #: How many of its samples had been begun. It is 0 if that is not known, or all were loaded.
    begun: int = 0


class BatchTracker:
    """Records the recent batches of one iterator. Making one hooks the iterator."""

    def __init__(self, iterator: _BaseDataLoaderIter, batch_size: int | None) -> None:
        self.batch_size, self.is_batched = batch_size, iterator._auto_collation
        self.has_indices = not issubclass(type(iterator._dataset), IterableDataset)
        self.batches: collections.deque[Batch] = collections.deque(maxlen=66)
        #: The indices that are being loaded, by torch's number for them.
        self.sent: dict[int, list[Any]] = {}
        #: A batch has been asked for, and has not come. The pass has ended, or loading has failed.
        self.is_waiting = False
        #: The `id` of the code that last asked, and its thread.
        self.consumer = self.thread = 0
        #: The last request's place among all those of the process, and autograd's count by then.
        self.serial = self._node_count = 0
        #: Whether the consumer holds one batch back, as accelerate's loader and GPU prefetchers do.
        self.reads_ahead = False

        #: What watches the loading, if there are no workers.
        self.recorder: recording.Recorder | None = None

        # The first two requests show whether the consumer reads ahead.
        self._requests = 0
        self._first_stack: list[tuple[int, int]] = []
        self._first_batch_time = 0.0
        #: What is kept in the place of an iterator that an error has dropped.
        self._dead_workers: dict[int, Unfinished] = {}
        self._listed: dict[int, Sample] = {}
        # The attributes, and not the iterator, whose workers must stop when it is dropped.
        self._state: dict[str, Any] = vars(iterator)
        self._iterator = weakref.ref(iterator, self._on_iterator_freed)
        self._hook(iterator)
        _live.add(self)

    def _hook(self, iterator: _BaseDataLoaderIter) -> None:
        """Chain our callbacks to its methods, with no frame of ours and no strong reference."""
        on_request = partial(call_outside_graph, self._on_request)
        on_batch = partial(call_outside_graph, self._on_batch)
        on_indices = partial(call_outside_graph, self._on_indices)
        kind = type(iterator)
        selves = iter(self._iterator, None)  # it gives the iterator, for as long as that lives
        batches = map(on_batch, map(kind._next_data, map(on_request, selves)))
        indices = map(on_indices, map(kind._next_index, selves))
        vars(iterator).update(
            _next_data=batches.__next__, _next_index=indices.__next__, _tritonsafe_tracker=self
        )

    @naming.hook
    def _on_request(self, _: _BaseDataLoaderIter) -> None:
        """The program has asked for a batch."""
        frame: Any = sys._getframe(1)
        while frame.f_code is not call_outside_graph.__code__:
            frame = frame.f_back
        frame = frame.f_back and frame.f_back.f_back  # the caller of torch's `__next__`
        self.consumer, self.thread = id(frame and frame.f_code), threading.get_ident()
        self.serial, self._node_count = next(_serials), autograd_node_count()
        if self._requests < 2:
            self._detect_reading_ahead(frame)
        if self.is_waiting:  # the program has caught an error, and that batch will never come
            self._take_finished()
            if self.recorder:
                self.recorder.set_begun(0)
        self.is_waiting = True
        _dropped.clear()

    def _detect_reading_ahead(self, frame: FrameType) -> None:
        """Code that reads ahead takes its first batch at a line of its own, and runs nothing."""
        stack = [(id(caller.f_code), line) for caller, line in traceback.walk_stack(frame)]
        if self._requests and self.batches:
            is_at_once = time.monotonic() - self._first_batch_time < _LONGEST_PREFETCH_PAUSE
            is_idle = (
                is_at_once
                if autograd_node_count is int
                else self.batches[0].node_count == autograd_node_count()
            )
            self.reads_ahead = is_idle and stack != self._first_stack
        self._requests, self._first_stack = self._requests + 1, stack

    @naming.hook
    def _on_indices(self, indices: object) -> None:
        """The sampler has given a batch's indices, which torch is about to load."""
        if not (number := self._state.get("_send_idx", 0)):
            self.sent.clear()
        self.sent[number] = small_keys(indices, self.is_batched) if self.has_indices else []

    @naming.hook
    def _on_batch(self, _: object) -> None:
        """A batch has been loaded, and is about to be handed out."""
        number, keys = self._take_finished()
        shared, noted = self._state.get(sharing.SHARED), self.recorder and self.recorder.notes
        notes = partial(sharing.decode, shared.read(number), number) if shared else lambda: noted
        self.batches.append(
            Batch(self._state["_num_yielded"], keys, self._node_count, self.serial, notes)  # type: ignore[arg-type]
        )
        self.is_waiting = False
        if self._requests < 2:
            self._first_batch_time = time.monotonic()

    def _finished(self) -> list[int]:
        """The numbers in `sent` that torch no longer waits for. The last is the batch in hand."""
        waiting, unsent = self._state.get("_task_info", ()), self._state.get("_send_idx")
        return [number for number in list(self.sent) if number not in waiting and number != unsent]

    def _take_finished(self) -> tuple[int, list[Any]]:
        """Forget the finished batches, and return the last one's number and indices."""
        last: tuple[int, list[Any]] = -1, []
        for number in self._finished():
            last = number, self.sent.pop(number, [])
        return last

    def _on_iterator_freed(
        self, _: object, is_finalizing: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        """The iterator is being freed, and all that it holds must go with it, as in stock."""
        try:
            if not is_finalizing():  # or this module's globals may be gone
                _live.discard(self)
                with ignoring(Exception):
                    self._dead_workers = self.dead_workers()
                    if self._dead_workers or may_be_failing(sys._getframe(1)):
                        self._keep_names()
                        _dropped.append(self)
        finally:
            self._state = {}
            if self.recorder:
                self.recorder.release()

    def _keep_names(self) -> None:
        """Look up the samples that may yet be blamed, while the data set is there to ask."""
        recent = [*self.running(), *list(self.batches)[-4:]]
        lost = [x.keys for x in (self.awaited(), *self._dead_workers.values())]
        found = [*map(self.samples, recent), *map(self.look_up, lost)]
        self._listed = {x.key: x for samples in found for x in samples if type(x.key) is int}

    def look_up(self, keys: list[Any]) -> list[Sample]:
        """What the data set's own lists say of samples that were never noted."""
        if "_dataset" not in self._state:
            return [self._listed.get(x, Sample(x)) if type(x) is int else Sample(x) for x in keys]
        return labels.look_up(self._state["_dataset"], keys)

    def samples(self, batch: Batch) -> list[Sample]:
        """What was noted of a batch's samples, with names from the data set's lists."""
        notes, listed = batch.notes(), self.look_up(batch.keys)
        if notes is None or len(notes.names) != len(listed):
            return listed
        return [best_named(x._replace(key=y.key), y) for x, y in zip(notes.samples(), listed)]

    def unsent(self) -> Iterable[Any]:
        """The sampler's pass, from where the iterator has got to."""
        return self._state.get("_sampler_iter") or ()

    def awaited(self) -> Unfinished:
        """The batch that was asked for and did not come."""
        numbers = self._finished()[-1:] or list(self.sent)[:1]
        keys = self.sent[numbers[0]] if numbers and self.is_waiting else []
        return Unfinished(keys, self.recorder.begun if self.recorder else 0)

    def dead_workers(self) -> dict[int, Unfinished]:
        """For the pid of each, the batch that it had last taken from its queue."""
        state, found = self._state, dict(self._dead_workers)
        for place, worker in enumerate(state.get("_workers", ())):
            if worker.exitcode:
                own = [n for n, task in state["_task_info"].items() if task == (place,)]
                is_told_to_stop = not state["_workers_status"][place]
                shared = state.get(sharing.SHARED)
                with ignoring(NotImplementedError):  # macOS cannot count a queue
                    taken = len(own) - state["_index_queues"][place].qsize() + is_told_to_stop
                    keys = self.sent.get(own[taken - 1], []) if taken > 0 else []
                    found[worker.pid] = Unfinished(keys, shared.begun(place) if shared else 0)
        return found

    def running(self) -> list[Batch]:
        """The batch that the program is on, or the several that it read in one go."""
        batches = list(self.batches)
        ahead = self.reads_ahead and not self.is_waiting
        if not batches or (self.is_waiting and not self.reads_ahead):
            return []
        count = 1
        if (
            self._node_count != autograd_node_count()
        ):  # a model is being trained, which shows where the steps begin
            together = [x.number for x in batches if x.node_count == self._node_count]
            count = len(together) + self.is_waiting - (self.reads_ahead and 0 in together)
        end = max(len(batches) - ahead, 1)
        return batches[max(end - max(count, 1), 0) : end]


def tracker_of(iterator: object) -> BatchTracker | None:
    return getattr(iterator, "_tritonsafe_tracker", None)


def all_trackers() -> list[BatchTracker]:
    """Those that have been asked for a batch, the most recent first."""
    return sorted((x for x in (*_live, *_dropped) if x.serial), key=lambda x: -x.serial)


def in_use() -> list[BatchTracker]:
    """The latest one whose pass has not ended, and any that the program reads in turn with it."""
    found = [x for x in all_trackers() if x.running()]

    def stride(tracker: BatchTracker) -> int:
        """How many requests, to any loader, lie between its last two."""
        return tracker.serial - tracker.batches[-2].serial if len(tracker.batches) > 1 else 0

    return found[:1] + [
        x
        for x in found[1:]
        if stride(x) == stride(found[0]) and found[0].serial - x.serial < stride(x)
    ]


def _forget() -> None:
    _live.clear()
    _dropped.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
