"""What the user is told in a run of mmdet: the names of its images, in its log."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import weakref
from typing import Any, Iterator

from tritonsafe_kernels.errors import ignoring
from tritonsafe_plugins.common import batches, logs
from tritonsafe_plugins.common.detr import notes

_counts: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def _batch() -> list[batches.Image]:
    for (samples,) in batches.variables("batch_data_samples"):
        return [(batches.name_of(x.metainfo), len(x.gt_instances)) for x in samples]
    for metas, boxes in batches.variables("img_metas", "gt_bboxes"):  # mmdet 2
        if isinstance(boxes, (list, tuple)):
            return [(batches.name_of(meta), len(some)) for meta, some in zip(metas, boxes)]
    return []


def _labelled(info: dict[str, Any]) -> batches.Image:
    instances = batches.plain_list(info.get("instances"))
    return batches.name_of(info), sum(not x.get("ignore_flag") for x in instances)


def check_labels(infos: Any) -> Any:
    """As a data set is built."""
    batches.check_labels(map(_labelled, batches.plain_list(infos)))
    return infos


def check_coco(coco: Any) -> Any:
    """The same for mmdet 2."""
    batches.check_labels((coco.imgs[x]["file_name"], len(y)) for x, y in coco.imgToAnns.items())
    return coco


def _parts(data_set: Any) -> list[Any]:
    """Those that it repeats, joins or mixes."""
    return list(getattr(data_set, "datasets", ())) or [
        x for x in [getattr(data_set, "dataset", None)] if x is not None
    ]


def _mixes_images(data_set: Any) -> bool:
    pipeline = getattr(data_set, "pipeline", ())
    steps = getattr(pipeline, "transforms", pipeline)
    return any(hasattr(x, "get_indexes") for x in steps) or any(
        map(_mixes_images, _parts(data_set))
    )


def _annotations(data_set: Any) -> Iterator[batches.Image]:
    if parts := _parts(data_set):
        yield from (image for part in parts for image in _annotations(part))
    elif hasattr(data_set, "get_data_info"):
        yield from map(_labelled, map(data_set.get_data_info, range(len(data_set))))
    else:  # mmdet 2
        for number, info in enumerate(data_set.data_infos):
            path = os.path.join(data_set.img_prefix or "", info["filename"])
            yield path, len(data_set.get_ann_info(number)["bboxes"])


def _sources(sample: batches.Image) -> list[batches.Image]:
    for data_set in filter(_mixes_images, batches.data_sets(batches.callers())):
        if data_set not in _counts:
            _counts[data_set] = {}  # a data set that cannot be read is not tried again
            _counts[data_set] = dict(_annotations(data_set))
        return batches.unmixed(sample, _counts[data_set])
    return [sample]


def images(boxes: float) -> list[batches.Image]:
    for (sample,) in batches.variables("results"):
        if isinstance(sample, dict) and "img_shape" in sample:  # it is in the loader
            return [(batches.name_of(sample), int(boxes))]
    for meta, _ in batches.variables("img_meta", "rescale"):  # it is being predicted
        return [(batches.name_of(meta), int(boxes))]
    samples = batches.about(boxes, _batch())
    return [x for sample in samples for x in _sources(sample)] if boxes else samples


def explain_nan(
    stock: Any, assigner: Any, predicted: Any, truth: Any, *rest: Any, **extra: Any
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


def log(package: str, record: logging.LogRecord) -> bool:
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
