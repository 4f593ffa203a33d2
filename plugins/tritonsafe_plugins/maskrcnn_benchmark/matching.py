"""Anchor matching on `BoxList`s."""

from __future__ import annotations

import importlib
from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe.plugin import count_boxes
from tritonsafe_plugins.common.matching.algorithm import Matching, match_indices


class BoxListMatching(Matching):
    table, pad = "maskrcnn_benchmark:matching", 1

    def __init__(self, iou: Any, matcher: Any, like: Any) -> None:
        super().__init__(iou, matcher)
        self.like = like

    def code(self) -> dict[str, Any]:
        return {**super().code(), "area": self.like.area, "convert": self.like.convert}

    def overlaps(self, boxes: Tensor, anchors: Tensor, *_: Any) -> Any:
        return self.method(*(type(self.like)(x, self.like.size, "xyxy") for x in (boxes, anchors)))

    def ours(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        return match_indices(self.owner, "maskrcnn_benchmark", boxes, anchors)


def match(iou: Callable[[Any, Any], Tensor], matcher: Any, boxes: Any, anchors: Any) -> Any:
    count_boxes(len(boxes))
    if boxes.size != anchors.size or type(boxes) is not type(anchors):
        return NotImplemented
    corners = boxes.convert("xyxy").bbox, anchors.convert("xyxy").bbox
    return BoxListMatching(iou, matcher, boxes)(
        *corners, as_called=lambda: matcher(iou(boxes, anchors))
    )


def example(iou: str, stock: Any) -> Matching:
    function = stock.__globals__[iou]
    matchers = importlib.import_module("...modeling.matcher", function.__module__)
    none = importlib.import_module("..bounding_box", function.__module__).BoxList(
        torch.zeros(0, 4), (1, 1)
    )
    return BoxListMatching(function, matchers.Matcher(0.7, 0.3, True), none)
