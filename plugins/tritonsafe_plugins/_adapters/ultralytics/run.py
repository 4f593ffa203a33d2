"""What the user is told in a run of ultralytics: the names of its images, in its log."""

from __future__ import annotations

import logging
import re
import sys
import weakref
from types import FrameType
from typing import Any

import torch

from tritonsafe.plugin import count_boxes
from tritonsafe_kernels.errors import ignoring
from tritonsafe_plugins._adapters import logs
from tritonsafe_plugins._families import batches

#: The assigners that have looked for data sets, and the data sets that they found.
_checked: weakref.WeakSet[Any] = weakref.WeakSet()
_counts: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def _trainers_frames(package: str) -> list[FrameType]:
    names = ((frame, str(frame.f_globals.get("__name__"))) for frame in batches.callers())
    return [frame for frame, name in names if re.match(rf"{package}\..*engine\.trainer$", name)]


def _labelled(data_set: Any) -> dict[str, int]:
    if data_set not in _counts:
        labels = getattr(data_set, "labels", ())
        _counts[data_set] = {str(x["im_file"]): len(x["cls"]) for x in labels}
    return _counts[data_set]


def check_data_set(assigner: Any, module: str) -> None:
    """Each is checked once. A mosaic crops a faulty image, and may never show all its boxes."""
    if assigner in _checked:
        return
    _checked.add(assigner)
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_rank():
        return
    with ignoring(AttributeError, LookupError, TypeError):  # a fork's own labels
        for data_set in batches.data_sets(_trainers_frames(module.partition(".")[0])):
            if data_set in _checked:
                continue
            _checked.add(data_set)
            for label in data_set.labels:
                if count := len(label["cls"]):
                    count_boxes(count, label["im_file"])


def images(boxes: float) -> list[batches.Image]:
    for (batch,) in batches.variables("batch"):
        if isinstance(batch, dict) and "im_file" in batch:
            names = list(map(str, batch["im_file"]))
            counts = batch["batch_idx"].view(-1).long().cpu().bincount(minlength=len(names))
            samples = batches.about(boxes, list(zip(names, counts.tolist())))
            return [x for sample in samples for x in _sources(sample)] if boxes else samples
    return []


def _sources(sample: batches.Image) -> list[batches.Image]:
    for data_set in batches.data_sets(batches.callers()):
        if sample[0] in _labelled(data_set):
            return batches.unmixed(sample, _labelled(data_set))
    return [sample]


def log(package: str, record: logging.LogRecord) -> bool:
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
