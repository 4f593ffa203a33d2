"""What ultralytics 8.4 keeps of a YOLO split. One bad row makes it leave out the whole image."""

from __future__ import annotations

import os

import numpy as np

from tritonsafe._scan import console, images, outlines
from tritonsafe._scan.findings import DROPPED, FATAL, Cause, Log
from tritonsafe._scan.formats.yolo_layout import Pair, label_as_loaded
from tritonsafe._scan.formats.yolo_rows import Rows, Schema
from tritonsafe._scan.labels import Loaded, repeats, use_of

FRAMEWORK = ("ultralytics",)

#: It compares in float32.
_LEAST, _MOST = np.float32(-0.01), np.float32(1.01)
_LEAST_SIDE = 10


def _dropped(reason: str) -> Cause:
    return Cause(DROPPED, f"{reason}, so the image is left out", FRAMEWORK)


def _image_fault(pair: Pair, header: images.Header) -> Cause | None:
    if pair.as_loaded is None:
        return None
    is_lost = pair.as_loaded != pair.image and not os.path.isfile(pair.as_loaded)
    if is_lost and os.path.isfile(pair.image):
        return _dropped("its path in the list leads nowhere from the current folder")
    if header.fault == images.CUT and header.format == "bmp" and min(header.size) > 0:
        return Cause(FATAL, header.fault, FRAMEWORK)  # it passes the check, and fails in training
    if header.fault:
        return _dropped(header.fault)
    if header.format == "gif":
        return _dropped("the file is a GIF")
    if 0 < min(header.size) < _LEAST_SIDE:
        return _dropped(f"a side is under {_LEAST_SIDE} pixels")
    return None


def _copies(rows: Rows) -> np.ndarray:
    """Whether each row has the float32 numbers of an earlier one, in the same order."""
    bits = (rows.values.astype(np.float32) + 0).view(np.uint32).astype(np.uint64)  # no -0.0
    column = np.arange(len(bits)) - np.repeat(rows.starts, rows.lengths)
    hashes = outlines.scrambled(outlines.scrambled(bits) + column.astype(np.uint64))
    return repeats(rows.image, np.add.reduceat(hashes, rows.starts).view(np.int64))


def _row_faults(
    rows: Rows, schema: Schema, corners: np.ndarray, is_box: np.ndarray
) -> dict[str, np.ndarray]:
    """A mask of rows for each reason. A polygon is judged by its bounding box alone."""
    low, high = np.hsplit(corners.astype(np.float32), 2)
    boxes = np.hstack([(low + high) / 2, high - low])
    boxes[is_box] = rows.columns(1, 5, is_box)
    least, most = boxes.min(axis=1), boxes.max(axis=1)
    faults = {}
    if schema.keypoints:  # these are held to the frame in place of the box
        has_pose = rows.lengths > 5
        points = rows.columns(5, schema.pose_length, has_pose).astype(np.float32)
        points = points.reshape(-1, schema.keypoints, schema.per_keypoint)
        least[has_pose] = np.minimum(least[has_pose], points.min(axis=(1, 2)))
        most[:] = 0
        most[has_pose] = points[..., :2].max(axis=(1, 2))
        faults["a row has no keypoints"] = ~has_pose
    else:
        faults["box rows are mixed with polygon rows"] = is_box & np.isin(
            rows.image, rows.image[~is_box]
        )
    what = "keypoint" if schema.keypoints else "coordinate"
    faults[f"a {what} is over 1, as when it is in pixels"] = most > _MOST
    faults["a number is negative"] = (least < _LEAST) | (boxes[:, 2:] < 0).any(axis=1)
    faults["a number is NaN"] = np.isnan(least)
    if schema.classes:
        reason = f"a class is beyond the yaml's {schema.classes:,}"
        faults[reason] = rows.values[rows.starts] >= schema.classes
    return faults


class Loader:
    def __init__(self, pairs: list[Pair], names: list[str], rows: Rows, log: Log) -> None:
        self.pairs, self.names, self.rows, self.log = pairs, names, rows, log
        self.counts = np.bincount(rows.image, minlength=len(pairs))
        #: For each image: whether it is trained on, and whether its label file is found.
        self.is_kept, self.is_read = np.ones((2, len(pairs)), bool)
        self.file_sizes = np.zeros((len(pairs), 2))

    def _where(self, row: int) -> tuple[str, str, str]:
        image = self.rows.image[row]
        return self.names[image], self.pairs[image].label, f"line {self.rows.line[row]}"

    def _check_files(self, image: int) -> None:
        pair, name, count = self.pairs[image], self.names[image], int(self.counts[image])
        header = images.Header() if pair.as_loaded is None else images.inspect(pair.image)
        self.file_sizes[image] = header.size
        if cause := _image_fault(pair, header):
            self.log.add(cause, name, pair.image, boxes=count)
            self.is_kept[image] = cause.kind == FATAL
        if pair.as_loaded is not None and self.is_kept[image] and pair.label:
            sought = label_as_loaded(pair.as_loaded)
            if sought != pair.label and not os.path.isfile(sought):
                self.is_read[image] = False
                reason = "there is no label file where it looks, so the image trains as empty"
                if count:
                    self.log.add(Cause(DROPPED, reason, FRAMEWORK), name, sought, boxes=count)
        if image in self.rows.errors and image not in self.rows.tolerated:
            self.is_kept[image] &= not (self.is_read[image] and os.path.isfile(pair.label))

    def _check_shapes(self, is_used: np.ndarray, is_box: np.ndarray) -> None:
        """The task is not known, so it is taken to be that of most rows."""
        boxes, polygons = is_used & is_box, is_used & ~is_box
        if polygons.sum() > boxes.sum():
            reason = "it has boxes where other images have polygons, which only detection accepts"
            self.log.of_boxes(Cause(FATAL, reason, FRAMEWORK), boxes, self._where)
        else:
            names = [self.names[image] for image in np.unique(self.rows.image[polygons])]
            self.log.note("mixed_shapes", "Images whose polygons are loaded as boxes", names)

    def _check_whole(self, source: str) -> None:
        name, has_label = os.path.basename(source), [bool(pair.label) for pair in self.pairs]
        if not self.is_kept.any():
            self.log.add(Cause(FATAL, "no image is left", FRAMEWORK), name, source)
        elif use_of(name) == "train" and not (self.is_kept & self.is_read & has_label).any():
            self.log.add(Cause(FATAL, "it finds no label file at all", FRAMEWORK), name, source)

    def load(
        self, source: str, schema: Schema, corners: np.ndarray, is_box: np.ndarray
    ) -> tuple[Loaded, np.ndarray]:
        """Logs what is left out. Returns what is kept, and the rows that are merged as copies."""
        owner = self.rows.image
        with console.progress(source, len(self.pairs), "images") as bar:
            for image in range(len(self.pairs)):
                bar.update()
                self._check_files(image)
        for reason, mask in _row_faults(self.rows, schema, corners, is_box).items():
            self.log.of_boxes(_dropped(reason), mask, self._where)
            self.is_kept[owner[mask & self.is_read[owner]]] = False
        is_merged = _copies(self.rows)
        is_used = (self.is_kept & self.is_read)[owner] & ~is_merged
        self._check_shapes(is_used, is_box)
        self._check_whole(source)
        return Loaded(FRAMEWORK[0], int(self.is_kept.sum()), int(is_used.sum())), is_merged
