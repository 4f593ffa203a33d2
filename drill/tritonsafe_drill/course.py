"""Taking one loader through its worst batches.

The loader gives its own batches until a model has run on one. So a pass that only gathers
statistics, or skips to where a run left off, is left alone. From then on the batches are ours.
"""

from __future__ import annotations

import collections
import itertools
from typing import Any, Callable, Iterator

import torch

from tritonsafe_drill import job, plan
from tritonsafe_drill.rows import Row
from tritonsafe_drill.survey import Survey, copy_of, ranks, samples_at, survey
from tritonsafe_plugins._loading import flight as flights
from tritonsafe_plugins._loading.flight import Flight

#: How many of its own batches are run from a loader that cannot be steered.
_UNSTEERED = 3


class Course:
    def __init__(self, loader: Any, save: Callable[[], None]) -> None:
        self.loader, self._save = loader, save
        self.flight: Flight | None = None
        self.rows = [Row([plan.ORDINARY], [], [])]
        #: Those that the job has been given, and has not finished. It is on the first.
        self.pending: collections.deque[Row] = collections.deque()
        self.found: Survey | None = None
        #: Why its worst batches cannot be vouched for.
        self.problem: str | None = None
        self.is_warm = self.is_training = self.is_reading = self._has_gradients = False
        #: Whether the job runs each batch before it asks for the next.
        self._takes_one = False
        self._ours: tuple[Iterator[Row], Iterator[Any]] | None = None

    @property
    def is_finished(self) -> bool:
        return self.is_warm and all(row.is_over for row in self.rows)

    @property
    def ahead(self) -> int:
        return int(bool(self.flight and self.flight.reads_ahead))

    def begin_pass(self, flight: Flight) -> None:
        """What the last pass read and never ran is given again."""
        self.flight, self._ours = flight, None
        for row in self.pending:
            row.pause()
            row.outcome = "not run"
        self.pending.clear()

    def take(self, stock: Callable[[], Any]) -> Any:
        """The next batch."""
        if not self.is_warm:
            row, source, self._has_gradients = self.rows[0], stock, torch.is_grad_enabled()
            self.pending.clear()
        elif self.found is None:
            row = next(
                (x for x in self.rows if x.outcome == "not run"), Row([plan.ORDINARY], [], [])
            )
            source = stock
        else:
            rows, batches = self._ours = self._ours or self._steer(self.found)
            row, source = next(rows), batches.__next__
        for other in self.pending:
            other.pause()
        if self.pending and self._takes_one:  # the job has passed over it
            self.pending.popleft().outcome = "skipped"
        row.resume()
        self.pending.appendleft(row)  # an error now is this batch's
        if self.is_warm:
            self._save()
        try:
            batch = source()
        except StopIteration:
            self.pending.popleft().outcome = "not run"
            if not self.is_warm and self.flight and self.flight.running():
                self._wait_on(row)  # the job has read its only batch ahead
            raise
        row.pause()
        self.pending.popleft()
        self._wait_on(row)
        return batch

    def _wait_on(self, row: Row) -> None:
        row.outcome = "not run"
        self.pending.append(row)
        self.pending[0].resume()

    def _steer(self, found: Survey) -> tuple[Iterator[Row], Iterator[Any]]:
        """The worst, and then its own for as long as the job needs to get through those."""
        left = [row for row in self.rows if row.outcome == "not run"]
        keys = itertools.chain((row.keys for row in left), itertools.cycle(found.batches))
        others = (Row([plan.ORDINARY], x, []) for x in itertools.cycle(found.batches))
        own = self.loader
        loader = copy_of(
            own, own.dataset, keys, collate_fn=own.collate_fn, pin_memory=own.pin_memory
        )
        return itertools.chain(left, others), iter(loader)

    def name_first(self) -> None:
        """What the loader itself gave for the first step."""
        if not self.is_warm and self.flight and (running := self.flight.running()):
            first = self.rows[0]
            first.keys = [key for batch in running for key in batch.keys]
            first.samples = [x for batch in running for x in self.flight.samples(batch)]

    def lost_row(self) -> Row | None:
        """The one that a worker was loading when it died."""
        for flight in flights.every():
            for keys, _ in flight.dead_workers().values():
                if lost := next((x for x in self.rows if keys and x.keys == keys), None):
                    return lost
        return None

    def finish_row(self) -> None:
        """If a model has run on the batch that the job is on."""
        if not (self.pending and self.pending[0].has_run_model):
            return
        self.pending[0].pause()
        row = self.pending.popleft()
        row.outcome = "skipped" if self.is_training and not row.has_run_backward else "passed"
        if not self.is_warm:
            self._plan()
        elif self.pending:
            self.pending[0].resume()
        self._save()

    def _plan(self) -> None:
        self.name_first()
        self.is_warm = True
        self._takes_one = bool(self.flight and not self.ahead and len(self.flight.running()) == 1)
        self.pending.extend(Row([plan.ORDINARY], [], []) for _ in range(self.ahead))
        if not (self.flight and self.flight.has_indices):
            self.problem = "its data set is iterable, so no batch can be chosen"
            self.rows += [Row([plan.ORDINARY], [], []) for _ in range(_UNSTEERED - 1)]
            return
        self.is_reading = True
        self._save()
        self.found = found = survey(self.loader, job.option("seconds"), self.flight.unsent())
        self.is_reading = False
        if all(x.objects is None and x.classes is None and not x.error for x in found.samples):
            self.problem = (
                "no boxes or class ids were found in its samples, so they cannot be ranked"
            )
        rank, world = ranks()
        for kinds, keys in plan.choose(found, rank, world):
            if world == 1 and plan.identity(keys) == plan.identity(self.rows[0].keys):
                self.rows[0].kinds += kinds
            else:
                self.rows.append(Row(kinds, keys, samples_at(keys, found, self.loader.dataset)))

    def as_json(self) -> dict[str, Any]:
        found, may_train = self.found, self._has_gradients and not self.is_warm
        return {
            "phase": "training" if self.is_training or may_train else "validation",
            "data_set": type(self.loader.dataset).__name__,
            "samples": found and found.total,
            "seen": found and len(found.samples),
            "ranked_by": found and ("labels" if found.from_labels else "reading"),
            "is_reading": self.is_reading,
            "problem": self.problem,
            "batches": [row.as_json() for row in self.rows],
        }
