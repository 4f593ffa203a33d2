"""Warnings about labels that look faulty, which surviving them could otherwise hide."""

from __future__ import annotations

import collections

from tritonsafe._reporting import log
from tritonsafe._reporting.repairs import call_site

#: Even with nine images in ten empty, a run this long starts once in ten billion images.
LONG_RUN = 200

_CROWD = 10_000

_empty_runs: collections.Counter[tuple[str, int]] = collections.Counter()


def warn_of_empty_run() -> None:
    file, line = call_site()
    log.warn_once(
        ("empty", file, line),
        f"{LONG_RUN} inputs in a row at {file}:{line} were empty. The labels may be faulty: check "
        "that the annotations load, and that no filter or transform drops every box.",
    )


def count_boxes(count: int) -> None:
    """Note the number of labelled boxes in an image or batch, and warn if it is implausible."""
    if count == 0:
        site = call_site()
        _empty_runs[site] += 1
        if _empty_runs[site] == LONG_RUN:
            warn_of_empty_run()
        return
    _empty_runs.clear()
    if count >= _CROWD:
        log.warn_once(
            "crowd",
            f"one image has {count:,} boxes. The labels may be faulty: check for duplicated "
            "annotations, and for those of many images given the same image id.",
        )
