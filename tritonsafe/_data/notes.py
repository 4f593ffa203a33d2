"""Noting the name, objects, classes and size of each sample of a batch.

Searching a sample takes far longer than a step may. So one sample is searched for its layout, and
the others are read along the same paths.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from tritonsafe._data import fields
from tritonsafe._data.fields import Field, Path, is_array, named, row_count
from tritonsafe._data.samples import (
    NAME_FIELDS,
    Sample,
    file_name,
    is_cpu,
    on_host,
    short_text,
    small_key,
)
from tritonsafe._reporting.images import by_id
from tritonsafe_kernels.errors import ignoring

_ID_FIELDS = "image_id", "img_id"

#: More labels than this are not read. Without boxes, they are probably a text's or a mask's.
_MOST_IDS, _MOST_IDS_WITHOUT_BOXES = 20_000, 64
_FEW_IDS = 32


class Notes(NamedTuple):
    """What is noted of a batch. Each list has an entry for each sample, or None if not known."""

    names: list[str | None]
    image_ids: list[Any]
    objects: list[int | None]
    #: Some of its class ids, among them the lowest and the highest.
    classes: list[Any]
    shapes: list[Any]
    #: Whether `objects` counts all their boxes. If not, it may count labels of any kind.
    are_boxes: bool

    def samples(self) -> list[Sample]:
        found = []
        for name, image_id, count, ids, shape in zip(*self[:-1]):
            if name is None and image_id is not None:
                name = by_id(image_id)
            classes = (min(ids), max(ids)) if ids else None
            found.append(Sample(None, name, count, classes, _pixels(shape), shape and tuple(shape)))
        return found


def _pixels(shape: Sequence[int] | None) -> int | None:
    """An image's area. The shortest axis is taken for the channels."""
    return math.prod(shape) // min(shape) if shape and min(shape) else None


def class_range(ids: Any, most: int = _MOST_IDS) -> tuple[int, int] | None:
    """The lowest and highest of one id or many. They may be in COCO's records, or before boxes."""
    if on_host(ids):
        shape = ids.shape
        if shape and (shape[0] > most or shape[1:] not in ((), (1,), (5,), (6,))):
            return None
        ids = ids.tolist()
    if type(ids) is not list:
        return (int(ids), int(ids)) if issubclass(type(ids), (int, np.integer)) else None
    try:
        if type(ids[0]) is dict:
            ids = [record["category_id"] for record in ids]
        elif type(ids[0]) is list:
            ids = [row[max(len(row) - 5, 0)] for row in ids]
        if len(ids) > most or not {int, float, np.int64}.issuperset(map(type, ids)):
            return None
        low, high = min(ids), max(ids)
        return (int(low), int(high)) if low % 1 == high % 1 == 0 else None
    except (LookupError, TypeError):  # there are none, or they are not all alike
        return None


def _is_picture(value: object) -> bool:
    return type(value).__module__.startswith("PIL.") and hasattr(type(value), "getpixel")


def _shape(image: Any) -> Sequence[int] | None:
    if issubclass(type(image), fields.ARRAYS):
        return image.shape  # type: ignore[no-any-return]
    return (*image.size, 1) if _is_picture(image) else None


def _path(found: Iterable[Field]) -> Path | None:
    return next((field.path for field in found), None)


def _follow(path: Path, samples: Sequence[Any]) -> Sequence[Any]:
    """Each sample's value there, or None if it has another layout."""
    try:
        for kind, read, key in path:
            samples = [read(x, key) if type(x) is kind else None for x in samples]
    except IndexError:
        return [None] * len(samples)
    return samples


def _are_plain_vectors(values: Sequence[Any], most: int) -> bool:
    """Whether they are small tensors on the host, as most labels are. Those are read in one go.

    The samples of one data set are taken to be on one device, and to have as many axes.
    """
    return (
        set(map(type, values)) == {Tensor}
        and is_cpu(values[0])
        and values[0].dim() == 1
        and max(map(Tensor.numel, values)) <= most
    )


