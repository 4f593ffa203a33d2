"""Writing to a terminal. Names come from the data set, so none is trusted to be printable."""

from __future__ import annotations

import os
import sys
from typing import Any, Iterable, TextIO

from tqdm import tqdm


def printable(text: str) -> str:
    """With control characters and undecodable bytes spelled out, as in a Python string."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def write(lines: Iterable[str], stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def progress(path: str, total: int, unit: str) -> tqdm[Any]:
    """A bar on stderr, if that is a terminal. It is erased when closed."""
    return tqdm(
        desc=printable(os.path.basename(path)),
        total=total,
        unit=unit,
        bar_format="{l_bar}{bar}| {n:,}/{total:,} {unit}, {remaining} left",
        file=sys.stderr,
        disable=None,
        leave=False,
    )
