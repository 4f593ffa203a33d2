"""The labels of its data sets, the names of the running images, and its log."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import weakref
from functools import partial
from typing import Any, Callable, Iterator

from tritonsafe.experimental import LabelReader, Labels, callers, ignoring, label_reader, variables
from tritonsafe_plugins.common import batches, logs
from tritonsafe_plugins.common.detr import notes
from tritonsafe_plugins.common.installed import Function

_WRAPPERS = "RepeatDataset", "MultiImageMixDataset"

_counts: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def _batch() -> list[batches.Image]:
    for (samples,) in variables("batch_data_samples"):
        return [(batches.name_of(x.metainfo), len(x.gt_instances)) for x in samples]
    for metas, boxes in variables("img_metas", "gt_bboxes"):  # mmdet 2
        if isinstance(boxes, (list, tuple)):
            return [(batches.name_of(meta), len(some)) for meta, some in zip(metas, boxes)]
    return []


def _labels_in(record: dict[str, Any]) -> Labels:
    """mmdet 3's."""
    kept = [x for x in batches.plain_list(record.get("instances")) if not x.get("ignore_flag")]
    classes, boxes = [x.get("bbox_label") for x in kept], [x.get("bbox") for x in kept]
    return batches.labels_of(record, classes, boxes)


def _labels_at(data_set: Any, index: int) -> Labels:
    if hasattr(data_set, "get_data_info"):
        return _labels_in(data_set.get_data_info(index))
    record, found = data_set.data_infos[index], data_set.get_ann_info(index)  # mmdet 2
    path = os.path.join(data_set.img_prefix or "", record["filename"])
    return batches.labels_of({**record, "img_path": path}, found["labels"], found.get("bboxes"))


def labels(data_set: Any, package: str) -> LabelReader | None:
    """It goes by whose `__getitem__` runs, since any other may map the indices in its own way."""
    packages = package, "mmengine", "mmyolo"
    if not batches.is_defined_in(data_set, "__getitem__", *packages):
        return None
    if batches.is_defined_in(data_set, "get_data_info", *packages):
        return partial(_labels_at, data_set)
    if batches.class_with(data_set, "__getitem__") in _WRAPPERS:
        read = label_reader(data_set.dataset)
        return None if read is None else lambda index: read(index % len(data_set.dataset))
    if batches.is_defined_in(data_set, "get_ann_info", package):
        return partial(_labels_at, data_set)
    return None


def _name_at(data_set: Any, index: int) -> str:
    """It reads no annotations, which in mmdet 2 may parse a file or run a subclass's code."""
    if batches.class_with(data_set, "__getitem__") in _WRAPPERS:
        return _name_at(data_set.dataset, index % len(data_set.dataset))
    if hasattr(data_set, "get_data_info"):
        return batches.name_of(data_set.get_data_info(index))
    return os.path.join(data_set.img_prefix or "", data_set.data_infos[index]["filename"])


def names(data_set: Any, package: str) -> Callable[[int], str] | None:
    return labels(data_set, package) and partial(_name_at, data_set)


def check_labels(records: Any) -> Any:
    """As a data set is built."""
    batches.check_labels(map(_labels_in, batches.plain_list(records)))
    return records


def check_coco(coco: Any) -> Any:
    """The same for mmdet 2."""
    images = coco.imgToAnns.items()
    batches.check_labels(Labels(coco.imgs[x]["file_name"], objects) for x, objects in images)
    return coco


def _parts(data_set: Any) -> list[Any]:
    """Those that it repeats, joins or mixes."""
    parts, inner = list(getattr(data_set, "datasets", ())), getattr(data_set, "dataset", None)
    return parts or ([] if inner is None else [inner])


def _mixes_images(data_set: Any) -> bool:
    pipeline = getattr(data_set, "pipeline", ())
    steps = getattr(pipeline, "transforms", pipeline)
    return any(hasattr(x, "get_indexes") for x in steps) or any(
        map(_mixes_images, _parts(data_set))
    )


def _all_labels(data_set: Any) -> Iterator[Labels]:
    if parts := _parts(data_set):
        return (sample for part in parts for sample in _all_labels(part))
    return (_labels_at(data_set, index) for index in range(len(data_set)))


def _sources(sample: batches.Image) -> list[batches.Image]:
    for data_set in filter(_mixes_images, batches.data_sets(callers())):
        if data_set not in _counts:
            _counts[data_set] = {}  # a data set that cannot be read is not tried again
            _counts[data_set] = {x.name: len(x.classes) for x in _all_labels(data_set)}
        return batches.source_of_mosaic(sample, _counts[data_set])
    return [sample]


def images(boxes: float) -> list[batches.Image]:
    for (sample,) in variables("results"):
        if isinstance(sample, dict) and "img_shape" in sample:  # it is in the loader
            return [(batches.name_of(sample), int(boxes))]
    for meta, _ in variables("img_meta", "rescale"):  # it is being predicted
        return [(batches.name_of(meta), int(boxes))]
    samples = batches.with_about(boxes, _batch())
    return [x for sample in samples for x in _sources(sample)] if boxes else samples


def explain_nan(
    stock: Function, assigner: Any, predicted: Any, truth: Any, *rest: Any, **extra: Any
) -> Any:
    """For `HungarianAssigner`, which is given one image."""
    try:
        return stock(assigner, predicted, truth, *rest, **extra)
    except ValueError as error:
        with ignoring(Exception):
            (meta,) = rest
            name = batches.name_of(meta) if {"img_path", "img_id"} & set(meta) else "this image"
            predictions = [x[None] for x in predicted.values()]
            notes.explain(error, predictions, [(name, truth.bboxes)], are_corners=True)
        raise


def log(record: logging.LogRecord, package: str) -> bool:
    logs.write_to_files(logs.handlers(package), record)  # mmdet 2
    kind = getattr(sys.modules.get("mmengine.logging"), "MMLogger", None)
    loggers = [x for x in getattr(kind, "_instance_dict", {}).values() if x.log_file]
    for logger in loggers[-1:]:
        rank = vars(record).get("tritonsafe_rank")
        if not rank or not all(map(logs.is_terminal, logger.handlers)):
            logs.write_to_files(logger.handlers, record)
        else:  # mmengine gives this rank no file, but a crowded image may be on any
            path = f"{logger.log_file}.rank{rank}"
            with contextlib.closing(logging.FileHandler(path, encoding="utf-8")) as handler:
                handler.setFormatter(logging.Formatter("%(asctime)s - %(levelname)s - %(message)s"))
                logs.write(handler, record)
    return False
