"""Going through the steps' readings, and warning once."""

from __future__ import annotations

import collections
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor

from tritonsafe._data import journal
from tritonsafe._nan import onset, weights
from tritonsafe._nan.onset import Onset, Step
from tritonsafe._reporting import log

#: A warning waits this long at most, to say whether the weights were ruined.
_STEPS_TO_WAIT = 16

_STEPS_KEPT = 128


class Judge:
    """Goes through the readings, which on a GPU are some steps old."""

    def __init__(self) -> None:
        self.steps: collections.deque[Step] = collections.deque(maxlen=_STEPS_KEPT)
        #: That of the NaN that has not passed, if there is one.
        self.onset: Onset | None = None
        self.is_told = False
        self.is_half = False
        #: By `id`: the weights that have been checked, and those of them that were never finite.
        self._seen: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._excused: set[int] = set()
        #: Those that the last check found ruined, and the last step at which there were none.
        self.ruined: set[int] = set()
        self._last_good_check = 0

    def read_check(self, number: int, references: list[Any], norms: list[float]) -> None:
        bad = weights.not_finite(references, norms)
        if bad or len(references) != len(self._seen):
            new = (
                x for x in (y() for y in references) if x is not None and id(x) not in self._seen
            )
            for weight in new:  # one may be a mask of -inf
                self._seen[id(weight)] = weight
                (self._excused.add if id(weight) in bad else self._excused.discard)(id(weight))
        self.ruined = bad - self._excused
        self._last_good_check = self._last_good_check if self.ruined else number

    def read_step(self, step: Step, sentinel: int) -> None:
        """`sentinel` is the `id` of the weight that was sampled."""
        if not step.are_weights_finite and sentinel in self._excused:
            step = step._replace(are_weights_finite=step.is_loss_finite or bool(self.steps))
        if self.ruined:
            step = step._replace(are_weights_finite=False)
        self.steps.append(step)
        is_well = step.is_loss_finite and step.are_weights_finite and not step.has_scale_collapsed
        if not self.onset and not is_well:
            self.find_onset(step)
        if self.onset:
            has_passed = is_well and step.is_gradient_finite
            is_late = step.number - self.onset.step >= _STEPS_TO_WAIT
            if has_passed or is_late or not step.are_weights_finite:
                self.tell(not step.are_weights_finite)
            if has_passed:
                self.onset = None

    def find_onset(self, last: Step) -> None:
        """`last` is the step that has shown NaN, or stands for one that was never taken."""
        has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        history = [*(x for x in self.steps if x.number < last.number), last]
        self.onset = onset.find(history, self._last_good_check, self.is_half, has_ranks)
        self.is_told = False
        journal.on_nan(self.onset.as_json(None), False)

    def tell(self, are_weights_ruined: bool | None) -> None:
        """A process warns once of NaN that left the weights alone, and once of their ruin."""
        if self.onset and not (self.is_told and not are_weights_ruined):
            self.is_told = True
            if log.is_new(("nan", bool(are_weights_ruined))):
                journal.on_nan(self.onset.as_json(are_weights_ruined), True)
                log.warn("\n".join(self.onset.lines(are_weights_ruined)))
