"""torchvision: anchor matching in the R-CNNs, RetinaNet, SSD and FCOS, and `batched_nms`."""

from tritonsafe import Plugin, Replace
from tritonsafe._patches.expect import expect
from tritonsafe_plugins import ONLY_COUNTS, adapted, in_row_chunks, later, matching, needs

_HOME = "torchvision.models.detection"

_IOUS = {
    "rpn:RegionProposalNetwork.assign_targets_to_anchors": "self.box_similarity",
    "roi_heads:RoIHeads.assign_targets_to_proposals": "box_ops.box_iou",
    "retinanet:RetinaNet.compute_loss": "box_ops.box_iou",
    "ssd:SSD.forward": "box_ops.box_iou",
}

_PATCHES = [
    *(
        matching(f"{_HOME}.{target}", "torchvision.matching", iou, "self.proposal_matcher", "trace")
        for target, iou in _IOUS.items()
    ),
    adapted(
        f"{_HOME}.fcos:FCOS.compute_loss",
        "torchvision.fcos:FcosLoss",
        "targets outputs anchors levels",
    ),
    in_row_chunks(
        f"{_HOME}._utils:Matcher.set_low_quality_matches_",
        params="self matches all_matches match_quality_matrix",
        only="max torch where",
    ),
    Replace(
        "torchvision.ops.boxes:_batched_nms_vanilla",
        "batched_nms fails on many boxes whose class ids are on another device",
        later("torchvision.nms:for_each_class"),
        expect(params="boxes scores idxs iou_threshold"),
    ),
]

_COUNTING = Replace(
    f"{_HOME}.transform:GeneralizedRCNNTransform.forward",
    ONLY_COUNTS,
    later("torchvision.matching:count"),
    expect(params="self images targets"),
)

plugin = Plugin(
    "torchvision",
    [*_PATCHES, _COUNTING],
    images=later("torchvision.matching:images"),
    needs=needs(_PATCHES, "FCOS.compute_loss|"),
)
