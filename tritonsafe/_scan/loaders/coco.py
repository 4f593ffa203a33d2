"""What pycocotools and mmdet's `CocoDataset` keep of a COCO file. Neither converts a value."""

from __future__ import annotations

import json
import os
from itertools import chain
from typing import Any, Callable, NamedTuple

import numpy as np

from tritonsafe._scan import files
from tritonsafe._scan.findings import DROPPED, FATAL, MISREAD, Cause, Log
from tritonsafe._scan.formats.coco_file import BAD_POLYGON, NO_MASK, Table
from tritonsafe._scan.labels import Loaded

_BOTH, _MMDET = ("pycocotools", "mmdet"), ("mmdet",)
_TEXT: set[type] = {str}
_NUMBERS: set[type] = {int, float, bool}
_KEYS = _TEXT | _NUMBERS


class Parsed(NamedTuple):
    #: For each image record. `hidden` leads from one to the later one that has its id.
    names: list[str]
    sizes: np.ndarray
    hidden: dict[int, int]
    #: For each annotation: the index of the image that it means, or -1, and that image's name.
    image: np.ndarray
    owner: Callable[[int], str]
    #: Whether its `image_id` is an image's as written, and whether it is well formed.
    is_attached: np.ndarray
    is_sound: np.ndarray
    is_crowd: np.ndarray
    #: x, y, width and height.
    boxes: np.ndarray


def _each(test: Callable[[Any], bool], values: list[Any]) -> np.ndarray:
    return np.fromiter(map(test, values), bool, len(values))


def _is_not(types: set[Any], values: list[Any]) -> np.ndarray:
    if set(map(type, values)) <= types:
        return np.zeros(len(values), bool)
    return _each(lambda value: type(value) not in types, values)


def _keys(values: list[Any]) -> list[Any]:
    """With None for each that could not be a dict's key."""
    if set(map(type, values)) <= _KEYS:
        return values
    return [value if type(value) in _KEYS else None for value in values]


