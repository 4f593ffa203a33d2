"""YOLO: a text file for each image, with a box, a polygon or a rotated box on each line."""

from __future__ import annotations

from array import array

import numpy as np

from tritonsafe_scan import console, files, outlines
from tritonsafe_scan.errors import Unreadable, expected
from tritonsafe_scan.formats.yolo_layout import Pairs
from tritonsafe_scan.labels import Labels, Note, numbered, owners


def recognises(words: list[str]) -> bool:
    return len(words) >= 5 and all(map(files.is_number, words))


def _row(path: str, line: int, words: list[str], keypoint_values: int) -> list[float]:
    """The class, and then either a centre and a size or three or more points."""
    row = files.numbers(path, line, words)
    if keypoint_values and len(row) not in (5, 5 + keypoint_values):
        cause = f"expected {5 + keypoint_values:,} numbers for this kpt_shape, got {len(row):,}"
    elif not keypoint_values and (len(row) < 5 or len(row) % 2 == 0):
        cause = f"expected a class and then a box or pairs of x y, got {len(row):,} numbers"
        if len(row) > 6:
            cause += "; for keypoints, pass a yaml that has kpt_shape"
    elif not (row[0] >= 0 and row[0].is_integer()):
        cause = expected("a class of 0, 1, 2 and so on", words[0])
    else:
        return row[:5] if keypoint_values else row
    raise Unreadable(path, f"line {line}", cause)


def _geometry(
    points: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, str, outlines.Outlines | None]:
    """A row with two points is a plain box: they are its centre and its size."""
    is_plain = counts == 2
    starts = (np.cumsum(counts) - counts)[is_plain]
    centre, half = points[starts], points[starts + 1] / 2
    plain = np.hstack([centre - half, centre + half])
    if is_plain.all():
        return plain, "boxes", None
    boxes, shapes = outlines.measure(points, counts)
    boxes[is_plain], shapes.is_flat[is_plain] = plain, False
    return boxes, "rotated boxes" if (counts == 4).all() else "polygons", shapes


def read(source: str, pairs: Pairs, classes: int = 0, keypoint_values: int = 0) -> Labels:
    """`classes` and `keypoint_values` are what a yaml declares, if there is one."""
    categories: list[float] = []
    counts, lengths, coordinates = [], [], array("d")
    with console.progress(source, len(pairs.images), "files") as bar:
        for path in pairs.labels:
            bar.update()
            before = len(categories)
            for line, words in files.rows(path) if path else ():
                row = _row(path, line, words, keypoint_values)
                categories.append(row[0])
                lengths.append(len(row) // 2)
                coordinates.fromlist(row[1:])
            counts.append(len(categories) - before)

    folder, names = files.shorten(pairs.images)
    image = owners(counts)
    notes = []
    if unlabelled := pairs.labels.count(""):
        text = f"Images with no label file, counted as empty: {unlabelled:,}"
        notes.append(Note("no_label_file", text))
    if pairs.strays:
        text = f"Label files left out because they have no image: {len(pairs.strays):,}"
        notes.append(Note("no_image", text, pairs.strays))
    if classes and len(beyond := np.unique(image[np.array(categories) >= classes])):
        text = f"Images with a class beyond the yaml's {classes:,}: {len(beyond):,}"
        notes.append(Note("unknown_class", text, [names[index] for index in beyond]))

    category, seen = numbered(categories)
    points = np.frombuffer(coordinates).reshape(-1, 2)
    boxes, kind, shapes = _geometry(points, np.array(lengths, np.int64))
    return Labels(
        source=folder,
        names=names,
        sizes=np.ones((len(names), 2)),
        image=image,
        category=category,
        boxes=boxes,
        classes=classes or seen,
        notes=notes,
        shapes=kind,
        outlines=shapes,
        is_normalised=True,
    )
