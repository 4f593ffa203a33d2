"""Handing out a loader's batches: counting the samples that they lack, and marking each step."""

from __future__ import annotations

import math
import weakref
from typing import Any, NoReturn

import torch
from torch._utils import ExceptionWrapper

from tritonsafe._data import journal, steps, tracking
from tritonsafe._errors import add_note
from tritonsafe._skip import judging, ledger, loops
from tritonsafe._skip.loading import Failure, Incomplete, is_detectron2s, length_of

_epochs: weakref.WeakKeyDictionary[Any, ledger.Epochs] = weakref.WeakKeyDictionary()
_passes: weakref.WeakSet[Pass] = weakref.WeakSet()


def _batches_in_an_epoch(loader: Any) -> int | None:
    if not is_detectron2s(loader.dataset):
        return length_of(loader)
    samples = length_of(loader.dataset.dataset) or 0
    return math.ceil(samples / ((loader.batch_size or 1) * journal.count_ranks()))


def _raise(failure: Failure, note: str) -> NoReturn:
    try:
        if isinstance(failure.error, ExceptionWrapper):
            failure.error.reraise()
        raise failure.error
    except Exception as error:
        add_note(error, note)
        raise


class Pass:
    """One pass over a loader. It is called in the place of its iterator's `_next_data`."""

    def __init__(self, loader: Any) -> None:
        if loader not in _epochs:
            _epochs[loader] = ledger.Epochs(_batches_in_an_epoch(loader))
        self._epochs = _epochs[loader]
        self._steps_before = self._lacking = self._requests_before = 0

    def begin(self) -> None:
        """Persistent workers make each pass with the same iterator."""
        self._epochs.begin_pass()
        self._steps_before, self._lacking = steps.begun, 0
        self._requests_before = steps.requests
        _passes.add(self)

    def _may_lack_batches(self, tracker: tracking.BatchTracker) -> bool:
        """A `for` takes what comes. Ranks, `zip` and code that calls `next` count on each batch."""
        begun_together = sum(x._requests_before == self._requests_before for x in _passes)
        is_alone = begun_together == 1 and tracker.stride <= 1 and journal.count_ranks() == 1
        return is_alone and tracker.is_for_loop and tracker.has_indices

    def __call__(self, iterator: Any) -> Any:
        loops.end_batch()
        batches: list[Any] = []
        while not batches:
            batch = self._next(iterator)
            batches = self._accept(batch, iterator) if type(batch) is Incomplete else [batch]
            self._epochs.count_batch()
        tracker = tracking.tracker_of(iterator)
        if torch.is_grad_enabled():
            ledger.epochs = self._epochs
            if not (tracker and tracker.fetches_before_backward):
                judging.before_batch(None)
                loops.on_batch(None)
        return batches[0]

    def _next(self, iterator: Any) -> Any:
        try:
            return type(iterator)._next_data(iterator)
        except StopIteration:
            if self._lacking and steps.begun == self._steps_before:
                ledger.note_validation(self._lacking)
            self._lacking = 0
            raise

    def _accept(self, incomplete: Incomplete, iterator: Any) -> list[Any]:
        """The batch in a list, or nothing if the loop can do without it."""
        batch, keys, stand_ins, failures = incomplete
        tracker: Any = tracking.tracker_of(iterator)
        may_lack_batches, then = self._may_lack_batches(tracker), ""
        if may_lack_batches and len(keys) == len(stand_ins):
            batch, then = [], "So is its batch. "
        elif stand_ins:
            then = f"In its place is {tracker.look_up(stand_ins[:1])[0]}, once more. "
        for failure in failures:
            identity = failure.path or (id(iterator._dataset), failure.key)
            if note := ledger.leave_out(
                identity, failure.sample, failure.kind, failure.detail, then
            ):
                _raise(failure, note)
        if not (batch or may_lack_batches):
            _raise(failures[-1], "TRITONSAFE_SKIP found no sample to take this one's place.")
        if torch.is_grad_enabled():
            self._lacking += len(failures)
        else:  # ultralytics' validation is part of a pass that never ends
            ledger.note_validation(len(failures))
        tracker.change_samples(keys)
        failures.clear()  # their tracebacks hold this list, and the data set
        return batch