class Loader:
    def __init__(
        self, images: Table, annotations: Table, categories: Table, parsed: Parsed, log: Log
    ) -> None:
        self.images, self.annotations, self.categories = images, annotations, categories
        self.parsed, self.log, self.path = parsed, log, images.path
        self.masks = annotations.raw("segmentation")
        self.has_masks = 2 * self.masks.count(NO_MASK) < len(self.masks)

    def _boxes(self, kind: str, reason: str, frameworks: tuple[str, ...], mask: np.ndarray) -> None:
        def where(index: int) -> tuple[str, str, str]:
            return self.parsed.owner(index), self.path, f"annotations[{index}]"

        self.log.of_boxes(Cause(kind, reason, frameworks), mask & self.parsed.is_sound, where)

    def _image(self, cause: Cause, index: int) -> None:
        self.log.add(cause, self.parsed.names[index], self.path, [f"images[{index}]"])

    def _file(self, cause: Cause, places: list[str]) -> None:
        self.log.add(cause, os.path.basename(self.path), self.path, places)

    def _check_images(self) -> None:
        for index, later in self.parsed.hidden.items():
            self._image(Cause(DROPPED, "a later image has the same id", _BOTH), index)
            reason = "it gets the boxes of an earlier image that has the same id"
            self._image(Cause(MISREAD, reason, _BOTH), later)
        for key, types in {"file_name": _TEXT, "width": _NUMBERS, "height": _NUMBERS}.items():
            wanted = "text" if types is _TEXT else "a number"
            for index in np.flatnonzero(_is_not(types, self.images.raw(key))).tolist():
                if index not in self.images.errors and index not in self.parsed.hidden:
                    self._image(Cause(FATAL, f"{key} is missing or not {wanted}", _MMDET), index)

    def _declared(self) -> set[Any]:
        ids, names = (_keys(self.categories.raw(key)) for key in ("id", "name"))
        if not ids:
            self._file(Cause(FATAL, "there are no categories", _MMDET), [])
        for key, values, frameworks in (("id", ids, _BOTH), ("name", names, _MMDET)):
            first = {value: index for index, value in reversed(list(enumerate(values)))}
            lacking = [f"categories[{n}]" for n, value in enumerate(values) if value is None]
            again = [
                f"categories[{n}]" for n, x in enumerate(values) if x is not None and first[x] < n
            ]
            if lacking:
                self._file(Cause(FATAL, f"a category has no {key}", frameworks), lacking)
            if again:
                reason = f"two categories have one {key}, which shifts the class numbers"
                self._file(Cause(MISREAD, reason, _MMDET), again)
        return set(ids) - {None}

    def _sources(self) -> np.ndarray:
        """For each annotation, the one that is loaded in its place: the last that has its id."""
        ids = _keys(self.annotations.raw("id"))
        last, own = {key: index for index, key in enumerate(ids)}, np.arange(len(ids))
        if len(last) == len(ids) and None not in last:
            return own
        has_none = _each(lambda key: key is None, ids)
        self._boxes(FATAL, "an annotation has no id", _BOTH, has_none)
        sources = np.where(has_none, own, np.array([last[key] for key in ids]))
        is_attached = self.parsed.is_attached
        reason = "a later annotation has the same id, and is loaded in its place"
        self._boxes(MISREAD, reason, _BOTH[:1], is_attached & (sources != own))
        uses = np.bincount(sources[is_attached], minlength=len(ids))[sources]
        self._boxes(FATAL, "annotation ids are not unique", _MMDET, is_attached & (uses > 1))
        return sources

    def _mmdet_drops(self) -> dict[str, np.ndarray]:
        """For each reason, the annotations that it leaves out. Logs those that stop it."""
        table, parsed = self.annotations, self.parsed
        areas, crowds, classes = map(table.raw, ("area", "iscrowd", "category_id"))
        no_area = _is_not(_NUMBERS, areas)
        numbers = list(
            chain.from_iterable(
                x if ok else [0] * 4 for x, ok in zip(table.raw("bbox"), parsed.is_sound)
            )
        )
        stops = {
            "bbox has text or null in it": _is_not(_NUMBERS, numbers).reshape(-1, 4).any(axis=1),
            "area is missing or not a number": no_area,
            "iscrowd is missing, and evaluation needs it": _each(lambda x: x is None, crowds),
        }
        for reason, mask in stops.items():
            frameworks = _MMDET if reason.startswith("bbox") else _BOTH
            self._boxes(FATAL, reason, frameworks, mask & parsed.is_attached)
        no_class = _each(lambda value: value is None, classes)
        self._boxes(FATAL, "category_id is missing", _BOTH, no_class)

        corner, size = np.hsplit(parsed.boxes, 2)
        frames = np.vstack([np.nan_to_num(parsed.sizes, nan=np.inf), [np.inf] * 2])[parsed.image]
        inside = np.minimum(corner + size, frames) - np.maximum(corner, 0)
        is_small, declared = (size < 1).any(axis=1), self._declared()
        is_undeclared = ~_each(declared.__contains__, _keys(classes)) & ~no_class
        return {
            "its category_id is not in categories, as written": is_undeclared & bool(declared),
            "the box is under a pixel wide or high": is_small,
            "the box is outside the image, or NaN": ~(inside > 0).all(axis=1) & ~is_small,
            "its area is not positive": _each(lambda x: type(x) in _NUMBERS and x <= 0, areas),
            "it is marked ignore": _each(bool, table.raw("ignore")),
            'iscrowd is text, so "0" counts as true': _each(bool, crowds) & ~parsed.is_crowd,
        }

    def _check_masks(self, is_used: np.ndarray) -> None:
        """The task is not known, so it is taken to be that of most annotations."""
        if self.has_masks:
            reason = "it has no segmentation, which training with masks needs"
            self._boxes(FATAL, reason, _MMDET, is_used & _each(lambda x: x is NO_MASK, self.masks))
            reason = "no polygon has three whole points, so training with masks ignores it"
            self._boxes(
                DROPPED, reason, _MMDET, is_used & _each(lambda x: x == BAD_POLYGON, self.masks)
            )

    def load(self) -> list[Loaded]:
        """Logs what is left out, and returns what is kept."""
        parsed = self.parsed
        if json.detect_encoding(files.head(self.path, 4)) != "utf-8":
            self._file(Cause(FATAL, "it is not UTF-8 without a byte-order mark", _BOTH), [])
        for table in (self.images, self.categories):
            if len({type(key) is str for key in _keys(table.raw("id")) if key is not None}) > 1:
                reason = "some ids are text and some are numbers, which evaluation cannot sort"
                self._file(Cause(FATAL, reason, _BOTH), [table.name])
        self._check_images()
        self._boxes(DROPPED, "no image has its image_id", _BOTH, parsed.image < 0)
        reason = 'image_id and the image\'s id differ in type, as "1" and 1 do'
        self._boxes(DROPPED, reason, _BOTH, (parsed.image >= 0) & ~parsed.is_attached)

        sources = self._sources()
        is_box = is_kept = parsed.is_sound & ~parsed.is_crowd
        for reason, mask in self._mmdet_drops().items():
            self._boxes(DROPPED, reason, _MMDET, mask & parsed.is_attached & is_box)
            is_kept = is_kept & ~mask
        self._check_masks(is_kept & parsed.is_attached)
        images = len(parsed.names) - len(parsed.hidden)
        return [
            Loaded(name, images, int(mask[sources][parsed.is_attached].sum()))
            for name, mask in zip(_BOTH, (is_box, is_kept))
        ]
