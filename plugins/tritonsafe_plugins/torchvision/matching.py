"""Anchor matching, which `torch.compile` can trace, and the boxes of each image."""

from __future__ import annotations

from types import FunctionType
from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe.experimental import (
    Example,
    KnownCode,
    Recognizer,
    Runner,
    Traits,
    reraise_interruption,
)
from tritonsafe.plugin import count_boxes
from tritonsafe_plugins.common import matching
from tritonsafe_plugins.common.batches import plain_list
from tritonsafe_plugins.common.installed import bare_instance
from tritonsafe_plugins.common.matching import MatchingCall, match_indices

_is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)


class TensorCall(MatchingCall):
    def has_arbitrary_ties(self) -> bool:
        """SSD writes each box to its best anchor, and two boxes may have the same one.

        A GPU keeps either of them. Ours keeps the last, as a CPU does.
        """
        return matching.low_quality(self.owner) == "first"


def match_without_matrix(call: TensorCall, _: Traits) -> Tensor:
    return match_indices(call.owner, "torchvision", call.boxes, call.anchors)


_RUNNER: Runner[TensorCall] = Runner(
    implementations=[match_without_matrix],
    rescue=matching.match_by_anchors,
    recognizer=Recognizer(
        known=KnownCode(__name__, "matching"),
        methods=matching.MATCHER_METHODS,
        settings=matching.thresholds,
        ignored=("_log_api_usage_once", "_assert_has_ops", "box_convert"),
        probes=matching.probes,
    ),
)


def _has_fast_tier(iou: Any, kind: Any, allows_low_quality: bool) -> bool:
    """`torch.compile` runs this once, while it traces, and can give it classes but no instances."""
    try:
        matcher = bare_instance(
            kind,
            low_threshold=0.3,
            high_threshold=0.7,
            allow_low_quality_matches=allows_low_quality,
        )
        return _RUNNER.has_fast_tier(TensorCall.example(iou, matcher))
    except Exception as error:
        reraise_interruption(error)
        return False


_has_fast_tier._dynamo_marked_constant = True  # type: ignore[attr-defined]


def match(iou: FunctionType, matcher: Any, boxes: Any, anchors: Any) -> Any:
    are_tensors = isinstance(boxes, Tensor) and isinstance(anchors, Tensor)
    if not (are_tensors and boxes.shape[1:] == anchors.shape[1:] == (4,)):
        return NotImplemented
    if not _is_compiling():
        return _RUNNER.run(TensorCall(iou, matcher, boxes, anchors))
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


def example(stock: FunctionType) -> Example:
    matchers, boxes = stock.__globals__["det_utils"], stock.__globals__["box_ops"]
    is_ssd = stock.__qualname__.startswith("SSD")
    matcher = matchers.SSDMatcher(0.5) if is_ssd else matchers.Matcher(0.7, 0.3, True)
    return Example(_RUNNER, TensorCall.example(boxes.box_iou, matcher))
