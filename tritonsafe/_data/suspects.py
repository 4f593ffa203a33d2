"""Which samples were being loaded or run when an error came, and how sure that is."""

from __future__ import annotations

import re
import sys
import threading
import traceback
from types import FrameType, TracebackType
from typing import Iterator, NamedTuple, Sequence

from tritonsafe._code.callers import variables_of
from tritonsafe._data import tracking
from tritonsafe._data.notes import in_batch
from tritonsafe._data.recording import Recorder
from tritonsafe._data.samples import Sample, name_in
from tritonsafe._data.tracking import BatchTracker, Unfinished
from tritonsafe_kernels.errors import ignoring

#: The attribute in which a worker's wrapped error brings its count of begun samples, and a file.
FROM_WORKER = "_tritonsafe_sample"

_LATE_GPU_ERROR = re.compile(
    r"(CUDA|HIP|cuDNN) error(?!: out of memory)|device-side assert|CUDA_ERROR"
)

#: A list of samples that is longer is taken for a data set, and not a batch.
_LARGEST_BATCH = 256

#: How many batches a thread that reads ahead is taken to hold.
_BATCHES_IN_A_THREAD = 3


class Suspects(NamedTuple):
    """One batch that may have caused an error."""

    #: "running", "one_of", "previous", "loading" or "killed", as in docs/failing-batch.md.
    role: str
    is_certain: bool
    samples: list[Sample]
    #: The one that was being loaded.
    culprit: Sample | None = None


def _frames(trace: TracebackType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(trace)]


def _is_in(frame: FrameType, module: str) -> bool:
    return frame.f_globals.get("__name__") == f"torch.utils.data.{module}"


def file_at_fault(trace: TracebackType | None) -> str | None:
    """The file that the data set's code was at, as far as its variables show."""
    frames = _frames(trace)
    fetching = [place for place, frame in enumerate(frames) if _is_in(frame, "_utils.fetch")]
    inner = frames[fetching[-1] + 1 :] if fetching else []
    if any(frame.f_code is Recorder.collate.__code__ for frame in inner):
        return None
    values = (x for frame in reversed(inner) for x in list(frame.f_locals.values()))
    return next(filter(None, map(name_in, values)), None)


def _batches_in_variables(
    frames: Sequence[FrameType], tracker: BatchTracker
) -> Iterator[list[Sample]]:
    """The batches in the variables of the failed calls, the innermost first, if they have names."""
    for frame in reversed(frames):
        # detectron2 makes its batches after the loader. A module's list may be the data set.
        is_module = frame.f_code.co_name == "<module>"
        most = (tracker.batch_size or 1) if is_module else _LARGEST_BATCH
        for value in variables_of(frame).values():
            with ignoring(Exception):
                if found := in_batch(value, most):
                    yield found


def _merged_if_same(found: list[Sample], batch: list[Sample]) -> list[Sample] | None:
    """The batch itself has the counts after augmentation, and any image that replaced another."""
    is_same = [x.name == y.name for x, y in zip(found, batch)]
    if len(batch) != len(found) or 2 * sum(is_same) <= len(found):
        return None
    return [
        y._replace(key=x.key, classes=y.classes or x.classes) if same else y
        for x, y, same in zip(found, batch, is_same)
    ]


def running(tracker: BatchTracker, frames: Sequence[FrameType]) -> list[Suspects]:
    """The batches that the code in `frames` may be running. The outermost frame comes first."""
    held = list(_batches_in_variables(frames, tracker))
    if not tracker.has_indices:
        return [Suspects("running", True, batch) for batch in held[:1]]
    is_own_loop = not tracker.reads_ahead and any(id(x.f_code) == tracker.consumer for x in frames)
    if tracker.thread not in (threading.get_ident(), threading.main_thread().ident):
        batches = list(tracker.batches)[-_BATCHES_IN_A_THREAD:]
    else:
        batches = tracker.running()[-1:] if is_own_loop else tracker.running()
    found = list(map(tracker.samples, batches))
    for batch in held:
        if matches := list(filter(None, (_merged_if_same(samples, batch) for samples in found))):
            return [Suspects("running", True, matches[0])]
    role = "running" if len(found) == 1 else "one_of"
    return [Suspects(role, is_own_loop and role == "running", samples) for samples in found]


def _unfinished(
    role: str, tracker: BatchTracker, batch: Unfinished, file: str | None = None
) -> Suspects:
    """A batch that failed to load. `file` is the one that the traceback points to."""
    samples = tracker.look_up(batch.keys)
    if 0 < batch.begun <= len(samples):
        culprit = samples[batch.begun - 1]
    else:
        culprit = next((x for x in samples if file and x.name == file), Sample())
    if file and not file.endswith(culprit.name or "") and not (culprit.name or "").endswith(file):
        culprit = Sample(None, file)  # it may be a mosaic's other image
    elif file and len(file) > len(culprit.name or ""):
        culprit = culprit._replace(name=file)
    return Suspects(role, True, samples, culprit if culprit != Sample() else None)


def _loading(tracker: BatchTracker, error: Exception, frames: list[FrameType]) -> list[Suspects]:
    wrapper = frames[-1].f_locals.get("self") if frames[-1].f_code.co_name == "reraise" else None
    keys, begun = tracker.awaited()
    begun, file = getattr(wrapper, FROM_WORKER, None) or (begun, file_at_fault(error.__traceback__))
    return [_unfinished("loading", tracker, Unfinished(keys, begun), file)]


def _killed(tracker: BatchTracker, pids: Sequence[str] | None = None) -> list[Suspects]:
    return [
        _unfinished("killed", tracker, batch)
        for pid, batch in tracker.dead_workers().items()
        if (pids is None or str(pid) in pids) and batch.keys
    ]


def _previous(tracker: BatchTracker) -> list[Suspects]:
    """The batch before the running one, since a GPU reports its errors late."""
    batches, now = list(tracker.batches), tracker.running()
    before = batches[: batches.index(now[0])] if now else batches
    return [Suspects("previous", False, tracker.samples(batch)) for batch in before[-1:]]


def of_error(error: Exception) -> list[Suspects]:
    """The batches that were being loaded or run when `error` was raised."""
    frames, message = _frames(error.__traceback__), str(error)
    if dead := re.search(r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\)", message):
        return [
            x for tracker in tracking.all_trackers() for x in _killed(tracker, dead[1].split(", "))
        ]
    iterators = (x.f_locals.get("self") for x in frames if _is_in(x, "dataloader"))
    loading = next(filter(None, (tracking.tracker_of(x) for x in iterators if x is not None)), None)
    if loading and not _LATE_GPU_ERROR.search(message):
        # A worker that dies while its last batch is being read shows as a broken connection.
        return _killed(loading) or _loading(loading, error, frames)
    found = [x for tracker in tracking.in_use() for x in running(tracker, frames)]
    if _LATE_GPU_ERROR.search(message):
        found += [x for tracker in tracking.all_trackers()[:1] for x in _previous(tracker)]
    return found


def of_this_step() -> list[Sample]:
    """The samples that the callers are on, if that is one batch."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))][::-1]
    found = (x for tracker in tracking.in_use()[:1] for x in running(tracker, frames))
    return next((x.samples for x in found if x.role == "running"), [])
