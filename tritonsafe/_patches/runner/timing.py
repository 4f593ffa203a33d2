"""One call of a trial: running the stock code and ours, timing them and comparing their bits.

The stock code goes first, in the memory that it would have had anyway, and its result is returned.
So whatever becomes of ours, the call gives what it would have given.

A call is timed on an idle device, so a trial does not see that a host sync costs more behind a long
queue of work. Ours finds the caches warm, so where the two are close it can be kept for no gain.
"""

from __future__ import annotations

import contextlib
import time
from functools import partial
from typing import Any, Iterator

import torch

from tritonsafe import _boot
from tritonsafe._dispatch import random_state
from tritonsafe._dispatch.implementations import Kernel
from tritonsafe._dispatch.verification import difference
from tritonsafe._errors import Mismatch, summary
from tritonsafe._patches.runner.call import C
from tritonsafe._patches.runner.choice import Running, TimeBoth
from tritonsafe._patches.runner.implementation import Implementation
from tritonsafe._patches.runner.probing import comparing
from tritonsafe._patches.runner.trials import Trial
from tritonsafe._patches.usage import FAILED
from tritonsafe._reporting import log

#: After a difference, the stock code runs this many more times, in case it is the one that varies.
_REPEATS = 2


class _Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device, self.seconds = device, 0.0

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        self._wait()
        start = time.perf_counter()
        with comparing:
            yield
        self._wait()
        self.seconds = time.perf_counter() - start

    def _wait(self) -> None:
        kind = self.device.type
        if kind == "mps":
            torch.mps.synchronize()
        elif kind != "cpu":
            getattr(torch, kind).synchronize(self.device)


def time_both(
    implementation: Implementation[C], running: Running[C], choice: TimeBoth, is_last: bool
) -> Any:
    """Stock's result. If that does not fit it is `FAILED`, unless stock `is_last`."""
    trial, attempts, call = choice.trial, running.attempts, running.call

    # The first call's time does not count, so its random numbers can be watched.
    watching: Any = contextlib.nullcontext({}) if trial.is_warm else random_state.watched()
    of_stock = _Stopwatch(running.device)
    with watching as drawn, of_stock.timing():
        expected = attempts.stock(running.stock, is_last)
    if drawn:
        trial.end("stock", "the stock code draws random numbers, so it cannot run twice")
    if drawn or expected is FAILED:
        return expected

    of_ours = _Stopwatch(running.device)
    traits = implementation.recognizer.listed_traits(call)

    def compare() -> str | None:
        with of_ours.timing():
            found = implementation.function(call, traits)
        return _difference(running, found, expected)

    start, first_uses = time.perf_counter(), Kernel.first_uses
    with torch.no_grad():  # checkpointing counts the tensors that a forward pass saves
        differs = attempts.ours(implementation, compare)
        cost, has_compiled = time.perf_counter() - start, Kernel.first_uses != first_uses
        if differs is None:
            ours_seconds = of_ours.seconds + choice.recognition_seconds
            trial.add(of_stock.seconds, ours_seconds, cost, has_compiled)
        elif differs is not FAILED:
            _switch_off(trial, running, differs, expected)
        else:
            _note_failure(trial, attempts.errors[implementation], 0 if has_compiled else cost)
    return expected


def _note_failure(trial: Trial, error: Exception, cost: float) -> None:
    if isinstance(error, Mismatch):
        trial.count(cost, str(error))
    else:
        trial.end("stock", f"ours raised {summary(error)}")


def _difference(running: Running[C], found: Any, expected: Any) -> str | None:
    return difference(running.call.comparable(found), running.call.comparable(expected))


def _stock_varies(running: Running[C], expected: Any) -> bool:
    return any(_difference(running, running.call.stock(), expected) for _ in range(_REPEATS))


def _switch_off(trial: Trial, running: Running[C], differs: str, expected: Any) -> None:
    """Ours has given another result. It stays a rescue only if stock differs from itself too."""
    history, varies = trial.history, partial(_stock_varies, running, expected)
    is_arbitrary = running.call.has_arbitrary_ties() and running.device.type != "cpu"
    if is_arbitrary or running.attempts.ours("stock again", varies) is True:
        history.end_all("stock's own results can vary from call to call", is_wrong=False)
        return
    history.end_all(f"a trial gave another result: {differs}", is_wrong=True)
    log.warn_once(
        (history, "different"),
        f"{trial.patch}: tritonsafe's code is off on {history.device}, because it "
        f"differed from the stock code for {running.call.describe()}: {differs}. "
        "The stock code's result was used. Please report this, with the output of `tritonsafe "
        f"selftest` (tritonsafe {_boot.__version__}, torch {torch.__version__}).",
    )
