"""The lines after a traceback that name the batch."""

from __future__ import annotations

import sys
import traceback
from types import TracebackType
from typing import Any, Callable, Iterator

from torch._utils import ExceptionWrapper
from torch.utils.data.dataloader import (
    DataLoader,
    _BaseDataLoaderIter,
    _SingleProcessDataLoaderIter,
)

from tritonsafe._data import fields, naming, recording, suspects, tracking
from tritonsafe._data.samples import Sample
from tritonsafe._data.suspects import Suspects
from tritonsafe._dispatch.modes import call_outside_graph
from tritonsafe._errors import has_note, summary
from tritonsafe._reporting import deaths, log, notes
from tritonsafe._reporting.report_file import Report
from tritonsafe_kernels.errors import ignoring, is_out_of_memory

#: The log lists this many samples. The report has them all.
_LISTED = 64
_WIDTH = 120

_HEADINGS = {
    ("running", True): "this batch was running when the error came:",
    ("running", False): "this batch was probably running when the error came:",
    ("one_of", False): "the program reads ahead, so it was probably running one of these batches:",
    ("previous", False): "a GPU reports errors late, so the cause may be the batch before. "
    "CUDA_LAUNCH_BLOCKING=1 settles that. It was:",
    ("loading", True): "this batch was being loaded when the error came:",
    ("killed", True): "the worker that died had last been given this batch:",
}


@naming.hook
def follow(loader: DataLoader[Any], iterator: _BaseDataLoaderIter) -> None:
    """Track a new iterator's batches, so that they can be named if the process dies."""
    deaths.watch(_report_death)
    with ignoring(AttributeError, TypeError):  # a subclass with ways of its own
        size = loader.batch_size or fields.attributes(loader.batch_sampler).get("batch_size")
        tracker = tracking.tracker_of(iterator) or tracking.BatchTracker(iterator, size)
        if type(iterator) is _SingleProcessDataLoaderIter:
            tracker.recorder = recording.Recorder(iterator._dataset_fetcher)


def reset(
    stock: Callable[..., None],
    iterator: _BaseDataLoaderIter,
    loader: DataLoader[Any],
    is_first: bool,
) -> None:
    """Follow an iterator that has workers. It sends for batches while it is still being made."""
    stock(iterator, loader, is_first)
    call_outside_graph(follow, loader, iterator)


def wrap_error(
    stock: Callable[..., None], wrapper: ExceptionWrapper, info: Any, where: str
) -> None:
    """Note which sample a worker failed on, in the wrapper that goes to the main process."""
    stock(wrapper, info, where)
    _note_failed_sample(wrapper, (info or sys.exc_info())[2])


@naming.hook
def _note_failed_sample(wrapper: ExceptionWrapper, trace: TracebackType | None) -> None:
    if recorder := recording.in_this_worker:
        setattr(wrapper, suspects.FROM_WORKER, (recorder.begun, suspects.file_at_fault(trace)))
        recorder.set_begun(0)


def run_spawned(stock: Callable[..., None], /, *args: object) -> None:
    """Report a spawned rank's death. torch gives the traceback to the parent, and exits."""
    try:
        stock(*args)
    except SystemExit as leaving:
        deaths.tell(leaving.__context__ if leaving.code else None)
        raise


def _listing(samples: list[Sample], most: int) -> Iterator[str]:
    """Lines that name up to `most` of the samples."""
    texts = [str(sample) for sample in samples[:most]]
    if len(samples) > most:
        texts.append(f"and {len(samples) - most:,} more")
    line = ""
    for text in texts:
        if line and len(line) + len(text) > _WIDTH:
            yield f"  {line},"
            line = ""
        line += f", {text}" if line else text
    yield f"  {line}"


def _likely_cause(error: Exception, found: list[Suspects]) -> Iterator[str]:
    samples = [x for batch in found for x in batch.samples]
    if (culprit := found[0].culprit) and found[0].role == "killed":
        yield f"The likely cause is {culprit}, which it was loading."
    elif culprit:
        yield f"The error came from loading {culprit}."
    elif is_out_of_memory(error) or found[0].role == "killed":
        if counted := [x for x in samples if x.objects]:
            yield f"The most crowded is {max(counted, key=lambda x: x.objects or 0)}."
    elif notes.MAYBE_BAD_CLASS_ID.search(str(error)):
        ids = [(number, x) for x in samples for number in x.classes or ()]
        if ids:
            low, lowest = min(ids, key=lambda x: x[0])
            high, highest = max(ids, key=lambda x: x[0])
            yield f"The highest class id is {high}, in {highest}."
            if low < 0:
                yield f"The lowest is {low}, in {lowest}."


def _report_death(error: Exception) -> None:
    """Name the suspect batches in the log, and in the report."""
    from tritonsafe._patches import activation

    if activation.plugins is None or not tracking.all_trackers():
        return
    found = [x for x in suspects.of_error(error) if x.samples or x.culprit]
    lines, last = [], ""
    for batch in (x for x in found if x.samples):
        if (heading := _HEADINGS[batch.role, batch.is_certain]) != last:
            lines.append(last := heading)
        lines += _listing(batch.samples, max(_LISTED // len(found), 1))
    if found:
        lines += _likely_cause(error, found)
        log.warn("\n".join(lines))
    note = None if has_note(error) else notes.for_empty_or_ragged(str(error))
    if note and (found or tracking.in_use()):
        log.warn(note)
    _write_report(error, found, note)


def _write_report(error: Exception, found: list[Suspects], note: str | None) -> None:
    batches = [
        {
            "role": x.role,
            "certain": x.is_certain,
            "samples": [sample.as_json() for sample in x.samples],
            "culprit": x.culprit and x.culprit.as_json(),
        }
        for x in found
    ]
    line = {"kind": "death", "op": "death", "detail": summary(error), "count": 0, "images": []}
    *_, (frame, number) = traceback.walk_tb(error.__traceback__)
    place = {"file": frame.f_code.co_filename, "line": number}
    Report("deaths").write([{**line, **place, "batches": batches, "note": note}] if found else [])
