"""DOTA: a text file for each image, with four corners, a class and a difficulty on each line."""

from __future__ import annotations

import os
from array import array
from pathlib import Path

import numpy as np

from tritonsafe_scan import console, files, outlines
from tritonsafe_scan.errors import Unreadable, expected
from tritonsafe_scan.labels import Labels, numbered, owners

_HEADERS = ("imagesource", "gsd", "acquisition")
_ROW = "x1 y1 x2 y2 x3 y3 x4 y4 class difficulty"


def _is_header(words: list[str]) -> bool:
    return words[0].lower().startswith(_HEADERS) and ":" in "".join(words)


def recognises(words: list[str]) -> bool:
    is_number = [files.is_number(word) for word in words[:9]]
    return _is_header(words) or is_number == [True] * 8 + [False]


def _images(folder: str) -> dict[str, str]:
    """By stem: those beside the labels, or else those in the nearest folder called `images`."""
    found = files.ending(files.listing(folder)[1], *files.IMAGES)
    for parent in list(Path(folder).parents)[:2]:
        for place in (parent / "images" / os.path.basename(folder), parent / "images"):
            found = found or files.ending(files.under(str(place)), *files.IMAGES)
    return {files.stem(os.path.basename(path)): path for path in found}


def read(source: str, paths: list[str]) -> Labels:
    folder, short_names = files.shorten(paths)
    images = _images(folder)
    sizes, counts, names, corners = [], [], [], array("d")
    with console.progress(source, len(paths), "files") as bar:
        for path, name in zip(paths, short_names):
            bar.update()
            count = 0
            for line, words in files.rows(path):
                if _is_header(words):
                    continue
                if len(words) < 9:
                    raise Unreadable(path, f"line {line}", expected(_ROW, " ".join(words)))
                corners.extend(files.numbers(path, line, words[:8]))
                has_difficulty = len(words) > 9 and words[-1].isdigit()
                names.append(" ".join(words[8:-1] if has_difficulty else words[8:]))
                count += 1
            counts.append(count)
            image = images.get(files.stem(name))
            sizes.append(files.image_size(image) if image else (0, 0))

    category, classes = numbered(names)
    boxes, shapes = outlines.measure(np.array(corners).reshape(-1, 2), np.full(len(names), 4))
    return Labels(
        source=folder,
        names=short_names,
        sizes=np.array(sizes, float),
        image=owners(counts),
        category=category,
        boxes=boxes,
        classes=classes,
        notes=[],
        shapes="rotated boxes",
        outlines=shapes,
    )
