"""The rows of YOLO's label files: a class, and then a box, a box with keypoints, or points."""

from __future__ import annotations

from array import array
from typing import NamedTuple

import numpy as np

from tritonsafe._scan import console, files
from tritonsafe._scan.errors import Unreadable, expected
from tritonsafe._scan.labels import owners


class Schema(NamedTuple):
    """What a yaml declares. Each is 0 if it does not."""

    classes: int = 0
    keypoints: int = 0
    #: x, y and perhaps visibility.
    per_keypoint: int = 0

    @property
    def pose_length(self) -> int:
        return 5 + self.keypoints * self.per_keypoint


class Rows(NamedTuple):
    #: The numbers of all rows, end to end.
    values: np.ndarray
    #: For each row: where in `values` it starts, how many it has, its image and its line.
    starts: np.ndarray
    lengths: np.ndarray
    image: np.ndarray
    line: np.ndarray
    #: The errors of each image that has any, and those images whose bad rows were all kept.
    errors: dict[int, list[Unreadable]]
    tolerated: set[int]

    def columns(self, first: int, end: int, rows: np.ndarray) -> np.ndarray:
        taken: np.ndarray = self.values[self.starts[rows, None] + np.arange(first, end)]
        return taken


def recognises(words: list[str]) -> bool:
    return len(words) >= 5 and all(map(files.is_number, words))


def _check(path: str, line: int, row: list[float], word: str, schema: Schema) -> None:
    if schema.keypoints and len(row) not in (5, schema.pose_length):
        cause = f"expected {schema.pose_length:,} numbers for this kpt_shape, got {len(row):,}"
    elif not schema.keypoints and (len(row) < 5 or len(row) % 2 == 0):
        cause = f"expected a class and then a box or pairs of x y, got {len(row):,} numbers"
        if len(row) > 6:
            cause += "; for keypoints, pass a yaml that has kpt_shape"
    elif not _is_class(row[0]):
        cause = expected("a class of 0, 1, 2 and so on", word)
    else:
        return
    raise Unreadable(path, f"line {line}", cause)


def _is_class(value: float) -> bool:
    return value >= 0 and value.is_integer()


def read(source: str, paths: list[str], schema: Schema) -> Rows:
    """`paths` has each image's label file, or ""."""
    values, lengths, lines = array("d"), array("q"), array("q")
    counts, errors, tolerated = [], {}, set()
    with console.progress(source, len(paths), "files") as bar:
        for image, path in enumerate(paths):
            bar.update()
            before, points = len(lines), []
            own: list[Unreadable] = []
            for line, text in files.lines(path, own) if path else ():
                words, row = text.split(), []
                try:
                    row = files.numbers(path, line, words)
                    _check(path, line, row, words[0], schema)
                except Unreadable as error:
                    own.append(error.with_traceback(None))
                    if len(row) == 3 and _is_class(row[0]):
                        points.append((line, row))
                    continue
                values.fromlist(row)
                lengths.append(len(row))
                lines.append(line)
            if own:
                errors[image] = own
                # Among polygons, ultralytics loads a row that was cut to one point.
                has_polygon = not schema.keypoints and max(lengths[before:], default=0) > 5
                if has_polygon and len(points) == len(own):
                    tolerated.add(image)
                    for line, row in points:
                        values.fromlist(row)
                        lengths.append(3)
                        lines.append(line)
            counts.append(len(lines) - before)

    sizes = np.array(lengths, np.int64)
    return Rows(
        values=np.frombuffer(values),
        starts=np.cumsum(sizes) - sizes,
        lengths=sizes,
        image=owners(counts),
        line=np.array(lines, np.int64),
        errors=errors,
        tolerated=tolerated,
    )
