"""Following a job by its loaders, models and backward passes, and telling when it is done."""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
import threading
from typing import Any, Callable, Iterator, NoReturn

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import dataloader, get_worker_info

from tritonsafe._errors import summary
from tritonsafe._reporting import deaths, log
from tritonsafe_drill import frameworks
from tritonsafe_drill.course import Course
from tritonsafe_drill.rows import Row
from tritonsafe_plugins._loading import flight as flights

#: A job that makes this many backward passes with no loader's batch is stopped.
_BLIND_STEPS = 100

_COURSE = "_tritonsafe_course"


class Drill:
    def __init__(self, save: Callable[[dict[str, Any]], None]) -> None:
        self._save = save
        self.courses: list[Course] = []
        self.is_done = False
        #: A loader has been ended early, so an error outside a batch may be of our making.
        self.has_cut = False
        self.error: str | None = None
        self.problem: str | None = None
        self.blind_steps = 0
        #: The loaders that have been asked for a batch since the step before.
        self._asked: list[Course] = []
        #: Those that the last backward pass was for.
        self._training: list[Course] = []
        self._has_worked = self._is_in_backward = self._has_taken_over = False
        #: The drill's own loaders, and any that a data set reads, are left alone.
        self._inside = threading.local()
        self._model_hook: Any = None

    def save(self) -> None:
        courses = [
            x for x in self.courses if x.is_warm or x.rows[0].has_run_model or x.rows[0].error
        ]
        self._save(
            {
                "rank": log.rank() or 0,
                "is_done": self.is_done,
                "has_cut": self.has_cut,
                "error": self.error,
                "problem": self.problem,
                "loaders": [x.as_json() for x in courses],
            }
        )

    def stop(self) -> NoReturn:
        """An exit would run the job's handlers, and make a launcher end the other ranks."""
        self.is_done = True
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self.save()
        while True:
            threading.Event().wait()

    @property
    def is_inside(self) -> bool:
        return getattr(self._inside, "is_so", False) or get_worker_info() is not None

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        before, self._inside.is_so = self.is_inside, True
        try:
            yield
        finally:
            self._inside.is_so = before

    def finish_rows(self) -> None:
        with self.inside():
            for course in self.courses:
                course.finish_row()

    def on_pass(self, iterator: Any, loader: Any) -> None:
        if not self.is_inside:
            self.finish_rows()
            course = next((x for x in self.courses if x.loader is loader), None)
            if course is None:
                self.courses.append(course := Course(loader, self.save))
            course.begin_pass(flights.of(iterator) or flights.Flight(iterator, loader.batch_size))
            vars(iterator)[_COURSE] = course
            self._asked = []

    def on_request(self, stock: Callable[[Any], Any], iterator: Any) -> Any:
        course: Course | None = vars(iterator).get(_COURSE)
        if course is None or self.is_inside:
            return stock(iterator)
        if threading.current_thread() is not threading.main_thread():
            course.problem = "a thread reads it ahead, so the rows may be out of step with the job"
        self.finish_rows()
        others = [x for x in self._asked if x is not course and not self._has_worked]
        self._asked, self._has_worked = [*others, course], False
        if course.is_finished and not self._goes_on(course):
            return stock(iterator)
        with self.inside():
            try:
                return course.take(lambda: stock(iterator))
            finally:
                self._watch_for_model()

    def _goes_on(self, course: Course) -> bool:
        """A loader has had all its batches. This may end its pass, or the drill."""
        is_trained = self._has_trained()
        if course.is_training and not is_trained:
            return True
        if is_trained and (self._is_validated() or (course.is_training and self.has_cut)):
            self.stop()
        if course.is_training and (validate := frameworks.validator()):
            self._validate(validate)
        if course.found is None or course.found.is_endless:  # its consumer expects no end
            return self.stop() if course.is_training else False
        self.has_cut = True
        self.save()
        course.pending.clear()
        raise StopIteration

    def _is_validated(self) -> bool:
        return any(x.is_finished and not x.is_training for x in self.courses)

    def _validate(self, validate: Callable[[], None]) -> NoReturn:
        """A short validation set takes several passes to hold all its batches."""

        def passed() -> int:
            return sum(row.is_over for x in self.courses for row in x.rows)

        for course in self.courses:
            course.pending.clear()
        before = -1
        while not self._is_validated() and before < passed():
            before = passed()
            self.has_cut = True
            validate()
            self.finish_rows()
        self.stop()

    def _watch_for_model(self) -> None:
        """Only until the first call, so that the hook is not traced into a compiled model."""
        if self._model_hook is None:
            self._model_hook = register_module_forward_pre_hook(self._on_module)

    def _on_module(self, module: Any, _: Any) -> None:
        if self._model_hook and not self.is_inside and next(module.parameters(), None) is not None:
            self._model_hook.remove()
            self._model_hook = None
            self._on_work()

    def _in_use(self) -> list[Course]:
        """A loop may take a batch, validate, and only then run that batch."""
        return [x for x in self._asked if x.pending] or [x for x in self.courses if x.pending]

    def _on_work(self) -> None:
        self._has_worked = True
        for course in self._in_use():
            is_next = len(course.pending) > course.ahead + 1 and course.pending[0].has_run_backward
            if is_next:  # it has read several in one go, as for accumulation
                with self.inside():
                    course.finish_row()
            if course.pending and not course.pending[0].has_run_model:
                course.pending[0].has_run_model = True
                self.save()

    def on_backward(
        self, stock: Callable[..., Any], tensors: Any, /, *args: Any, **options: Any
    ) -> Any:
        if self.is_inside or self._is_in_backward:  # a checkpoint's
            return stock(tensors, *args, **options)
        courses, self._has_worked = self._in_use(), True
        self.blind_steps = 0 if courses else self.blind_steps + 1
        if self.blind_steps >= _BLIND_STEPS:
            self.problem = "the job trains on batches that no DataLoader has given it"
            self.stop()
        losses = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        is_finite = all(bool(x.isfinite().all()) for x in losses if isinstance(x, torch.Tensor))
        for course in courses:
            if not course.is_training:
                self._take_over(course)
            row = course.pending[0]
            course.is_training = row.has_run_model = row.has_run_backward = True
            if not is_finite:
                self._fail(course, row, "not finite", "the loss is not finite")
                self.stop()
        self._training, self._is_in_backward = courses or self._training, True
        try:
            return stock(tensors, *args, **options)
        finally:
            self._is_in_backward = False
            self._watch_for_model()

    def _has_trained(self) -> bool:
        return bool(self._training) and all(x.is_finished for x in self._training)

    def _take_over(self, course: Course) -> None:
        """A resumed run may have one loader for the rest of its epoch, and then another."""
        if self.has_cut and self._has_trained():
            self.stop()  # it makes a new loader for each epoch
        for old in self._training:
            if old not in self._asked and old.loader.dataset is course.loader.dataset:
                if self._has_taken_over:
                    self.stop()
                self._has_taken_over = True
                self.courses.remove(old)

    def _fail(self, course: Course, row: Row, outcome: str, error: str) -> None:
        with self.inside(), contextlib.suppress(Exception):  # the GPU may have failed
            course.name_first()
            row.pause()
        row.outcome, row.error = outcome, error
        course.rows += [row] * (row not in course.rows)

    def on_death(self, error: Exception) -> None:
        if isinstance(error, StopIteration) and self.has_cut:
            self.is_done = True
        else:
            self.error = summary(error)
            # A worker's death is raised at any line, even between two batches.
            lost = [(x, row) for x in self.courses[::-1] if (row := x.lost_row())]
            running = [(x, x.pending[0]) for x in self._in_use()[-1:]]
            for course, row in (lost or running)[:1]:
                self._fail(course, row, "failed", self.error)
        self.save()

    def on_exit(self) -> None:
        """Only the command can tell, from the exit status, whether the last step ended well."""
        for course in self._in_use() if self.error is None else ():
            with contextlib.suppress(Exception):
                course.name_first()
                course.pending[0].pause()
            self.save()


def start(save: Callable[[dict[str, Any]], None]) -> None:
    drill, base = Drill(save), dataloader._BaseDataLoaderIter
    make, reset, take, backward = base.__init__, base._reset, base.__next__, torch.autograd.backward

    @functools.wraps(make)
    def made(iterator: Any, loader: Any) -> None:
        make(iterator, loader)
        drill.on_pass(iterator, loader)

    def was_reset(iterator: Any, loader: Any, *args: Any, **options: Any) -> None:
        reset(iterator, loader, *args, **options)
        drill.on_pass(iterator, loader)

    @functools.wraps(backward)
    def run_backward(tensors: Any, *args: Any, **options: Any) -> Any:
        return drill.on_backward(backward, tensors, *args, **options)

    for name, method in {"__init__": made, "_reset": was_reset}.items():
        setattr(base, name, method)
    base.__next__ = lambda iterator: drill.on_request(take, iterator)  # type: ignore[method-assign, assignment]
    torch.autograd.backward = run_backward
    deaths.watch(drill.on_death)
    atexit.register(drill.on_exit)
