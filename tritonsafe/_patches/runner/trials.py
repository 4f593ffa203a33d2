"""Trials: what the first calls of each size have shown on a device, and telling the user.

Nothing here is shared between processes, so ranks may choose differently. Their results are the
same either way.
"""

from __future__ import annotations

import math
import os
from typing import Any, Hashable

import numpy as np

from tritonsafe._reporting import closing, deaths, log
from tritonsafe._reporting.repairs import call_site
from tritonsafe._reporting.report_file import Report

#: A trial times this many calls, or fewer once they have taken this long, stock and ours together.
_TIMED_CALLS, _ENOUGH_SECONDS = 3, 0.1

#: It gives up after this many calls, if `ours` keeps declining them or compiling.
_MOST_CALLS = 12

#: Ours is kept from this speed-up. A smaller one may be noise.
_CLEARLY_QUICKER = 1.1

#: What the trials of one implementation may add to a run on one device.
_BUDGET_SECONDS = 1.0

#: Calls that need less than this are of one size.
_SMALLEST = 2**18


class Trial:
    """For one patch, device and class of size."""

    def __init__(self, history: History, op: str, patch: str, size: str) -> None:
        self.history, self.op, self.patch, self.size = history, op, patch, size
        self.file, self.line = call_site()
        #: "running", the code that is kept ("ours" or "stock"), or "different".
        self.outcome, self.detail = "running", ""
        #: Stock's seconds and ours, for each call that was timed.
        self.times: list[tuple[float, float]] = []
        #: The calls that were part of it, and those that have followed its outcome.
        self.tried = self.calls = 0
        self.is_warm = False

    @property
    def speed_up(self) -> float | None:
        ratios = [stock / ours for stock, ours in self.times]
        return float(np.median(ratios)) if ratios else None

    def seconds(self, way: int) -> float | None:
        return float(np.median([pair[way] for pair in self.times])) if self.times else None

    def add(self, stock: float, ours: float, cost: float, has_compiled: bool) -> None:
        """A call in which the two agreed. The first fills caches, so it is not timed."""
        if self.is_warm and not has_compiled:
            self.times.append((stock, max(ours, 1e-9)))
        # In the very first call, a GPU also loads each of torch's kernels that ours uses.
        is_free = has_compiled or not self.history.is_warm
        self.is_warm = self.history.is_warm = True
        self.count(0 if is_free else cost, "its kernels kept being compiled")

    def count(self, cost: float, why_untimed: str) -> None:
        self.tried += 1
        self.history.spent += cost
        has_enough = len(self.times) >= _TIMED_CALLS or sum(map(sum, self.times)) >= _ENOUGH_SECONDS
        if self.outcome == "running" and (has_enough or self.tried >= _MOST_CALLS):
            self.decide(why_untimed)

    def decide(self, why_untimed: str) -> None:
        if (speed_up := self.speed_up) is None:
            return self.end("stock", why_untimed)
        way = "ours" if speed_up >= _CLEARLY_QUICKER else "stock"
        return self.end(way, f"ours is {speed_up:.2f}x as fast as the stock code")

    def end(self, outcome: str, detail: str) -> None:
        self.outcome, self.detail = outcome, detail
        _save()  # a process that is killed leaves its outcomes too

    def row(self) -> dict[str, Any]:
        return {
            "op": self.op,
            "file": self.file,
            "line": self.line,
            "kind": "trial",
            "patch": self.patch,
            "device": self.history.device,
            "size": self.size,
            "outcome": self.outcome,
            "detail": self.detail,
            "stock_seconds": self.seconds(0),
            "ours_seconds": self.seconds(1),
            "speed_up": self.speed_up,
            "calls": self.calls,
        }


class History:
    """The trials of one implementation on one device."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.trials: dict[Hashable, Trial] = {}
        self.spent, self.is_warm = 0.0, False
        #: Why ours has no fast tier here, if a trial's results differed. If it `is_wrong`, and
        #: stock did not also differ from itself, it is no rescue either.
        self.difference: str | None = None
        self.is_wrong = False

    def start(self, key: Hashable, op: str, patch: str, size: str) -> Trial:
        """The trial of that size, which is over at once if the time for trials is."""
        trial = self.trials.get(key) or self.trials.setdefault(key, Trial(self, op, patch, size))
        closing.at_exit(_close)
        if self.spent >= _BUDGET_SECONDS:
            trial.decide("the time for trials had run out")
        return trial

    def end_all(self, difference: str, is_wrong: bool) -> None:
        self.difference, self.is_wrong = difference, is_wrong
        for trial in list(self.trials.values()):
            trial.end("different" if is_wrong else "stock", difference)


_histories: dict[tuple[Hashable, str], History] = {}
_report = Report("trials")


def history_of(implementation: Hashable, device: str) -> History:
    key = implementation, device
    return _histories.get(key) or _histories.setdefault(key, History(device))


def size_class(needs: float, boxes: float) -> Hashable:
    """Sizes within a factor of two. Many boxes on few anchors are kept apart from the reverse."""
    per_box = needs / boxes if 0 < boxes < math.inf else 0
    return int(max(needs, _SMALLEST)).bit_length(), int(per_box).bit_length() // 3


def any_difference(implementation: Hashable) -> str | None:
    """How its result was wrong in a trial on any device, if it was."""
    for (own, _), history in list(_histories.items()):
        if own == implementation and history.is_wrong:
            return history.difference
    return None


def _trials() -> list[Trial]:
    return [
        trial for history in list(_histories.values()) for trial in list(history.trials.values())
    ]


def rows() -> list[dict[str, Any]]:
    return [trial.row() for trial in _trials()]


def _save() -> None:
    """To a program that adds up all the files in the folder, a trial is a line of no repairs."""
    _report.write([{**row, "count": 0, "images": []} for row in rows()])


def _close() -> None:
    """Write the report, and give the speed-ups in one line."""
    _save()
    groups: dict[str, list[Trial]] = {}
    for trial in _trials():
        if trial.outcome != "running":
            name = f"{trial.patch.rpartition(':')[2]} on {trial.history.device}"
            groups.setdefault(name, []).append(trial)
    has_failed = deaths.is_dying or isinstance(deaths.fatal_error(), Exception)
    if groups and log.may_inform() and not has_failed:  # the cause must come last
        verdicts = "; ".join(f"{name} {_verdict(group)}" for name, group in groups.items())
        log.inform(f"trials: {verdicts}. TRITONSAFE_QUIET=1 hides this line.")


def _verdict(group: list[Trial]) -> str:
    won = [trial for trial in group if trial.outcome == "ours"]
    if not won:
        best = max(group, key=lambda trial: trial.speed_up or 0)
        return f"kept the stock code, because {best.detail}"
    # Each size weighs as much as it was used.
    stock, ours = (sum((x.seconds(way) or 0) * max(1, x.calls) for x in won) for way in (0, 1))
    sizes = f"{len(won)} of {len(group)} {'sizes' if len(group) > 1 else 'size'} tried"
    calls = sum(trial.calls for trial in won)
    verdict = f"is {stock / ours:.1f}x as fast as the stock code at {sizes}"
    if stock - ours >= 1:
        verdict += f", which saved about {stock - ours:,.1f} s in {calls:,} calls"
    return verdict


def _in_a_forked_child() -> None:
    """It keeps the outcomes, and writes a file of its own."""
    global _report
    _report = Report("trials")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_a_forked_child)
