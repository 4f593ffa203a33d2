"""The lines after a traceback that name the batch. The report and the record get them too."""

from __future__ import annotations

import os
import re
import sys
from functools import partial
from types import TracebackType
from typing import Any, Callable

from torch._utils import ExceptionWrapper

from tritonsafe import _boot
from tritonsafe._data import current, faults, fetching, journal, naming, steps, suspects, tracking
from tritonsafe._errors import has_note, summary
from tritonsafe._nan import hooks as nan
from tritonsafe._nan.onset import Finding
from tritonsafe._patches import activation
from tritonsafe._record import slots
from tritonsafe._reporting import causes, closing, deaths, log, notes
from tritonsafe._reporting.causes import Cause, Sizes
from tritonsafe._reporting.report_file import Report
from tritonsafe._reporting.samples import Suspects, describe_batches
from tritonsafe._skip import errors, limit
from tritonsafe_kernels.errors import is_out_of_memory

#: What a rank raises because another has died or is late.
_FROM_ANOTHER_RANK = re.compile(
    r"\b(gloo|NCCL|Dist(Backend|Network|Store)Error)\b|closed by peer|[Cc]onnection reset by peer"
)

#: Errors that a loss which is not finite may lead to, and messages that show it.
_CHECKS_OF_A_LOSS = SystemExit, FloatingPointError, AssertionError
_ABOUT_NAN = re.compile(r"(?i)\b(nans?|inf|box(es)?|bbox\w*|loss)\b|finit|invalid numeric|diverg")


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
    trackers = current.in_use() if found[0].role in slots.ROLES else []
    batches = [x for tracker in trackers for x in current.batches_of(tracker)]
    samples = [x for batch in found for x in batch.samples]
    return causes.of_no_memory(samples, batches[0].earlier if batches else Sizes())


def of_labels() -> Cause | None:
    trackers = current.in_use()
    batches = [x for tracker in trackers for x in current.batches_of(tracker)]
    found = faults.first_fault(batches, [x for tracker in trackers for x in list(tracker.batches)])
    return found and found[2]


def _of_no_objects(found: list[Suspects]) -> Cause | None:
    empty = next((x for batch in found for x in batch.samples if x.objects == 0), None)
    return empty and Cause("no_objects", f"{empty} may have left a layer unused.", empty)


def likely_cause(error: BaseException, found: list[Suspects]) -> Cause | None:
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
        return _of_no_objects(found)
    return of_labels() or nan.climb() if role in slots.ROLES and _is_about_nan(error) else None


def _is_about_nan(error: BaseException) -> bool:
    is_mentioned = bool(_ABOUT_NAN.search(str(error))) and not isinstance(
        error, (OSError, KeyError)
    )
    return is_mentioned or isinstance(error, _CHECKS_OF_A_LOSS)


def _nan_behind(error: BaseException, found: list[Suspects]) -> Finding | None:
    """Ruined weights can lead to nearly any error in a step."""
    is_loading = any(x.role in ("loading", "killed") for x in found)
    if is_loading or is_out_of_memory(error) or isinstance(error, OSError):
        return None
    finding = nan.present_finding()
    return finding if finding and (finding.are_weights_ruined or _is_about_nan(error)) else None


def _has_trained_on(trackers: list[tracking.BatchTracker]) -> bool:
    count = steps.autograd_node_count()
    return any(x.has_trained or x.request.node_count != count for x in trackers)


def report(error: BaseException) -> Callable[[], None] | None:
    """Put the suspect batches in the record, and return what tells the user of them."""
    if activation.plugins is None or not (tracking.all_trackers() or steps.begun):
        return None
    found = [x for x in suspects.of_error(error) if x.samples or x.culprit]
    if from_nan := _nan_behind(error, found):
        found, cause, lines = from_nan.onset.batches, from_nan.onset.cause, from_nan.lines()
        journal.on_nan(from_nan.as_json(), True)
    else:
        cause = likely_cause(error, found) if found else None
        when = "the error came" if isinstance(error, Exception) else "the program exited"
        lines = [*describe_batches(found, f" when {when}"), *([cause.text] if cause else [])]
    facts = {
        **_place(error),
        "batches": [x.as_json() for x in found],
        "cause": cause and cause.as_json(),
    }
    journal.on_ending({**facts, **_ending(error), "is_from_nan": bool(from_nan)})
    if not (isinstance(error, Exception) or from_nan or _has_trained_on(current.in_use())):
        return None
    is_in_a_loop = bool(found or current.in_use())
    note = notes.for_empty_or_ragged(str(error)) if is_in_a_loop and not has_note(error) else None
    line = {"kind": "death", "op": "death", "detail": summary(error), "count": 0, "images": []}
    nan_cause = (cause.kind if cause else "") if from_nan else None
    advice = (
        None if limit() or _boot.DRILL in os.environ else errors.advice(error, found, nan_cause)
    )
    messages = list(filter(None, [advice, "\n".join(lines), note]))
    reported = [{**line, **facts, "note": note}] if found else []
    return partial(_tell, steps.requests, messages, reported, bool(from_nan))


def _tell(request: int, messages: list[str], reported: list[Any], is_from_nan: bool) -> None:
    if request != steps.requests:  # the program caught its exit, and went on
        return
    deaths.is_dying = True
    if is_from_nan:
        nan.stop()
    closing.close()  # the summaries would come after the cause
    for message in messages:
        log.warn(message)
    Report("deaths").write(reported)


def _place(error: BaseException) -> dict[str, Any]:
    """The innermost line that is not one of our hooks'."""
    places = suspects.places_of(error)
    others = [
        x for x in places if not str(x[0].f_globals.get("__name__")).startswith("tritonsafe.")
    ]
    frame, line = (others or places)[-1]
    return {"file": frame.f_code.co_filename, "line": line}


def _ending(error: BaseException) -> dict[str, Any]:
    """For the record. The error's message is left out, since it may hold a secret."""
    is_exit = isinstance(error, SystemExit)
    return {
        "how": "failed" if is_exit else "error",
        "error": None if is_exit else type(error).__name__,
        "is_out_of_memory": is_out_of_memory(error),
        "is_from_another_rank": bool(_FROM_ANOTHER_RANK.search(summary(error))),
    }
