"""Anchor matching on `BoxList`s."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from tritonsafe.experimental import Example, KnownCode, Recognizer, Runner, Traits
from tritonsafe.plugin import count_boxes
from tritonsafe_plugins.common import matching
from tritonsafe_plugins.common.matching import MatchingCall


@dataclass(eq=False)
class BoxListCall(MatchingCall):
    pad = 1

    #: The `BoxList` in which the caller had the boxes.
    like: Any

    def overlaps(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        kind, size = type(self.like), self.like.size
        return super().overlaps(kind(boxes, size, "xyxy"), kind(anchors, size, "xyxy"))


def match_without_matrix(call: BoxListCall, _: Traits) -> Tensor:
    return matching.match_indices(call.owner, "maskrcnn_benchmark", call.boxes, call.anchors)


def _functions(call: BoxListCall) -> dict[str, Any]:
    return {"target": call.function, "area": call.like.area, "convert": call.like.convert}


_RUNNER: Runner[BoxListCall] = Runner(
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
    if boxes.size != anchors.size or type(boxes) is not type(anchors):
        return NotImplemented
    corners = boxes.convert("xyxy").bbox, anchors.convert("xyxy").bbox
    call = BoxListCall(iou, matcher, *corners, like=boxes)
    return _RUNNER.run(call, stock=lambda: matcher(iou(boxes, anchors)))


def example(stock: FunctionType) -> Example:
    iou = stock.__globals__["boxlist_iou"]
    matchers = importlib.import_module("...modeling.matcher", iou.__module__)
    kind = importlib.import_module("..bounding_box", iou.__module__).BoxList
    matcher, none = matchers.Matcher(0.7, 0.3, True), kind(torch.zeros(0, 4), (1, 1))
    return Example(_RUNNER, BoxListCall.example(iou, matcher, like=none))
