"""Which batches the program is on, judged by the order of its requests and its backward passes."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple, Sequence

from tritonsafe._data import steps, tracking
from tritonsafe._data.tracking import Batch, BatchTracker
from tritonsafe._dispatch import backward

#: How many batches a thread that reads ahead is taken to hold, at least and at most.
_FEWEST_IN_A_THREAD, _MOST_IN_A_THREAD = 3, 12


class Held(NamedTuple):
    """The batches that the program may be running."""

    batches: list[Batch]
    #: "running" if the step has them all, "one_of", or "recent" if it may have had earlier ones.
    role: str
    is_certain: bool


NOTHING = Held([], "running", is_certain=False)

#: The batches of the last backward pass.
last_step = NOTHING

#: A steady loop's last request, and what it has held since, until its step.
_steady: tuple[int, Held] | None = None

#: Whether the loop may go on to another batch after its step, with no request.
_has_next = False


def is_read_by_a_thread(tracker: BatchTracker) -> bool:
    return tracker.thread not in (steps.thread, threading.main_thread().ident)


def at_hand(tracker: BatchTracker, will_train: bool = False) -> list[Batch]:
    """All that the program has taken from one loader for this step, or for these few steps."""
    if tracker.fetches_before_backward and steps.finished <= tracker.request.steps:
        return list(tracker.batches)[-1:] if tracker.is_waiting else list(tracker.batches)[-2:-1]
    return tracker.running(will_train)


def batches_of(tracker: BatchTracker, will_train: bool = False) -> list[Batch]:
    """Those of one loader that may be running."""
    if is_read_by_a_thread(tracker):
        batches = list(tracker.batches)
        run = steps.finished - tracker.steps_before_pass
        ahead = batches[-1].number - run + 2 if batches and run else 0
        return batches[-min(max(ahead, _FEWEST_IN_A_THREAD), _MOST_IN_A_THREAD) :]
    batches = at_hand(tracker, will_train or tracker.has_a_step_for_each)
    if len(batches) > 1 and tracker.has_a_step_for_each:  # as `Trainer` accumulates gradients
        return [batches[min(max(steps.finished - tracker.request.steps, 0), len(batches) - 1)]]
    return batches


def _gap(latest: BatchTracker, other: BatchTracker) -> int:
    return latest.request.serial - other.request.serial


def _are_in_turn(latest: BatchTracker, other: BatchTracker) -> bool:
    """Whether the program takes one batch of each, as `zip` does."""
    is_first = latest.requests == other.requests == 1 and latest.consumer == other.consumer
    if is_first and latest.instruction == other.instruction:
        return True
    return other.stride == latest.stride and _gap(latest, other) < other.stride


def _is_interrupted(latest: BatchTracker, other: BatchTracker) -> bool:
    """Whether the other's batch may have yet to run, as when a step fetches one to validate."""
    is_pending = other.request.steps >= steps.finished and _gap(latest, other) == 1
    had_own_loop = other.stride == 1 and not other.has_trained
    is_over = latest.request.has_gradients and not other.request.has_gradients
    return is_pending and not (had_own_loop or is_over)


def _is_abandoned(tracker: BatchTracker) -> bool:
    """Whether the program has gone on to other loaders, as after a look at its data."""
    if steps.requests - tracker.request.serial <= max(tracker.stride, 1):
        return False
    has_other_trained = steps.requests_at_step > tracker.request.serial + max(tracker.stride, 1)
    return has_other_trained or not (tracker.has_trained or tracker.is_for_loop)


def role_of(tracker: BatchTracker, count: int) -> str:
    """That of so many of its batches. detectron2 sorts single samples into batches of its own."""
    gives_samples = not tracker.is_batched or tracker.batch_size == 1
    if count > 1 and (is_read_by_a_thread(tracker) or gives_samples):
        return "recent"
    return "one_of" if count > 1 else "running"


def in_use() -> list[BatchTracker]:
    """The latest one whose pass has not ended, and any that the program reads beside it."""
    found = [x for x in tracking.all_trackers() if not _is_abandoned(x) and at_hand(x)]
    beside = [x for x in found[1:] if _are_in_turn(found[0], x) or _is_interrupted(found[0], x)]
    return found[:1] + beside


def are_one_step(trackers: Sequence[BatchTracker]) -> bool:
    """Whether the step runs a batch of each of those `in_use`."""
    return all(_are_in_turn(trackers[0], x) for x in trackers[1:])


