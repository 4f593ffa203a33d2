"""The lines after a traceback that name the batch."""

from __future__ import annotations

import sys
import traceback
from typing import Any, Callable, Iterator

from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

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
def follow(loader: Any, iterator: Any) -> None:
    deaths.watch(_speak)
    with ignoring(AttributeError, TypeError):  # a subclass with ways of its own
        size = loader.batch_size or fields.attributes(loader.batch_sampler).get("batch_size")
        own = tracking.of(iterator) or tracking.Flight(iterator, size)
        if type(iterator) is _SingleProcessDataLoaderIter:
            own.recorder = recording.Recorder(iterator._dataset_fetcher)


def reset(stock: Callable[..., None], iterator: Any, loader: Any, is_first: bool) -> None:
    """An iterator that has workers sends them their first batches while it is being made."""
    stock(iterator, loader, is_first)
    call_outside_graph(follow, loader, iterator)


def wrap_error(stock: Callable[..., None], wrapper: Any, info: Any, where: str) -> None:
    """In a worker. The wrapper goes to the main process with its attributes."""
    stock(wrapper, info, where)
    _note_failed_sample(wrapper, (info or sys.exc_info())[2])


@naming.hook
def _note_failed_sample(wrapper: Any, trace: Any) -> None:
    if recorder := recording.in_this_worker:
        setattr(wrapper, suspects.FROM_WORKER, (recorder.begun, suspects.file_at_fault(trace)))
        recorder.set_begun(0)


def run_spawned(stock: Callable[..., None], /, *args: Any) -> None:
    """torch gives the traceback to the parent, and exits."""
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


def _likely(error: Exception, found: list[Suspects]) -> Iterator[str]:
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
            (low, lowest), (high, highest) = (f(ids, key=lambda x: x[0]) for f in (min, max))
            yield f"The highest class id is {high}, in {highest}."
            if low < 0:
                yield f"The lowest is {low}, in {lowest}."


def _speak(error: Exception) -> None:
    from tritonsafe._patches import activation

    if activation.plugins is None or not tracking.every():
        return
    found = [x for x in suspects.of_error(error) if x.samples or x.culprit]
    lines, last = [], ""
    for batch in (x for x in found if x.samples):
        if (heading := _HEADINGS[batch.role, batch.is_certain]) != last:
            lines.append(last := heading)
        lines += _listing(batch.samples, max(_LISTED // len(found), 1))
    if found:
        lines += _likely(error, found)
        log.warn("\n".join(lines))
    note = None if has_note(error) else notes.for_empty_or_ragged(str(error))
    if note and (found or tracking.in_use()):
        log.warn(note)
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
