"""The summaries and files that a process leaves when it ends."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
from typing import Callable

_pending: dict[Callable[[], None], None] = {}


def at_exit(function: Callable[[], None]) -> None:
    """Call it once, however often it is given."""
    if function not in _pending:
        _pending[function] = None
        # Forked children of multiprocessing leave without running atexit.
        multiprocessing.util.Finalize(None, close, exitpriority=0)
        # The last to be registered runs first, while a framework's log file is still open.
        atexit.unregister(close)
        atexit.register(close)


def close() -> None:
    while _pending:
        _pending.popitem()[0]()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pending.clear)
