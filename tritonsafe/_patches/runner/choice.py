"""Whether one implementation takes a call, leaves it, or is timed beside the stock code."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple

import torch
from torch import Tensor

from tritonsafe import _settings
from tritonsafe._dispatch import availability, modes
from tritonsafe._dispatch.memory import fits
from tritonsafe._patches.fallback import Attempts, Thunk
from tritonsafe._patches.rescue import Workload
from tritonsafe._patches.runner import recognition, trials
from tritonsafe._patches.runner.call import C
from tritonsafe._patches.runner.implementation import Implementation
from tritonsafe._patches.runner.probing import comparing
from tritonsafe._patches.usage import Usage
from tritonsafe._reporting import log

#: On a CPU, a call for which stock needs this much goes to ours with no trial. Ours is quicker
#: there in every bench case, and one call of stock's would take much of the time for trials.
CPU_TRIALS_BELOW = 2**27

#: A CPU may kill a process that takes too much, so a trial needs this many times stock's memory.
_CPU_TRIAL_ROOM = 4


@dataclass
class Running(Generic[C]):
    """A call, and what the runner has found out about it."""

    call: C
    #: The caller's own call of the stock code.
    stock: Thunk
    attempts: Attempts
    tensors: list[Tensor]
    device: torch.device
    peak_bytes: float
    #: Whether the stock code is expected to fit.
    fits: bool
    #: The implementations that have been found to have the fast tier.
    fast: list[Implementation[C]] = field(default_factory=list)

    def workload(self) -> Workload:
        call = self.call
        return Workload(call.op, call.describe(), self.peak_bytes, self.device, call.box_count())


class TimeBoth(NamedTuple):
    trial: trials.Trial
    #: The time spent on recognising the code, which only ours must go on paying.
    recognition_seconds: float


def choose(
    implementation: Implementation[C], running: Running[C], has_trials: bool
) -> Literal["ours", "stock"] | TimeBoth:
    settings = _settings.current
    if running.fits and (settings.fast == "never" or comparing.depth):
        return "stock"
    is_large = running.device.type == "cpu" and running.peak_bytes >= CPU_TRIALS_BELOW
    is_asked_for = settings.fast == "always" or settings.verify
    if has_trials and running.fits and not (is_large or is_asked_for):
        return _by_trial(implementation, running)
    return "ours" if _has_fast_tier(implementation, running) else "stock"


def _by_trial(
    implementation: Implementation[C], running: Running[C]
) -> Literal["ours", "stock"] | TimeBoth:
    call, name = running.call, running.attempts.usage.name
    history = trials.history_of(implementation, str(running.device))
    size_class = trials.size_class(running.peak_bytes, call.box_count())
    key = name, size_class, recognition.where_written(implementation, call)
    trial = history.trials.get(key)
    if trial and trial.outcome == "stock":  # which needs no closer look at the code
        trial.calls += 1
        return "stock"

    start = time.perf_counter()
    if not (_has_fast_tier(implementation, running) and _is_repeatable(implementation, running)):
        return "stock"
    recognition_seconds = time.perf_counter() - start
    if trial and trial.outcome == "ours":
        trial.calls += 1
        return "ours"

    if not _can_be_timed(running):
        return "stock"
    trial = history.start(key, call.op, name, call.describe())
    if trial.outcome == "running":
        return TimeBoth(trial, recognition_seconds)
    return "ours" if trial.outcome == "ours" else "stock"


def _has_fast_tier(implementation: Implementation[C], running: Running[C]) -> bool:
    """Whether ours has stock's bits for this call. No trial and no setting overrides that."""
    usage, device = running.attempts.usage, running.device
    if difference := trials.history_of(implementation, str(device)).difference:
        if not implementation.is_fused:
            usage.tier = "rescue"
        usage.left_to_stock(difference)
        return False
    if not running.call.is_exact():
        return False
    may_wait = _settings.current.fast == "auto" and running.fits
    reason = why_tensors_are_odd(running.tensors) or recognition.why_not_fast(
        implementation, running.call, device, may_wait
    )
    note_tier(usage, implementation, device, reason)
    if reason:
        return False
    running.fast.append(implementation)
    return True


def _is_repeatable(implementation: Implementation[C], running: Running[C]) -> bool:
    call, usage = running.call, running.attempts.usage
    if call.is_repeatable() and not implementation.recognizer.survey_with_borrowed(call).unknown:
        return True
    reason = "a trial may not run this code twice, since it may keep state or be random"
    usage.left_to_stock(reason)
    message = f"{usage.name}: {reason}. TRITONSAFE_FAST=always takes ours without one."
    log.warn_once((usage.name, "no trial"), message)
    return False


def _can_be_timed(running: Running[C]) -> bool:
    device = running.device
    if device.type == "cpu":
        if not fits(running.peak_bytes * _CPU_TRIAL_ROOM, device):
            return False
    elif not hasattr(getattr(torch, device.type, None), "synchronize"):
        return False
    return not (modes.is_capturing() or modes.is_intercepted())


def why_tensors_are_odd(tensors: list[Tensor]) -> str | None:
    for x in tensors:
        if not modes.has_plain_arithmetic(x):
            return f"a {type(x).__name__} may have arithmetic of its own"
    return None


def note_tier(
    usage: Usage, implementation: Implementation[C], device: torch.device, reason: str | None
) -> None:
    """For `status` and the log. `reason` is why the implementation has no fast tier, or None."""
    if reason is None:
        usage.tier = "fast"
    elif reason in recognition.PASSING:
        usage.left_to_stock(reason)
    elif implementation.is_fused:  # the code behind it answers for the patch's tier
        if device not in availability.compiler_crashes:  # which has had its own line
            message = f"{usage.name} is not fused, because {reason}"
            log.warn_once((usage.name, reason, "not fused"), message)
    else:
        usage.tier = "rescue"
        if reason != recognition.ROUNDS_DIFFERENTLY:  # which loses no fast path
            usage.left_to_stock(reason)
            message = f"{usage.name}: the stock code runs while it fits, because {reason}"
            log.warn_once((usage.name, reason), message)
