"""Hiding one module's warnings.

`warnings.catch_warnings` is not for this. It swaps the filters of the whole process, so it hides
other threads' warnings, and two threads in it at once leave the wrong filters behind.
"""

from __future__ import annotations

import contextlib
import re
import warnings
from typing import Any, Iterator


@contextlib.contextmanager
def no_warnings_from(module: str) -> Iterator[None]:
    """The compiler's warnings count as from a module that has the name of their file."""
    name = re.escape(re.sub(r"(?i)\.py$", "", module))
    entry = ("ignore", None, Warning, re.compile(rf"{name}(\.py)?\Z"), 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # `resetwarnings` has taken it
            filters.remove(entry)
