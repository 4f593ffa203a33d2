"""Following a job by its loaders, models and backward passes, and telling when it is done."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from typing import Any, Callable, Iterable, Iterator, NoReturn

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter
from torch.utils.hooks import RemovableHandle

from tritonsafe._data import tracking
from tritonsafe._drill import caught, overlay, plan, sampling, scratch, validators
from tritonsafe._drill.loaders import DrilledLoader, Pass
from tritonsafe._drill.rows import Row
from tritonsafe._drill.weights import Weights
from tritonsafe._errors import summary
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import is_out_of_memory

#: A job that makes this many backward passes with no loader's batch is stopped.
_MOST_STEPS_WITHOUT_BATCH = 100

_PASS = "_tritonsafe_pass"


class Drill:
    """The drill in one process of the job. `hooks` calls its `on_` methods."""

    def __init__(self, folder: str, options: scratch.Options) -> None:
        self._folder, self._options = folder, options
        self.loaders: list[DrilledLoader] = []
        self.weights = Weights()
        self.is_done = self.has_failed = False
        #: A pass has been cut, or validation has had our batches. An error may then be ours.
        self.has_changed_a_pass = bool(options.earlier)
        self.error: str | None = None
        self.problem: str | None = None
        #: A file that the error is about, and that only the job's Python sees as it should be.
        self.hidden: str | None = None
        #: The loaders that have been asked for a batch since the step before.
        self._asked: list[DrilledLoader] = []
        #: Those that the last backward pass was for.
        self._training: list[DrilledLoader] = []
        #: Those that have been evaluated on since.
        self._validating: list[DrilledLoader] = []
        #: The rows since then that had no backward pass. The next one may include their losses.
        self._held_back: list[tuple[DrilledLoader, Row]] = []
        self._steps_without_batch = 0
        #: How many kinds of batch validation had passed when training was last cut short.
        self._progress_at_cut: int | None = None
        self._has_run_model = self._is_in_backward = self._is_in_validator = False
        #: The drill's own loaders, and any that a data set reads, are left alone.
        self._inside = threading.local()
        self._model_hook: RemovableHandle | None = None
        self._errors = caught.ErrorWatcher(self._on_error)

    def _loaders_as_json(self) -> list[dict[str, Any]]:
        """The loaders worth showing. One whose first step the drill itself cut off is left out."""
        shown = (
            x
            for x in self.loaders
            if x.is_planned
            or x.rows[0].error
            or x.rows[0].is_over
            or (x.rows[0].has_run_model and not self.is_done)
        )
        return [{"rank": log.rank() or 0, **drilled.as_json()} for drilled in shown]

    def _loaders_so_far(self) -> list[dict[str, Any]]:
        own = [x for x in self._options.earlier if x["rank"] == (log.rank() or 0)]
        return [*own, *self._loaders_as_json()]

    def save(self) -> None:
        """Write the state that the command reads."""
        names = "is_done", "has_failed", "has_changed_a_pass", "error", "problem", "hidden"
        state = {name: getattr(self, name) for name in names}
        scratch.save_state(self._folder, {**state, "loaders": self._loaders_as_json()})

    def stop(self) -> NoReturn:
        """Wait to be killed. An exit would run the job's handlers, and end the other ranks."""
        self.is_done = True
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self.save()
        while True:
            threading.Event().wait()

    def _finish(self) -> None:
        """One of several ranks goes on until the command ends it, since the others may need it."""
        if sampling.ranks()[1] == 1:
            self.stop()
        self.is_done = True
        self.save()

    @property
    def is_inside(self) -> bool:
        is_worker = torch.utils.data.get_worker_info() is not None
        return is_worker or getattr(self._inside, "is_set", False)

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """Within this, loaders, models and errors are the drill's own, and are not followed."""
        before, self._inside.is_set = self.is_inside, True
        self._errors.pause()
        try:
            yield
        finally:
            self._inside.is_set = before

    # Loaders

    def on_pass(self, iterator: _BaseDataLoaderIter, loader: DataLoader[Any]) -> None:
        """The job has begun to iterate over a loader."""
        if not self.is_inside:
            self._finish_rows()
            tracker = tracking.tracker_of(iterator) or tracking.BatchTracker(
                iterator, loader.batch_size
            )
            vars(iterator)[_PASS] = Pass(loader, tracker)
            self._asked = []

    def _drilled_for(self, running: Pass) -> DrilledLoader:
        for drilled in self.loaders:
            if (
                drilled.loader is running.loader
                and drilled.has_gradients == torch.is_grad_enabled()
            ):
                return drilled
        self.loaders.append(DrilledLoader(running, self.save))
        return self.loaders[-1]

    def on_request(self, stock: Callable[[Any], Any], iterator: _BaseDataLoaderIter) -> Any:
        """The job asks for a batch. Returns the one that it is to run."""
        running: Pass | None = vars(iterator).get(_PASS)
        if running is None or self.is_inside:
            return stock(iterator)
        drilled = self._drilled_for(running)
        if threading.current_thread() is not threading.main_thread():
            drilled.problem = "a thread reads it ahead, so the rows may be out of step with the job"
        self._finish_rows()
        if drilled.running_pass is not running:
            drilled.begin_pass(running)
        others = [x for x in self._asked if x is not drilled and not self._has_run_model]
        self._asked, self._has_run_model = [*others, drilled], False
        if drilled.is_finished and self._has_trained():
            if drilled.is_training:
                self._end_training(drilled)
            else:
                self._end_validation(drilled)
        self.has_changed_a_pass |= drilled.is_planned and not drilled.is_training
        try:
            with self.inside():
                return drilled.take(lambda: stock(iterator))
        finally:
            self._watch_for_model()

    def _finish_rows(self) -> None:
        with self.inside():
            self._check_step()
            for drilled in sorted(self.loaders, key=lambda x: not x.is_training):
                self._finish_row(drilled)

    def _finish_row(self, drilled: DrilledLoader) -> None:
        """Validation is left alone until training is through, since its metrics may be needed."""
        if not (row := drilled.finish_row()):
            return
        if row.outcome == "skipped":
            self._held_back.append((drilled, row))
        if not drilled.is_training and drilled not in self._validating:
            if not drilled.is_planned:
                drilled.place = len(self._validating)
            self._validating.append(drilled)
        if not drilled.is_planned and (drilled.is_training or self._has_trained()):
            is_alone = len(self._training if drilled.is_training else self._asked) <= 1
            drilled.plan(self._options.seconds, self._loaders_so_far(), is_alone)
            self._pad(drilled)
        self.save()

    def _pad(self, drilled: DrilledLoader) -> None:
        if drilled.is_training and sampling.ranks()[1] > 1:
            before = (x for x in self.loaders if x.key == drilled.key and x is not drilled)
            drilled.pad(plan.MOST_BATCHES - sum(row.is_over for x in before for row in x.rows[1:]))

    def _end_training(self, drilled: DrilledLoader) -> None:
        """A training loader has had all its batches, and validation comes next."""
        if self._is_validated():
            self._finish()
        elif validate := validators.validator():
            self._validate(validate)
        if drilled.is_endless:  # its consumer expects no end
            self._finish()
        elif drilled.taken > drilled.tracker.reads_ahead:  # a pass of no batches has no mean loss
            if self._progress_at_cut == self._progress():
                self._finish()
            self._progress_at_cut = self._progress()
            self._cut_pass_short(drilled)

    def _end_validation(self, drilled: DrilledLoader) -> None:
        """A framework may have more loaders. A job's own code might upload its best model next."""
        if not self._is_in_validator or drilled.is_endless or sampling.ranks()[1] > 1:
            self._finish()
        elif drilled.taken > drilled.tracker.reads_ahead:
            self._cut_pass_short(drilled)

    def _cut_pass_short(self, drilled: DrilledLoader) -> NoReturn:
        self.has_changed_a_pass = True
        self.save()
        drilled.pending.clear()
        raise StopIteration

    def _has_trained(self) -> bool:
        are_finished = all(drilled.is_finished for drilled in self._training)
        is_settled = self.weights.are_settled and not self._held_back
        return bool(self._training) and are_finished and is_settled

    def _is_validated(self) -> bool:
        latest = {x.key: x for x in self.loaders if x.is_planned and not x.is_training}
        return bool(latest) and all(drilled.is_finished for drilled in latest.values())

    def _progress(self) -> int:
        """How many kinds of batch validation has got through."""
        loaders = [x for x in self.loaders if x.is_planned and not x.is_training]
        return len({(x.key, *row.kinds) for x in loaders for row in x.rows if row.is_over})

    def _validate(self, validate: Callable[[], None]) -> NoReturn:
        """Validate until every batch has run, which takes a short data set several passes."""
        for drilled in self.loaders:
            drilled.pending.clear()
        self.has_changed_a_pass = self._is_in_validator = True
        while True:
            before, self._validating = self._progress(), []
            validate()
            self._finish_rows()
            if not self._validating:
                self.stop()
            if self._is_validated() or before == self._progress():
                self._finish()

    # Steps

    def _watch_for_model(self) -> None:
        """Hook modules only until one is called, or a compiled model would trace the hook."""
        self._errors.watch_callers()
        if self._model_hook is None:
            self._model_hook = register_module_forward_pre_hook(self._on_module)

    def _on_module(self, module: torch.nn.Module, _: object) -> None:
        if not self._model_hook or self.is_inside or next(module.parameters(), None) is None:
            return
        self._model_hook.remove()
        self._model_hook, self._has_run_model = None, True
        with self.inside():
            self._check_step()
            self.weights.add(module)
            self.weights.note_new()
            for drilled in self._in_use():
                is_next = len(drilled.pending) > drilled.tracker.reads_ahead + 1
                if is_next and drilled.pending[0].has_run_backward:  # it read several in one go
                    self._finish_row(drilled)
                if drilled.pending and not drilled.pending[0].has_run_model:
                    drilled.pending[0].has_run_model = True
                    self.save()
        self._errors.watch_callers()

    def _in_use(self) -> list[DrilledLoader]:
        """The loaders of this step. A loop may take a batch, validate, and only then run it."""
        return [x for x in self._asked if x.pending] or [x for x in self.loaders if x.pending]

    def on_backward(
        self, stock: Callable[..., Any], tensors: Any, /, *args: Any, **options: Any
    ) -> Any:
        if self.is_inside or self._is_in_backward:  # a checkpoint's
            return stock(tensors, *args, **options)
        self._before_backward([tensors] if isinstance(tensors, torch.Tensor) else tensors)
        self._is_in_backward = True
        try:
            result = stock(tensors, *args, **options)
        finally:
            self._is_in_backward = False
            self._watch_for_model()
        self._after_backward()
        return result

    def _before_backward(self, losses: Iterable[object]) -> None:
        loaders, self._has_run_model = self._in_use(), True
        self._steps_without_batch = 0 if loaders else self._steps_without_batch + 1
        if self._steps_without_batch >= _MOST_STEPS_WITHOUT_BATCH:
            if not self._has_trained():  # `itertools.cycle` repeats what it was given
                self.problem = "the job trains on batches that no DataLoader has given it"
            self.stop()
        is_new = any(not drilled.is_planned for drilled in loaders)
        if is_new and self._has_trained() and self._progress_at_cut == self._progress():
            self._finish()  # it makes a new loader for each epoch
        self._check_step()
        self.weights.note_new()
        self._training, self._validating = loaders or self._training, []
        for place, drilled in enumerate(loaders):
            if not drilled.is_training:
                with self.inside():
                    drilled.begin_training(place, self._loaders_so_far())
                    self._pad(drilled)
            drilled.pending[0].has_run_model = True
        if not all(bool(x.isfinite().all()) for x in losses if isinstance(x, torch.Tensor)):
            for drilled, row in self._to_blame():
                self._fail(drilled, row, "not finite", "the loss is not finite")
            self._check_step()

    def _to_blame(self) -> list[tuple[DrilledLoader, Row]]:
        """The rows to blame for this backward pass. One with a faulty sample takes it all."""
        running = [(drilled, drilled.pending[0]) for drilled in self._training if drilled.pending]
        faulty = (x for x in (*running, *self._held_back) if any(y.faults for y in x[1].samples))
        return list(itertools.islice(faulty, 1)) or running

    def _after_backward(self) -> None:
        for drilled in self._training:
            if drilled.pending:
                drilled.pending[0].has_run_backward, drilled.pending[0].raised = True, None
        for step in self._to_blame()[:1]:
            self.weights.note_backward(step)
        self._held_back = []

    def _check_step(self) -> None:
        """Between steps, check the weights, and stop a job that has failed and not died."""
        if not self.has_failed:
            self._check_weights()
        if self.has_failed:
            self.stop()

    def _check_weights(self) -> None:
        running = (
            x for x in self._in_use() if x.phase == "training" and x.pending[0].has_run_model
        )
        if fault := self.weights.fault(next(((x, x.pending[0]) for x in running), None)):
            (drilled, row), text = fault
            self._fail(drilled, row, "not finite", text)

    # Endings

    def _fail(self, drilled: DrilledLoader, row: Row, outcome: str, error: str) -> None:
        self.has_failed = True
        with self.inside():
            with contextlib.suppress(Exception):  # the GPU may have failed
                drilled.name_first_batch()
                row.pause()
            row.outcome, row.error = outcome, error
            if row not in drilled.rows:
                drilled.rows.append(row)
            self.save()
            with contextlib.suppress(Exception):
                drilled.examine_first_batch()

    def _on_error(self, error: Exception) -> None:
        """An error has reached the job's loop, which may catch it."""
        if self.is_inside or self.has_failed:
            return
        for drilled in self._in_use()[-1:]:
            drilled.pending[0].raised = summary(error)
            if is_out_of_memory(error):  # ultralytics survives one, but only in its first epoch
                self._fail(
                    drilled, drilled.pending[0], "failed", f"the job caught {summary(error)}"
                )

    def on_death(self, error: Exception) -> None:
        is_in_metrics = self._is_in_validator and self._is_validated() and not self._in_use()
        if is_in_metrics or (isinstance(error, StopIteration) and self.has_changed_a_pass):
            self.is_done = True  # the pass that was cut is the likely cause
        else:
            self.error = summary(error)
            self.hidden = overlay.changed_place_in(self.error)
            # A worker's death is raised at any line, even between two batches.
            lost = [(x, row) for x in self.loaders[::-1] if (row := x.lost_row())]
            running = [(x, x.pending[0]) for x in self._in_use()[-1:]]
            if not self.has_failed or is_out_of_memory(error):
                for drilled, row in (lost or running)[:1]:
                    self._fail(drilled, row, "failed", self.error)
        self.save()

    def on_exit(self) -> None:
        """Only the command can tell, from the exit status, whether the last step ended well."""
        if self.error is None and self.loaders:
            with self.inside(), contextlib.suppress(Exception):
                if not self.has_failed:
                    self._check_weights()
                for drilled in self._in_use():
                    drilled.name_first_batch()
                    drilled.pending[0].pause()
                    drilled.examine_first_batch()
            self.save()
