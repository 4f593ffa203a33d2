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
from typing import Any, Callable, Iterable, NamedTuple, Protocol

import torch
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tritonsafe._code.loops import for_loop_at
from tritonsafe._data import fetching, labels, naming, sharing, steps
from tritonsafe._data.inputs import Inputs
from tritonsafe._data.samples import best_named, small_keys
from tritonsafe._data.steps import autograd_node_count
from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe._reporting.causes import Sizes
from tritonsafe._reporting.samples import Notes, Sample
from tritonsafe_kernels.errors import ignoring, may_be_failing

#: Where autograd cannot show it, a longer pause between two batches means that one was run.
_LONGEST_PREFETCH_PAUSE = 0.02

#: A program may have an iterator for each of a thousand clients. Only the latest are asked about.
_MOST_LIVE = 8

_PAUSE = 16

#: Those that have been asked for a batch, by their numbers, the most recent last.
_live: dict[int, weakref.ref[BatchTracker]] = {}
#: Those whose loops an error may have left, until the next batch is asked for.
_dropped: list[BatchTracker] = []
_serials = itertools.count(1)

#: The batches so far, by whether gradients were on. Validation fits larger ones than training.
_sizes = {True: Sizes(), False: Sizes()}


class Request(NamedTuple):
    """The moment at which a batch was asked for."""

    #: Its place among all those of the process, from 1.
    serial: int = 0
    #: The `autograd_node_count`, and the steps begun.
    node_count: int = 0
    steps: int = 0
    has_gradients: bool = True


class Batch(NamedTuple):
    #: Its place in the iterator's pass, from 0.
    number: int
    #: Its samples' indices. It is empty for an iterable data set.
    keys: list[Any]
    request: Request
    #: What was noted as it was loaded. A worker's notes are JSON until someone needs them.
    noted: Notes | bytes
    #: The batches before it.
    earlier: Sizes
    #: What can still be checked, if no worker has done that.
    inputs: Inputs | None

    def notes(self) -> Notes:
        noted = self.noted
        return sharing.decode(noted, self.keys) if isinstance(noted, bytes) else noted


class Unfinished(NamedTuple):
    """A batch that was being loaded."""

    keys: list[Any]
    #: How many of its samples had been begun. It is 0 if that is not known, or all were loaded.
    begun: int = 0


class Listener(Protocol):
    def on_request(self, tracker: BatchTracker) -> None: ...

    def on_batch(self, tracker: BatchTracker) -> None: ...

    def on_release(self, tracker: BatchTracker) -> None:
        """Its iterator has gone."""


