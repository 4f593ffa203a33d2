"""Why a path could not be scanned."""

from __future__ import annotations

import reprlib


class Unreadable(Exception):
    """The arguments go from the file, through the place in it, to the cause."""

    def __str__(self) -> str:
        return ": ".join(self.args)


class NotLabels(Unreadable):
    """A well-formed file that holds something else."""


class TooDeep(Exception):
    """Ends the scan. After an `Unreadable`, the same folders would be searched for other labels."""


def expected(wanted: str, value: object) -> str:
    return f"expected {wanted}, got {reprlib.repr(value)}"
