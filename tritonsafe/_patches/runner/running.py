"""Walking a patch's implementations, then the stock code, then the rescues."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any, Callable, Generic, NamedTuple, Sequence

import torch

from tritonsafe import _settings
from tritonsafe._dispatch import random_state, verification
from tritonsafe._dispatch.memory import fits
from tritonsafe._patches.fallback import Attempts, Thunk
from tritonsafe._patches.rescue import IN_PIECES, OWN_CODE, Rescue, first_rescue, reason_of, report
from tritonsafe._patches.runner import choice, recognition, trials
from tritonsafe._patches.runner.call import C, device_of
from tritonsafe._patches.runner.choice import Running
from tritonsafe._patches.runner.implementation import Function, Implementation
from tritonsafe._patches.runner.probing import probe_rescue
from tritonsafe._patches.runner.recognizer import Recognizer, Traits
from tritonsafe._patches.runner.timing import time_both
from tritonsafe._patches.usage import FAILED
from tritonsafe._reporting import log
from tritonsafe_kernels.errors import ignoring


class Runner(Generic[C]):
    """Our code for one function of a framework.

    Args:
        implementations: functions `(call, traits) -> result`, in the order in which they are
            offered each call. All but the last must be `fused`. Each may raise `Mismatch` to
            decline a call, and must change nothing until its result is ready.
        rescue: a function `(call) -> result` that runs the stock code in pieces. It serves a fork
            with rules of its own, and a call for which ours runs out of memory too.
        recognizer: for the rescue, and for the implementation that is not fused. Without one, the
            stock code is always tried, since the patches within it rescue it.
        has_trials: whether ours is timed beside stock on the user's device. If not, ours always
            takes the calls for which it has stock's bits.
        rescues_by_image: whether `rescue` can only take a batch apart, and not one image.
    """

    def __init__(
        self,
        implementations: Sequence[Function[C] | Implementation[C]] = (),
        rescue: Callable[[C], Any] | None = None,
        recognizer: Recognizer[C] | None = None,
        has_trials: bool = True,
        rescues_by_image: bool = False,
    ) -> None:
        self.rescue, self.recognizer = rescue, recognizer
        self.has_trials, self.rescues_by_image = has_trials, rescues_by_image
        self.implementations: list[Implementation[C]] = []
        #: The one that runs on any device, and may rescue code that is not known.
        self.general: Implementation[C] | None = None
        for each in implementations:
            if not isinstance(each, Implementation):
                if recognizer is None or self.general:
                    raise ValueError("one implementation may be unfused, and needs a recognizer")
                each = self.general = Implementation(each, recognizer)
            self.implementations.append(each)

    def run(self, call: C, stock: Thunk | None = None, arguments: Sequence[Any] = ()) -> Any:
        """The result of `call`.

        Args:
            stock: makes the caller's own call of the stock code. By default it is `call.stock`.
            arguments: any that are to be watched for changes in place.
        """
        stock, tensors = stock or call.stock, call.tensors()
        device = device_of(tensors)
        suited = [x for x in self.implementations if x.suits(call, device)]
        has_rescue = self.recognizer is not None

        with Attempts(call.op, arguments) as attempts:
            peak = call.peak_bytes() if suited or has_rescue else -math.inf
            if peak < call.min_bytes:
                return attempts.stock(stock, is_last=True)
            running = Running(call, stock, attempts, tensors, device, peak, fits(peak, device))
            if not self.implementations:
                attempts.usage.tier = "rescue"

            result = FAILED
            for implementation in suited:
                chosen = choice.choose(implementation, running, self.has_trials)
                if isinstance(chosen, choice.TimeBoth):
                    result = time_both(implementation, running, chosen, is_last=not has_rescue)
                    break
                if chosen == "ours" and (result := run_fast(implementation, running)) is not FAILED:
                    break
            else:
                if running.fits or not has_rescue:
                    result = attempts.stock(stock, is_last=not has_rescue)

            if result is FAILED:
                result = first_rescue(running.workload(), attempts, self._rescues(running), stock)
            _switch_off_the_faulty(running)
            return result

    def rescue_after(self, error: Exception, call: C) -> Any:
        """The result of a call whose stock code has run out of memory elsewhere, as in backward."""
        tensors = call.tensors()
        with Attempts(call.op) as attempts:
            attempts.errors["stock"] = copy.copy(error)
            peak, device = call.peak_bytes(), device_of(tensors)
            running = Running(call, call.stock, attempts, tensors, device, peak, fits=False)
            return first_rescue(running.workload(), attempts, self._rescues(running), call.stock)

    def has_fast_tier(self, call: C) -> bool:
        """For a patch that `torch.compile` traces, which has no trial and no rescue."""
        general = self.general
        assert general is not None
        reason = trials.any_difference(general) or recognition.why_not_fast(general, call)
        if reason:
            message = f"{call.op} is not protected in compiled code, because {reason}"
            log.warn_once((general, reason), message)
        return not reason

    def _rescues(self, running: Running[C]) -> list[Rescue]:
        """Unknown code is probed each time, since it may have settings that the plugin lacks."""
        call, general = running.call, self.general
        in_pieces = Rescue(
            run=lambda: self.rescue and self.rescue(call),
            done=IN_PIECES,
            why_not=partial(self.probe_rescue, call),
        )
        if general is None:
            return [in_pieces]
        own_code = Rescue(
            run=lambda: general.function(call, self._traits(call)),
            done=OWN_CODE,
            key=general,
            why_not=partial(self._why_not_own_code, general, running),
        )
        return [own_code, in_pieces]

    def _why_not_own_code(self, general: Implementation[C], running: Running[C]) -> str | None:
        history = trials.history_of(general, str(running.device))
        if history.is_wrong:
            return history.difference
        if reason := choice.why_tensors_are_odd(running.tensors):
            return reason
        if recognition.why_not_fast(general, running.call):
            return self.probe_own_code(running.call)
        return None

    def probe_own_code(self, call: C) -> str | None:
        """Why the implementation that is not fused differs from the installed code, or None."""
        if self.general is None:
            return "tritonsafe has no code of its own for it"
        return recognition.probe_with(self._traits(call), self.general, call)

    def probe_rescue(self, call: C) -> str | None:
        """Why the installed code in pieces differs from the whole, or None."""
        if self.rescue is None or self.recognizer is None:
            return "it cannot be run in pieces"
        return probe_rescue(self.rescue, self.recognizer, call, self._traits(call))

    def _traits(self, call: C) -> Traits:
        with ignoring(AttributeError):  # a fork has put a class of its own there
            if self.general:
                return recognition.traits_of(self.general, call)
        return frozenset()


def run_fast(implementation: Implementation[C], running: Running[C]) -> Any:
    """Its result, or `FAILED`. It is logged as a rescue if stock would not have fitted."""
    call, attempts = running.call, running.attempts
    ours = partial(implementation.function, call, implementation.recognizer.listed_traits(call))
    if _settings.current.verify:
        result = _verified(implementation, ours, running)
    else:
        result = attempts.ours(implementation, ours)
    if result is FAILED:
        return result

    if not running.fits:
        # YOLOX's estimate counts its padding, until ours has counted its boxes.
        peak, running.peak_bytes = running.peak_bytes, call.peak_bytes()
        if running.peak_bytes == peak or not fits(running.peak_bytes, running.device):
            report(running.workload(), attempts, OWN_CODE)
    if implementation.after:
        implementation.after(call)
    return result


def _verified(implementation: Implementation[C], ours: Thunk, running: Running[C]) -> Any:
    """For `TRITONSAFE_VERIFY=1`, which raises unless the stock code gives the same bits."""
    call, attempts, peak = running.call, running.attempts, running.peak_bytes
    with random_state.watched() as drawn:
        result = attempts.ours(implementation, ours)

    def stock() -> Any:
        with torch.no_grad(), random_state.replayed(drawn):
            return call.comparable(running.stock())

    if result is not FAILED:
        host_bytes = peak if running.device.type == "cpu" or peak == math.inf else 0
        verification.verify(attempts.usage.name, call.comparable(result), stock, host_bytes)
    return result


def _switch_off_the_faulty(running: Running[C]) -> None:
    """Other code has given the result, so an implementation that raised has a bug."""
    for implementation in running.fast:
        if fault := running.attempts.fault(implementation):
            reason = reason_of(fault)
            recognition.end_fast_tier(implementation, running.call, running.device, reason)
            choice.note_tier(running.attempts.usage, implementation, running.device, reason)


class Example(NamedTuple):
    """A runner and a call with typical settings, for `status`, which has no real call to go by."""

    runner: Runner[Any]
    call: Any

    @property
    def is_only_a_rescue(self) -> bool:
        """Whether it has no fast tier even for known code."""
        return bool(self.runner.recognizer and self.runner.recognizer.tolerance)

    def why_not_fast(self) -> str | None:
        if self.runner.general is None:
            return recognition.ROUNDS_DIFFERENTLY
        return recognition.why_not_fast(self.runner.general, self.call)

    def why_not_rescued(self) -> str | None:
        """As a clause."""
        reason = self.runner.probe_own_code(self.call)
        if reason and self.runner.probe_rescue(self.call):
            return f"it cannot be rescued, because {reason}"
        if reason and self.runner.rescues_by_image:
            return f"a batch is rescued, but one image that does not fit is not, because {reason}"
        return None
