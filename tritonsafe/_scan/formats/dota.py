"""DOTA: a text file for each image, with four corners, a class and a difficulty on each line."""

from __future__ import annotations

import os
from array import array
from pathlib import Path

import numpy as np

from tritonsafe._scan import console, files, images, outlines
from tritonsafe._scan.errors import Unreadable, expected
from tritonsafe._scan.findings import Log
from tritonsafe._scan.labels import Labels, numbered, owners
from tritonsafe._scan.loaders import image_files

_HEADERS = ("imagesource", "gsd", "acquisition")
_ROW = "x1 y1 x2 y2 x3 y3 x4 y4 class difficulty"


def _is_header(words: list[str]) -> bool:
    return bool(words) and words[0].lower().startswith(_HEADERS) and ":" in "".join(words)


def recognises(words: list[str]) -> bool:
    is_number = [files.is_number(word) for word in words[:9]]
    return _is_header(words) or is_number == [True] * 8 + [False]


def is_its_folder(folder: str) -> bool:
    return os.path.basename(folder).lower().startswith("labeltxt")


def _images(folder: str, log: Log) -> dict[str, str]:
    """By stem: those beside the labels, or else those in the nearest folder called `images`."""
    found = files.ending(files.listing(folder, log)[1], *images.SUFFIXES)
    for parent in list(Path(folder).parents)[:2]:
        for place in (parent / "images" / os.path.basename(folder), parent / "images"):
            found = found or files.ending(files.under(str(place), log), *images.SUFFIXES)
    return {files.stem(os.path.basename(path)): path for path in found}


def _may_be_labels(path: str) -> bool:
    """For a file that has no image."""
    if not files.label_texts([path]):
        return False
    words = [] if is_its_folder(os.path.dirname(path)) else files.first_row(path)
    return not words or recognises(words) or files.is_mostly_numbers(words)


def _row(path: str, line: int, words: list[str]) -> tuple[list[float], str]:
    if len(words) < 9:
        raise Unreadable(path, f"line {line}", expected(_ROW, " ".join(words)))
    has_difficulty = len(words) > 9 and words[-1].isdigit()
    return files.numbers(path, line, words[:8]), " ".join(words[8 : -1 if has_difficulty else None])


def read(source: str, texts: list[str], log: Log) -> Labels:
    """`texts` are of one folder."""
    by_stem = _images(os.path.dirname(texts[0]), log)
    image_of = {path: by_stem.get(files.stem(os.path.basename(path))) for path in texts}
    paths = [path for path in texts if image_of[path] or _may_be_labels(path)] or texts
    log.note(
        "skipped", "Text files that are not labels", files.label_texts(sorted({*texts} - {*paths}))
    )
    folder, names = files.shorten(paths)
    counts, corners = [], array("d")
    categories: list[str] = []
    with console.progress(source, len(paths), "files") as bar:
        for path, name in zip(paths, names):
            bar.update()
            before = len(categories)
            errors: list[Unreadable] = []
            for line, text in files.lines(path, errors):
                if _is_header(words := text.split()):
                    continue
                try:
                    points, kind = _row(path, line, words)
                except Unreadable as error:
                    errors.append(error.with_traceback(None))
                else:
                    corners.extend(points)
                    categories.append(kind)
            counts.append(len(categories) - before)
            log.malformed(name, errors)

    sizes, has_images = np.zeros((len(paths), 2)), any(image_of.values())
    if has_images:
        sought = [image_of[path] or f"{files.stem(path)}.png" for path in paths]
        sizes = image_files.check(names, sought, None, "mmrotate", log)
    category, classes = numbered(categories)
    boxes, shapes = outlines.measure(np.array(corners).reshape(-1, 2), np.full(len(categories), 4))
    return Labels(
        source=folder,
        names=names,
        sizes=sizes,
        image=owners(counts),
        category=category,
        boxes=boxes,
        classes=classes,
        log=log,
        has_images=has_images,
        file_sizes=sizes,
        shapes="rotated boxes",
        outlines=shapes,
    )
