"""Anchor matching, which `torch.compile` can trace, and the boxes of each image."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe.plugin import count_boxes
from tritonsafe_kernels.errors import reraise_interruption
from tritonsafe_plugins.common.batches import plain_list
from tritonsafe_plugins.common.matching.algorithm import Matching, low_quality, match_indices

_is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)


class TensorMatching(Matching):
    table, unread = "torchvision:matching", "_log_api_usage_once _assert_has_ops box_convert"

    def __init__(self, iou: Any, matcher: Any) -> None:
        super().__init__(iou, matcher)
        # SSD writes each box to its best anchor, and two boxes may have the same one.
        # A GPU keeps either of them. Ours keeps the last, as a CPU does.
        self._has_arbitrary_ties = low_quality(matcher) == "first"

    def ours(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        return match_indices(self.owner, "torchvision", boxes, anchors)


def _has_fast_tier(iou: Any, kind: Any, allows_low_quality: bool) -> bool:
    """`torch.compile` runs this once, while it traces, and can give it classes but no instances."""
    try:
        matcher = object.__new__(kind)
        matcher.low_threshold, matcher.high_threshold = 0.3, 0.7
        matcher.allow_low_quality_matches = allows_low_quality
        return TensorMatching(iou, matcher).has_fast_tier()
    except Exception as error:
        reraise_interruption(error)
        return False


_has_fast_tier._dynamo_marked_constant = True  # type: ignore[attr-defined]


def match(iou: Callable[[Tensor, Tensor], Tensor], matcher: Any, boxes: Any, anchors: Any) -> Any:
    are_tensors = isinstance(boxes, Tensor) and isinstance(anchors, Tensor)
    if not (are_tensors and boxes.shape[1:] == anchors.shape[1:] == (4,)):
        return NotImplemented
    if not _is_compiling():
        return TensorMatching(iou, matcher)(boxes, anchors)
    # A size gate would make a crowded image compile the model again.
    if (
        boxes.numel() > 0
        and anchors.numel() > 0
        and "set_low_quality_matches_" not in matcher.__dict__
        and _has_fast_tier(iou, type(matcher), bool(matcher.allow_low_quality_matches))
    ):
        return match_indices(matcher, "torchvision", boxes, anchors)
    return NotImplemented


def count(stock: Callable[..., Any], transform: Any, images: Any, targets: Any) -> Any:
    for target in plain_list(targets) if transform.training else ():
        if type(target) is dict and isinstance(target.get("boxes"), Tensor):
            count_boxes(target["boxes"].numel() // 4)
    return stock(transform, images, targets)


def example(_: str, stock: Any) -> Matching:
    matchers, boxes = stock.__globals__["det_utils"], stock.__globals__["box_ops"]
    is_ssd = stock.__qualname__.startswith("SSD")
    matcher = matchers.SSDMatcher(0.5) if is_ssd else matchers.Matcher(0.7, 0.3, True)
    return TensorMatching(boxes.box_iou, matcher)
