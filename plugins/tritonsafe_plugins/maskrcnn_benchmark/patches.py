"""maskrcnn_benchmark and its forks: anchor matching, and the relaug fork's statistics."""

from tritonsafe import Plugin, Replace
from tritonsafe_plugins import later, matching, needs

_MATCHING = [
    matching(
        f"maskrcnn_benchmark.modeling.{target}",
        "maskrcnn_benchmark.matching",
        iou="boxlist_iou",
        matcher="self.proposal_matcher",
    )
    for target in (
        "rpn.loss:RPNLossComputation.match_targets_to_anchors",
        "roi_heads.box_head.loss:FastRCNNLossComputation.match_targets_to_proposals",
        "roi_heads.box_head.sampling:FastRCNNSampling.match_targets_to_proposals",
        "roi_heads.box_head.sampling:FastRCNNSampling.assign_label_to_proposals",
        "roi_heads.mask_head.loss:MaskRCNNLossComputation.match_targets_to_proposals",
        "roi_heads.keypoint_head.loss:KeypointRCNNLossComputation.match_targets_to_proposals",
    )
]

_STATISTICS = Replace(
    "maskrcnn_benchmark.data.datasets.visual_genome:VGDataset.get_VG_statistics",
    "its loop overwrites gt_classes, so the second image fails",
    later("maskrcnn_benchmark.visual_genome:statistics"),
    later("maskrcnn_benchmark.visual_genome:has_the_fault"),
)

plugin = Plugin(
    "maskrcnn-benchmark",
    [*_MATCHING, _STATISTICS],
    needs=needs(
        _MATCHING,
        # Forks for scene graphs have moved it.
        "FastRCNNLossComputation.match_targets_to_proposals|"
        "FastRCNNSampling.match_targets_to_proposals",
        "FastRCNNSampling.assign_label_to_proposals|",
        "MaskRCNNLossComputation.match_targets_to_proposals|",
        "KeypointRCNNLossComputation.match_targets_to_proposals|",
    ),
)
