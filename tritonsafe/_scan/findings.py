"""What is gathered while labels are read, so that one bad file does not hide the rest."""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, NamedTuple, Sequence

import numpy as np

from tritonsafe._scan.errors import Unreadable

#: Labels that cannot be read, and those that a loader leaves out, mistakes or stops on.
KINDS = MALFORMED, DROPPED, MISREAD, FATAL = "malformed", "dropped", "misread", "fatal"


class Note(NamedTuple):
    """Something that was left out, or could not be checked."""

    kind: str
    text: str
    names: Sequence[str] = ()


class Cause(NamedTuple):
    kind: str
    reason: str
    frameworks: Sequence[str] = ()


class Finding(NamedTuple):
    cause: Cause
    #: The image, or the file if the fault is no one image's.
    name: str
    file: str
    places: Sequence[str] = ()
    boxes: int = 0


class Log:
    """Of one split, or of what belongs to none."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.notes: list[Note] = []
        #: Each makes the exit status 2.
        self.errors: list[Unreadable] = []

    def note(self, kind: str, text: str, names: Sequence[str]) -> None:
        """Says how many `names` there are, if there are any."""
        if names:
            self.notes.append(Note(kind, f"{text}: {len(names):,}", names))

    def add(
        self, cause: Cause, name: str, file: str, places: Sequence[str] = (), boxes: int = 0
    ) -> None:
        self.findings.append(Finding(cause, name, file, places, boxes))

    def malformed(
        self, name: str, errors: Sequence[Unreadable], frameworks: Sequence[str] = ()
    ) -> None:
        """The errors of one image, all in one file. The first gives the reason."""
        if errors:
            file, *_, reason = errors[0].args
            places = [place for error in errors for place in error.args[1:-1]]
            self.add(Cause(MALFORMED, reason, frameworks), name, file, places, len(places))
            self.errors.append(errors[0])

    def of_boxes(
        self, cause: Cause, mask: np.ndarray, where: Callable[[int], tuple[str, str, str]]
    ) -> None:
        """One finding for each image. `where` gives a box's image, file and place."""
        places = defaultdict(list)
        for box in np.flatnonzero(mask).tolist():
            name, file, place = where(box)
            places[name, file].append(place)
        for (name, file), own in places.items():
            self.add(cause, name, file, own, len(own))
