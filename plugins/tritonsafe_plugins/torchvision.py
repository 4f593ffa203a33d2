"""torchvision: anchor matching without the matrix, in the R-CNNs, RetinaNet and SSD."""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor

from tritonsafe import Fuse, Plugin, Replace
from tritonsafe.plugin import count_boxes, expect
from tritonsafe_plugins import _matching

_DETECTION = "torchvision.models.detection"
_MATCHER = f"{_DETECTION}._utils:Matcher"


def _match(iou: Callable[[Tensor, Tensor], Tensor], matcher: Any, boxes: Any, anchors: Any) -> Any:
    if not _matching.is_worth_fusing(boxes, anchors) or not boxes.shape[1] == anchors.shape[1] == 4:
        return NotImplemented
    _matching.require_stock(iou, "torchvision.ops.boxes:box_iou")
    call = type(matcher).__call__
    low_quality = "ties" if matcher.allow_low_quality_matches else None
    if type(matcher).__name__ == "SSDMatcher" and not low_quality:
        only = "__call__ arange device int64 max size super torch"
        _matching.require_stock(call, f"{_DETECTION}._utils:SSDMatcher.__call__", only)
        call, low_quality = type(matcher).__mro__[1].__call__, "first"
    _matching.require_stock(
        call,
        f"{_MATCHER}.__call__",
        only="BELOW_LOW_THRESHOLD BETWEEN_THRESHOLDS ValueError _assert allow_low_quality_matches "
        "clone high_threshold low_threshold max numel set_low_quality_matches_ shape torch",
    )
    _matching.require_stock(
        matcher.set_low_quality_matches_, f"{_MATCHER}.set_low_quality_matches_", "max torch where"
    )
    return _matching.match_indices(iou, matcher, iou, boxes, anchors, "torchvision", low_quality)


def _count(stock: Callable[..., Any], transform: Any, images: Any, targets: Any) -> Any:
    for target in (targets or ()) if transform.training else ():
        if isinstance(target, dict) and isinstance(target.get("boxes"), Tensor):
            count_boxes(target["boxes"].numel() // 4)
    return stock(transform, images, targets)


def _fuse(target: str, iou: str) -> Fuse:
    reason = "the boxes x anchors matrix of a crowded image overflows memory or nonzero"
    return Fuse(f"{_DETECTION}.{target}", reason, iou, "self.proposal_matcher", _match)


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
        ),
        Replace(
            f"{_DETECTION}.transform:GeneralizedRCNNTransform.forward",
            "labels that failed to load go unnoticed; this only counts boxes",
            _count,
            expect(params="self images targets"),
        ),
    ],
)
