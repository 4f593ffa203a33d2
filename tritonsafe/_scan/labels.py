"""What each format is read into."""

from __future__ import annotations

import re
from typing import Hashable, NamedTuple, Sequence

import numpy as np

from tritonsafe._scan.findings import Log
from tritonsafe._scan.outlines import Outlines


class Loaded(NamedTuple):
    """What a framework's loader keeps of a split, once any fault that stops it is mended."""

    framework: str
    images: int
    boxes: int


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
    log: Log
    #: Whether the image files were found, and so checked.
    has_images: bool
    #: For each image, the width and height in its file's header, which are not positive if unknown.
    file_sizes: np.ndarray
    loaded: Sequence[Loaded] = ()
    #: "boxes", "polygons" or "rotated boxes". The last two have `outlines`.
    shapes: str = "boxes"
    outlines: Outlines | None = None
    #: Whether coordinates are shares of the image's sides, which `sizes` then gives as 1.
    is_normalised: bool = False
    has_masks: bool = False
    #: For each box, whether ultralytics takes it for a copy of an earlier one.
    is_merged: np.ndarray | None = None

    def counts(self) -> np.ndarray:
        return np.bincount(self.image, minlength=len(self.names))

    def has_size(self) -> np.ndarray:
        known: np.ndarray = (np.isfinite(self.sizes) & (self.sizes > 0)).all(axis=1)
        return known

    def pixel_sizes(self) -> np.ndarray:
        """Each image's width and height: its file's, or else its labels', or else 0."""
        is_stated = self.has_size()[:, None] & (not self.is_normalised)
        is_read = (self.file_sizes > 0).all(axis=1, keepdims=True)
        return np.where(is_read, self.file_sizes, np.where(is_stated, self.sizes, 0))


def use_of(name: str) -> str:
    """What a split's name says that it is for: "train", "val", "test" or ""."""
    return ["", *re.findall(r"(?<![a-z])(train|val|test)", name.lower())][-1]


def numbered(values: Sequence[Hashable]) -> tuple[np.ndarray, int]:
    """A number for each value, equal where they are, and how many different ones there are."""
    numbers = {value: number for number, value in enumerate(set(values))}
    return np.fromiter(map(numbers.__getitem__, values), np.int64, len(values)), len(numbers)


def repeats(*columns: np.ndarray) -> np.ndarray:
    """Whether an earlier row has the same values. The columns are of int64."""
    keys = np.column_stack(columns)
    # As bytes, rows sort several times sooner than under `axis=0`.
    _, firsts = np.unique(keys.view(f"V{keys.shape[1] * 8}"), return_index=True)
    is_repeat = np.ones(len(keys), bool)
    is_repeat[firsts] = False
    return is_repeat


def owners(counts: Sequence[int]) -> np.ndarray:
    """The image of each box, for boxes that come one image after another."""
    return np.repeat(np.arange(len(counts)), counts)
