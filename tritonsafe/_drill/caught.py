"""Seeing the errors that a job catches. It may go on with a smaller batch."""

from __future__ import annotations

import sys
import traceback
from types import FrameType
from typing import Any, Callable

from tritonsafe._dispatch.modes import never_compile


def _trace_nothing(*_: object) -> None:
    """Python calls a frame's own trace function only while there is a global one."""


class ErrorWatcher:
    """Calls `on_error` for each error that reaches one of the frames that it watches."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error

    def watch_callers(self) -> None:
        never_compile(_trace_nothing)
        never_compile(ErrorWatcher._trace)
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if frame.f_trace is None:  # a debugger keeps its own
                frame.f_trace_lines, frame.f_trace = False, self._trace
        if sys.gettrace() is None:
            sys.settrace(_trace_nothing)

    def pause(self) -> None:
        """Tracing slows Python down, and forked workers would inherit it."""
        if sys.gettrace() is _trace_nothing:
            sys.settrace(None)

    def _trace(self, _: FrameType, event: str, details: Any) -> Any:
        if event == "exception":
            error = details[1]
            if isinstance(error, Exception) and not isinstance(error, StopIteration):
                self._on_error(error)
        return self._trace
