"""torchvision: anchor matching without the matrix, in the R-CNNs, RetinaNet and SSD."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe import Fuse, Plugin, Replace
from tritonsafe.plugin import count_boxes, expect
from tritonsafe_plugins import _matching

_DETECTION = "torchvision.models.detection"
_MATCHER = f"{_DETECTION}._utils:Matcher"

#: Under autocast the anchors are in half precision.
_WIDENED_TO_FLOAT32 = (torch.float32, torch.float16, torch.bfloat16)

_is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)


def _recognise(iou: Any, matcher: Any) -> tuple[_matching.Matcher, _matching.Matcher]:
    _matching.require_stock(iou, "torchvision.ops.boxes:box_iou")
    call = type(matcher).__call__
    if _low_quality(matcher) == "first":
        only = "__call__ arange device int64 max size super torch"
        _matching.require_stock(call, f"{_DETECTION}._utils:SSDMatcher.__call__", only)
        call = type(matcher).__mro__[1].__call__
    _matching.require_stock(
        call,
        f"{_MATCHER}.__call__",
        only="BELOW_LOW_THRESHOLD BETWEEN_THRESHOLDS ValueError _assert allow_low_quality_matches "
        "clone high_threshold low_threshold max numel set_low_quality_matches_ shape torch",
    )
    _matching.require_stock(
        matcher.set_low_quality_matches_, f"{_MATCHER}.set_low_quality_matches_", "max torch where"
    )
    return _matching.checked_indices(iou, matcher, iou, "torchvision", _low_quality(matcher))


def _low_quality(matcher: Any) -> str | None:
    if matcher.allow_low_quality_matches:
        return "ties"
    return "first" if type(matcher).__name__ == "SSDMatcher" else None


def _is_stock(iou: Any, kind: Any, allows_low_quality: bool) -> bool:
    """`torch.compile` runs this once, while it traces, and can give it classes but no instances."""
    try:
        matcher = object.__new__(kind)
        matcher.low_threshold, matcher.high_threshold = 0.3, 0.7
        matcher.allow_low_quality_matches = allows_low_quality
        _recognise(iou, matcher)
    except Exception:
        return False
    return True


_is_stock._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _match_in_graph(iou: Any, matcher: Any, boxes: Any, anchors: Any) -> Any:
    """It has no size gate, which would make a crowded image compile the model again."""
    if not (
        boxes.dim() == anchors.dim() == 2
        and boxes.shape[1] == anchors.shape[1] == 4
        and boxes.numel() > 0
        and anchors.numel() > 0
        and "set_low_quality_matches_" not in matcher.__dict__
        and _is_stock(iou, type(matcher), bool(matcher.allow_low_quality_matches))
    ):
        return NotImplemented
    boxes, anchors = boxes.detach(), anchors.detach()
    return _matching.match_indices(matcher, "torchvision", _low_quality(matcher), boxes, anchors)[0]


def _match(iou: Callable[[Tensor, Tensor], Tensor], matcher: Any, boxes: Any, anchors: Any) -> Any:
    if _is_compiling():
        return _match_in_graph(iou, matcher, boxes, anchors)
    if not _matching.is_worth_fusing(boxes, anchors) or not boxes.shape[1] == anchors.shape[1] == 4:
        return NotImplemented
    ours, stock = _recognise(iou, matcher)
    is_float32 = boxes.dtype == torch.float32 and anchors.dtype in _WIDENED_TO_FLOAT32
    found = _matching.stock_while_it_fits(
        lambda: matcher(iou(boxes, anchors)), boxes, anchors, is_float32
    )
    return _matching.run(ours, stock, boxes, anchors)[0] if found is None else found


def _count(stock: Callable[..., Any], transform: Any, images: Any, targets: Any) -> Any:
    for target in (targets or ()) if transform.training else ():
        if isinstance(target, dict) and isinstance(target.get("boxes"), Tensor):
            count_boxes(target["boxes"].numel() // 4)
    return stock(transform, images, targets)


def _fuse(target: str, iou: str) -> Fuse:
    reason = "the boxes x anchors matrix of a crowded image overflows memory or nonzero"
    return Fuse(
        f"{_DETECTION}.{target}",
        reason,
        iou,
        "self.proposal_matcher",
        _match,
        under_compile="trace",
    )


plugin = Plugin(
    "torchvision",
    [
        _fuse("rpn:RegionProposalNetwork.assign_targets_to_anchors", "self.box_similarity"),
        _fuse("roi_heads:RoIHeads.assign_targets_to_proposals", "box_ops.box_iou"),
        _fuse("retinanet:RetinaNet.compute_loss", "box_ops.box_iou"),
        _fuse("ssd:SSD.forward", "box_ops.box_iou"),
        Replace(
            f"{_MATCHER}.set_low_quality_matches_",
            "nonzero fails on a ready matrix of over INT_MAX elements",
            _matching.in_row_chunks,
            expect(params="self matches all_matches match_quality_matrix", only="max torch where"),
            under_compile="break",
        ),
        Replace(
            f"{_DETECTION}.transform:GeneralizedRCNNTransform.forward",
            "labels that failed to load go unnoticed; this only counts boxes",
            _count,
            expect(params="self images targets"),
        ),
    ],
)
