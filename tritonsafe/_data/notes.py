"""Noting the name, objects, classes and size of each sample of a batch.

Searching a sample takes far longer than a step may. So one sample is searched for its layout, and
the others are read along the same paths.
"""

from __future__ import annotations

from itertools import zip_longest
from typing import Any, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from tritonsafe._data import fields
from tritonsafe._data.fields import Field, Path, is_array, named, row_count
from tritonsafe._data.inputs import Inputs
from tritonsafe._data.samples import (
    NAME_FIELDS,
    file_name,
    is_cpu,
    on_host,
    short_text,
    small_key,
)
from tritonsafe._reporting.samples import Notes, Sample
from tritonsafe_kernels.errors import ignoring

_ID_FIELDS = "image_id", "img_id"

#: More labels than this are not read. Without boxes, they are probably a text's or a mask's.
_MOST_IDS, _MOST_IDS_WITHOUT_BOXES = 20_000, 64
_FEW_IDS = 32

_UNLISTED = Notes()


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
    if issubclass(type(image), Tensor) and getattr(image, "is_nested", False):
        return None
    if issubclass(type(image), fields.ARRAYS):
        return image.shape  # type: ignore[no-any-return]
    return (*image.size, 1) if _is_picture(image) else None


def _shapes(images: Sequence[Any]) -> list[Any]:
    if set(map(type, images)) == {Tensor}:
        return [x.shape for x in images]
    return list(map(_shape, images))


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
            is_table = objects and ("box" in objects.name or fields.is_unnamed_table(objects))
            self.has_table = bool(is_table and objects and is_array(objects.value))
            #: A table with no name has its class or its image in front.
            self.box_columns = slice(4) if objects and "box" in objects.name else slice(-4, None)
        names = [x for x in named(found, NAME_FIELDS) if short_text(x.value)]
        self.name = _path(names or (x for x in found if file_name(x.value)))
        self.image_id = None if self.name else _path(named(found, _ID_FIELDS))

    def read(self, samples: Sequence[Any], listed: Notes = _UNLISTED) -> tuple[Notes, Inputs]:
        """`listed` has what the data set's lists say. A sample's own name counts for more."""

        def column(path: Path | None) -> Sequence[Any]:
            return () if path is None else _follow(path, samples)

        with fields.unobserved():
            objects, images = column(self.objects), column(self.image)
            names = list(map(short_text, column(self.name)))
            counts = _row_counts(objects)
            notes = Notes(
                listed.indices or [None] * len(samples),
                listed.inner_indices,
                [x or y for x, y in zip_longest(names, listed.names)] if names else listed.names,
                _image_ids(column(self.image_id)),
                counts,
                _shapes(images),
                _class_ranges(column(self.classes), self.most_ids),
                self.has_boxes,
            )
            boxes = objects if self.has_table else ()
            return notes, Inputs(images, boxes, counts, self.box_columns)


def _is_all_its_boxes(objects: Field, among: list[Field]) -> bool:
    """Whether one field has them all. A sample of several images has such a field for each."""
    if fields.names_objects(objects):
        alike = [x for x in among if x.name == objects.name and fields.names_objects(x)]
        return all(x.path[: len(objects.path)] == objects.path for x in alike)
    return fields.is_unnamed_table(objects) and sum(map(fields.is_unnamed_table, among)) == 1


def describe(sample: object, key: object = None) -> Sample:
    """What can be told of one loaded sample, whose index is `key`."""
    return Layout(sample).read([sample])[0].samples()[0]._replace(key=key)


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
