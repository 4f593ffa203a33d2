"""The command: finding the records, and choosing a run."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Sequence

from tritonsafe._record import folders, reading
from tritonsafe._record.reading import Process
from tritonsafe._scan import console
from tritonsafe._why import report
from tritonsafe_kernels.errors import reraise_interruption

#: The text lists so many other runs.
_LISTED = 5


def _paths(place: Path | None) -> list[Path]:
    """The records in that folder, or in the usual ones. Some may have moved to memory."""
    if place and place.is_file():
        return [place]
    found = [place] if place else [folders.wanted(), folders.usual()]
    tag = folders.tag(place) if place else "*"
    paths = [path for folder in found for path in reading.paths_in(folder)]
    paths += reading.paths_in(folders.in_memory(), tag + folders.PATTERN)
    return list({path.name: path for path in paths}.values())


def _read(paths: Sequence[Path]) -> list[Process]:
    found = []
    for path in paths:
        try:
            found.append(reading.read(path))
        except (OSError, ValueError) as error:
            reraise_interruption(error)
            reason = getattr(error, "strerror", None) or error
            console.write([f"tritonsafe why: left out {path}: {reason}"], sys.stderr)
    return found


def _recency(ranks: Sequence[Process]) -> tuple[bool, float]:
    """A job that is training or stuck comes first. A notebook that once read a batch does not."""
    live = [x for x in ranks if x.is_alive and not x.ending and x.phase != "idle"]
    is_at_work = any(x.status.step or x.phase == "loading" for x in live)
    return is_at_work, max(x.updated for x in ranks)


def _arguments(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help="where the job's TRITONSAFE_REPORT pointed (default: that setting, and the cache)",
    )
    parser.add_argument("--run", metavar="ID", help="explain this run, and not the latest")
    parser.add_argument("--json", action="store_true", help="print JSON; see docs/why.md")
    arguments = parser.parse_args(argv)
    if arguments.folder and not os.path.exists(arguments.folder):
        is_id = re.fullmatch("[0-9a-f]{8}", str(arguments.folder))
        hint = "; give a run's id after --run" if is_id else ""
        parser.error(f"there is no folder {console.printable(str(arguments.folder))}{hint}")
    if arguments.folder and not os.access(arguments.folder, os.R_OK):
        parser.error(f"you may not read {console.printable(str(arguments.folder))}")
    if not hasattr(os, "pwrite"):
        parser.error("runs leave no record on this system; it needs Linux or macOS")
    return arguments


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    arguments = _arguments(parser, argv)
    runs = sorted(reading.runs(_read(_paths(arguments.folder))), key=_recency, reverse=True)
    now = time.time()
    matching = (x for x in runs if arguments.run in (None, *(y.header["id"] for y in x)))
    chosen = next(matching, None)
    run = report.explanation(chosen, now) if chosen else None
    others = [report.summary(x, now) for x in runs if x is not chosen]
    if arguments.json:
        print(json.dumps({"version": report.VERSION, "run": run, "others": others}, indent=2))
    elif others:
        more = [f"  and {len(others) - _LISTED} more, in --json"] if others[_LISTED:] else []
        listing = [*map(report.listed, others[:_LISTED]), *more]
        console.write(["Other runs, which --run ID explains:", *listing, ""], sys.stdout)
    if run is None:
        what = f"run {arguments.run}" if arguments.run else "any run"
        where = arguments.folder or folders.wanted() or "memory"
        advice = "A program leaves one when it reads a DataLoader, unless TRITONSAFE_RECORD=0."
        console.write(
            [f"tritonsafe why: there is no record of {what} in {where}. {advice}"], sys.stderr
        )
        return 1
    if not arguments.json:
        console.write(report.lines(run), sys.stdout)
    return 0
