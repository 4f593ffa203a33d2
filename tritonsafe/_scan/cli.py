"""`tritonsafe scan`."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Callable

import numpy as np

from tritonsafe._scan import console, discovery, report, text
from tritonsafe._scan.errors import TooDeep, Unreadable

_FAILED, _UNUSABLE, _INTERRUPTED = 1, 2, 130


def _whole(least: int, most: int = 10**9) -> Callable[[str], int]:
    def number(word: str) -> int:
        if not least <= int(word) <= most:
            raise argparse.ArgumentTypeError(f"expected {least:,} to {most:,}, got {int(word):,}")
        return int(word)

    return number


def _faults(words: str) -> list[str]:
    kinds = [word.strip() for word in words.split(",")]
    if not set(kinds) <= {*report.FAULTS, "any"}:
        choices = ", ".join(report.FAULTS)
        raise argparse.ArgumentTypeError(f"expected any, or some of {choices}; got {words!r}")
    return list(report.FAULTS) if "any" in kinds else kinds


def _arguments(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    add = parser.add_argument
    add("path", metavar="PATH", help="a COCO file, a YOLO yaml, or a data set's folder")
    add("--format", choices=discovery.FORMATS, help="for a folder that holds several")
    add("--batch", type=_whole(1), default=16, metavar="N", help="images a batch (default: 16)")
    add(
        "--imgsz",
        type=_whole(32, 16384),
        default=640,
        metavar="N",
        help="the side in pixels to which images are scaled (default: 640)",
    )
    add("--top", type=_whole(0), default=5, metavar="N", help="names in each list (default: 5)")
    add(
        "--all-frameworks",
        action="store_true",
        help="print every framework's memory and caps, not only those usual for the format",
    )
    add("--json", action="store_true", help="print JSON, which names every faulty image")
    add("--plot", type=Path, metavar="FILE", help="draw the boxes an image: .png, .pdf or .svg")
    add(
        "--fail-on",
        type=_faults,
        action="extend",
        default=[],
        metavar="FAULTS",
        help=f"exit with 1 on these: any, or a comma list of {', '.join(report.FAULTS)}",
    )
    add("--max-boxes", type=_whole(0), metavar="N", help="exit with 1 if an image has more")
    arguments, others = parser.parse_known_args(argv)
    if others:  # perhaps file names, from a wildcard
        parser.error(console.printable(f"unrecognized arguments: {' '.join(others)}"))
    return arguments


def _check_plot(path: Path) -> None:
    try:
        from tritonsafe._scan import plot
    except ImportError as error:
        raise Unreadable(
            "--plot", f"needs matplotlib ({error})", "pip install matplotlib"
        ) from None
    if objection := plot.objection(path):
        raise Unreadable(f"--plot {path}", objection)


def _save_plot(data: discovery.DataSet, path: Path) -> None:
    from tritonsafe._scan import plot

    try:
        plot.save(data, path)
    except OSError as error:
        raise Unreadable(f"--plot {path}", str(error.strerror)) from None


def _scan(arguments: argparse.Namespace) -> tuple[list[str], list[str]]:
    """Prints the report. Returns what could not be read, and the gates that the data set fails."""
    if arguments.plot:
        _check_plot(arguments.plot)
    options = report.Options(*(getattr(arguments, name) for name in report.Options._fields))
    with np.errstate(all="ignore"):  # NaN and overflow in labels are findings
        data = discovery.read(arguments.path, arguments.format)
        if not data.splits:
            return report.errors(data), []
        findings = report.make(data, options)
    if arguments.json:
        print(json.dumps(findings, allow_nan=False))
    else:
        console.write(text.lines(findings, arguments.top, arguments.all_frameworks), sys.stdout)
    sys.stdout.flush()
    if arguments.plot:
        _save_plot(data, arguments.plot)
    return findings["errors"], findings["failed"]


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    arguments = _arguments(parser, argv)
    try:
        errors, failed = _scan(arguments)
    except (Unreadable, TooDeep) as error:
        errors, failed = [str(error)], []
    except MemoryError:
        errors, failed = [f"{arguments.path}: the labels do not fit in the memory that is free"], []
    except KeyboardInterrupt:
        return _INTERRUPTED
    shown = max(1, arguments.top)
    said = [f"failed on {', '.join(failed)}"] if failed else []
    said += [f"error: {error}" for error in errors[:shown]]
    if len(errors) > shown:
        said.append(f"and {len(errors) - shown:,} more errors, which --json lists")
    console.write((f"{parser.prog}: {line}" for line in said), sys.stderr)
    return _UNUSABLE if errors else _FAILED if failed else 0
