"""The lines after a traceback that name the batch. The report and the record get them too."""

from __future__ import annotations

import re
import sys
from types import TracebackType
from typing import Any, Callable

from torch._utils import ExceptionWrapper

from tritonsafe._data import current, faults, fetching, journal, naming, steps, suspects, tracking
from tritonsafe._errors import has_note, summary
from tritonsafe._nan import hooks as nan
from tritonsafe._patches import activation
from tritonsafe._reporting import causes, closing, log, notes
from tritonsafe._reporting.causes import Cause, Sizes
from tritonsafe._reporting.report_file import Report
from tritonsafe._reporting.samples import Suspects, describe_batches
from tritonsafe_kernels.errors import is_out_of_memory

#: What a rank raises because another has died or is late.
_FROM_ANOTHER_RANK = re.compile(
    r"\b(gloo|NCCL|Dist(Backend|Network|Store)Error)\b|closed by peer|[Cc]onnection reset by peer"
)

#: The record keeps so many samples of each batch.
_RECORDED = 128


def wrap_error(
    stock: Callable[..., None], wrapper: ExceptionWrapper, info: Any, where: str
) -> None:
    """Note which sample a worker failed on, in the wrapper that goes to the main process."""
    stock(wrapper, info, where)
    _note_failed_sample(wrapper, (info or sys.exc_info())[2])


@naming.hook
def _note_failed_sample(wrapper: ExceptionWrapper, trace: TracebackType | None) -> None:
    if observer := fetching.in_this_worker:
        setattr(wrapper, suspects.FROM_WORKER, (observer.begun, suspects.file_at_fault(trace)))
        observer.end_batch()


def _of_classes(found: list[Suspects]) -> Cause | None:
    ids = [(number, x) for batch in found for x in batch.samples for number in x.classes or ()]
    if not ids:
        return None
    low, lowest = min(ids, key=lambda x: x[0])
    high, highest = max(ids, key=lambda x: x[0])
    text = f"The highest class id is {high}, in {highest}."
    if low < 0:
        return Cause("class_id", f"{text}\nThe lowest is {low}, in {lowest}.", lowest)
    return Cause("class_id", text, highest)


def _of_memory(found: list[Suspects]) -> Cause | None:
    trackers = current.in_use() if found[0].role in ("running", "one_of") else []
    batches = [x for tracker in trackers for x in current.batches_of(tracker)]
    samples = [x for batch in found for x in batch.samples]
    return causes.of_no_memory(samples, batches[0].earlier if batches else Sizes())


def _of_labels() -> Cause | None:
    trackers = current.in_use()
    batches = [x for tracker in trackers for x in current.batches_of(tracker)]
    found = faults.first_fault(batches, [x for tracker in trackers for x in list(tracker.batches)])
    return found and found[2]


def _likely_cause(error: BaseException, found: list[Suspects]) -> Cause | None:
    role, culprit = found[0].role, found[0].culprit
    if culprit and role == "killed":
        return Cause("loading", f"The likely cause is {culprit}, which it was loading.", culprit)
    if culprit:
        return Cause("loading", f"The error came from loading {culprit}.", culprit)
    if is_out_of_memory(error) or role == "killed":
        return _of_memory(found)
    if notes.MAYBE_BAD_CLASS_ID.search(str(error)):
        return _of_classes(found)
    if role == "unreduced":
        empty = [x for batch in found for x in batch.samples if x.objects == 0]
        return (
            Cause("no_objects", f"{empty[0]} may have left a layer unused.", empty[0])
            if empty
            else None
        )
    return _of_labels() or nan.climb() if role in ("running", "one_of") else None


def _may_be_from_nan(error: BaseException, found: list[Suspects]) -> bool:
    is_loading = any(x.role in ("loading", "killed") for x in found)
    return not (is_loading or is_out_of_memory(error))


def _has_trained_on(trackers: list[tracking.BatchTracker]) -> bool:
    count = steps.autograd_node_count()
    return any(x.has_trained or x.request.node_count != count for x in trackers)


def report(error: BaseException) -> None:
    """Name the suspect batches in the log, in the report and in the record."""
    if activation.plugins is None or not (tracking.all_trackers() or steps.begun):
        return
    found = [x for x in suspects.of_error(error) if x.samples or x.culprit]
    is_told = isinstance(error, Exception) or _has_trained_on(current.in_use())
    latest = max((x.request.serial for x in tracking.all_trackers()), default=0)
    if from_nan := _may_be_from_nan(error, found) and nan.cause_of_death(latest):
        onset, are_weights_ruined = from_nan
        found, cause, lines = onset.batches, onset.cause, onset.lines(are_weights_ruined)
    else:
        cause = _likely_cause(error, found) if found else None
        when = (
            " when the error came" if isinstance(error, Exception) else " when the program exited"
        )
        lines = [*describe_batches(found, when), *([cause.text] if cause else [])]
    note = None if has_note(error) else notes.for_empty_or_ragged(str(error))
    closing.close()  # the summaries would come after the cause
    _write_record(error, found, cause, bool(from_nan))
    if lines and (is_told or from_nan):
        log.warn("\n".join(lines))
    if note and (found or current.in_use()):
        log.warn(note)
    if found and (is_told or from_nan):
        _write_report(error, found, cause, note)


def _place(error: BaseException) -> dict[str, Any]:
    """The innermost line that is not one of our hooks'."""
    places = suspects.places_of(error)
    others = [
        x for x in places if not str(x[0].f_globals.get("__name__")).startswith("tritonsafe.")
    ]
    frame, line = (others or places)[-1]
    return {"file": frame.f_code.co_filename, "line": line}


def _write_record(
    error: BaseException, found: list[Suspects], cause: Cause | None, is_from_nan: bool
) -> None:
    """Without the error's message, which may hold a secret."""
    is_exit = isinstance(error, SystemExit)
    ending = {
        "how": "failed" if is_exit else "error",
        "error": None if is_exit else type(error).__name__,
        **_place(error),
        "is_out_of_memory": is_out_of_memory(error),
        "is_from_another_rank": bool(_FROM_ANOTHER_RANK.search(summary(error))),
        "is_from_nan": is_from_nan,
        "batches": [x._replace(samples=x.samples[:_RECORDED]).as_json() for x in found],
        "cause": cause and cause.as_json(),
    }
    journal.on_ending(ending)


def _write_report(
    error: BaseException, found: list[Suspects], cause: Cause | None, note: str | None
) -> None:
    line = {"kind": "death", "op": "death", "detail": summary(error), "count": 0, "images": []}
    facts = {"batches": [x.as_json() for x in found], "cause": cause and cause.as_json()}
    Report("deaths").write([{**line, **_place(error), **facts, "note": note}])
