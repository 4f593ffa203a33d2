"""Which samples were being loaded or run when an error came, and how sure that is."""

from __future__ import annotations

import re
import sys
import traceback
from types import FrameType, TracebackType
from typing import Iterator, Sequence

from torch.nn import Module

from tritonsafe._code.callers import variables_of
from tritonsafe._code.loops import is_in_loop
from tritonsafe._data import current, steps, tracking
from tritonsafe._data.fetching import Observer
from tritonsafe._data.notes import in_batch
from tritonsafe._data.samples import name_in
from tritonsafe._data.tracking import Batch, BatchTracker, Unfinished
from tritonsafe._reporting.samples import Sample, Suspects
from tritonsafe_kernels.errors import ignoring

#: The attribute in which a worker's wrapped error brings its count of begun samples, and a file.
FROM_WORKER = "_tritonsafe_sample"

LATE_GPU_ERROR = re.compile(
    r"(CUDA|HIP|cuDNN) error(?!: out of memory)|device-side assert|CUDA_ERROR"
)

#: A list of samples that is longer is taken for a data set, and not a batch.
_LARGEST_BATCH = 256


def _frames(trace: TracebackType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(trace)]


def _is_in(frame: FrameType, module: str) -> bool:
    return frame.f_globals.get("__name__") == f"torch.utils.data.{module}"


def file_at_fault(trace: TracebackType | None) -> str | None:
    """The file that the data set's code was at, as far as its variables show."""
    frames = _frames(trace)
    fetching = [place for place, frame in enumerate(frames) if _is_in(frame, "_utils.fetch")]
    inner = frames[fetching[-1] + 1 :] if fetching else []
    if any(frame.f_code is Observer.collate.__code__ for frame in inner):
        return None
    return file_in(inner)


def file_in(frames: Sequence[FrameType]) -> str | None:
    """The innermost file that their variables name."""
    values = (x for frame in reversed(frames) for x in list(frame.f_locals.values()))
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
        x._replace(objects=x.objects if y.objects is None else y.objects) if same else y
        for x, y, same in zip(found, batch, is_same)
    ]


def _running_batches(
    tracker: BatchTracker, frames: Sequence[FrameType]
) -> tuple[list[Batch], bool]:
    """One loader's batches that the code in `frames` may be running, and whether that is sure."""
    is_own_loop = current.is_plain(tracker) and any(
        id(x.f_code) == tracker.consumer for x in frames
    )
    if is_own_loop and not tracker.has_a_step_for_each:
        return tracker.running()[-1:], True
    batches = current.batches_of(tracker)
    has_next = tracker.fetches_before_backward or tracker.has_a_step_for_each
    is_between = (
        steps.finished > tracker.request.steps and steps.node_count == steps.autograd_node_count()
    )
    if has_next and is_between and not any(map(_is_in_module, frames)):
        # The last step may not be over, or the next may have just begun.
        done = [x for x in current.last_step.batches if all(x is not y for y in batches)]
        batches = done + batches
    return batches, False


def running(trackers: Sequence[BatchTracker], frames: Sequence[FrameType]) -> list[Suspects]:
    """The batches that the code in `frames` may be running. The outermost frame comes first."""
    found = [x for tracker in trackers for x in _running_of(tracker, frames)]
    if current.are_one_step(trackers):
        return found
    return [x._replace(role="one_of", is_certain=False) for x in found]


def _running_of(tracker: BatchTracker, frames: Sequence[FrameType]) -> list[Suspects]:
    held = list(_batches_in_variables(frames, tracker))
    if not tracker.has_indices:
        return [Suspects("running", True, batch) for batch in held[:1]]
    batches, is_certain = _running_batches(tracker, frames)
    found = list(map(tracker.samples, batches))
    for batch in () if tracker.fetches_before_backward else held:  # there, it holds the next too
        if matches := list(filter(None, (_merged_if_same(samples, batch) for samples in found))):
            return [Suspects("running", True, matches[0])]
    return [Suspects(current.role_of(tracker, len(found)), is_certain, x) for x in found]


