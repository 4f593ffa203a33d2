"""Dropping a step of a loop that `_code.droppable` has rewritten.

Every loop that an error leaves asks. Only the one that took the batch may go on, since going on
with an inner loop would hide the error, and with an outer one would lose the rest of the epoch.
"""

from __future__ import annotations

import inspect
import sys
import threading
from typing import Any, NamedTuple

from tritonsafe._code import callers, droppable
from tritonsafe._skip import dropping, errors, skipping
from tritonsafe_kernels.errors import frames_of


class _Taken(NamedTuple):
    """Where the last batch was taken, and when."""

    #: The `id` of the loop's frame, and the offset of its instruction that asked.
    frame: int
    instruction: int
    loop: droppable.Loop
    attempt: dropping.Attempt
    #: Whether an earlier batch of that loop was trained on.
    has_trained: bool


class _Thread(threading.local):
    taken: _Taken | None = None
    #: Whether that batch is still in hand.
    is_running = False


_thread = _Thread()


@skipping.hook
def on_batch(_: None) -> None:
    """Its loop is the innermost one around the request. A generator only passes batches on."""
    last, _thread.is_running = _thread.taken, False
    for frame in callers.callers():
        if frame.f_code.co_flags & inspect.CO_GENERATOR:
            continue
        loops = droppable.loops_of(frame.f_code)
        if around := [x for x in loops if x.first_line <= frame.f_lineno <= x.last_line]:
            loop = max(around, key=lambda x: x.first_line)
            has_trained = last is not None and last.loop == loop and _has_trained(last)
            _thread.taken = _Taken(id(frame), frame.f_lasti, loop, dropping.now(), has_trained)
            _thread.is_running = True
            return


def _has_trained(taken: _Taken) -> bool:
    """A loop that sets its gradients by hand shows only the optimiser's steps."""
    then, now = taken.attempt, dropping.now()
    return taken.has_trained or (then.steps, then.decisions) != (now.steps, now.decisions)


def end_batch() -> None:
    _thread.is_running = False


def drops(loop: tuple[Any, ...]) -> bool:
    """Called by a loop's handler. If it returns True, the loop goes on."""
    _, error, trace = sys.exc_info()
    taken = _thread.taken
    if not (error and trace and taken and _thread.is_running):
        return False
    if (id(sys._getframe(1)), loop) != (taken.frame, taken.loop):
        return False
    _thread.is_running = False
    if trace.tb_lasti == taken.instruction:  # the call that took it has a whole loop of its own
        return False
    shows_training = taken.loop.calls_backward or errors.calls_backward(frames_of(error)[1:])
    return (shows_training or _has_trained(taken)) and dropping.drop(error, taken.attempt)
