"""What the data sets of ultralytics, mmdet and detectron2 say of a sample without loading it."""

from __future__ import annotations

import bisect
import os
from functools import partial
from typing import Any, Callable

from torch.utils.data import ConcatDataset, Subset

from tritonsafe_plugins._families.batches import name_of
from tritonsafe_plugins._loading.samples import Sample, class_range

Reader = Callable[[int], Sample]


def _sample(record: dict[str, Any], ids: Any) -> Sample:
    """Both frameworks keep wide and tall images apart."""
    width, height = record.get("width", 0), record.get("height", 0)
    return Sample(None, name_of(record), len(ids), class_range(ids), width * height, width > height)


def _ultralytics(data_set: Any, index: int) -> Sample:
    """With `rect`, each image belongs to a batch of one shape, which takes the place of its own."""
    label = data_set.labels[index]
    shape = tuple(data_set.batch_shapes[data_set.batch[index]]) if data_set.rect else None
    height, width = label.get("shape") or shape or (0, 0)
    ids = label["cls"]
    return Sample(
        None, str(label["im_file"]), len(ids), class_range(ids), int(height * width), shape
    )


def _mmdet(record: dict[str, Any]) -> Sample:
    kept = (x for x in record.get("instances", ()) if not x.get("ignore_flag"))
    return _sample(record, [x.get("bbox_label") for x in kept])


def _mmdet2(data_set: Any, index: int) -> Sample:
    record = data_set.data_infos[index]
    path = os.path.join(data_set.img_prefix or "", record["filename"])
    return _sample({**record, "img_path": path}, data_set.get_ann_info(index)["labels"])


def _detectron2(record: dict[str, Any]) -> Sample:
    return _sample(record, [x.get("category_id") for x in record.get("annotations", ())])


def _joined(ends: list[int], readers: list[Any], index: int) -> Sample:
    part = bisect.bisect_right(ends, index)
    sample: Sample = readers[part](index - ([0, *ends][part]))
    return sample


def _wrapped(data_set: Any, place_of: Callable[[int], int]) -> Reader | None:
    read = reader(data_set)
    return None if read is None else lambda index: read(place_of(index))


def reader(data_set: Any) -> Reader | None:
    """It goes by whose `__getitem__` runs, since any other may map the indices in its own way."""
    method = getattr(type(data_set), "__getitem__", None)
    package = str(getattr(method, "__module__", "")).partition(".")[0]
    owner = getattr(method, "__qualname__", "").partition(".")[0]
    if method is Subset.__getitem__:
        return _wrapped(data_set.dataset, lambda index: int(data_set.indices[index]))
    if method is ConcatDataset.__getitem__:
        readers = list(map(reader, data_set.datasets))
        return partial(_joined, data_set.cumulative_sizes, readers) if all(readers) else None
    if package == "detectron2" and owner == "MapDataset":
        records = data_set._dataset
        is_plain = type(records).__name__ in ("DatasetFromList", "list")
        return (lambda index: _detectron2(records[index])) if is_plain else None
    if package in ("mmengine", "mmdet", "mmyolo") and hasattr(data_set, "get_data_info"):
        return lambda index: _mmdet(data_set.get_data_info(index))
    if package == "mmdet" and owner in ("RepeatDataset", "MultiImageMixDataset"):
        return _wrapped(data_set.dataset, lambda index: index % len(data_set.dataset))
    if package == "mmdet" and hasattr(data_set, "data_infos"):
        return partial(_mmdet2, data_set)
    if package == "ultralytics" and owner == "BaseDataset":
        return partial(_ultralytics, data_set)
    return None
