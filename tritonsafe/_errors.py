"""Explaining exceptions, and hiding the warnings and errors that are not the user's."""

from __future__ import annotations

import ast
import contextlib
import gc
import re
import sys
import warnings
from typing import Any, Iterator


class Mismatch(Exception):
    """The code is not what a patch expects, so the stock code runs and `status` shows the message.

    A replacement or a fused function may raise it for one call, before it has changed anything.
    """


class RequestedError(RuntimeError):
    """Raised because a setting asks for it, so no fallback may swallow it."""


def add_note(error: BaseException, note: str) -> None:
    """Attach the likely cause and the fix to an exception that is about to be raised again.

    Before Python 3.11, which has no notes, the text is added to the exception's message.
    """
    note = f"tritonsafe: {note}"
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif error.args and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n{note}", *error.args[1:])
    else:
        error.args = (*error.args, note)


def has_note(error: BaseException) -> bool:
    return any(
        "tritonsafe: " in str(text) for text in (*error.args, *getattr(error, "__notes__", ()))
    )


def summary(error: BaseException) -> str:
    """An exception on one line. Compilers put the cause last, after the source."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = " ... ".join(lines if len(lines) < 3 else [lines[0], lines[-1]])
    return f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def no_warnings_from(module: str) -> Iterator[None]:
    """The compiler's warnings count as from a module that has the name of their file.

    `warnings.catch_warnings` swaps the filters of the whole process, so it hides other threads'
    warnings, and two threads in it at once leave the wrong filters behind.
    """
    name = re.escape(re.sub(r"(?i)\.py$", "", module))
    entry = ("ignore", None, Warning, re.compile(rf"{name}(\.py)?\Z"), 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # `resetwarnings` has taken it
            filters.remove(entry)


def parse(text: str | bytes, filename: str = "<unknown>", mode: str = "exec") -> Any:
    """`ast.parse`, without the warnings that the first compilation has shown.

    In Python 3.11 a parse fails if a garbage collection lets another begin, so it is tried again.
    """
    has_paused = False
    try:
        while True:
            try:
                with no_warnings_from(filename):
                    return ast.parse(text, filename, mode)
            except SystemError as error:
                if "recursion depth mismatch" not in str(error):
                    raise
                if gc.isenabled():
                    has_paused = True
                    gc.disable()
    finally:
        if has_paused:
            gc.enable()
