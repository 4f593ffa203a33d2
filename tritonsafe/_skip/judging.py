"""Following the backward passes of a step, and judging whether its loss and gradients are finite.

Between ranks, a loss that is not finite is made to give NaN gradients, and those alone decide. DDP
hands them to every rank, so all decide alike, and an ordinary step needs no collective of ours.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Sequence

import torch
from torch import Tensor

from tritonsafe._data import current, deaths, journal, steps, suspects
from tritonsafe._dispatch import backward, modes
from tritonsafe._norms import scaler
from tritonsafe._norms.snapshot import Snapshot
from tritonsafe._reporting import log
from tritonsafe._reporting.causes import Cause
from tritonsafe._reporting.samples import Suspects
from tritonsafe._skip import gradients, ledger, limit, skipping

#: An overflow is a GradScaler's own affair, unless its scale has already fallen so low.
_COLLAPSED_SCALE = 1e-3

_CANNOT_SHOW = (
    "a loss is not finite, but its step is taken. The loop has made the gradients finite, so the "
    "other ranks cannot know to skip it."
)


@dataclass
class Accumulation:
    """What has happened since the optimisers last stepped."""

    #: The statistics from before its first forward pass.
    statistics: Snapshot | None = None
    #: The batches of each backward pass. A program may never step.
    passes: deque[current.Held] = field(default_factory=lambda: deque(maxlen=1024))
    #: The first loss that was not finite: its step, its batches and their fault.
    bad_loss: tuple[int, list[Suspects], Cause | None] | None = None
    has_dropped: bool = False


class _Training(threading.local):
    def __init__(self) -> None:
        self.optimisers: weakref.WeakSet[Any] = weakref.WeakSet()
        #: Those that a scaler steps, whose gradients may be left as an overflow made them.
        self.scaled: weakref.WeakSet[Any] = weakref.WeakSet()
        self.scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.accumulation = Accumulation()
        #: The statistics from before the latest batch, and autograd's count of its nodes then.
        self.statistics: Snapshot | None = None
        self.node_count = 0
        #: How many steps have been decided, the last decision, and the optimisers that it was for.
        self.decisions, self.is_refused = 0, False
        self.decided: set[int] = set()
        #: Whether a backward pass has begun and not ended.
        self.is_in_backward = False


training = _Training()

#: Whether an optimiser has run within a backward pass, before the step could be judged.
steps_within_backward = False


@skipping.hook
def before_batch(_: None) -> None:
    """A forward pass may be about to run."""
    if not training.optimisers:
        return
    accumulation, count = training.accumulation, steps.autograd_node_count()
    may_have_run = count != training.node_count or not count  # an old torch does not count
    if training.statistics and may_have_run:
        scaler.mend(training.statistics)  # the loop has given up on a batch by itself
    training.statistics = Snapshot(is_whole=True)  # the loop may have yet to call `train()`
    training.node_count, accumulation.has_dropped = count, False
    if not accumulation.passes:
        accumulation.statistics = training.statistics


def _is_counted() -> bool:
    is_special = steps_within_backward or backward.is_inner_pass() or modes.is_capturing()
    return bool(limit() and training.optimisers) and not is_special


def _is_bad_loss(root: Any) -> bool:
    if not (isinstance(root, Tensor) and root.grad_fn and root.numel() == 1) or root.is_meta:
        return False
    may_be_scaled = root.dtype is torch.float16 and len(training.scalers) > 0
    return not (may_be_scaled or math.isfinite(root.item()))


@skipping.hook
def before_backward(roots: Sequence[Any]) -> None:
    if not _is_counted():
        return
    training.is_in_backward, accumulation = True, training.accumulation
    for root in filter(_is_bad_loss, roots):
        if journal.count_ranks() > 1:
            root.register_hook(lambda gradient: gradient * math.nan)
        if not accumulation.bad_loss:
            accumulation.bad_loss = steps.finished + 1, suspects.of_callers(), deaths.of_labels()


@skipping.hook
def after_backward(_: object) -> None:
    if _is_counted():
        training.is_in_backward, accumulation = False, training.accumulation
        accumulation.passes.append(current.last_step)
        training.node_count = steps.autograd_node_count()
        if accumulation.bad_loss and accumulation.statistics:  # a validation may come first
            accumulation.statistics.restore()


def _skip(accumulation: Accumulation) -> None:
    """Undo and count it. Past the limit this raises, on every rank."""
    if accumulation.statistics:
        accumulation.statistics.restore()
    if accumulation.bad_loss:
        step, found, cause = accumulation.bad_loss
        reason = "the loss is not finite"
    else:
        step, found, cause = steps.finished, suspects.of_callers(), None
        reason = "a gradient is not finite"
        if len(accumulation.passes) > 1:
            batches = [x for held in accumulation.passes for x in held.batches]
            found = [Suspects("one_of", False, x.notes().samples()) for x in batches]
        if journal.count_ranks() > 1:
            reason += ", which may come from another rank's batch"
            found = [x._replace(is_certain=False) for x in found]
        else:
            cause = deaths.of_labels()
    if len(accumulation.passes) > 1:
        reason += f", so {len(accumulation.passes)} accumulated backward passes are lost"
    error = FloatingPointError(reason)
    if not ledger.skip_step(error, found, cause, step, was_raised=False):
        raise error


def _must_refuse(accumulation: Accumulation, grad_scaler: Any) -> bool:
    if accumulation.has_dropped and not accumulation.passes:
        return True
    alike = [x for x in training.optimisers if (x in training.scaled) == (grad_scaler is not None)]
    weights, has_bad_loss = gradients.parameters(alike), bool(accumulation.bad_loss)
    if gradients.are_finite(weights):
        if not has_bad_loss:
            return False
        if journal.count_ranks() > 1:
            log.warn(_CANNOT_SHOW)
            return False
    if grad_scaler is None:
        for gradient in (x.grad for x in weights if x.grad is not None):
            gradient.detach().zero_()  # or one that the loop does not clear would fail the next
    else:
        has_bad_loss = gradients.is_so_on_any_rank(has_bad_loss, str(training.decisions))
        if not has_bad_loss and grad_scaler.get_scale() >= _COLLAPSED_SCALE:
            return False
    _skip(accumulation)
    return True


@skipping.hook
def decide(optimiser: Any, grad_scaler: Any) -> None:
    """Sets `is_refused`. Optimisers that step on the same backward pass share one decision."""
    accumulation, training.accumulation = training.accumulation, Accumulation()
    if accumulation.passes or accumulation.has_dropped or id(optimiser) in training.decided:
        training.decided.clear()
    if not training.decided:
        training.decisions += 1
        training.is_refused = False  # in case judging fails
        training.is_refused = _must_refuse(accumulation, grad_scaler)
    training.decided.add(id(optimiser))
    training.statistics = None
    before_batch(None)