class BatchTracker:
    """Records the recent batches of one iterator. Making one hooks the iterator.

    Args:
        next_data: called with the iterator, in the place of its `_next_data`.
    """

    def __init__(
        self,
        iterator: _BaseDataLoaderIter,
        batch_size: int | None,
        next_data: Callable[[Any], Any] | None = None,
    ) -> None:
        self.next_data = next_data or type(iterator)._next_data
        self.batch_size, self.is_batched = batch_size, iterator._auto_collation
        self.has_indices = not issubclass(type(iterator._dataset), IterableDataset)
        self.has_workers = iterator._num_workers > 0
        self.batches: collections.deque[Batch] = collections.deque(maxlen=66)
        #: The indices that are being loaded, by torch's number for them.
        self.sent: dict[int, list[Any]] = {}
        #: A batch has been asked for, and has not come. The pass has ended, or loading has failed.
        self.is_waiting = False
        self.request, self.requests = Request(), 0
        #: How many requests to any loader lie between its last two, and how many steps.
        self.stride = self.steps_between = 0
        self.steps_before_pass = 0
        #: The `id` of the code that last asked, the offset of its instruction, and its thread.
        self.consumer = self.instruction = self.thread = 0
        self.is_for_loop = False
        #: Whether the consumer holds one batch back, as accelerate's loader and GPU prefetchers do.
        self.reads_ahead = False
        #: What the steps have shown of the loop. `current` keeps and reads these.
        self.has_trained = self.has_trained_in_this_pass = False
        self.fetches_before_backward = self.has_a_step_for_each = False

        #: What watches the loading, if there are no workers.
        self.observer: fetching.Observer | None = None
        self.listener: Listener | None = None
        #: Called at every `_PAUSE` requests that have had no step.
        self.on_pause: Callable[[None], object] = id

        # The first two requests show whether the consumer reads ahead.
        self._first_stack: list[tuple[int, int]] = []
        self._first_batch_time = 0.0
        #: What is kept in the place of an iterator that an error has dropped.
        self._dead_workers: dict[int, Unfinished] = {}
        self._listed: dict[int, Sample] = {}
        #: For workers that take no notes.
        self._lister: labels.Lister | None = None
        # The attributes, and not the iterator, whose workers must stop when it is dropped.
        self._state: dict[str, Any] = vars(iterator)
        link = self.shared and self.shared.link
        #: What the run's record calls it.
        self.number = link.loader if link else next(sharing.loader_numbers)
        self._iterator = weakref.ref(iterator, self._on_iterator_freed)
        self._hook(iterator)

    @property
    def shared(self) -> sharing.SharedNotes | None:
        return self._state.get(sharing.SHARED)

    def _hook(self, iterator: _BaseDataLoaderIter) -> None:
        """Chain our callbacks to its methods, with no frame of ours and no strong reference."""
        on_request = partial(call_outside_graph, self._on_request)
        on_batch = partial(call_outside_graph, self._on_batch)
        on_indices = partial(call_outside_graph, self._on_indices)
        selves = iter(self._iterator, None)  # it gives the iterator, for as long as that lives
        batches = map(on_batch, map(self.next_data, map(on_request, selves)))
        indices = map(on_indices, map(type(iterator)._next_index, selves))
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
        self.consumer, self.instruction = (id(frame.f_code), frame.f_lasti) if frame else (0, 0)
        self.thread = threading.get_ident()
        progress = autograd_node_count(), steps.begun, torch.is_grad_enabled()
        last, self.request = self.request, Request(next(_serials), *progress)
        self.stride = self.request.serial - last.serial if self.requests else 0
        self.steps_between = steps.begun - last.steps
        if self.requests < 2:
            self.is_for_loop = bool(frame) and for_loop_at(frame.f_code, frame.f_lasti) is not None
            self._detect_reading_ahead(frame)
        self.requests += 1
        if self.is_waiting:  # the program has caught an error, and that batch will never come
            self._take_finished()
            if self.observer:
                self.observer.begun = 0
        self.is_waiting = True
        _dropped.clear()
        if self.stride != 1:
            _live.pop(self.number, None)
            _live[self.number] = weakref.ref(self)
            for number in list(_live)[:-_MOST_LIVE]:
                _live.pop(number, None)
        steps.requests = self.request.serial
        if steps.begun and (steps.requests - steps.requests_at_step) % _PAUSE == 0:
            self.on_pause(None)
        if self.listener:
            self.listener.on_request(self)

    def _detect_reading_ahead(self, frame: FrameType) -> None:
        """Code that reads ahead takes its first batch at a line of its own, and runs nothing."""
        stack = [(id(caller.f_code), line) for caller, line in traceback.walk_stack(frame)]
        if self.requests and self.batches:
            is_at_once = time.monotonic() - self._first_batch_time < _LONGEST_PREFETCH_PAUSE
            is_idle = (
                is_at_once
                if autograd_node_count is int
                else self.batches[0].request.node_count == autograd_node_count()
            )
            self.reads_ahead = is_idle and stack != self._first_stack
        self._first_stack = stack

    @naming.hook
    def _on_indices(self, indices: object) -> None:
        """The sampler has given a batch's indices, which torch is about to load."""
        if not (number := self._state.get("_send_idx", 0)):
            self.sent.clear()
        self.sent[number] = keys = small_keys(indices, self.is_batched) if self.has_indices else []
        if self.observer:
            self.observer.begin_batch(self._state["_num_yielded"], keys)

    @naming.hook
    def _on_batch(self, _: object) -> None:
        """A batch has been loaded, and is about to be handed out."""
        number, keys = self._take_finished()
        noted: Notes | bytes
        if self.observer:
            noted, inputs = self.observer.notes, self.observer.inputs
            largest = noted.largest()
        elif shared := self._state.get(sharing.SHARED):
            (noted, largest), inputs = shared.read(number), None
        else:
            self._lister = self._lister or labels.Lister(self._state["_dataset"])
            noted, largest, inputs = self._lister.notes(keys), (0, 0), None
        request = self.request
        earlier = _sizes[request.has_gradients]
        _sizes[request.has_gradients] = earlier.plus(*largest)
        if self._state["_num_yielded"] == 0:
            self.steps_before_pass = request.steps
        self.batches.append(
            Batch(self._state["_num_yielded"], keys, request, noted, earlier, inputs)
        )
        self.is_waiting = False
        if self.requests < 2:
            self._first_batch_time = time.monotonic()
        if self.listener:
            self.listener.on_batch(self)

    def change_samples(self, keys: list[Any]) -> None:
        """The batch that has just been loaded has these, and not those that were sent for."""
        for number in self._finished()[-1:]:
            self.sent[number] = keys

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
                _live.pop(self.number, None)
                with ignoring(Exception):
                    self._dead_workers = self.dead_workers()
                    if self._dead_workers or self._may_be_failing(sys._getframe(1)):
                        self._keep_names()
                        _dropped.append(self)
                    if self.listener:
                        self.listener.on_release(self)
        finally:
            self._state, self._lister = {}, None
            if self.observer:
                self.observer.release()

    def _may_be_failing(self, frame: FrameType) -> bool:
        """`next(iter(loader))` frees its iterator at the very instruction that asks."""
        is_one_look = (id(frame.f_code), frame.f_lasti) == (self.consumer, self.instruction)
        return (self.is_waiting or not is_one_look) and may_be_failing(frame)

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
        noted = batch.notes().samples()
        if not batch.keys:
            return noted
        listed = self.look_up(batch.keys)
        return [_completed(best_named(x, y), y) for x, y in zip(noted, listed)]

    def unsent(self) -> Iterable[Any]:
        """The sampler's pass, from where the iterator has got to."""
        return self._state.get("_sampler_iter") or ()

    def awaited(self) -> Unfinished:
        """The batch that was asked for and did not come."""
        numbers = self._finished()[-1:] or list(self.sent)[:1]
        keys = self.sent[numbers[0]] if numbers and self.is_waiting else []
        if (shared := self.shared) and (worker := self.awaited_worker()):  # as after a timeout
            return Unfinished(keys, 0 if self._finished() else shared.begun(worker[0]))
        return Unfinished(keys, self.observer.begun if self.observer else 0)

    def awaited_worker(self) -> tuple[int, int] | None:
        """The place and the pid of the worker whose batch is next, if it has not sent that."""
        state = self._state
        task = state.get("_task_info", {}).get(state.get("_rcvd_idx"), ())
        return (task[0], state["_workers"][task[0]].pid) if len(task) == 1 else None

    def dead_workers(self) -> dict[int, Unfinished]:
        """For the pid of each, the batch that it had last taken from its queue."""
        state, found = self._state, dict(self._dead_workers)
        for place, worker in enumerate(state.get("_workers", ())):
            if worker.exitcode:
                own = [n for n, task in state["_task_info"].items() if task == (place,)]
                is_told_to_stop = not state["_workers_status"][place]
                shared = self.shared
                with ignoring(NotImplementedError):  # macOS cannot count a queue
                    taken = len(own) - state["_index_queues"][place].qsize() + is_told_to_stop
                    keys = self.sent.get(own[taken - 1], []) if taken > 0 else []
                    found[worker.pid] = Unfinished(keys, shared.begun(place) if shared else 0)
        return found

    def running(self, will_train: bool = False) -> list[Batch]:
        """The batch that the program is on, or the several that it read in one go.

        Only training shows where the steps begin. With `will_train`, it need not have started.
        """
        batches, request = list(self.batches), self.request
        if not batches or (self.is_waiting and not self.reads_ahead):
            return []
        count, moment = 1, (request.node_count, request.steps)
        if will_train or moment != (autograd_node_count(), steps.begun):
            count, has_first = self.is_waiting, False
            for batch in reversed(batches):
                if (batch.request.node_count, batch.request.steps) != moment:
                    break
                count, has_first = count + 1, has_first or batch.number == 0
            count -= self.reads_ahead and has_first
        end = max(len(batches) - (self.reads_ahead and not self.is_waiting), 1)
        return batches[max(end - max(count, 1), 0) : end]


def _completed(noted: Sample, listed: Sample) -> Sample:
    """With the labels' counts, if the sample itself showed none."""
    if noted.objects is None and noted.pixels is None and noted.classes is None:
        return listed._replace(name=noted.name)
    return noted


def tracker_of(iterator: object) -> BatchTracker | None:
    return getattr(iterator, "_tritonsafe_tracker", None)


def all_trackers() -> list[BatchTracker]:
    """Those that have been asked for a batch, the most recent first."""
    found = []
    for number, reference in reversed(list(_live.items())):
        if tracker := reference():
            found.append(tracker)
        else:  # it was collected in one cycle with its iterator
            _live.pop(number, None)
    return sorted(found + _dropped, key=lambda x: -x.request.serial) if _dropped else found


def forget_sizes(batches: list[Batch]) -> None:
    """They were not run to the end, so they do not show what fits in memory."""
    for batch in batches[:1]:
        _sizes[batch.request.has_gradients] = batch.earlier


def _forget() -> None:
    _live.clear()
    _dropped.clear()
    _sizes.update(dict.fromkeys(_sizes, Sizes()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
