"""A stand-in. See ../../../../README.md."""

from maskrcnn_benchmark.structures.bounding_box import BoxList
from maskrcnn_benchmark.structures.boxlist_ops import boxlist_iou


class RPNLossComputation:
    def match_targets_to_anchors(self, anchor, target):
        overlaps = boxlist_iou(target, anchor)
        owners = self.proposal_matcher(overlaps)
        matched = BoxList(target.bbox[owners.clamp(min=0)], target.size)
        matched.extra_fields = {"matched_idxs": owners}
        return matched