def is_plain(tracker: BatchTracker) -> bool:
    """Whether the program runs each of its batches before it asks any loader for another."""
    if tracker.reads_ahead or tracker.fetches_before_backward or is_read_by_a_thread(tracker):
        return False
    is_occasional = not tracker.has_trained and tracker.stride != 1
    others = (x for x in tracking.all_trackers() if x is not tracker and x.has_trained)
    return not (is_occasional and any(x.consumer == tracker.consumer for x in others))


def held(trackers: Sequence[BatchTracker]) -> Held:
    """What the program runs from now until its next request or backward pass."""
    batches: list[Batch] = []
    is_certain = True
    for tracker in trackers:
        will_train = tracker.has_trained or (tracker.reads_ahead and tracker.request.has_gradients)
        batches += batches_of(tracker, will_train)
        is_certain = is_certain and is_plain(tracker)
    if len(trackers) == 1:
        role = role_of(trackers[0], len(batches))
    else:
        role = "running" if len(batches) <= len(trackers) and are_one_step(trackers) else "one_of"
    return Held(batches, role, is_certain and role == "running")


def _is_steady(tracker: BatchTracker) -> bool:
    """Whether the loop takes a batch from this loader alone, and then one step or always none."""
    if tracker.fetches_before_backward or tracker.has_a_step_for_each or tracker.requests < 3:
        return False
    is_alone = tracker.stride == 1 and tracker.thread == steps.thread
    if tracker.has_trained:
        return is_alone and tracker.steps_between == 1 and tracker.has_trained_in_this_pass
    return is_alone and not tracker.reads_ahead


def after_batch(tracker: BatchTracker) -> Held:
    """What the program holds now. Most loops are steady, and need none of the slower rules."""
    global _steady
    if not (_is_steady(tracker) and len(tracker.batches) > 1):
        return held(in_use())
    found = Held([tracker.batches[-1 - tracker.reads_ahead]], "running", not tracker.reads_ahead)
    if tracker.has_trained and tracker.request.node_count == steps.node_count:
        _steady = tracker.request.serial, found
    return found


def _is_from_before_request(tracker: BatchTracker, roots: Sequence[Any]) -> bool:
    """Whether most of the forward pass had run when the loader was last asked for a batch."""
    asked = tracker.request.node_count
    earlier = tracker.batches[-1 if tracker.is_waiting else -2].request.node_count
    before, since = asked - max(steps.node_count, earlier), steps.autograd_node_count() - asked
    if before <= 2 * since:
        return False
    return any(getattr(x, "_sequence_nr", lambda: asked)() < asked for x in backward.nodes(roots))


def _learn_from_step(roots: Sequence[Any]) -> list[BatchTracker]:
    """Returns the loaders that the step is for."""
    for tracker in tracking.all_trackers()[:1]:
        is_new = tracker.request.steps == steps.begun and tracker.thread == threading.get_ident()
        if is_new and len(tracker.batches) + tracker.is_waiting > 1:
            tracker.fetches_before_backward = _is_from_before_request(tracker, roots)
    steps.begun, steps.thread = steps.begun + 1, threading.get_ident()
    trackers = in_use()
    if len(trackers) > 1 and not are_one_step(trackers):
        trackers = [x for x in trackers if x.has_trained] or trackers
        if len(trackers) > 1:
            return trackers
    if trackers and not any(x.has_trained_in_this_pass for x in trackers):
        steps.epochs += 1
    for tracker in trackers:
        tracker.has_trained = tracker.has_trained_in_this_pass = True
        if tracker.request.steps + 1 < steps.begun:
            count = len(tracker.running())
            tracker.has_a_step_for_each = count >= steps.begun - tracker.request.steps
    return trackers


def begin_step(roots: Sequence[Any]) -> Held:
    """Count a backward pass that is about to run, and return its batches."""
    global last_step, _steady, _has_next
    steps.requests_at_step = steps.requests
    if _steady and _steady[0] == steps.requests and steps.thread == threading.get_ident():
        steps.begun += 1
        last_step, _has_next = _steady[1], False
    else:
        trackers = _learn_from_step(roots)
        last_step = held(trackers)
        _has_next = any(x.fetches_before_backward or x.has_a_step_for_each for x in trackers)
    _steady = None
    return last_step


def end_step() -> Held | None:
    """Returns what runs next, if the loop already has that batch."""
    steps.finished, steps.node_count = steps.begun, steps.autograd_node_count()
    return held(in_use()) if _has_next else None


def drop_step(has_begun: bool) -> None:
    """Count a step that has failed, so that the next batch is not taken for the same one."""
    tracking.forget_sizes((last_step if has_begun else begin_step(())).batches)
    end_step()
