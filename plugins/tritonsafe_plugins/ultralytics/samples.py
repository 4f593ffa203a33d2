"""The labels of its data sets, the names of the running images, and its log."""

from __future__ import annotations

import logging
import re
import sys
import weakref
from functools import partial
from types import FrameType
from typing import Any, Callable, Iterator

from torch.utils.data import Dataset

from tritonsafe.experimental import LabelReader, Labels, callers, scopes
from tritonsafe_plugins.common import batches, logs
from tritonsafe_plugins.common.installed import Function

_counts: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def _trainers_frames(package: str) -> list[FrameType]:
    names = ((frame, str(frame.f_globals.get("__name__"))) for frame in callers())
    return [frame for frame, name in names if re.match(rf"{package}\..*engine\.trainer$", name)]


def _labels_at(data_set: Any, index: int) -> Labels:
    """With `rect`, each image belongs to a batch of one shape, which takes the place of its own."""
    label, shape = data_set.labels[index], None
    if vars(data_set).get("rect"):
        shape = tuple(data_set.batch_shapes[data_set.batch[index]])
    own = label.get("shape")  # a subclass may give an array, or the channels too
    height, width = (shape or (0, 0)) if own is None else own[:2]
    name, pixels = str(label["im_file"]), int(height * width)
    return Labels(name, label["cls"], label.get("bboxes"), pixels, group=shape)


def _all_labels(data_set: Any) -> Iterator[Labels]:
    count = len(batches.plain_list(vars(data_set).get("labels")))
    return (_labels_at(data_set, index) for index in range(count))


def labels(data_set: Any, package: str) -> LabelReader | None:
    """A subclass with a `__getitem__` of its own may map the indices in its own way."""
    is_stock = (
        batches.is_defined_in(data_set, "__getitem__", package)
        and batches.class_with(data_set, "__getitem__") == "BaseDataset"
        and type(vars(data_set)["labels"]) is list
    )
    return partial(_labels_at, data_set) if is_stock else None


def names(data_set: Any, package: str) -> Callable[[int], str] | None:
    is_known = labels(data_set, package) is not None
    return (lambda index: str(data_set.labels[index]["im_file"])) if is_known else None


def check_labels(stock: Function, data_set: Any, /, *args: Any, **options: Any) -> None:
    """As a data set is built. A mosaic crops a faulty image, and may never show all its boxes."""
    stock(data_set, *args, **options)
    batches.check_labels(_all_labels(data_set))


def _labelled(data_set: Any) -> dict[str, int]:
    if data_set not in _counts:
        _counts[data_set] = {x.name: len(x.classes) for x in _all_labels(data_set)}
    return _counts[data_set]


def images(boxes: float) -> list[batches.Image]:
    """The nearest caller that has a batch, a sample in the loader, or an image to predict."""
    for found in scopes("batch", "labels", "img_path", "i", "self"):
        if isinstance(found.get("img_path"), str):
            return [(found["img_path"], int(boxes))]
        for x in (found.get("batch"), found.get("labels")):
            if isinstance(x, dict) and "im_file" in x:
                samples = batches.with_about(boxes, _samples(x, boxes))
                return [one for sample in samples for one in _sources(sample)] if boxes else samples
        predicted = getattr(found.get("self"), "__dict__", {}).get("batch")
        if isinstance(predicted, tuple) and "i" in found:
            return [(predicted[0][found["i"]], int(boxes))]
    return []


def _samples(batch: dict[str, Any], boxes: float) -> list[batches.Image]:
    if isinstance(batch["im_file"], str):  # the loader may have taken its labels out
        return [(batch["im_file"], len(batch["cls"]) if "cls" in batch else int(boxes))]
    names = list(map(str, batch["im_file"]))
    counts = batch["batch_idx"].view(-1).long().cpu().bincount(minlength=len(names))
    return list(zip(names, counts.tolist()))


def _sources(sample: batches.Image) -> list[batches.Image]:
    owners = (found["self"] for found in scopes("self"))
    loading = [x for x in owners if issubclass(type(x), Dataset)]
    for data_set in (*loading, *batches.data_sets(callers())):
        if sample[0] in _labelled(data_set):
            return batches.source_of_mosaic(sample, _labelled(data_set))
    return [sample]


def log(record: logging.LogRecord, package: str) -> bool:
    """It has no log file unless the user adds one, so its log is its standard output.

    That is used only in training, since a program that predicts may print its results there.
    """
    utils = sys.modules.get(f"{package}.utils") or sys.modules.get(f"{package}.yolo.utils")
    logger = getattr(utils, "LOGGER", None)
    if logger is None:
        return False
    logs.write_to_files(logger.handlers, record)
    # ultralytics keeps its other ranks quiet, but a crowded image may be on any of them.
    is_wanted = logger.isEnabledFor(record.levelno) or vars(record).get("tritonsafe_rank")
    terminal = next(filter(logs.is_terminal, logger.handlers), None)
    if terminal is None or not (is_wanted and _trainers_frames(package)):
        return False
    logs.write(terminal, record)
    return True
