"""Learning of the error or the exit that ends a process.

Python leaves an uncaught error in `sys.last_value`, which is read at exit. So the traceback, the
exit status and `sys.excepthook`, which frameworks replace, are not touched. Hydra, `mp.spawn` and
many a script catch the error and call `sys.exit`, so that is wrapped.
"""

from __future__ import annotations

import _sitebuiltins
import atexit
import copyreg
import inspect
import operator
import os
import sys
import threading
from types import BuiltinFunctionType
from typing import Any, Callable, Optional

from tritonsafe._code.wrapping import Function, wrap
from tritonsafe_kernels.errors import ignoring

#: It is given an `Exception`, or the `SystemExit` of a failure that has no error behind it. It may
#: return what to do if that proves to be the end, which must not hold on to the error.
Watcher = Callable[[BaseException], Optional[Callable[[], None]]]

_watchers: dict[Watcher, None] = {}
_last_words: list[Callable[[], None]] = []
_is_finishing = False

#: Whether the process is known to be dying.
is_dying = False


def fatal_error() -> BaseException | None:
    error: BaseException | None = getattr(sys, "last_value", None)
    frames = getattr(error, "__traceback__", None)
    # pytest and the interactive prompt leave errors there too, and outlive them.
    is_fatal = frames and frames.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    return error if is_fatal and not hasattr(sys, "ps1") else None


def watch(watcher: Watcher) -> None:
    """It is called before the frameworks close their logs, and while a process can still fork."""
    if not _watchers:
        with ignoring(RuntimeError):  # the process is already ending
            getattr(threading, "_register_atexit", atexit.register)(finish)
        if inspect.isroutine(sys.exit):  # and no test's mock
            wrap(sys, "exit", _Exit)
            copyreg.dispatch_table.setdefault(BuiltinFunctionType, _reduce_builtin)
        wrap(_sitebuiltins.Quitter, "__call__", lambda stock: lambda *x, **y: _Exit(stock)(*x, **y))
    _watchers[watcher] = None


class _Exit:
    """Unlike a function of Python's, it does not become a method if a class is given it."""

    def __init__(self, stock: Function) -> None:
        self._stock = stock

    def __reduce__(self) -> str:
        return "exit"

    def __call__(self, *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True  # from pytest's reports
        try:
            return self._stock(*args, **options)
        except SystemExit as leaving:
            code, behind = leaving.code, leaving.__context__
            if threading.current_thread() is not threading.main_thread():
                raise
            if code is None or (isinstance(code, int) and code == 0):
                _last_words.clear()
            elif not isinstance(behind, SystemExit):  # which has been noted
                _note(behind or leaving)
            raise


def _reduce_builtin(function: BuiltinFunctionType) -> Any:
    """pickle refuses a function that its module has lost, as after `from sys import exit`."""
    if isinstance(sys.exit, _Exit) and function is sys.exit._stock:
        return operator.itemgetter(0), ((sys.exit,),)  # it loads as `sys.exit`, with or without us
    return function.__reduce__()


def _note(error: BaseException | None) -> None:
    """The program may yet catch its exit, so nothing is said. Ctrl-C is no failure."""
    if isinstance(error, (Exception, SystemExit)):
        _last_words.clear()
        for watcher in list(_watchers):
            with ignoring(Exception):  # a second traceback would only hide the first
                _last_words.extend(filter(None, [watcher(error)]))


def tell(error: BaseException | None) -> None:
    """Say what the watchers have to say of that error, or else of the last exit."""
    _note(error)
    while _last_words:
        with ignoring(Exception):
            _last_words.pop(0)()


def finish() -> None:
    """The process is ending. Whichever exit handler comes first calls this.

    multiprocessing runs a child's handlers while its error is still on its way to be printed.
    """
    global _is_finishing
    rising = sys.exc_info()[1]
    error = fatal_error() or (rising if isinstance(rising, Exception) else None)
    if not _is_finishing and (error or _last_words):
        _is_finishing = True
        tell(error)


def _forget() -> None:
    global _is_finishing, is_dying
    _is_finishing = is_dying = False
    _last_words.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
