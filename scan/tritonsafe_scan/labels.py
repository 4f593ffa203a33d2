"""What each format is read into."""

from __future__ import annotations

from typing import Hashable, NamedTuple, Sequence

import numpy as np

from tritonsafe_scan.outlines import Outlines


class Note(NamedTuple):
    """Something that was left out, or could not be checked."""

    kind: str
    text: str
    names: Sequence[str] = ()


class Labels(NamedTuple):
    """One split of a data set."""

    #: The COCO file, or else the folder from which `names` start.
    source: str
    #: For each image, its name and its width and height, which are not positive if unknown.
    names: list[str]
    sizes: np.ndarray
    #: For each box, the index of its image, its class, and x1, y1, x2, y2.
    image: np.ndarray
    category: np.ndarray
    boxes: np.ndarray
    classes: int
    notes: list[Note]
    #: "boxes", "polygons" or "rotated boxes". The last two have `outlines`.
    shapes: str = "boxes"
    outlines: Outlines | None = None
    #: Whether coordinates are shares of the image's sides, which `sizes` then gives as 1.
    is_normalised: bool = False

    def counts(self) -> np.ndarray:
        return np.bincount(self.image, minlength=len(self.names))

    def has_size(self) -> np.ndarray:
        known: np.ndarray = (np.isfinite(self.sizes) & (self.sizes > 0)).all(axis=1)
        return known


def numbered(values: Sequence[Hashable]) -> tuple[np.ndarray, int]:
    """A number for each value, equal where they are, and how many different ones there are."""
    numbers = {value: number for number, value in enumerate(set(values))}
    return np.fromiter(map(numbers.__getitem__, values), np.int64, len(values)), len(numbers)


def owners(counts: Sequence[int]) -> np.ndarray:
    """The image of each box, for boxes that come one image after another."""
    return np.repeat(np.arange(len(counts)), counts)
