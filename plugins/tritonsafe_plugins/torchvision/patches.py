"""torchvision: anchor matching, masks, empty targets and `batched_nms`."""

from __future__ import annotations

from math import prod
from typing import Any

from tritonsafe import InPieces, Plugin, Replace
from tritonsafe._patches.expect import expect
from tritonsafe_plugins import (
    FLOATS,
    IN_TARGETS,
    ONLY_COUNTS,
    adapted,
    in_row_chunks,
    later,
    matching,
    needs,
)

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


def _resizing(image: Any, self_min_size: Any, self_max_size: Any, target: Any) -> float:
    """Floats at both sizes, and the result."""
    sides = image.shape[-2:]
    scale = min(self_min_size / min(sides), self_max_size / max(sides))
    return float(target["masks"].numel() * (4 + 5 * scale**2))


# fmt: off
_MASKS = [
    InPieces(f"{_HOME}.transform:_resize_image_and_masks", FLOATS, "target.masks", _resizing,
        "Lower the model's min_size and max_size, or crop the image"),
    InPieces(f"{_HOME}.roi_heads:project_masks_on_boxes", FLOATS, "boxes gt_masks[matched_idxs]",
        lambda gt_masks: 4 * gt_masks.numel()),
    InPieces(f"{_HOME}.roi_heads:paste_masks_in_image", "it holds every pasted mask twice",
        "masks boxes", lambda masks, img_shape: 8 * len(masks) * prod(img_shape),
        "Lower box_detections_per_img, or raise box_score_thresh"),
]
_MODELS = "generalized_rcnn:GeneralizedRCNN", "retinanet:RetinaNet", "fcos:FCOS", "ssd:SSD"
_EMPTY = [
    *(Replace(f"{_HOME}.{model}.forward", "it refuses `torch.as_tensor([])` for no objects",
        later("torchvision.empty:forward"), expect(params="self images targets"))
        for model in _MODELS),
    Replace("torchvision.ops.boxes:masks_to_boxes", "it fails on a blank mask",
        later("torchvision.empty:masks_to_boxes"), expect(params="masks", uses="where")),
]
# fmt: on

_COUNTING = Replace(
    f"{_HOME}.transform:GeneralizedRCNNTransform.forward",
    ONLY_COUNTS,
    later("torchvision.matching:count"),
    expect(params="self images targets"),
)

plugin = Plugin(
    "torchvision",
    [*_PATCHES, *_MASKS, *_EMPTY, _COUNTING],
    images=IN_TARGETS,
    needs=needs([*_PATCHES, *_MASKS], "FCOS.compute_loss|"),
)
