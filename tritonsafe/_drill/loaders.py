"""Taking one loader through its worst batches.

The loader gives its own batches until a model has run on one. So a pass that only gathers
statistics, or skips to where a run left off, is left alone. From then on the batches are ours.
A pass is never longer than the loader's own, since a schedule may have no room for more steps.
"""

from __future__ import annotations

import collections
import itertools
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch.utils.data import DataLoader

from tritonsafe._data import tracking
from tritonsafe._data.tracking import BatchTracker
from tritonsafe._drill import plan, sampling, survey
from tritonsafe._drill.plan import ORDINARY
from tritonsafe._drill.rows import Row

#: How many of its own batches are run from a loader whose batches cannot be chosen.
_BATCHES_IF_ITERABLE = 3


class Pass(NamedTuple):
    """One iteration over a loader."""

    loader: DataLoader[Any]
    tracker: BatchTracker


class DrilledLoader:
    """One of the job's loaders, with a `Row` for each batch that it has been or will be given."""

    def __init__(self, first: Pass, save: Callable[[], None]) -> None:
        self.loader, self.tracker = self.running_pass = first
        self._save = save
        self._size: int | None = None
        if self.tracker.has_indices and hasattr(self.loader.dataset, "__len__"):
            self._size = len(self.loader.dataset)
        self.rows = [Row([ORDINARY])]
        #: The rows that the job has been given, and has not finished. It is on the first.
        self.pending: collections.deque[Row] = collections.deque()
        self.draws: sampling.Draws | None = None
        self.table: survey.SampleTable | None = None
        #: Why its worst batches cannot be vouched for.
        self.problem: str | None = None
        #: Whether its batches have been chosen.
        self.is_planned = False
        self.is_training = self.is_reading = self._has_had_a_step = False
        #: A loader that is also read under `no_grad` gets a second instance for that.
        self.has_gradients = torch.is_grad_enabled()
        #: Its place among the loaders of one training step, or of one validation.
        self.place = 0
        #: How many batches this pass has given, and how many more it may give if it has an end.
        self.taken = 0
        self._left: int | None = None
        #: How many passes the job has left before their end.
        self._abandoned = 0
        #: Whether the job runs each batch before it asks for the next.
        self._runs_one_at_a_time = False
        self._chosen: tuple[Iterator[Row], Iterator[Any]] | None = None

    @property
    def is_finished(self) -> bool:
        return self.is_planned and all(row.is_over for row in self.rows)

    @property
    def is_endless(self) -> bool:
        return self.draws is None or self.draws.length is None

    @property
    def phase(self) -> str:
        may_train = self.has_gradients and not self._has_had_a_step
        return "training" if self.is_training or may_train else "validation"

    @property
    def key(self) -> str:
        """A name that it shares with the loader that takes its place, in a later epoch or run."""
        return f"{self.phase} {self.place} {type(self.loader.dataset).__name__} {self._size}"

    def begin_pass(self, new: Pass) -> None:
        """Start a new pass. What the last one read and never ran is given once more."""
        if self.draws and self.taken < (self.draws.length or 0):
            self._abandoned += 1
            if self._abandoned > 1 or not self.is_training:  # a resume may leave one
                self._drop_short_batches(self.draws)
        self.running_pass, self.tracker, self._chosen, self.taken = new, new.tracker, None, 0
        self._left = self.draws.length if self.draws else None
        for row in self.pending:
            row.pause()
            row.outcome = "not run" if row.times_given < 2 else "skipped"
        self.pending.clear()

    def _drop_short_batches(self, draws: sampling.Draws) -> None:
        self.draws = draws.without_short_batches()
        size = len(self.draws.batches[0])
        self.rows = [x for x in self.rows if x.is_over or not 0 < len(x.keys) < size]

    def take(self, stock: Callable[[], Any]) -> Any:
        """Load the job's next batch. `stock` loads the loader's own."""
        before = self.rows
        if not self.is_planned:
            self.pending.clear()
            self.rows = [Row([ORDINARY])] if self.rows[0].is_over else self.rows
        elif self.pending and self._runs_one_at_a_time:  # the job has passed over it
            self.pending[0].pause()
            self.pending.popleft().outcome = "skipped"
        row, source = self._next(stock)
        for other in self.pending:
            other.pause()
        row.resume()
        self.pending.appendleft(row)  # an error now is this batch's
        if self.is_planned:
            self._save()
        try:
            batch = source()
        except StopIteration:
            self.pending.popleft().outcome = "not run"
            if not self.is_planned and self.tracker.running():
                self._mark_pending(row)  # the job has read its only batch ahead
            else:
                self.rows = before
            raise
        row.pause()
        self.pending.popleft()
        self._mark_pending(row)
        self.taken, row.times_given = self.taken + 1, row.times_given + 1
        return batch

    def _next(self, stock: Callable[[], Any]) -> tuple[Row, Callable[[], Any]]:
        """A row, and what loads it."""
        if not self.is_planned:
            return self.rows[0], stock
        if self.draws is None:
            return next(self._rows_not_run(), Row([ORDINARY])), stock
        if self._left is not None:
            if not self._left:
                self._save()
                raise StopIteration
            self._left -= 1
        rows, batches = self._chosen = self._chosen or self._load_chosen(self.draws)
        return next(rows), batches.__next__

    def _rows_not_run(self) -> Iterator[Row]:
        return (row for row in self.rows if row.outcome == "not run" and row not in self.pending)

    def _mark_pending(self, row: Row) -> None:
        row.outcome = "not run"
        self.pending.append(row)
        self.pending[0].resume()

    def _load_chosen(self, draws: sampling.Draws) -> tuple[Iterator[Row], Iterator[Any]]:
        """The worst rows and their batches, then ordinary ones for as long as the job asks."""
        left, full = list(self._rows_not_run()), draws.without_short_batches().batches
        others = (self._row([ORDINARY], keys) for keys in itertools.cycle(full))
        if not self.taken and left and len(left[0].keys) < len(full[0]):
            left.insert(0, next(others))  # no pass begins with its last batch
        rows, ahead = itertools.tee(itertools.chain(left, others))
        own = self.loader
        options = {"collate_fn": own.collate_fn, "pin_memory": own.pin_memory}
        batches = ([*map(draws.restore, row.keys)] for row in ahead)
        return rows, iter(survey.copy_of(own, own.dataset, batches, **options))

    def _row(self, kinds: list[str], keys: list[Any]) -> Row:
        seen = self.table.at(keys) if self.table else []
        return Row(kinds, keys, survey.named(seen, self.loader.dataset))

    def name_first_batch(self) -> None:
        """Fill the first row with the samples that the loader itself gave."""
        if not self.is_planned and (running := self.tracker.running()):
            first = self.rows[0]
            first.keys = [key for batch in running for key in batch.keys]
            first.samples = [survey.Seen(x) for y in running for x in self.tracker.samples(y)]
        elif not self.is_planned and (keys := self.tracker.awaited().keys):
            self.rows[0].keys = keys
            self.rows[0].samples = list(map(survey.Seen, self.tracker.look_up(keys)))

    def examine_first_batch(self) -> None:
        """The job has failed before any sample was surveyed, so those of that batch are read."""
        first, data_set = self.rows[0], self.loader.dataset
        if not self.is_planned and first.keys:
            seen = survey.with_faults_of_boxes([survey.look_at(data_set, x) for x in first.keys])
            if self.tracker.is_waiting or not any(x.sample.error for x in seen):
                first.take_faults(seen)

    def lost_row(self) -> Row | None:
        """The row that a worker was loading when it died."""
        for tracker in tracking.all_trackers():
            for keys, _ in tracker.dead_workers().values():
                if lost := next((x for x in self.rows if keys and x.keys == keys), None):
                    return lost
        return None

    def finish_row(self) -> Row | None:
        """Close and return the row that the job is on, if a model has run on it."""
        if not (self.pending and self.pending[0].has_run_model):
            return None
        self.pending[0].pause()
        row, self._has_had_a_step = self.pending.popleft(), True
        row.outcome = "skipped" if self.is_training and not row.has_run_backward else "passed"
        if self.is_planned and self.pending:
            self.pending[0].resume()
        return row

    def plan(self, seconds: float, earlier: list[dict[str, Any]], is_alone: bool) -> None:
        """Read the data set's labels, and add a row for each of its worst batches.

        `earlier` are the loaders so far, as JSON. What they have tried is not tried again.
        A loader that is not alone in its steps may have to give batches of the others' size.
        """
        self.name_first_batch()
        tracker, self.is_planned = self.tracker, True
        self._runs_one_at_a_time = not tracker.reads_ahead and len(tracker.running()) == 1
        if tracker.reads_ahead and not tracker.is_waiting:
            self.pending.append(Row([ORDINARY]))
        if not tracker.has_indices:
            self.problem = "its data set is iterable, so no batch can be chosen"
            self.rows += [Row([ORDINARY]) for _ in range(_BATCHES_IF_ITERABLE - 1)]
            return
        self.is_reading = True
        self._save()
        given = [batch.keys for batch in tracker.batches]
        draws = sampling.draw(self.loader, given, list(tracker.sent.values()), tracker.unsent())
        draws = draws if is_alone else draws.without_short_batches()
        table = survey.survey(self.loader, draws, seconds)
        self.draws, self.table, self._left, self.is_reading = draws, table, draws.left, False
        samples = [x.sample for x in table.samples.values()]
        if all(x.objects is None and x.classes is None and not x.error for x in samples):
            self.problem = "no boxes or class ids were found in its samples, to rank them by"
        self._choose(draws, table, earlier)

    def _choose(
        self, draws: sampling.Draws, table: survey.SampleTable, earlier: list[dict[str, Any]]
    ) -> None:
        tried = {
            kind
            for loader in earlier
            if loader["key"] == self.key
            and (draws.may_regroup or (loader["samples"] or 0) >= len(draws.keys))
            for row in loader["batches"]
            if row["outcome"] in ("passed", "skipped")
            for kind in row["kinds"]
        }
        first, (rank, world) = self.rows[0], sampling.ranks()
        own, *others = plan.choose(draws, table, first.keys, rank, world)
        first.kinds = [ORDINARY, *own.kinds]
        first.take_faults(table.at(first.keys))
        self.rows += [self._row(*batch) for batch in others if not tried.issuperset(batch.kinds)]

    def pad(self, count: int) -> None:
        """Pad to `count` rows after the first, since all ranks must end a pass at the same step."""
        while self.draws and len(self.rows) <= count:
            self.rows.append(self._row([ORDINARY], max(self.draws.batches, key=len)))
            self.rows[-1].is_padding = True

    def begin_training(self, place: int, earlier: list[dict[str, Any]]) -> None:
        """Mark it as a training loader. What has passed with no backward pass is run again."""
        self.is_training, self.place = True, place
        if self.draws and self.table:
            self.rows, self._chosen = [self.pending[0]], None
            self._choose(self.draws, self.table, earlier)

    def as_json(self) -> dict[str, Any]:
        draws, table = self.draws, self.table
        return {
            "key": self.key,
            "phase": self.phase,
            "data_set": type(self.loader.dataset).__name__,
            "size": self._size,
            "samples": draws and len(draws.keys),
            "seen": table and len(table.samples),
            "dropped": survey.count_dropped(self.loader.dataset),
            "ranked_by": table and ("labels" if table.from_labels else "reading"),
            "is_reading": self.is_reading,
            "problem": self.problem,
            "batches": [row.as_json() for row in self.rows],
        }
