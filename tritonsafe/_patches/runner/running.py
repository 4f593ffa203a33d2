"""One call of a substitute: which way goes first, and the rescue if none before it has worked."""

from __future__ import annotations

import math
import time
from functools import partial
from types import SimpleNamespace
from typing import Any, Sequence

import torch
from torch import Tensor

from tritonsafe import _settings
from tritonsafe._dispatch import availability, modes, random_state, verification
from tritonsafe._dispatch import memory as headroom
from tritonsafe._errors import Mismatch
from tritonsafe._patches.fallback import FAILED, Ladder, Way, tensors_in
from tritonsafe._patches.rescue import IN_PIECES, OWN_CODE, Load, reason_of
from tritonsafe._patches.runner import recognition, trials
from tritonsafe._patches.runner import timing as contest
from tritonsafe._patches.runner.call import Description
from tritonsafe._patches.runner.probing import comparing, probe
from tritonsafe._patches.usage import current_call
from tritonsafe._reporting import log

#: On a CPU, a call for which stock needs this much goes to ours with no trial. Ours is quicker
#: there in every bench case, and one call of stock's would take much of the time for trials.
CPU_TRIALS_BELOW = 2**27

#: A CPU may kill a process that takes too much, so a trial needs this many times stock's memory.
_CPU_TRIAL_ROOM = 4

#: It stands for the tensors of a call that has only NumPy arrays.
_ON_THE_HOST = torch.empty(0, device="cpu")


