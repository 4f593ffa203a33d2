"""The rows of maskrcnn_benchmark."""

from tritonsafe import Plugin, Replace
from tritonsafe_plugins.common import matching as common_matching
from tritonsafe_plugins.common import rows
from tritonsafe_plugins.maskrcnn_benchmark import matching, visual_genome

_MATCHING = [
    common_matching.patch(
        f"maskrcnn_benchmark.modeling.{target}",
        iou="boxlist_iou",
        matcher="self.proposal_matcher",
        match=matching.match,
        example=matching.example,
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
    reason="its loop overwrites gt_classes, so the second image fails",
    replacement=visual_genome.statistics,
    check=visual_genome.has_the_fault,
)

plugin = Plugin(
    "maskrcnn-benchmark",
    [*_MATCHING, _STATISTICS],
    needs=rows.needs_all(
        _MATCHING,
        but=[
            # Forks for scene graphs have moved it.
            (
                "FastRCNNLossComputation.match_targets_to_proposals",
                "FastRCNNSampling.match_targets_to_proposals",
            ),
            ("FastRCNNSampling.assign_label_to_proposals", None),
            ("MaskRCNNLossComputation.match_targets_to_proposals", None),
            ("KeypointRCNNLossComputation.match_targets_to_proposals", None),
        ],
    ),
)
