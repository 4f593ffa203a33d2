"""Following a `DataLoader`'s iterator: the indices that it has sent for, and has handed out.

This runs at every step. It keeps no batch, and it adds no frame to a traceback, because its
functions are chained to torch's by `map`, and have returned before anything can fail.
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
from types import CodeType, FrameType
from typing import Any, Callable, NamedTuple

import torch
from torch.utils.data import IterableDataset

from tritonsafe_kernels.errors import ignoring, may_be_failing

#: How many nodes autograd has made on this thread, which shows that a model has been trained.
work: Callable[[], int] = getattr(torch._C._autograd, "_get_sequence_nr", int)

#: Where autograd cannot show it, a longer pause between two batches means that one was run.
_LONGEST_PRIMING = 0.02

_live: weakref.WeakSet[Flight] = weakref.WeakSet()
#: Those whose loops an error may have left, until the next batch is asked for. So a loop that
#: is left early, as by `next(iter(loader))`, keeps its data set in memory until then.
_dropped: list[Flight] = []
_tickets = itertools.count(1)


class Batch(NamedTuple):
    #: Its place in the iterator's pass, from 0.
    number: int
    #: None for an iterable data set.
    indices: Any
    work: int
    #: Its place among all the batches of the process.
    ticket: int


class Flight:
    def __init__(self, iterator: Any, batch_size: int | None) -> None:
        self.data_set, self.batch_size = iterator._dataset, batch_size
        self.is_batched = iterator._auto_collation
        self.has_indices = not isinstance(self.data_set, IterableDataset)
        self.batches: collections.deque[Batch] = collections.deque(maxlen=66)
        #: The indices that are being loaded, by torch's number for them.
        self.sent: dict[int, Any] = {}
        #: A batch has been asked for, and has not come. The pass has ended, or loading has failed.
        self.is_waiting = False
        #: The code that last asked, and its thread.
        self.taker: CodeType | None = None
        self.thread = self.ticket = self._work = 0
        #: Whether the taker holds one batch back, as accelerate's loader and GPU prefetchers do.
        self.reads_ahead = False

        self._asks, self._first_stack, self._first_time = 0, object(), 0.0
        self._at_the_end: dict[int, Any] = {}
        # The attributes, and not the iterator, whose workers must stop when it is dropped.
        self._state: dict[str, Any] = vars(iterator)
        self._iterator = weakref.ref(iterator, self._drop)
        kind, selves = type(iterator), iter(self._iterator, None)
        iterator._next_data = map(self._came, map(kind._next_data, map(self._ask, selves))).__next__
        if self.has_indices:
            iterator._next_index = map(self._send, map(kind._next_index, selves)).__next__
        iterator._tritonsafe_flight = self
        _live.add(self)

    def _ask(self, iterator: Any) -> Any:
        frame: Any = sys._getframe(1).f_back
        self.taker, self.thread = frame and frame.f_code, threading.get_ident()
        self.ticket, self._work = next(_tickets), work()
        if self._asks < 2:
            self._learn(frame)
        if self.is_waiting:  # the program has caught an error, and that batch will never come
            self.sent = self._unfinished()
        self.is_waiting = True
        _dropped.clear()
        return iterator

    def _learn(self, frame: FrameType) -> None:
        """Code that reads ahead takes its first batch at a line of its own, and runs nothing."""
        stack = [(caller.f_code, line) for caller, line in traceback.walk_stack(frame)]
        if self._asks and self.batches:
            is_at_once = time.monotonic() - self._first_time < _LONGEST_PRIMING
            is_idle = is_at_once if work is int else self.batches[0].work == work()
            self.reads_ahead = is_idle and stack != self._first_stack
        self._asks, self._first_stack = self._asks + 1, stack

    def _send(self, indices: Any) -> Any:
        if not (number := self._state.get("_send_idx", 0)):
            self.sent.clear()
        self.sent[number] = indices[:] if type(indices) is list else indices
        return indices

    def _came(self, data: Any) -> Any:
        state, indices = self._state, None
        waiting = state.get("_task_info", ())
        for number in self.sent:
            if number not in waiting:
                indices = self.sent.pop(number)
                break
        self.batches.append(Batch(state["_num_yielded"], indices, self._work, self.ticket))
        self.is_waiting = False
        if self._asks < 2:
            self._first_time = time.monotonic()
        return data

    def _unfinished(self) -> dict[int, Any]:
        return {n: x for n, x in self.sent.items() if n in self._state.get("_task_info", ())}

    def _drop(self, _: object, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # this module's globals may be gone
            return
        with ignoring(Exception):
            self._at_the_end = self.with_dead_workers()
            self._state = {}
            _live.discard(self)
            if self._at_the_end or may_be_failing(sys._getframe(1)):
                _dropped.append(self)

    def keys(self, indices: Any) -> list[Any]:
        return [] if indices is None else list(indices) if self.is_batched else [indices]

    def unsent(self) -> Any:
        """The sampler's pass, from where the iterator has got to."""
        return self._state.get("_sampler_iter") or ()

    def awaited(self) -> Any:
        """The indices of the batch that did not come."""
        unfinished = self._unfinished()
        failed = [x for number, x in self.sent.items() if number not in unfinished]
        return next(iter(failed or self.sent.values()), None)

    def with_dead_workers(self) -> dict[int, Any]:
        """For the pid of each, the indices that it had last taken from its queue, or None."""
        state, found = self._state, dict(self._at_the_end)
        for place, worker in enumerate(state.get("_workers", ())):
            if worker.exitcode:
                own = [n for n, task in state["_task_info"].items() if task == (place,)]
                is_told_to_stop = not state["_workers_status"][place]
                with ignoring(NotImplementedError):  # macOS cannot count a queue
                    taken = len(own) - state["_index_queues"][place].qsize() + is_told_to_stop
                    found[worker.pid] = self.sent.get(own[taken - 1]) if taken > 0 else None
        return found

    def running(self) -> list[Batch]:
        """The batch that the program is on, or the several that it read in one go."""
        batches = list(self.batches)
        ahead = self.reads_ahead and not self.is_waiting
        if not batches or (self.is_waiting and not self.reads_ahead):
            return []
        count = 1
        if self._work != work():  # a model is being trained, which shows where the steps begin
            together = [x.number for x in batches if x.work == self._work]
            count = len(together) + self.is_waiting - (self.reads_ahead and 0 in together)
        end = max(len(batches) - ahead, 1)
        return batches[max(end - max(count, 1), 0) : end]


def of(iterator: Any) -> Flight | None:
    return getattr(iterator, "_tritonsafe_flight", None)


def every() -> list[Flight]:
    """The one that was last asked comes first."""
    return sorted((x for x in (*_live, *_dropped) if x.ticket), key=lambda x: -x.ticket)


def in_use() -> list[Flight]:
    """The last whose pass has not ended, and any that the program reads in turn with it."""
    found = [x for x in every() if x.running()]

    def stride(flight: Flight) -> int:
        return flight.ticket - flight.batches[-2].ticket if len(flight.batches) > 1 else 0

    return found[:1] + [
        x
        for x in found[1:]
        if stride(x) == stride(found[0]) and found[0].ticket - x.ticket < stride(x)
    ]


def _forget() -> None:
    _live.clear()
    _dropped.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
