"""The labels of its data sets, the names of the running images, and its log."""

from __future__ import annotations

import logging
from typing import Any

from tritonsafe.experimental import LabelReader, Labels, variables
from tritonsafe_plugins.common import batches, logs
from tritonsafe_plugins.common.installed import Function


def _labels_in(record: dict[str, Any]) -> Labels:
    objects = batches.plain_list(record.get("annotations"))
    classes, boxes = [x.get("category_id") for x in objects], [x.get("bbox") for x in objects]
    return batches.labels_of(record, classes, boxes)


def labels(data_set: Any, package: str) -> LabelReader | None:
    is_stock = (
        batches.is_defined_in(data_set, "__getitem__", package)
        and batches.class_with(data_set, "__getitem__") == "MapDataset"
        and type(data_set._dataset).__name__ in ("DatasetFromList", "list")
    )
    return (lambda index: _labels_in(data_set._dataset[index])) if is_stock else None


def check_labels(stock: Function, /, *args: Any, **options: Any) -> Any:
    records = stock(*args, **options)
    batches.check_labels(map(_labels_in, batches.plain_list(records)))
    return records


def images(boxes: float) -> list[batches.Image]:
    for (record,) in variables("input_per_image"):  # it is being predicted
        return [(batches.name_of(record), int(boxes))]
    for (inputs,) in variables("batched_inputs"):
        batch = [(batches.name_of(x), len(x["instances"])) for x in inputs]
        return batches.with_about(boxes, batch)
    return []


def log(record: logging.LogRecord, package: str) -> bool:
    logs.write_to_files(logs.handlers(package), record)
    return False