def _class_ranges(values: Sequence[Any], most: int) -> list[Any]:
    """Each sample's range of class ids. A few ids are kept as they are, which is quicker."""
    if _are_plain_vectors(values, most) and values[0].dtype is torch.int64:
        return [x if len(x) <= _FEW_IDS else (min(x), max(x)) for x in map(Tensor.tolist, values)]
    return [class_range(ids, most) for ids in values]


def _row_counts(values: Sequence[Any]) -> list[int | None]:
    if set(map(type, values)) == {Tensor} and values[0].dim():
        return [x.shape[0] for x in values]
    return list(map(row_count, values))


def _image_ids(values: Sequence[Any]) -> list[Any]:
    """Each sample's id, as a number or a text."""
    if _are_plain_vectors(values, 1):
        return [ids[0] if ids else None for ids in map(Tensor.tolist, values)]
    return [small_key(x.item() if on_host(x) and x.shape == (1,) else x) for x in values]


class Layout:
    """Where one sample has each thing that is noted. A path is None if it has no such thing."""

    def __init__(self, sample: object) -> None:
        with fields.unobserved():
            found = list(fields.fields_of(sample))
            objects = next(fields.likely_objects(found), None)
            self.objects = objects and objects.path
            self.has_boxes = objects is not None and _is_all_its_boxes(objects, found)
            self.most_ids = _MOST_IDS if self.has_boxes else _MOST_IDS_WITHOUT_BOXES
            self.classes = _path(
                x
                for x in fields.likely_classes(found)
                if row_count(x.value) == 0 or class_range(x.value, self.most_ids)
            )
            self.image = _path(x for x in found if len(_shape(x.value) or ()) >= 3)
        names = [x for x in named(found, NAME_FIELDS) if short_text(x.value)]
        self.name = _path(names or (x for x in found if file_name(x.value)))
        self.image_id = None if self.name else _path(named(found, _ID_FIELDS))

    def read(self, samples: Sequence[Any]) -> Notes:
        def column(path: Path | None, read: Callable[[Sequence[Any]], Iterable[Any]]) -> list[Any]:
            return [None] * len(samples) if path is None else list(read(_follow(path, samples)))

        with fields.unobserved():
            return Notes(
                column(self.name, partial(map, short_text)),
                column(self.image_id, _image_ids),
                column(self.objects, _row_counts),
                column(self.classes, partial(_class_ranges, most=self.most_ids)),
                column(self.image, partial(map, _shape)),
                self.has_boxes,
            )


def _is_all_its_boxes(objects: Field, among: list[Field]) -> bool:
    """Whether one field has them all. A sample of several images has such a field for each."""
    if fields.names_objects(objects):
        alike = [x for x in among if x.name == objects.name and fields.names_objects(x)]
        return all(x.path[: len(objects.path)] == objects.path for x in alike)
    return fields.is_unnamed_table(objects) and sum(map(fields.is_unnamed_table, among)) == 1


def describe(sample: object, key: object = None) -> Sample:
    """What can be told of one loaded sample, whose index is `key`."""
    return Layout(sample).read([sample]).samples()[0]._replace(key=key)


def in_batch(batch: Any, most: int) -> list[Sample]:
    """Its samples, if it is a collated batch of at most so many, and has their names."""
    if issubclass(type(batch), dict):
        lists = {k: x for k, x in dict.items(batch) if type(x) in (list, tuple) and len(x) <= most}
        count = max(map(len, lists.values()), default=0)
        rows = [{key: x[i] for key, x in lists.items() if len(x) == count} for i in range(count)]
    elif type(batch) in (list, tuple) and len(batch) <= most:
        rows = [x for x in batch if issubclass(type(x), dict)]
    else:
        return []
    found = list(map(describe, rows))
    has_arrays = any(is_array(x.value) for x in fields.fields_of(batch))
    if not (found and has_arrays and all(x.name for x in found)):
        return []
    owners: Any = dict.get(batch, "batch_idx") if isinstance(batch, dict) else None
    if is_array(owners):  # ultralytics has all the boxes in one tensor
        with ignoring(RuntimeError):  # the GPU has failed
            places = owners.flatten().tolist()
            return [x._replace(objects=places.count(i)) for i, x in enumerate(found)]
    return found
