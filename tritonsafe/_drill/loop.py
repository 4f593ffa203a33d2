"""Following a job by its loaders, models and backward passes, and telling when it is done."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from typing import Any, Callable, Iterator, NoReturn

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from tritonsafe._data import tracking
from tritonsafe._drill import caught, overlay, plan, sampling, scratch, validators
from tritonsafe._drill.loaders import Course, Pass
from tritonsafe._drill.rows import Row
from tritonsafe._drill.weights import Weights
from tritonsafe._errors import summary
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import is_out_of_memory

#: A job that makes this many backward passes with no loader's batch is stopped.
_BLIND_STEPS = 100

_PASS = "_tritonsafe_pass"


class Drill:
    def __init__(self, folder: str, options: scratch.Options) -> None:
        self._folder, self._options = folder, options
        self.courses: list[Course] = []
        self.weights = Weights()
        self.is_done = self.has_failed = False
        #: A pass has been cut, or validation steered. An error outside a batch may then be ours.
        self.has_meddled = bool(options.earlier)
        self.error: str | None = None
        self.problem: str | None = None
        #: A file that the error is about, and that only the job's Python sees as it should be.
        self.hidden: str | None = None
        #: The loaders that have been asked for a batch since the step before.
        self._asked: list[Course] = []
        #: Those that the last backward pass was for.
        self._training: list[Course] = []
        #: Those that have been evaluated on since.
        self._validating: list[Course] = []
        #: The rows since then that had no backward pass. The next one may include their losses.
        self._held_back: list[tuple[Course, Row]] = []
        self._blind_steps = 0
        #: How many kinds of batch validation had passed when training was last cut short.
        self._progress_at_cut: int | None = None
        self._has_worked = self._is_in_backward = self._is_in_validator = False
        #: The drill's own loaders, and any that a data set reads, are left alone.
        self._inside = threading.local()
        self._model_hook: Any = None
        self._errors = caught.Watcher(self._on_error)

    def _loaders(self) -> list[dict[str, Any]]:
        """A step that is cut off by the drill's own end is left out."""
        shown = (
            x
            for x in self.courses
            if x.is_warm
            or x.rows[0].error
            or x.rows[0].is_over
            or (x.rows[0].has_run_model and not self.is_done)
        )
        return [{"rank": log.rank() or 0, **course.as_json()} for course in shown]

    def _earlier(self) -> list[dict[str, Any]]:
        own = [x for x in self._options.earlier if x["rank"] == (log.rank() or 0)]
        return [*own, *self._loaders()]

    def save(self) -> None:
        names = "is_done", "has_failed", "has_meddled", "error", "problem", "hidden"
        state = {name: getattr(self, name) for name in names}
        scratch.save_state(self._folder, {**state, "loaders": self._loaders()})

    def stop(self) -> NoReturn:
        """An exit would run the job's handlers, and make a launcher end the other ranks."""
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
        return is_worker or getattr(self._inside, "is_so", False)

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        before, self._inside.is_so = self.is_inside, True
        self._errors.pause()
        try:
            yield
        finally:
            self._inside.is_so = before

    # Loaders

    def on_pass(self, iterator: Any, loader: Any) -> None:
        if not self.is_inside:
            self._finish_rows()
            flight = tracking.of(iterator) or tracking.Flight(iterator, loader.batch_size)
            vars(iterator)[_PASS] = Pass(loader, flight)
            self._asked = []

    def _course_of(self, running: Pass) -> Course:
        for course in self.courses:
            if course.loader is running.loader and course.has_gradients == torch.is_grad_enabled():
                return course
        self.courses.append(Course(running, self.save))
        return self.courses[-1]

    def on_request(self, stock: Callable[[Any], Any], iterator: Any) -> Any:
        running: Pass | None = vars(iterator).get(_PASS)
        if running is None or self.is_inside:
            return stock(iterator)
        course = self._course_of(running)
        if threading.current_thread() is not threading.main_thread():
            course.problem = "a thread reads it ahead, so the rows may be out of step with the job"
        self._finish_rows()
        if course.running_pass is not running:
            course.begin_pass(running)
        others = [x for x in self._asked if x is not course and not self._has_worked]
        self._asked, self._has_worked = [*others, course], False
        if course.is_finished and self._has_trained():
            (self._end_training if course.is_training else self._end_validation)(course)
        self.has_meddled |= course.is_warm and not course.is_training
        try:
            with self.inside():
                return course.take(lambda: stock(iterator))
        finally:
            self._watch_for_model()

    def _finish_rows(self) -> None:
        with self.inside():
            self._check_step()
            for course in sorted(self.courses, key=lambda x: not x.is_training):
                self._finish_row(course)

    def _finish_row(self, course: Course) -> None:
        """Validation is left alone until training is through, since its metrics may be needed."""
        if not (row := course.finish_row()):
            return
        if row.outcome == "skipped":
            self._held_back.append((course, row))
        if not course.is_training and course not in self._validating:
            if not course.is_warm:
                course.place = len(self._validating)
            self._validating.append(course)
        if not course.is_warm and (course.is_training or self._has_trained()):
            is_alone = len(self._training if course.is_training else self._asked) <= 1
            course.plan(self._options.seconds, self._earlier(), is_alone)
            self._pad(course)
        self.save()

    def _pad(self, course: Course) -> None:
        if course.is_training and sampling.ranks()[1] > 1:
            before = (x for x in self.courses if x.key == course.key and x is not course)
            course.pad(plan.MOST_BATCHES - sum(row.is_over for x in before for row in x.rows[1:]))

    def _end_training(self, course: Course) -> None:
        """It has had all its batches, and validation comes next."""
        if self._is_validated():
            self._finish()
        elif validate := validators.validator():
            self._validate(validate)
        if course.is_endless:  # its consumer expects no end
            self._finish()
        elif course.taken > course.flight.reads_ahead:  # a pass of no batches has no mean loss
            if self._progress_at_cut == self._progress():
                self._finish()
            self._progress_at_cut = self._progress()
            self._cut(course)

    def _end_validation(self, course: Course) -> None:
        """A framework may have more loaders. A job's own code might upload its best model next."""
        if not self._is_in_validator or course.is_endless or sampling.ranks()[1] > 1:
            self._finish()
        elif course.taken > course.flight.reads_ahead:
            self._cut(course)

    def _cut(self, course: Course) -> NoReturn:
        self.has_meddled = True
        self.save()
        course.pending.clear()
        raise StopIteration

    def _has_trained(self) -> bool:
        are_finished = all(course.is_finished for course in self._training)
        is_settled = self.weights.are_settled and not self._held_back
        return bool(self._training) and are_finished and is_settled

    def _is_validated(self) -> bool:
        latest = {x.key: x for x in self.courses if x.is_warm and not x.is_training}
        return bool(latest) and all(course.is_finished for course in latest.values())

    def _progress(self) -> int:
        """How many kinds of batch validation has got through."""
        courses = [x for x in self.courses if x.is_warm and not x.is_training]
        return len({(x.key, *row.kinds) for x in courses for row in x.rows if row.is_over})

    def _validate(self, validate: Callable[[], None]) -> NoReturn:
        """A short validation set takes several passes to hold all its batches."""
        for course in self.courses:
            course.pending.clear()
        self.has_meddled = self._is_in_validator = True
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
        """Only until the first call, so that the hook is not traced into a compiled model."""
        self._errors.watch_callers()
        if self._model_hook is None:
            self._model_hook = register_module_forward_pre_hook(self._on_module)

    def _on_module(self, module: Any, _: Any) -> None:
        if not self._model_hook or self.is_inside or next(module.parameters(), None) is None:
            return
        self._model_hook.remove()
        self._model_hook, self._has_worked = None, True
        with self.inside():
            self._check_step()
            self.weights.add(module)
            self.weights.note_new()
            for course in self._in_use():
                is_next = len(course.pending) > course.flight.reads_ahead + 1
                if is_next and course.pending[0].has_run_backward:  # it read several in one go
                    self._finish_row(course)
                if course.pending and not course.pending[0].has_run_model:
                    course.pending[0].has_run_model = True
                    self.save()
        self._errors.watch_callers()

    def _in_use(self) -> list[Course]:
        """A loop may take a batch, validate, and only then run that batch."""
        return [x for x in self._asked if x.pending] or [x for x in self.courses if x.pending]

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

    def _before_backward(self, losses: Any) -> None:
        courses, self._has_worked = self._in_use(), True
        self._blind_steps = 0 if courses else self._blind_steps + 1
        if self._blind_steps >= _BLIND_STEPS:
            if not self._has_trained():  # `itertools.cycle` repeats what it was given
                self.problem = "the job trains on batches that no DataLoader has given it"
            self.stop()
        is_new = any(not course.is_warm for course in courses)
        if is_new and self._has_trained() and self._progress_at_cut == self._progress():
            self._finish()  # it makes a new loader for each epoch
        self._check_step()
        self.weights.note_new()
        self._training, self._validating = courses or self._training, []
        for place, course in enumerate(courses):
            if not course.is_training:
                with self.inside():
                    course.begin_training(place, self._earlier())
                    self._pad(course)
            course.pending[0].has_run_model = True
        if not all(bool(x.isfinite().all()) for x in losses if isinstance(x, torch.Tensor)):
            for course, row in self._to_blame():
                self._fail(course, row, "not finite", "the loss is not finite")
            self._check_step()

    def _to_blame(self) -> list[tuple[Course, Row]]:
        """For this backward pass: the running rows, or one held back that has a faulty sample."""
        running = [(course, course.pending[0]) for course in self._training if course.pending]
        faulty = (x for x in (*running, *self._held_back) if any(y.faults for y in x[1].samples))
        return list(itertools.islice(faulty, 1)) or running

    def _after_backward(self) -> None:
        for course in self._training:
            if course.pending:
                course.pending[0].has_run_backward, course.pending[0].raised = True, None
        for step in self._to_blame()[:1]:
            self.weights.note_backward(step)
        self._held_back = []

    def _check_step(self) -> None:
        """Between steps. This is where a job that has failed and not died is stopped."""
        if not self.has_failed:
            self._check_weights()
        if self.has_failed:
            self.stop()

    def _check_weights(self) -> None:
        running = (
            x for x in self._in_use() if x.phase == "training" and x.pending[0].has_run_model
        )
        if fault := self.weights.fault(next(((x, x.pending[0]) for x in running), None)):
            (course, row), text = fault
            self._fail(course, row, "not finite", text)

    # Endings

    def _fail(self, course: Course, row: Row, outcome: str, error: str) -> None:
        self.has_failed = True
        with self.inside():
            with contextlib.suppress(Exception):  # the GPU may have failed
                course.name_first()
                row.pause()
            row.outcome, row.error = outcome, error
            if row not in course.rows:
                course.rows.append(row)
            self.save()
            with contextlib.suppress(Exception):
                course.examine_first()

    def _on_error(self, error: Exception) -> None:
        """It has reached the job's loop, which may catch it."""
        if self.is_inside or self.has_failed:
            return
        for course in self._in_use()[-1:]:
            course.pending[0].raised = summary(error)
            if is_out_of_memory(error):  # ultralytics survives one, but only in its first epoch
                self._fail(course, course.pending[0], "failed", f"the job caught {summary(error)}")

    def on_death(self, error: Exception) -> None:
        is_in_metrics = self._is_in_validator and self._is_validated() and not self._in_use()
        if is_in_metrics or (isinstance(error, StopIteration) and self.has_meddled):
            self.is_done = True  # the pass that was cut is the likely cause
        else:
            self.error = summary(error)
            self.hidden = overlay.changed_place_in(self.error)
            # A worker's death is raised at any line, even between two batches.
            lost = [(x, row) for x in self.courses[::-1] if (row := x.lost_row())]
            running = [(x, x.pending[0]) for x in self._in_use()[-1:]]
            if not self.has_failed or is_out_of_memory(error):
                for course, row in (lost or running)[:1]:
                    self._fail(course, row, "failed", self.error)
        self.save()

    def on_exit(self) -> None:
        """Only the command can tell, from the exit status, whether the last step ended well."""
        if self.error is None and self.courses:
            with self.inside(), contextlib.suppress(Exception):
                if not self.has_failed:
                    self._check_weights()
                for course in self._in_use():
                    course.name_first()
                    course.pending[0].pause()
                    course.examine_first()
            self.save()
