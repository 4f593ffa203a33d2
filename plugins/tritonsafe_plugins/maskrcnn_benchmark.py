"""maskrcnn_benchmark and its forks: anchor matching, and the relaug fork's statistics."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from tritonsafe import Fuse, Plugin, Replace
from tritonsafe.plugin import count_boxes
from tritonsafe_plugins._adapters.maskrcnn_benchmark import visual_genome
from tritonsafe_plugins._families.matching import algorithm as _matching

#: Every version of maskrcnn-benchmark, Scene-Graph-Benchmark and relaug.
_KNOWN = {
    "iou": "ea7e2be159 0e814a7354",
    "area": "edfd280fc7 ced86ae6af aabaa72eb1",
    "convert": "e0de737582",
    "Matcher.__call__": "3e5bea2e07 caae56adb9",
    "set_low_quality_matches_": "d665e64ecb",
}


class _Matching(_matching.IndexMatching):
    known, rules, pad = _KNOWN, "maskrcnn_benchmark", 1

    def __init__(self, iou: Any, matcher: Any, like: Any) -> None:
        super().__init__(iou, matcher)
        self.like = like

    def code(self) -> dict[str, Any]:
        return {**super().code(), "area": self.like.area, "convert": self.like.convert}

    def overlaps(self, boxes: Tensor, anchors: Tensor, *_: Any) -> Any:
        return self.iou(*(type(self.like)(x, self.like.size, "xyxy") for x in (boxes, anchors)))


def _match(iou: Callable[[Any, Any], Tensor], matcher: Any, boxes: Any, anchors: Any) -> Any:
    count_boxes(len(boxes))
    if boxes.size != anchors.size or type(boxes) is not type(anchors):
        return NotImplemented
    corners = boxes.convert("xyxy").bbox, anchors.convert("xyxy").bbox
    return _Matching(iou, matcher, boxes)(*corners, as_called=lambda: matcher(iou(boxes, anchors)))


def _example(stock: Any) -> _Matching:
    from maskrcnn_benchmark.modeling.matcher import Matcher
    from maskrcnn_benchmark.structures.bounding_box import BoxList

    none = BoxList(torch.zeros(0, 4), (1, 1))
    return _Matching(stock.__globals__["boxlist_iou"], Matcher(0.7, 0.3, True), none)


def _fuse(target: str) -> Fuse:
    target, matcher = f"maskrcnn_benchmark.modeling.{target}", "self.proposal_matcher"
    return Fuse(
        target,
        _matching.CROWDED,
        "boxlist_iou",
        matcher,
        _match,
        under_compile="break",
        substitute=_example,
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
    needs=[
        "RPNLossComputation.match_targets_to_anchors",
        # Forks for scene graphs have moved it.
        (
            "FastRCNNLossComputation.match_targets_to_proposals",
            "FastRCNNSampling.match_targets_to_proposals",
        ),
        ("FastRCNNSampling.assign_label_to_proposals", None),
        ("MaskRCNNLossComputation.match_targets_to_proposals", None),
        ("KeypointRCNNLossComputation.match_targets_to_proposals", None),
    ],
)
