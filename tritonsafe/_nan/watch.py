"""Sampling each step.

A step costs one small `cat`, of its loss and of a few values of the first layer's weight and
gradient. All the weights are checked every `_STEPS_BETWEEN_CHECKS`, and when the process ends.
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

_STEPS_BETWEEN_CHECKS = 40

#: The graph is searched for its weights at steps 1, 2, 4 and so on, and then this far apart.
_STEPS_BETWEEN_SEARCHES = 1024


class Watch:
    """Samples the steps of one thread."""

    def __init__(self) -> None:
        self.judge, self._readings = Judge(), Readings()
        self._weights: Weights | None = None
        self._count = self._next_search = self._next_check = 0
        self._device = torch.device("cpu")
        #: The loss that a GradScaler was last given.
        self.unscaled: Tensor | None = None
        #: The running pass's losses, with the scaled one last, and its batches.
        self._pending: tuple[list[Tensor], bool, Held] | None = None

    def before_backward(self, roots: Sequence[Any], held: Held) -> None:
        unscaled, self.unscaled, self._pending = self.unscaled, None, None
        losses = [x for x in map(as_loss, roots) if x is not None]
        if modes.is_intercepted() or modes.is_recording_cuda_graph():
            return
        self._count += 1
        if not self._weights or self._weights.are_gone or self._count >= self._next_search:
            self._weights = Weights(roots)
            self._next_search = self._count + min(self._count, _STEPS_BETWEEN_SEARCHES)
            self._next_check = self._count
        is_scaled = unscaled is not None and len(losses) == 1
        self._pending = [unscaled, *losses] if is_scaled else losses, is_scaled, held  # type: ignore[list-item]

    def after_backward(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None or self._weights is None:
            return
        losses, is_scaled, held = pending
        sentinel = self._weights.sentinel()
        if not losses and sentinel is None:
            return
        self._device = device = (losses[0] if losses else sentinel).device  # type: ignore[union-attr]
        losses = [x for x in losses if x.device == device]
        weight, gradient = _samples(sentinel, device)
        if self._count >= self._next_check or self._is_first_bad_loss(losses):
            self._next_check = self._count + _STEPS_BETWEEN_CHECKS
            dtypes = self._weights.dtypes
            self.judge.is_half = torch.float16 in dtypes or (
                is_scaled and torch.bfloat16 not in dtypes
            )
            self._check_weights()
        counts = len(losses), sum(map(len, weight))
        read = partial(self._read_step, steps.begun, held, is_scaled, counts, id(sentinel))
        if parts := losses + weight + gradient:
            self._readings.add(torch.cat(parts), read)

    def _is_first_bad_loss(self, losses: list[Tensor]) -> bool:
        """A CPU's can be read at once, while the weights still show whether they were the cause."""
        is_free = bool(losses) and not losses[0].is_cuda and not self.judge.onset
        return is_free and not math.isfinite(losses[0].item())

    def _check_weights(self) -> None:
        references, norms = self._weights.norms(self._device) if self._weights else ([], None)
        if norms is not None:
            self._readings.add(norms, partial(self.judge.read_check, steps.begun, references))

    def _read_step(
        self,
        number: int,
        held: Held,
        is_scaled: bool,
        counts: tuple[int, int],
        sentinel: int,
        values: list[float],
    ) -> None:
        """`values` has `counts` losses and values of the weight, and then the gradient's."""
        losses, end = values[: counts[0]], sum(counts)
        scale = None
        if is_scaled:
            scaled = losses.pop()
            scale = scaled / losses[0] if losses and losses[0] else 1
        is_gradient_finite = math.isfinite(sum(values[end:]))
        are_weights_finite = math.isfinite(sum(values[counts[0] : end]))
        loss = sum(losses) if losses else None
        step = Step(number, held, loss, scale, is_gradient_finite, are_weights_finite)
        self.judge.read_step(step, sentinel)

    def settle(self) -> bool | None:
        """Read all that is left, and return whether the weights are ruined, if they are there."""
        judge = self.judge
        self._check_weights()
        self._readings.wait()
        if not judge.steps or self._weights is None:
            return None
        last = judge.steps[-1]
        are_ruined = (
            not last.are_weights_finite or None if self._weights.are_gone else bool(judge.ruined)
        )
        if are_ruined and not judge.onset:
            judge.find_onset(Step(last.number + 1, last.held, math.nan, None, False, False))
        elif are_ruined is None and not (judge.onset or last.is_sound or last.scale is not None):
            judge.find_onset(last)
        return are_ruined


def as_loss(root: Any) -> Tensor | None:
    """A view of shape [1], if it is one number that we may read."""
    if type(root) is not Tensor and issubclass(type(root), Tensor):
        with fields.unobserved():
            root = root.detach().as_subclass(Tensor) if fields.has_own_memory(root) else None
    return root.detach().view(1) if weights.is_readable(root) and root.numel() == 1 else None


def _samples(sentinel: Tensor | None, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """That of its values and that of its gradient, each in a list that is empty if it has none."""
    if sentinel is None or sentinel.device != device:
        return [], []
    weight, gradient = weights.sample(sentinel), sentinel.grad
    is_alike = weights.is_readable(gradient) and gradient.stride() == sentinel.stride()  # type: ignore[union-attr]
    gradient = weights.sample(gradient) if is_alike else None  # type: ignore[arg-type]
    return [] if weight is None else [weight], [] if gradient is None else [gradient]
