"""Warnings about labels that look faulty, which surviving them could otherwise hide."""

from __future__ import annotations

import collections

from tritonsafe._reporting import images, log
from tritonsafe._reporting.images import Image
from tritonsafe._reporting.repairs import call_site, record_warning

#: Even with nine images in ten empty, a run this long starts once in ten billion images.
LONG_RUN = 200

_CROWD = 10_000

_empty_runs: collections.Counter[tuple[str, int]] = collections.Counter()


def warn_of_empty_run() -> None:
    file, line = call_site()
    detail, found = f"{LONG_RUN} inputs in a row at {file}:{line} were empty", images.find(0)[:1]
    if record_warning("empty_labels", detail, (file, line), found) == 1:
        log.warn(
            f"{detail}{images.listed_once(found)}. The labels may be faulty: check that the "
            "annotations load, and that no filter or transform drops every box."
        )


def _warn_of_crowd(count: int, name: str | None) -> None:
    found = images.find(count) if name is None else [Image(str(name), count)]
    detail = f"one image has {count:,} boxes"
    record_warning("crowded_labels", detail, call_site(), found)
    if log.is_new("crowd"):
        log.warn(
            f"{detail}{images.listed_once(found)}. The labels may be faulty: check for duplicated "
            "annotations, and for those of many images given the same image id."
        )
    elif names := images.listed_once(found):
        log.warn(f"more labels may be faulty{names}")


def count_boxes(count: int, image: str | None = None) -> None:
    """Note the number of labelled boxes in an image or batch, and warn if it is implausible.

    Without the name of a crowded `image`, the plugins are asked for it.
    """
    if count == 0:
        site = call_site()
        _empty_runs[site] += 1
        if _empty_runs[site] == LONG_RUN:
            warn_of_empty_run()
        return
    _empty_runs.clear()
    if count >= _CROWD:
        _warn_of_crowd(count, image)
