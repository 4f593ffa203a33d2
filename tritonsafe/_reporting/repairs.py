"""The log of repairs."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import threading
from types import FrameType
from typing import Any

from tritonsafe import _settings
from tritonsafe._errors import RequestedError, add_note
from tritonsafe._reporting import log
from tritonsafe._reporting.report_file import Report


class _Ledger:
    """One process's records. Their size depends on the number of call sites alone."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sites: dict[tuple[str, str, int], dict[str, Any]] = {}
        self.report = Report()
        self.is_open = False

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            # Forked children of multiprocessing leave without running atexit.
            multiprocessing.util.Finalize(None, close, exitpriority=0)

    def save(self) -> None:
        self.report.write(list(self.sites.values()))


_ledger = _Ledger()


def _forget() -> None:
    global _ledger
    _ledger = _Ledger()


def close() -> None:
    """At exit: write the report, and sum up the repairs."""
    with _ledger.lock:
        if not _ledger.is_open:
            return
        _ledger.is_open = False
        _ledger.save()
    if _ledger.sites and _settings.current.on_repair == "warn":
        rows = ("  {count:,} x {op} at {file}:{line}".format(**site) for site in repairs())
        log.warn("\n".join(["repairs in this process:", *rows]))


atexit.register(close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def call_site() -> tuple[str, int]:
    """The nearest patched or guarded frame, or else the nearest that is not ours."""
    frame: FrameType | None = sys._getframe(1)
    outside = None
    while frame is not None:
        site = frame.f_code.co_filename, frame.f_lineno
        if any(name.startswith("__tritonsafe") for name in frame.f_code.co_names):
            return site
        if outside is None and not frame.f_globals.get("__name__", "").startswith("tritonsafe."):
            outside = site
        frame = frame.f_back
    return outside or ("<unknown>", 0)


def report_repair(op: str, detail: str, error: BaseException | None = None) -> None:
    """Record a repair that is about to be made. `detail` gives the shapes and what is done.

    Under `TRITONSAFE_ON_REPAIR=raise` this raises: `error`, the stock code's, if there is one.
    """
    record_repair(op, detail, call_site(), error)


def record_repair(
    op: str, detail: str, place: tuple[str, int], error: BaseException | None = None
) -> None:
    file, line = place
    mode = _settings.current.on_repair
    if mode == "raise":
        message = f"TRITONSAFE_ON_REPAIR=raise stopped a repair of {op} at {file}:{line}: {detail}"
        if error is None:
            raise RequestedError(f"tritonsafe: {message}")
        add_note(error, message)
        raise error
    with _ledger.lock:
        _ledger.open()
        site = _ledger.sites.setdefault(
            (op, file, line), {"op": op, "file": file, "line": line, "detail": detail, "count": 0}
        )
        site["count"] = count = site["count"] + 1
        if count & (count - 1) == 0:  # a killed process leaves counts within a factor of two
            _ledger.save()
    if count == 1 and mode == "warn":
        log.warn(f"repaired {op} at {file}:{line}: {detail}")


def repairs() -> list[dict[str, Any]]:
    """This process's repairs, one dict for each call site.

    The keys are `op`, `file`, `line`, `count`, and `detail`, which describes the first repair.
    """
    with _ledger.lock:
        return [dict(site) for site in _ledger.sites.values()]