def _was_one_look(tracker: BatchTracker, places: Sequence[tuple[FrameType, int]]) -> bool:
    """Whether the program took one batch, and has since done nothing that shows a use of it."""
    has_run = tracker.request.node_count != steps.autograd_node_count() or tracker.has_trained
    if tracker.requests > 1 or has_run or any(_is_in_module(frame) for frame, _ in places):
        return False
    return _is_outside_loop(tracker, places)


def _is_outside_loop(tracker: BatchTracker, places: Sequence[tuple[FrameType, int]]) -> bool:
    """Whether the code that asked for the batch has failed, and not within a `for` over it."""
    own = [(x.f_code, line) for x, line in places if id(x.f_code) == tracker.consumer]
    return bool(own) and not any(is_in_loop(code, tracker.instruction, n) for code, n in own)


def _is_in_module(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == Module.__module__


def _unfinished(
    role: str, tracker: BatchTracker, batch: Unfinished, file: str | None = None
) -> Suspects:
    """A batch that failed to load. `file` is the one that the traceback points to."""
    samples = tracker.look_up(batch.keys)
    if 0 < batch.begun <= len(samples):
        culprit = samples[batch.begun - 1]
    else:
        culprit = next((x for x in samples if file and x.name == file), Sample())
    culprit = with_file(culprit, file)
    return Suspects(role, True, samples, culprit if culprit != Sample() else None)


def with_file(sample: Sample, file: str | None) -> Sample:
    """The sample that was being loaded, or another if `file` is not its own, as in a mosaic."""
    name = sample.name or ""
    if file and not file.endswith(name) and not name.endswith(file):
        return Sample(None, file)
    return sample._replace(name=file) if file and len(file) > len(name) else sample


def _loading(
    tracker: BatchTracker, error: BaseException, frames: list[FrameType]
) -> list[Suspects]:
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


def _unreduced() -> list[Suspects]:
    """The batches of the last backward pass, whose unfinished reduction the next step has met."""
    last = current.last_step
    return [Suspects("unreduced", last.is_certain, x.notes().samples()) for x in last.batches]


def places_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """Each frame and its line, the outermost first. An exit is told of before it has risen."""
    if isinstance(error, SystemExit):
        stack = traceback.walk_stack(error.__traceback__ and error.__traceback__.tb_frame)
        return list(stack)[::-1]
    return list(traceback.walk_tb(error.__traceback__))


def of_error(error: BaseException) -> list[Suspects]:
    """The batches that were being loaded or run when `error` was raised."""
    places, message = places_of(error), str(error)
    frames = [frame for frame, _ in places]
    if dead := re.search(r"DataLoader worker \(pid(?:\(s\))? ([\d, ]+)\)", message):
        return [
            x for tracker in tracking.all_trackers() for x in _killed(tracker, dead[1].split(", "))
        ]
    iterators = (x.f_locals.get("self") for x in frames if _is_in(x, "dataloader"))
    loading = next(filter(None, (tracking.tracker_of(x) for x in iterators if x is not None)), None)
    if loading and not LATE_GPU_ERROR.search(message):
        # A worker that dies while its last batch is being read shows as a broken connection.
        return _killed(loading) or _loading(loading, error, frames)
    if "finished reduction in the prior iteration" in message:
        return _unreduced()
    trackers = [x for x in current.in_use() if not _was_one_look(x, places)]
    found = running(trackers, frames)
    if any(x.is_for_loop and _is_outside_loop(x, places) for x in trackers):  # after a `break`
        found = [x._replace(is_certain=False) for x in found]
    if LATE_GPU_ERROR.search(message):
        found += [x for tracker in tracking.all_trackers()[:1] for x in _previous(tracker)]
    return found


def of_callers(most_loaders: int | None = None) -> list[Suspects]:
    """The batches that the callers are on, from the loaders that were last asked."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))][::-1]
    return running(current.in_use()[:most_loaders], frames)


def of_this_step() -> list[Sample]:
    """The samples that the callers are on, if that is one batch."""
    return next((x.samples for x in of_callers(most_loaders=1) if x.role == "running"), [])
