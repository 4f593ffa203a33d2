"""The record of repairs and label warnings."""

from __future__ import annotations

import copy
import os
import sys
import threading
from types import FrameType
from typing import Any, Sequence

from tritonsafe import _settings
from tritonsafe._errors import RequestedError, add_note
from tritonsafe._reporting import closing, images, log
from tritonsafe._reporting.images import Image
from tritonsafe._reporting.report_file import Report


class _Ledger:
    """One process's records. Their size depends on the number of call sites alone."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sites: dict[tuple[str, str, int], dict[str, Any]] = {}
        self.report = Report("repairs")

    def add(
        self, kind: str, op: str, detail: str, place: tuple[str, int], found: Sequence[Image]
    ) -> int:
        """Returns how often that has now happened there."""
        file, line = place
        with self.lock:
            closing.at_exit(_close)
            first = {"op": op, "file": file, "line": line, "detail": detail, "count": 0}
            site = self.sites.setdefault((op, file, line), {**first, "kind": kind, "images": []})
            site["count"] = count = int(site["count"] + 1)
            known = {image["name"] for image in site["images"]}
            new = [x._asdict() for x in found if x.name not in known][: images.LIMIT - len(known)]
            site["images"] += new
            # A killed process leaves every name, and counts within a factor of two.
            if new or count & (count - 1) == 0:
                self.save()
        return count

    def save(self) -> None:
        self.report.write(list(self.sites.values()))


_ledger = _Ledger()


def forget() -> None:
    global _ledger
    _ledger = _Ledger()


def _close() -> None:
    """Write the report, and sum up the repairs."""
    with _ledger.lock:
        _ledger.save()
    rows = ["  {count:,} x {op} at {file}:{line}".format(**site) for site in repairs()]
    if rows and _settings.current.on_repair == "warn":
        log.warn("\n".join(["repairs in this process:", *rows]))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)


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


def report_repair(
    op: str, detail: str, error: BaseException | None = None, *, boxes: float = 0
) -> None:
    """Record a repair that is about to be made. `detail` gives the shapes and what is done.

    If a crowded image is the cause, give its number of `boxes`, or `math.inf` for the fullest of
    the batch, and it is named.

    Under `TRITONSAFE_ON_REPAIR=raise` this raises: `error`, the stock code's, if there is one.
    """
    record_repair(op, detail, call_site(), error, boxes=boxes, is_rescue=bool(boxes))


def record_repair(
    op: str,
    detail: str,
    place: tuple[str, int],
    error: BaseException | None = None,
    *,
    boxes: float = 0,
    is_rescue: bool = False,
    named: Sequence[Image] = (),
) -> None:
    file, line = place
    mode = _settings.current.on_repair
    found = images.find(boxes) if boxes else named
    if mode == "raise":
        message = f"TRITONSAFE_ON_REPAIR=raise stopped a repair of {op} at {file}:{line}: {detail}"
        if error is None:
            raise RequestedError(f"tritonsafe: {message}{images.listed(found)}")
        add_note(error, message + images.listed(found))
        raise error
    count = _ledger.add("rescue" if is_rescue else "repair", op, detail, place, found)
    if mode == "warn" and ((names := images.listed_once(found)) or count == 1):
        log.warn(f"repaired {op} at {file}:{line}: {detail}{names}")


def record_warning(op: str, detail: str, place: tuple[str, int], found: Sequence[Image]) -> int:
    """Put a warning in the report. Returns how often it has now been given there."""
    return _ledger.add("warning", op, detail, place, found)


def repairs() -> list[dict[str, Any]]:
    """This process's repairs, one dict for each call site.

    The keys are `op`, `file`, `line`, `count`, `images`, and `kind` and `detail`, which describe
    the first repair.
    """
    with _ledger.lock:
        return [copy.deepcopy(x) for x in _ledger.sites.values() if x["kind"] != "warning"]
