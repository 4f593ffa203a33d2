"""Learning of the error or the exit that ends a process.

Python leaves an uncaught error in `sys.last_value`, which is read at exit. So the traceback, the
exit status and `sys.excepthook`, which frameworks replace, are not touched. Hydra, `mp.spawn` and
many a script catch the error and call `sys.exit`, so that is wrapped.
"""

from __future__ import annotations

import _sitebuiltins
import atexit
import inspect
import sys
import threading
from typing import Any, Callable

from tritonsafe._code.wrapping import Function, wrap
from tritonsafe_kernels.errors import ignoring

#: Each is given an `Exception`, or the `SystemExit` of a failure that has no error behind it.
Watcher = Callable[[BaseException], None]

_watchers: dict[Watcher, None] = {}
_has_told = False


def fatal_error() -> BaseException | None:
    error: BaseException | None = getattr(sys, "last_value", None)
    frames = getattr(error, "__traceback__", None)
    # pytest and the interactive prompt leave errors there too, and outlive them.
    is_fatal = frames and frames.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    return error if is_fatal and not hasattr(sys, "ps1") else None


def is_dying() -> bool:
    return _has_told or isinstance(fatal_error(), Exception)


def watch(watcher: Watcher) -> None:
    """It is called before the frameworks close their logs, and while a process can still fork."""
    if not _watchers:
        with ignoring(RuntimeError):  # the process is already ending
            getattr(threading, "_register_atexit", atexit.register)(lambda: tell(fatal_error()))
        if inspect.isroutine(sys.exit):  # and no test's mock
            wrap(sys, "exit", _telling_of_failure)
        wrap(_sitebuiltins.Quitter, "__call__", _telling_of_failure)  # `exit` and `quit`
    _watchers[watcher] = None


def _telling_of_failure(stock: Function) -> Function:
    def leave(*args: Any, **options: Any) -> Any:
        __tracebackhide__ = True  # from pytest's reports
        try:
            return stock(*args, **options)
        except SystemExit as leaving:
            code = leaving.code
            is_failure = code != 0 if isinstance(code, int) else code is not None
            is_repeated = isinstance(leaving.__context__, SystemExit)
            is_main = threading.current_thread() is threading.main_thread()
            if is_failure and is_main and not is_repeated:
                tell(leaving.__context__ or leaving)
            raise

    return leave


def tell(error: BaseException | None) -> None:
    """Ctrl-C is neither an error nor an exit."""
    global _has_told
    if isinstance(error, (Exception, SystemExit)):
        _has_told = True
        for watcher in list(_watchers):
            with ignoring(Exception):  # a second traceback would only hide the first
                watcher(error)
