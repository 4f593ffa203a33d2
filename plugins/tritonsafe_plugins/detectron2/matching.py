"""Anchor matching on `Boxes` and `RotatedBoxes`, and `nonzero` past INT_MAX."""

from __future__ import annotations

import copy
import importlib
import math
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Callable

import torch
from torch import Tensor

import tritonsafe
from tritonsafe.experimental import Example, KnownCode, Recognizer, Runner, Traits, limits
from tritonsafe.plugin import Mismatch, count_boxes, report_repair
from tritonsafe_plugins.common import matching, memory
from tritonsafe_plugins.common.matching import MatchingCall


@dataclass(eq=False)
class BoxesCall(MatchingCall):
    model = memory.DETECTRON2_MATCHER

    #: The objects in which the caller had the boxes and the anchors.
    like_boxes: Any
    like_anchors: Any

    @property
    def columns(self) -> int:
        return int(self.like_boxes.tensor.shape[-1])

    def overlaps(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        first, second = copy.copy(self.like_boxes), copy.copy(self.like_anchors)
        first.tensor, second.tensor = boxes, anchors
        return super().overlaps(first, second)


@torch.no_grad()
def match_without_matrix(call: BoxesCall, _: Traits) -> tuple[Tensor, Tensor]:
    """`(anchors,)` each: its box, and its band's label."""
    matcher = call.owner
    if (matcher.thresholds[0], matcher.thresholds[-1]) != (-math.inf, math.inf):
        raise Mismatch("the matcher's thresholds do not run from -inf to inf")

    def rotated_iou(boxes: Tensor, anchors: Tensor) -> Tensor:
        matrix = call.overlaps(boxes, anchors)
        return matrix.masked_fill_((matrix < 0) | (matrix == math.inf), math.nan)

    found = tritonsafe.match_boxes(
        call.boxes,
        call.anchors,
        thresholds=matcher.thresholds[1:-1],
        labels=tuple(matcher.labels),
        low_quality=matching.low_quality(matcher),
        iou=rotated_iou if call.columns == 5 else None,
    )
    if found.iou.sum().isnan():
        raise Mismatch("an overlap was not a number, which the stock matcher asserts against")
    return found.box, found.label


def _functions(call: BoxesCall) -> dict[str, Any]:
    found: dict[str, Any] = {"target": call.function}
    if call.columns == 4:
        found.update({"boxes.area": call.like_boxes.area, "anchors.area": call.like_anchors.area})
    return found


_RUNNER: Runner[BoxesCall] = Runner(
    implementations=[match_without_matrix],
    rescue=matching.match_by_anchors,
    recognizer=Recognizer(
        known=KnownCode(__name__, "matching"),
        functions=_functions,
        methods=matching.MATCHER_METHODS,
        settings=matching.thresholds,
        probes=matching.probes,
    ),
)


def match(iou: FunctionType, matcher: Any, boxes: Any, anchors: Any) -> Any:
    count_boxes(len(boxes))
    if not (hasattr(boxes, "tensor") and hasattr(anchors, "tensor")):
        return NotImplemented
    call = BoxesCall(iou, matcher, boxes.tensor, anchors.tensor, boxes, anchors)
    return _RUNNER.run(call, stock=lambda: matcher(iou(boxes, anchors)))


def example(stock: FunctionType, iou: str) -> Example:
    function = stock.__globals__[iou]
    none = function.__globals__["RotatedBoxes" if "rotated" in iou else "Boxes"](torch.zeros(0))
    matchers = importlib.import_module("...matcher", stock.__module__)
    matcher = matchers.Matcher([0.3, 0.7], [0, -1, 1], True)
    call = BoxesCall.example(function, matcher, like_boxes=none, like_anchors=none)
    return Example(_RUNNER, call)


def nonzero_tuple(stock: Callable[[Tensor], Any], x: Tensor) -> tuple[Tensor, ...]:
    if x.numel() <= limits.LARGE_MASK:
        return stock(x)
    if limits.refuses_to_search(x):
        report_repair("nonzero", f"{tuple(x.shape)} has over INT_MAX elements; used 64-bit offsets")
    return tritonsafe.nonzero(x, as_tuple=True)
