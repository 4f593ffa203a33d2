"""maskrcnn_benchmark and its forks: anchor matching, and the relaug fork's statistics."""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor

from tritonsafe import Fuse, Plugin, Replace
from tritonsafe.plugin import count_boxes
from tritonsafe_plugins import _matching
from tritonsafe_plugins.maskrcnn_benchmark import visual_genome

_MATCHER = "maskrcnn_benchmark.modeling.matcher:Matcher"


def _match(iou: Callable[[Any, Any], Tensor], matcher: Any, boxes: Any, anchors: Any) -> Any:
    count_boxes(len(boxes))
    if boxes.size != anchors.size or not _matching.is_worth_fusing(boxes.bbox, anchors.bbox):
        return NotImplemented
    _matching.require_stock(iou, "maskrcnn_benchmark.structures.boxlist_ops:boxlist_iou")
    _matching.require_stock(
        type(matcher).__call__,
        f"{_MATCHER}.__call__",
        only="BELOW_LOW_THRESHOLD BETWEEN_THRESHOLDS Matcher ValueError allow_low_quality_matches "
        "clone high_threshold low_threshold max numel set_low_quality_matches_ shape",
    )
    _matching.require_stock(
        matcher.set_low_quality_matches_,
        f"{_MATCHER}.set_low_quality_matches_",
        only="max nonzero torch where",
    )

    def of_tensors(*tensors: Tensor) -> Tensor:
        return iou(*(type(boxes)(x, boxes.size, mode="xyxy") for x in tensors))

    corners = boxes.convert("xyxy").bbox, anchors.convert("xyxy").bbox
    low_quality = "ties" if matcher.allow_low_quality_matches else None
    ours, stock = _matching.checked_indices(
        of_tensors, matcher, iou, "maskrcnn_benchmark", low_quality
    )
    found = _matching.stock_while_it_fits(
        lambda: matcher(iou(boxes, anchors)), *corners, suits_kernel=True
    )
    return _matching.run(ours, stock, *corners)[0] if found is None else found


def _fuse(target: str) -> Fuse:
    reason = "the boxes x anchors matrix of a crowded image overflows memory or nonzero"
    target = f"maskrcnn_benchmark.modeling.{target}"
    return Fuse(
        target, reason, "boxlist_iou", "self.proposal_matcher", _match, under_compile="break"
    )


plugin = Plugin(
    "maskrcnn-benchmark",
    [
        _fuse("rpn.loss:RPNLossComputation.match_targets_to_anchors"),
        _fuse("roi_heads.box_head.loss:FastRCNNLossComputation.match_targets_to_proposals"),
        _fuse("roi_heads.box_head.sampling:FastRCNNSampling.match_targets_to_proposals"),
        _fuse("roi_heads.box_head.sampling:FastRCNNSampling.assign_label_to_proposals"),
        _fuse("roi_heads.mask_head.loss:MaskRCNNLossComputation.match_targets_to_proposals"),
        _fuse(
            "roi_heads.keypoint_head.loss:KeypointRCNNLossComputation.match_targets_to_proposals"
        ),
        Replace(
            "maskrcnn_benchmark.data.datasets.visual_genome:VGDataset.get_VG_statistics",
            "its loop overwrites gt_classes, so the second image fails",
            visual_genome.statistics,
            visual_genome.has_the_fault,
        ),
    ],
)
