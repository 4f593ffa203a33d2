"""Reading the variables of the functions that have called this one."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from contextvars import ContextVar
from types import FrameType
from typing import Any, Iterator


class Recalled:
    """A variable of the callers, kept for a backward pass. Within `again`, it counts as there.

    By then those callers have returned, and on a GPU the pass has a thread of its own.
    """

    def __init__(self, name: str) -> None:
        self.thread, self.name = threading.get_ident(), name
        self.values = list(variables(name))

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        token = _recalled.set(self)
        try:
            yield
        finally:
            _recalled.reset(token)


_recalled: ContextVar[Recalled | None] = ContextVar("recalled", default=None)


def callers() -> Iterator[FrameType]:
    """The nearest first."""
    frame = sys._getframe(1).f_back
    if (recalled := _recalled.get()) and recalled.thread != threading.get_ident():
        frame = sys._current_frames().get(recalled.thread)
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, reading them fills a dict that the frame keeps for `locals()`."""
    if {"locals", "vars"} & set(frame.f_code.co_names):
        return {}
    shown = frame.f_locals
    found = dict(shown)
    # Left there, a step's tensors would live as long as the training loop.
    if isinstance(shown, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        for name in _names_in(frame):
            shown.pop(name, None)
    return found


def _names_in(frame: FrameType) -> set[str]:
    return {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}


def variables(*names: str) -> Iterator[list[Any]]:
    """Their values, in each calling function that has them all."""
    return ([*found.values()] for found in scopes(*names) if len(found) == len(names))


def scopes(*names: str) -> Iterator[dict[str, Any]]:
    """Those that it has, for each calling function that has any."""
    if (recalled := _recalled.get()) and recalled.name in names:
        yield from ({recalled.name: value} for (value,) in recalled.values)
    for frame in callers():
        if _names_in(frame).intersection(names):
            found = variables_of(frame)
            if own := {name: found[name] for name in names if name in found}:
                yield own
