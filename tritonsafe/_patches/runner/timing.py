"""One call of a trial: running both ways, timing them and comparing their bits.

The stock code goes first, in the memory that it would have had anyway, and its result is returned.
So whatever becomes of ours, the call gives what it would have given.
"""

from __future__ import annotations

import time
from functools import partial
from typing import Any, Callable, Sequence

import torch

from tritonsafe import _boot
from tritonsafe._dispatch import random_state
from tritonsafe._dispatch.implementations import Kernel
from tritonsafe._dispatch.verification import difference
from tritonsafe._errors import Mismatch, summary
from tritonsafe._patches.fallback import FAILED, Ladder, Way
from tritonsafe._patches.runner.call import Description
from tritonsafe._patches.runner.probing import comparing
from tritonsafe._patches.runner.trials import Trial
from tritonsafe._reporting import log

#: After a difference, the stock code runs this many more times, in case it is the one that varies.
_REPEATS = 2


def waiter(device: torch.device) -> Callable[[], Any] | None:
    """What waits for the device's work to end. Without one, a call cannot be timed."""
    if device.type == "cpu":
        return bool
    wait = getattr(getattr(torch, device.type, None), "synchronize", None)
    return wait if wait is None or device.type == "mps" else partial(wait, device)


class Contest:
    def __init__(
        self,
        trial: Trial,
        substitute: Description,
        ladder: Ladder,
        wait: Callable[[], Any],
        checks: float,
    ) -> None:
        """`checks` is the time spent on recognising the code, which only ours must go on paying."""
        self.checks = checks
        self.trial, self.substitute, self.ladder, self.wait = trial, substitute, ladder, wait
        self.args: Sequence[Any] = ladder.arguments
        self.seconds: dict[str, float] = {}

    def run(self, stock: Way) -> Any:
        """Stock's result, or `FAILED` if it did not fit."""
        timed_stock = partial(self._timed, "stock", stock)
        if self.trial.is_warm:
            result, drawn = self.ladder.attempt_stock(timed_stock), {}
        else:  # this call's time does not count, so it can be watched
            with random_state.watched() as drawn:
                result = self.ladder.attempt_stock(timed_stock)
        if drawn:
            self.trial.end("stock", "the stock code draws random numbers, so it cannot run twice")
        elif result is not FAILED:
            with torch.no_grad():  # checkpointing counts the tensors that a forward pass saves
                self._challenge(result, stock)
        return result

    def _challenge(self, expected: Any, stock: Way) -> None:
        start, first_uses = time.perf_counter(), Kernel.first_uses
        ours = partial(self._timed, "ours", partial(self.substitute.ours, *self.args))
        found = self.ladder.attempt("ours", lambda: self._difference(ours(), expected))
        cost, has_compiled = time.perf_counter() - start, Kernel.first_uses != first_uses
        if found is None:
            ours_seconds = self.seconds["ours"] + self.checks
            self.trial.add(self.seconds["stock"], ours_seconds, cost, has_compiled)
        elif found is not FAILED:
            self._end_ours(found, expected, stock)
        elif isinstance(error := self.ladder.failures["ours"], Mismatch):
            self.trial.count(0 if has_compiled else cost, str(error))
        else:
            self.trial.end("stock", f"ours raised {summary(error)}")

    def _end_ours(self, found: str, expected: Any, stock: Way) -> None:
        def varies() -> bool:
            return any(self._difference(stock(), expected) for _ in range(_REPEATS))

        trial = self.trial
        is_arbitrary = self.substitute._has_arbitrary_ties and trial.record.device != "cpu"
        if is_arbitrary or self.ladder.attempt("stock again", varies) is True:
            trial.record.end_all("stock's own results can vary from call to call", is_wrong=False)
            return
        trial.record.end_all(f"a trial gave another result: {found}", is_wrong=True)
        log.warn_once(
            (trial.record, "different"),
            f"{trial.patch}: tritonsafe's code is off on {trial.record.device}, because it "
            f"differed from the stock code for {self.substitute.describe(*self.args)}: {found}. "
            "The stock code's result was used. Please report this, with the output of `tritonsafe "
            f"selftest` (tritonsafe {_boot.__version__}, torch {torch.__version__}).",
        )

    def _timed(self, name: str, way: Way) -> Any:
        self.wait()
        start = time.perf_counter()
        with comparing:
            result = way()
        self.wait()
        self.seconds[name] = time.perf_counter() - start
        return result

    def _difference(self, found: Any, expected: Any) -> str | None:
        return difference(*map(self.substitute.comparable, (found, expected)))
