"""What a data set's own lists say of a sample, without loading it.

Those of ultralytics, mmdet and detectron2 have its labels. Any other may have its file's name.
"""

from __future__ import annotations

import bisect
import os
from functools import partial
from typing import Any, Callable, Sequence

from torch.utils.data import ConcatDataset, Subset

from tritonsafe._data import file_lists
from tritonsafe._data.notes import class_range
from tritonsafe._data.samples import Sample, name_of
from tritonsafe_kernels.errors import ignoring

Reader = Callable[[int], Sample]

_OPENMMLAB = "mmengine", "mmdet", "mmyolo"


def _sample(record: dict[str, Any], ids: Any, boxes: Any) -> Sample:
    """Both frameworks keep wide and tall images apart."""
    width, height = record.get("width", 0), record.get("height", 0)
    sample = Sample(None, name_of(record), len(ids), class_range(ids), width * height)
    return sample._replace(shape=width > height, boxes=boxes)


def _ultralytics(data_set: Any, index: int) -> Sample:
    """With `rect`, each image belongs to a batch of one shape, which takes the place of its own."""
    label = data_set.labels[index]
    shape = tuple(data_set.batch_shapes[data_set.batch[index]]) if data_set.rect else None
    height, width = label.get("shape") or shape or (0, 0)
    ids = label["cls"]
    sample = Sample(None, str(label["im_file"]), len(ids), class_range(ids), int(height * width))
    return sample._replace(shape=shape, boxes=label.get("bboxes"))


def _mmdet(record: dict[str, Any]) -> Sample:
    kept = [x for x in record.get("instances", ()) if not x.get("ignore_flag")]
    return _sample(record, [x.get("bbox_label") for x in kept], [x.get("bbox") for x in kept])


def _mmdet2(data_set: Any, index: int) -> Sample:
    record = data_set.data_infos[index]
    path = os.path.join(data_set.img_prefix or "", record["filename"])
    found = data_set.get_ann_info(index)
    return _sample({**record, "img_path": path}, found["labels"], found.get("bboxes"))


def _detectron2(record: dict[str, Any]) -> Sample:
    found = record.get("annotations", ())
    return _sample(record, [x.get("category_id") for x in found], [x.get("bbox") for x in found])


def _joined(ends: list[int], readers: list[Any], index: int) -> Sample:
    part = bisect.bisect_right(ends, index)
    sample: Sample = readers[part](index - ([0, *ends][part]))
    return sample


def _wrapped(read: Reader | None, place_of: Callable[[int], int]) -> Reader | None:
    return None if read is None else lambda index: read(place_of(index))


def _package_of(data_set: Any, method: str) -> str:
    return str(getattr(getattr(type(data_set), method, None), "__module__", "")).partition(".")[0]


def _of_framework(data_set: Any) -> Reader | None:
    """It goes by whose `__getitem__` runs, since any other may map the indices in its own way."""
    package = _package_of(data_set, "__getitem__")
    method = getattr(type(data_set), "__getitem__", None)
    owner = getattr(method, "__qualname__", "").partition(".")[0]
    if package == "detectron2" and owner == "MapDataset":
        records = data_set._dataset
        is_plain = type(records).__name__ in ("DatasetFromList", "list")
        return (lambda index: _detectron2(records[index])) if is_plain else None
    if package in _OPENMMLAB and _package_of(data_set, "get_data_info") in _OPENMMLAB:
        return lambda index: _mmdet(data_set.get_data_info(index))
    if package == "mmdet" and owner in ("RepeatDataset", "MultiImageMixDataset"):
        return _wrapped(reader(data_set.dataset), lambda index: index % len(data_set.dataset))
    if package == "mmdet" and _package_of(data_set, "get_ann_info") == "mmdet":
        return partial(_mmdet2, data_set)
    if package == "ultralytics" and owner == "BaseDataset":
        return partial(_ultralytics, data_set) if type(vars(data_set)["labels"]) is list else None
    return None


def reader(data_set: Any, of_one: Callable[[Any], Reader | None] = _of_framework) -> Reader | None:
    """A function from an index to its sample's labels. It sees through torch's own wrappers."""
    method = getattr(type(data_set), "__getitem__", None)
    if method is Subset.__getitem__:
        return _wrapped(reader(data_set.dataset, of_one), lambda x: int(data_set.indices[x]))
    if method is ConcatDataset.__getitem__:
        readers = [reader(part, of_one) for part in data_set.datasets]
        return partial(_joined, data_set.cumulative_sizes, readers) if all(readers) else None
    return of_one(data_set)


def _labels_or_name(data_set: Any) -> Reader:
    if read := _of_framework(data_set):
        return read
    name_at = file_lists.namer(data_set)
    return lambda index: Sample(None, name_at and name_at(index))


def look_up(data_set: Any, keys: Sequence[Any]) -> list[Sample]:
    """Without their boxes, since these samples may outlive the data set."""
    with ignoring(Exception):  # a fork's own labels
        if read := reader(data_set, _labels_or_name):
            return [
                read(x)._replace(key=x, boxes=None) if type(x) is int else Sample(x) for x in keys
            ]
    return [Sample(key) for key in keys]
