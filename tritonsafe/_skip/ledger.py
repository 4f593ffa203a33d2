"""Counting the skips, and putting each in the log, the report and the run's record."""

from __future__ import annotations

import os
from typing import Hashable

from tritonsafe._data import journal, steps
from tritonsafe._errors import add_note, summary
from tritonsafe._reporting import closing, log, skips
from tritonsafe._reporting.causes import Cause
from tritonsafe._reporting.images import printable
from tritonsafe._reporting.report_file import Report
from tritonsafe._reporting.samples import Sample, Suspects, capitalized, describe_batches
from tritonsafe._reporting.skips import Json
from tritonsafe._skip import limit


class Epochs:
    """The steps skipped in one loader's present epoch. Some loaders make one endless pass.

    Args:
        length: an epoch's batches, if that is known.
    """

    def __init__(self, length: int | None = None) -> None:
        self._length, self._batches, self._batches_in_pass = length, 0, 0
        self.skipped: list[Json] = []

    def begin_pass(self) -> None:
        if self._batches_in_pass > 1:  # `next(iter(loader))` at each step is no epoch
            self._batches, self.skipped = 0, []
        self._batches_in_pass = 0

    def count_batch(self) -> None:
        if self._batches == self._length:
            self._batches, self.skipped = 0, []
        self._batches += 1
        self._batches_in_pass += 1


class _Ledger:
    def __init__(self) -> None:
        self.skips: list[Json] = []
        #: Those of the samples, by what tells them apart.
        self.samples: dict[Hashable, Json] = {}
        self.in_validation = False
        self.report = Report("skips")

    def totals(self) -> Json:
        counts = {"samples": len(self.samples), "steps": len(self.skips) - len(self.samples)}
        return {**counts, "in_validation": self.in_validation, "last": self.skips}

    def save(self) -> None:
        closing.at_exit(_sum_up)
        self.report.write([{"kind": "skip", "count": 0, "images": [], **x} for x in self.skips])
        journal.on_skips(self.totals())


_ledger = _Ledger()

#: Those of the loader that last gave a batch for training.
epochs = Epochs()


def _entry(
    op: str, error: str | None, detail: str, found: list[Suspects], cause: Cause | None
) -> Json:
    return {
        "op": op,
        "step": steps.begun,
        "times": 1,
        "error": error,
        "detail": detail,
        "batches": [x.as_json() for x in found],
        "cause": cause and cause.as_json(),
    }


def _past_the_limit(what: str, entries: list[Json]) -> str:
    heading = f"TRITONSAFE_SKIP={limit()} is used up. These {len(entries):,} {what}:"
    return "\n".join([heading, *skips.listing(entries)])


def leave_out(identity: Hashable, sample: Sample, error: str, detail: str, then: str) -> str | None:
    """Count a sample that failed to load. Past the limit, returns the note for its error.

    Args:
        error, detail: the error's type, and its summary.
        then: what became of its place in the batch, as a sentence.
    """
    if entry := _ledger.samples.get(identity):
        entry["times"] += 1
    else:
        cause = Cause("loading", f"The error came from loading {sample}.", sample)
        entry = _entry(
            "sample", error, detail, [Suspects("loading", True, [sample], sample)], cause
        )
        if len(_ledger.samples) >= limit():
            return _past_the_limit("samples failed to load", [*_ledger.samples.values(), entry])
        _ledger.samples[identity] = entry
        _ledger.skips.append(entry)
    _ledger.save()
    log.warn(f"left out {sample}, which failed to load twice. {then}The error: {printable(detail)}")
    return None


def note_validation(count: int) -> None:
    _ledger.in_validation = True
    _ledger.save()
    lacked = "1 sample that" if count == 1 else f"{count:,} samples that"
    log.warn(f"this validation lacks {lacked} failed to load, so its metrics do too.")


def skip_step(
    error: BaseException, found: list[Suspects], cause: Cause | None, step: int, was_raised: bool
) -> bool:
    """Count a step. Past the limit, this gives `error` the list, and returns False."""
    kind, detail = (type(error).__name__, summary(error)) if was_raised else (None, str(error))
    entry = {**_entry("step", kind, detail, found, cause), "step": step}
    if len(epochs.skipped) >= limit():
        add_note(error, _past_the_limit("steps of one epoch failed", [*epochs.skipped, entry]))
        return False
    epochs.skipped.append(entry)
    _ledger.skips.append(entry)
    _ledger.save()
    batches = describe_batches(
        [x._replace(role=x.role.replace("running", "skipped")) for x in found]
    )
    lines = [f"skipped step {step:,}: {printable(detail)}", *map(capitalized, batches)]
    log.warn("\n".join([*lines, *([cause.text] if cause else [])]))
    return True


def _sum_up() -> None:
    log.warn("\n".join(skips.summary(_ledger.totals())))


def forget() -> None:
    global _ledger, epochs
    _ledger, epochs = _Ledger(), Epochs()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)
