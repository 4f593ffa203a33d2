"""Sampling each step.

A step's reading is its loss, and a few values of the first layer's gradient. On a GPU they are
joined by one small `cat`. The weights are checked now and then, and whenever a reading is bad.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Sequence

import torch
from torch import Tensor

from tritonsafe._data import fields, steps
from tritonsafe._data.current import Held
from tritonsafe._dispatch import modes
from tritonsafe._nan import weights
from tritonsafe._nan.judge import Judge
from tritonsafe._nan.onset import Step
from tritonsafe._nan.readings import Readings
from tritonsafe._nan.weights import Weights

_STEPS_BETWEEN_CHECKS = 45

#: The graph is searched for its weights at steps 1, 2, 4 and so on, and then this far apart.
_STEPS_BETWEEN_SEARCHES = 1024

#: It is also searched when the model may have changed: a few times, and once more in so many steps.
_SPARE_SEARCHES, _STEPS_TO_EARN_ONE = 8, 128

#: A GAN has two sets of weights. One is forgotten after so many steps that have not reached it.
#: After a ruin that is sooner, or it would hide that of a sweep's next model.
_MOST_SETS, _STEPS_TO_FORGET, _STEPS_TO_FORGET_RUIN = 4, 16, 4


def as_loss(root: Any) -> Tensor | None:
    """A view of shape [1], if it is one number that we may read."""
    if type(root) is not Tensor and issubclass(type(root), Tensor):
        with fields.unobserved():
            root = root.detach().as_subclass(Tensor) if fields.has_own_memory(root) else None
    return root.detach().view(1) if weights.is_readable(root) and root.numel() == 1 else None


class Watch:
    """Samples the steps of one thread."""

    def __init__(self) -> None:
        self.judge, self._readings = Judge(), Readings()
        #: The latest first.
        self._sets: list[Weights] = []
        self._count = self._epoch = self._next_check = self._checked_in_pause = 0
        self._next_search, self._last_search, self._spare_searches = 0, 0, 0
        self._wants_search = False
        #: The loss that a GradScaler was last given.
        self.unscaled: Tensor | None = None
        #: Of the running pass: its losses, whether the last is the first once scaled, its batches.
        self._pending: tuple[list[Tensor], bool, Held] | None = None
        self._has_bad_loss = False

    def before_backward(self, roots: Sequence[Any], held: Held) -> None:
        unscaled, self.unscaled, self._pending = self.unscaled, None, None
        if modes.is_intercepted() or modes.is_capturing():
            return
        losses = [x for x in map(as_loss, roots) if x is not None]
        is_scaled = unscaled is not None and len(losses) == 1
        if unscaled is not None and is_scaled:
            losses.insert(0, unscaled)
        self._count += 1
        # A CPU's loss can be read at once, while the weights still show whether they are the cause.
        is_bad = bool(losses) and not losses[0].is_cuda and not math.isfinite(losses[0].item())
        self._has_bad_loss = is_bad and not self.judge.onset
        if self._is_search_due():
            self._search(roots)
        for known in self._sets:
            known.before_backward()
        self._pending = losses, is_scaled, held

    def _is_search_due(self) -> bool:
        if self._count >= self._next_search:
            self._next_search = self._count + min(self._count, _STEPS_BETWEEN_SEARCHES)
            return True
        is_new_epoch, self._epoch = steps.epochs != self._epoch, steps.epochs
        if is_new_epoch and self._count - self._last_search > _STEPS_BETWEEN_CHECKS:
            return True  # layers are unfrozen between epochs
        has_one_left = self._spare_searches < _SPARE_SEARCHES + self._count // _STEPS_TO_EARN_ONE
        is_due = (self._wants_search or self._has_bad_loss) and has_one_left
        self._spare_searches += is_due
        return is_due

    def _search(self, roots: Sequence[Any]) -> None:
        found = Weights(roots)
        found.last_used = self._last_search = self._count
        self._wants_search, self._next_check = False, 0
        others = [x for x in self._sets if x.sentinel() is not found.sentinel()]
        self._sets = [found, *others][:_MOST_SETS]
        self.judge.is_half = self.judge.has_scaler if found.is_half is None else found.is_half

    def _new_gradient(self, step: Step) -> Tensor | None:
        """A sample of the gradient of the sentinel that the step has reached, which it notes."""
        for known in self._sets:
            if (gradient := known.new_gradient()) is not None:
                known.last_used, weight = self._count, known.sentinel()
                step.sentinel, step.version = id(weight), weight._version
                return weights.sample_of_gradient(gradient)
        self._wants_search = self._last_search != self._count
        return None

    def after_backward(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        losses, is_scaled, held = pending
        step = Step(steps.begun, held)
        gradient = self._new_gradient(step)
        parts = losses if gradient is None else [*losses, gradient]
        if not parts:
            return
        if len(set(map(Tensor.get_device, parts))) > 1:  # the model spans devices
            parts, losses, is_scaled = parts[:1], losses[:1], False
        judge, is_due = self.judge, self._count >= self._next_check
        may_have_moved_on = judge.has_told_of_ruin and len(self._sets) > 1
        has_cause = judge.is_in_doubt or self._has_bad_loss or may_have_moved_on
        if has_cause or is_due:
            self._check_weights(has_cause or judge.are_ruined or not self._next_check)
        step.may_be_scaled = bool(losses) and not is_scaled and losses[0].dtype is torch.float16
        self._readings.add(parts, partial(self._read, step, len(losses), is_scaled))
        if is_due:
            self._next_check = self._count + _STEPS_BETWEEN_CHECKS
            self._readings.send()

    def _check_weights(self, is_thorough: bool) -> None:
        patience = _STEPS_TO_FORGET_RUIN if self.judge.has_told_of_ruin else _STEPS_TO_FORGET
        recent = [x for x in self._sets if self._count - x.last_used < patience]
        self._sets = recent or self._sets[:1]
        chosen = (y for x in self._sets for y in (x.every if is_thorough else x.quick))
        references, norms = weights.norms(chosen, self.judge.excused)
        if norms is not None:
            self._readings.add([norms], partial(self.judge.read_check, steps.begun, references))

    def _read(self, step: Step, count: int, is_scaled: bool, values: list[float]) -> None:
        """`values` has `count` losses, and then those of the gradient."""
        step.is_gradient_finite = math.isfinite(sum(values[count:]))
        if is_scaled:
            step.loss, step.scale = values[0], abs(values[1] / values[0]) if values[0] else 1
        elif count:
            step.loss = sum(values[:count])
        self.judge.read_step(step)

    def on_pause(self) -> None:
        """Batches go by with no step. The loop may be skipping each, because its loss is NaN."""
        if modes.is_intercepted() or modes.is_capturing():
            return
        if self._checked_in_pause != self._count:
            self._checked_in_pause = self._count
            self._check_weights(is_thorough=self.judge.is_in_doubt)
        if self._readings.poll() and self.judge.conclude(are_weights_gone=False):
            self.judge.tell(True)

    def settle(self) -> bool | None:
        """Read all that is left, and return whether the weights are ruined, if they are there."""
        self._check_weights(is_thorough=True)
        self._readings.wait()
        return self.judge.conclude(all(x.sentinel() is None for x in self._sets))
