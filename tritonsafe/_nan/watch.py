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
        self._weights: Weights | None = None
        self._count = self._next_search = self._next_check = 0
        #: The loss that a GradScaler was last given.
        self.unscaled: Tensor | None = None
        #: Of the running pass: its losses, whether the last is the first once scaled, its batches.
        self._pending: tuple[list[Tensor], bool, Held] | None = None

    def before_backward(self, roots: Sequence[Any], held: Held) -> None:
        unscaled, self.unscaled, self._pending = self.unscaled, None, None
        if modes.is_intercepted():
            return
        losses = [x for x in map(as_loss, roots) if x is not None]
        is_scaled = unscaled is not None and len(losses) == 1
        self._count += 1
        if self._count >= self._next_search or not self._weights or self._weights.are_gone:
            self._search(roots, is_scaled)
        if unscaled is not None and is_scaled:
            losses.insert(0, unscaled)
        self._pending = losses, is_scaled, held

    def _search(self, roots: Sequence[Any], is_scaled: bool) -> None:
        self._weights = Weights(roots)
        self._next_search = self._count + min(self._count, _STEPS_BETWEEN_SEARCHES)
        self._next_check = 0
        dtypes = self._weights.dtypes
        self.judge.is_half = torch.float16 in dtypes or (is_scaled and torch.bfloat16 not in dtypes)

    def after_backward(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None or self._weights is None:
            return
        losses, is_scaled, held = pending
        gradient = self._weights.gradient()
        parts = losses if gradient is None else [*losses, gradient]
        if not parts or (parts[0].is_cuda and modes.is_recording_cuda_graph()):
            return
        if len(set(map(Tensor.get_device, parts))) > 1:  # the model spans devices
            parts, losses, is_scaled = parts[:1], losses[:1], False
        # A CPU's loss can be read at once, while the weights still show whether they are the cause.
        is_bad = bool(losses) and not losses[0].is_cuda and not math.isfinite(losses[0].item())
        has_cause = self.judge.is_in_doubt or (is_bad and not self.judge.onset)
        is_due = self._count >= self._next_check
        if has_cause or is_due:
            self._check_weights(
                is_thorough=has_cause or self.judge.are_ruined or not self._next_check
            )
        self._readings.add(parts, partial(self._read, steps.begun, held, len(losses), is_scaled))
        if is_due:
            self._next_check = self._count + _STEPS_BETWEEN_CHECKS
            self._readings.send()

    def _check_weights(self, is_thorough: bool) -> None:
        references, norms = self._weights.norms(is_thorough) if self._weights else ([], None)
        if norms is not None:
            self._readings.add([norms], partial(self.judge.read_check, steps.begun, references))

    def _read(
        self, number: int, held: Held, count: int, is_scaled: bool, values: list[float]
    ) -> None:
        """`values` has `count` losses, and then those of the gradient."""
        loss, scale = sum(values[:count]) if count else None, None
        if is_scaled:
            loss, scale = values[0], values[1] / values[0] if values[0] else 1
        self.judge.read_step(Step(number, held, loss, scale, math.isfinite(sum(values[count:]))))

    def settle(self) -> bool | None:
        """Read all that is left, and return whether the weights are ruined, if they are there."""
        self._check_weights(is_thorough=True)
        self._readings.wait()
        return self.judge.conclude(are_weights_gone=not self._weights or self._weights.are_gone)
