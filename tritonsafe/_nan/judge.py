"""Going through the readings, which on a GPU are some steps old, and warning once."""

from __future__ import annotations

import collections
import math
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tritonsafe._data import journal
from tritonsafe._nan import onset, weights
from tritonsafe._nan.onset import Onset, Step
from tritonsafe._reporting import log

#: A warning waits this long at most, to say whether the weights were ruined.
_STEPS_TO_WAIT = 24

_STEPS_KEPT = 128


class Judge:
    def __init__(self) -> None:
        self.steps: collections.deque[Step] = collections.deque(maxlen=_STEPS_KEPT)
        #: That of the NaN that has not passed, if there is one.
        self.onset: Onset | None = None
        self._is_told = False
        #: Whether the weights should be checked at once.
        self.is_in_doubt = False
        #: Whether the model runs in float16.
        self.is_half = False
        #: By `id`: the weights that have been checked, and those that were not finite even then.
        self._seen: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._excused: set[int] = set()
        #: The step of the last check, and of the last that found no weight ruined.
        self._last_check = self._last_good_check = 0
        self.are_ruined = False

    def read_check(self, number: int, references: list[Any], norms: list[float]) -> None:
        bad = weights.not_finite(references, norms)
        if bad or len(references) > len(self._seen):
            for weight in (reference() for reference in references):
                if weight is not None and id(weight) not in self._seen:  # it may be a mask of -inf
                    self._seen[id(weight)] = weight
                    self._excused.discard(id(weight))
                    self._excused.update(bad & {id(weight)})
        self._last_check, self.are_ruined = number, bool(bad - self._excused)
        if not self.are_ruined:
            self._last_good_check = number

    def read_step(self, step: Step) -> None:
        is_broken_from_start = not self.steps and self._excused and not step.is_loss_finite
        if self.are_ruined or is_broken_from_start:
            step = step._replace(are_weights_finite=False)
        self.steps.append(step)
        if step.is_sound and step.are_weights_finite and not (self.onset or self.is_in_doubt):
            return
        is_well = step.is_loss_finite and step.are_weights_finite and not step.has_scale_collapsed
        if not (self.onset or is_well):
            self._find_onset(step)
        if self.onset:
            self._follow_onset(step, self.onset, is_well)
        is_waiting = self.onset is not None and not self._is_told
        self.is_in_doubt = is_waiting or (
            not self.onset and not step.is_sound and step.scale is None
        )

    def _follow_onset(self, step: Step, found: Onset, is_well: bool) -> None:
        is_checked = self._last_check >= step.number
        has_passed = is_well and step.is_gradient_finite and (is_checked or self._is_told)
        is_late = is_checked and step.number - found.step >= _STEPS_TO_WAIT
        if has_passed or is_late or not step.are_weights_finite:
            self.tell(not step.are_weights_finite)
        if has_passed:
            self.onset = None

    def _find_onset(self, last: Step) -> None:
        """`last` is the step that has shown NaN, or stands for one that was never taken."""
        has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        history = [*(x for x in self.steps if x.number < last.number), last]
        self.onset = onset.find(history, self._last_good_check, self.is_half, has_ranks)
        self._is_told = False
        journal.on_nan(self.onset.as_json(None), False)

    def conclude(self, are_weights_gone: bool) -> bool | None:
        """After the run's last check: whether the weights are ruined, if that is known."""
        if not self.steps:
            return None
        last = self.steps[-1]
        if self.are_ruined and not self.onset:
            self._find_onset(Step(last.number + 1, last.held, math.nan, None, False, False))
        elif are_weights_gone and not (self.onset or last.is_sound or last.scale is not None):
            self._find_onset(last)  # its optimiser has probably used that gradient
        return True if self.are_ruined else None if are_weights_gone else False

    def tell(self, are_weights_ruined: bool | None) -> None:
        """A process warns once of NaN that left the weights alone, and once of their ruin."""
        if self.onset and (are_weights_ruined or not self._is_told):
            self._is_told = True
            if log.is_new(("nan", bool(are_weights_ruined))):
                journal.on_nan(self.onset.as_json(are_weights_ruined), True)
                log.warn("\n".join(self.onset.lines(are_weights_ruined)))
