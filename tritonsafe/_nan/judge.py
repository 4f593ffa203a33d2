"""Going through the readings, which on a GPU are some steps old, and warning once."""

from __future__ import annotations

import collections
import math
from typing import Any

import torch.distributed as dist

from tritonsafe._data import journal
from tritonsafe._nan import onset, weights
from tritonsafe._nan.onset import Finding, Onset, Step
from tritonsafe._reporting import log

#: A warning waits this long at most, to say whether the weights were ruined.
_STEPS_TO_WAIT = 24

_STEPS_KEPT = 128

#: A process warns once of NaN that left the weights alone, and so many times of their ruin.
_MOST_RUINS = 3


class Judge:
    def __init__(self) -> None:
        self.steps: collections.deque[Step] = collections.deque(maxlen=_STEPS_KEPT)
        #: That of the NaN that has not passed, if there is one.
        self.onset: Onset | None = None
        self._is_told = self.has_told_of_ruin = False
        #: Whether the weights should be checked at once.
        self.is_in_doubt = False
        self.is_half = self.has_scaler = False
        #: The `id` of each weight that is meant not to be finite.
        self.excused: set[int] = set()
        #: Those that the last check found ruined, its step, and that of the last that found none.
        self._ruined: set[int] = set()
        self._last_check = self._last_good_check = 0
        #: Those of the ruined ones that may be masks.
        self._masks: set[int] = set()

    @property
    def are_ruined(self) -> bool:
        return bool(self._ruined)

    def read_check(self, number: int, references: list[Any], norms: list[float]) -> None:
        self._ruined, self._masks = weights.not_finite(references, norms)
        self._last_check = number
        self._excuse(set())

    def _excuse(self, meant: set[int]) -> None:
        self.excused |= meant
        self._ruined = self._ruined - meant
        if not self._ruined:
            self._last_good_check = self._last_check

    def read_step(self, step: Step) -> None:
        if self._ruined and step.is_loss_finite:  # with a mask, or as it was made, the model works
            self._excuse(self._masks if self.steps else self._ruined)
        step.are_weights_finite = not self._ruined
        self.steps.append(step)
        if step.is_sound and step.are_weights_finite and not (self.onset or self.is_in_doubt):
            return
        is_well = step.is_loss_finite and step.are_weights_finite and not step.has_scale_collapsed
        if not (self.onset or is_well):
            self._find_onset(step)
        if self.onset:
            self._follow_onset(step, self.onset, is_well)
        if self.onset:
            self.is_in_doubt = not self._is_told
        else:
            self.is_in_doubt = not step.is_sound and step.scale is None

    def _follow_onset(self, step: Step, found: Onset, is_well: bool) -> None:
        is_checked = self._last_check >= step.number
        has_passed = is_well and step.is_gradient_finite and (is_checked or self._is_told)
        is_late = is_checked and step.number - found.step >= _STEPS_TO_WAIT
        if has_passed or is_late or not step.are_weights_finite:
            self.tell(not step.are_weights_finite)
        if has_passed:
            if self.has_told_of_ruin:  # it has gone back to a checkpoint, or on to a new model
                journal.on_nan(Finding(found, True).as_json(passed=step.number), True)
            self.onset, self.has_told_of_ruin = None, False

    def _find_onset(self, last: Step) -> None:
        """`last` is the step that has shown NaN, or stands for one that was never taken."""
        has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        history = [*(x for x in self.steps if x.number < last.number), last]
        self.onset = onset.find(history, self._last_good_check, self.is_half, has_ranks)
        self._is_told = False
        if not self.onset.may_be_ordinary:
            journal.on_nan(Finding(self.onset, None).as_json(), False)

    def conclude(self, are_weights_gone: bool) -> bool | None:
        """After a check that follows the last step: whether the weights are ruined, if known."""
        if not self.steps:
            return None
        last = self.steps[-1]
        if last.is_sound:
            self._excuse(self._masks)
        may_be_skipped = self.is_half or self.has_scaler
        if self._ruined and not self.onset:
            untaken = Step(last.number + 1, last.held, loss=math.nan, version=-1)
            untaken.are_weights_finite = False
            self._find_onset(untaken)
        elif are_weights_gone and not (self.onset or last.is_sound or may_be_skipped):
            self._find_onset(last)  # its optimiser has probably used that gradient
        return True if self._ruined else None if are_weights_gone else False

    def tell(self, are_weights_ruined: bool | None) -> None:
        was_told = self.has_told_of_ruin if are_weights_ruined else self._is_told
        if self.onset is None or was_told:
            return
        self._is_told, finding = True, Finding(self.onset, are_weights_ruined)
        if are_weights_ruined:
            self.has_told_of_ruin = True
            is_news = any(log.is_new(("ruin", count)) for count in range(_MOST_RUINS))
        else:
            is_news = not self.onset.may_be_ordinary and log.is_new("nan")
        if is_news or are_weights_ruined:
            journal.on_nan(finding.as_json(), True)
        if is_news:
            log.warn("\n".join(finding.lines()))
