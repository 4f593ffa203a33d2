"""Learning of the error that ends a process.

Python leaves it in `sys.last_value`, which is read at exit. So the traceback, the exit status and
`sys.excepthook`, which frameworks replace, are not touched.
"""

from __future__ import annotations

import atexit
import sys
import threading
from typing import Callable

from tritonsafe_kernels.errors import ignoring

_watchers: dict[Callable[[Exception], None], None] = {}


def fatal_error() -> BaseException | None:
    error: BaseException | None = getattr(sys, "last_value", None)
    frames = getattr(error, "__traceback__", None)
    # pytest and the interactive prompt leave errors there too, and outlive them.
    is_fatal = frames and frames.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    return error if is_fatal and not hasattr(sys, "ps1") else None


def watch(watcher: Callable[[Exception], None]) -> None:
    """It is called before the frameworks close their logs, and while a process can still fork."""
    if not _watchers:
        with ignoring(RuntimeError):  # the process is already ending
            getattr(threading, "_register_atexit", atexit.register)(lambda: tell(fatal_error()))
    _watchers[watcher] = None


def tell(error: BaseException | None) -> None:
    """Ctrl-C is no `Exception`."""
    if isinstance(error, Exception):
        for watcher in list(_watchers):
            with ignoring(Exception):  # a second traceback would only hide the first
                watcher(error)
