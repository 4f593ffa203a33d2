"""detectron2: anchor matching, `nonzero` past INT_MAX, and its batch and log."""

from __future__ import annotations

import copy
import importlib
import logging
import math
from typing import Any, Callable

import torch
from torch import Tensor

import tritonsafe
from tritonsafe._dispatch import limits
from tritonsafe._dispatch.limits import LARGE_MASK
from tritonsafe.plugin import Mismatch, count_boxes, report_repair
from tritonsafe_plugins.common import batches, logs
from tritonsafe_plugins.common.matching import memory
from tritonsafe_plugins.common.matching.algorithm import Matching, low_quality


class BoxesMatching(Matching):
    table, need = "detectron2:matching", memory.DETECTRON2

    def __init__(self, iou: Any, matcher: Any, boxes: Any, anchors: Any) -> None:
        super().__init__(iou, matcher)
        self.given, self.columns = {"boxes": boxes, "anchors": anchors}, boxes.tensor.shape[-1]

    def code(self) -> dict[str, Any]:
        areas = {f"{name}.area": x.area for name, x in self.given.items() if self.columns == 4}
        return {**super().code(), **areas}

    def overlaps(self, boxes: Tensor, anchors: Tensor, *_: Any) -> Any:
        first, second = map(copy.copy, self.given.values())
        first.tensor, second.tensor = boxes, anchors
        return self.method(first, second)

    def _rotated_iou(self, boxes: Tensor, anchors: Tensor) -> Any:
        matrix = self.overlaps(boxes, anchors)
        return matrix.masked_fill_((matrix < 0) | (matrix == math.inf), math.nan)

    @torch.no_grad()
    def ours(self, boxes: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        if (self.owner.thresholds[0], self.owner.thresholds[-1]) != (-math.inf, math.inf):
            raise Mismatch("the matcher's thresholds do not run from -inf to inf")
        found = tritonsafe.match_boxes(
            boxes,
            anchors,
            thresholds=self.owner.thresholds[1:-1],
            labels=tuple(self.owner.labels),
            low_quality=low_quality(self.owner),
            iou=self._rotated_iou if self.columns == 5 else None,
        )
        if found.iou.sum().isnan():
            raise Mismatch("an overlap was not a number, which the stock matcher asserts against")
        return found.box, found.label


def match(iou: Callable[[Any, Any], Tensor], matcher: Any, boxes: Any, anchors: Any) -> Any:
    count_boxes(len(boxes))
    if not (hasattr(boxes, "tensor") and hasattr(anchors, "tensor")):
        return NotImplemented
    matching = BoxesMatching(iou, matcher, boxes, anchors)
    return matching(boxes.tensor, anchors.tensor, as_called=lambda: matcher(iou(boxes, anchors)))


def example(iou: str, stock: Any) -> Matching:
    function = stock.__globals__[iou]
    none = function.__globals__["RotatedBoxes" if "rotated" in iou else "Boxes"](torch.zeros(0))
    matchers = importlib.import_module("...matcher", stock.__module__)
    return BoxesMatching(function, matchers.Matcher([0.3, 0.7], [0, -1, 1], True), none, none)


def nonzero_tuple(stock: Callable[[Tensor], Any], x: Tensor) -> Any:
    if x.numel() <= LARGE_MASK:
        return stock(x)
    if limits.refuses_to_search(x):
        report_repair("nonzero", f"{tuple(x.shape)} has over INT_MAX elements; used 64-bit offsets")
    return tritonsafe.nonzero(x, as_tuple=True)


def check_labels(stock: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    records = stock(*args, **options)
    plain = batches.plain_list(records)
    batches.check_labels((batches.name_of(x), len(x.get("annotations", ()))) for x in plain)
    return records


def images(boxes: float) -> list[batches.Image]:
    for (record,) in batches.variables("input_per_image"):  # it is being predicted
        return [(batches.name_of(record), int(boxes))]
    for (inputs,) in batches.variables("batched_inputs"):
        return batches.about(boxes, [(batches.name_of(x), len(x["instances"])) for x in inputs])
    return []


def log(package: str, record: logging.LogRecord) -> bool:
    logs.write_to_files(logs.handlers(package), record)
    return False