class Call:
    def __init__(self, substitute: Description, args: Sequence[Any], as_called: Way) -> None:
        self.substitute, self.args, self.as_called = substitute, args, as_called
        self.ladder = Ladder(current_call(substitute.op), args)
        self.usage = self.ladder.call.usage
        self.needs = substitute.stock_bytes(*args)
        self.is_fast = False

    def run(self) -> Any:
        if self.needs < self.substitute.least_bytes:
            return self.ladder.attempt_stock(self.as_called, may_fail=False)
        self.tensors = [x for x in self.args if isinstance(x, Tensor)]
        for fields in (vars(x) for x in self.args if isinstance(x, SimpleNamespace)):
            self.tensors += tensors_in(fields.values(), depth=2)
        self.tensor = self.tensors[0] if self.tensors else _ON_THE_HOST
        self.device = self.tensor.device
        self.record = trials.record_of(type(self.substitute), str(self.device))
        #: Whether the stock code may be tried, and whether it is expected to run out of memory.
        self.fits = self.substitute.fits(self.needs, self.tensor)
        self.is_short = not self.fits
        if self.fits and self.device.type == "cpu":  # a small call, or one under `ulimit -v`
            self.is_short = not headroom.has_room(self.needs, self.device)
        with self.ladder:
            result = self._climb()
            if self.is_fast and self.ladder.fault("ours"):
                reason = reason_of(self.ladder.failures["ours"])
                recognition.end_fast_tier(self.substitute, self.device, reason)
                self._set_tier(reason)
            return result

    def _climb(self) -> Any:
        choice, result = self._choose(), FAILED
        if isinstance(choice, contest.Contest):
            result = choice.run(self.as_called)
        elif choice == "ours" and (result := self._run_fast()) is not FAILED:
            return self._reported(result, "ours") if self._was_short() else result
        elif self.fits or self.substitute._is_fused:  # those behind a fused one rescue it
            result = self.ladder.attempt_stock(self.as_called)
        return self._rescue() if result is FAILED else result

    def _was_short(self) -> bool:
        """A fused head's need may have counted its padding, until ours had counted its boxes."""
        if self.is_short and (needs := self.substitute.stock_bytes(*self.args)) < self.needs:
            self.needs, self.is_short = needs, not headroom.has_room(needs, self.device)
        return self.is_short

    def _choose(self) -> str | contest.Contest:
        """What goes first: "ours", "stock", or a trial's call of both."""
        substitute, settings = self.substitute, _settings.current
        if (settings.fast == "never" or comparing.depth) and not self.is_short:
            return "stock"
        is_large = self.device.type == "cpu" and self.needs >= CPU_TRIALS_BELOW
        is_decided = self.is_short or is_large or settings.fast == "always" or settings.verify
        if is_decided or not substitute.has_trials:
            return "ours" if self._may_be_fast() else "stock"

        size_class = trials.size_class(self.needs, substitute.box_count(*self.args))
        key = self.usage.name, size_class, recognition.identity(substitute)
        trial = self.record.trials.get(key)
        if trial and trial.outcome == "stock":  # which needs no closer look at the code
            trial.calls += 1
            return "stock"
        start = time.perf_counter()
        if not (self._may_be_fast() and self._is_repeatable()):
            return "stock"
        checks = time.perf_counter() - start
        if trial and trial.outcome == "ours":
            trial.calls += 1
            return "ours"
        if not ((wait := contest.waiter(self.device)) and self._is_time_for_a_trial()):
            return "stock"
        size = substitute.describe(*self.args)
        trial = self.record.start(key, substitute.op, self.usage.name, size)
        if trial.outcome != "running":
            return trial.outcome
        return contest.Contest(trial, substitute, self.ladder, wait, checks)

    def _may_be_fast(self) -> bool:
        """Whether ours has stock's bits for this call. No trial and no setting overrides that."""
        substitute = self.substitute
        if self.record.difference:
            self.usage.tier = self.usage.tier if substitute._is_fused else "rescue"
            self.usage.left_to_stock(self.record.difference)
            return False
        if not substitute.is_exact(*self.args):
            return False
        may_wait = _settings.current.fast == "auto" and not self.is_short
        reason = self._why_tensors_are_odd()
        self._set_tier(reason or recognition.why_not_fast(substitute, self.device, may_wait))
        if not self.is_fast:
            return False
        # Without trials, `is_quicker` may be what guards the bits.
        return substitute.has_trials or not self.fits or substitute.is_quicker(*self.args)

    def _is_repeatable(self) -> bool:
        if self.substitute.is_repeatable():
            return True
        reason = "a trial may not run this code twice, since it may keep state or be random"
        self.usage.left_to_stock(reason)
        message = f"{self.usage.name}: {reason}. TRITONSAFE_FAST=always takes ours without one."
        log.warn_once((self.usage.name, "no trial"), message)
        return False

    def _is_time_for_a_trial(self) -> bool:
        is_cramped = self.device.type == "cpu" and not headroom.has_room(
            self.needs * _CPU_TRIAL_ROOM, self.device
        )
        return not (is_cramped or modes.is_capturing() or modes.is_intercepted())

    def _run_fast(self) -> Any:
        substitute = self.substitute
        ours = partial(self.ladder.attempt, "ours", partial(substitute.ours, *self.args))
        if not _settings.current.verify:
            return ours()
        with random_state.watched() as drawn:
            result = ours()

        def stock() -> Any:
            with torch.no_grad(), random_state.replayed(drawn):
                return substitute.comparable(self.as_called())

        if result is not FAILED:
            on_host = self.needs if self.device.type == "cpu" or self.needs == math.inf else 0
            verification.verify(self.usage.name, substitute.comparable(result), stock, on_host)
        return result

    def _rescue(self) -> Any:
        substitute, ladder = self.substitute, self.ladder
        if substitute._is_fused:  # the stock code's error, which those behind it could not mend
            raise ladder.failures["stock"]
        in_pieces = partial(substitute.in_pieces, self._stock_if_it_fits, substitute.scratch)
        reasons = []
        for way, function in (("ours", substitute.ours), ("in_pieces", in_pieces)):
            if way not in ladder.failures:
                if refusal := self._why_it_cannot_rescue(way):
                    reasons.append(refusal)
                    continue
                if (result := ladder.attempt(way, partial(function, *self.args))) is not FAILED:
                    return self._reported(result, way)
            reasons.append(reason_of(ladder.failures[way]))
        return self._load().refuse(ladder, reasons, self.as_called)

    def _load(self) -> Load:
        substitute = self.substitute
        size, boxes = substitute.describe(*self.args), substitute.box_count(*self.args)
        return Load(substitute.op, size, self.needs, self.device, boxes)

    def _why_it_cannot_rescue(self, way: str) -> str | None:
        """Unknown code is probed each time, since it may have settings that the plugin lacks."""
        if way == "in_pieces":
            return probe(self.substitute, way)
        if self.record.is_wrong:
            return self.record.difference
        return self._why_tensors_are_odd() or (
            recognition.why_not_fast(self.substitute) and probe(self.substitute, way)
        )

    def _reported(self, result: Any, way: str) -> Any:
        done = OWN_CODE if way == "ours" else IN_PIECES
        self._load().report(self.ladder.failures.get("stock"), done)
        self.ladder.call.was_left_to_stock = False
        return result

    def _set_tier(self, reason: str | None) -> None:
        usage, self.is_fast = self.usage, not reason
        if reason in recognition.PASSING:
            usage.left_to_stock(reason)
            return
        if reason and self.substitute._is_fused:
            if self.device not in availability.compiler_crashes:  # which has had its own line
                message = f"{usage.name} is not fused, because {reason}"
                log.warn_once((usage.name, reason, "not fused"), message)
            return
        usage.tier = "rescue" if reason else "fast"
        if reason and reason != recognition.ROUNDS_DIFFERENTLY:  # which loses no fast path
            usage.left_to_stock(reason)
            message = f"{usage.name}: the stock code runs while it fits, because {reason}"
            log.warn_once((usage.name, reason), message)

    def _stock_if_it_fits(self, *args: Any) -> Any:
        """On a GPU a piece is tried however little is free, since the whole would be worse."""
        needs = self.substitute.stock_bytes(*args)
        is_tried = self.device.type != "cpu" and needs < math.inf
        if not (is_tried or self.substitute.fits(needs, self.tensor)):
            raise Mismatch("even one piece would not fit")
        return self.substitute.stock(*args)

    def _why_tensors_are_odd(self) -> str | None:
        for x in self.tensors:
            if not modes.has_plain_arithmetic(x):
                return f"a {type(x).__name__} may have arithmetic of its own"
        return None
