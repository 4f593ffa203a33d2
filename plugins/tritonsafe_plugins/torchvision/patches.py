"""The rows of torchvision."""

from __future__ import annotations

from math import prod

from torch import Tensor

from tritonsafe import Fuse, InPieces, Plugin, Replace
from tritonsafe.experimental import reimplement
from tritonsafe.plugin import expect
from tritonsafe_plugins.common import batches, rows
from tritonsafe_plugins.common import matching as common_matching
from tritonsafe_plugins.torchvision import empty, fcos, matching, nms

_HOME = "torchvision.models.detection"


def _matching(target: str, iou: str = "box_ops.box_iou") -> Fuse:
    return common_matching.patch(
        target,
        iou=iou,
        matcher="self.proposal_matcher",
        match=matching.match,
        example=matching.example,
        under_compile="trace",
    )


def _resizing_peak(
    image: Tensor, self_min_size: float, self_max_size: float, target: dict[str, Tensor]
) -> float:
    """Floats at both sizes, and the result.

    The target's masks are `(objects, height, width)`.
    """
    sides = image.shape[-2:]
    scale = min(self_min_size / min(sides), self_max_size / max(sides))
    return target["masks"].numel() * (4 + 5 * scale**2)


_BOXES = [
    _matching(
        f"{_HOME}.rpn:RegionProposalNetwork.assign_targets_to_anchors", iou="self.box_similarity"
    ),
    _matching(f"{_HOME}.roi_heads:RoIHeads.assign_targets_to_proposals"),
    _matching(f"{_HOME}.retinanet:RetinaNet.compute_loss"),
    _matching(f"{_HOME}.ssd:SSD.forward"),
    reimplement(
        f"{_HOME}.fcos:FCOS.compute_loss",
        reason=rows.CROWDED,
        read=fcos.read,
        around=fcos.run,
        implementations=[fcos.compute_loss],
        rescue=fcos.compute_loss_by_points,
        recognizer=fcos.RECOGNIZER,
        examples=fcos.examples,
    ),
    common_matching.low_quality_patch(
        f"{_HOME}._utils:Matcher.set_low_quality_matches_",
        check=expect(
            params="self matches all_matches match_quality_matrix", only="max torch where"
        ),
    ),
    Replace(
        "torchvision.ops.boxes:_batched_nms_vanilla",
        reason="batched_nms fails on many boxes whose class ids are on another device",
        replacement=nms.for_each_class,
        check=expect(params="boxes scores idxs iou_threshold"),
    ),
]

_MASKS = [
    InPieces(
        f"{_HOME}.transform:_resize_image_and_masks",
        reason=rows.FLOAT_MASKS,
        split="target.masks",
        need=_resizing_peak,
        advice="Lower the model's min_size and max_size, or crop the image",
    ),
    InPieces(
        f"{_HOME}.roi_heads:project_masks_on_boxes",
        reason=rows.FLOAT_MASKS,
        split="boxes gt_masks[matched_idxs]",
        need=lambda gt_masks: 4 * gt_masks.numel(),
    ),
    InPieces(
        f"{_HOME}.roi_heads:paste_masks_in_image",
        reason="it holds every pasted mask twice",
        split="masks boxes",
        need=lambda masks, img_shape: 8 * len(masks) * prod(img_shape),
        advice="Lower box_detections_per_img, or raise box_score_thresh",
    ),
]

_MODELS = "generalized_rcnn:GeneralizedRCNN", "retinanet:RetinaNet", "fcos:FCOS", "ssd:SSD"

_EMPTY = [
    *(
        Replace(
            f"{_HOME}.{model}.forward",
            reason=rows.EMPTY_LIST,
            replacement=empty.forward,
            check=expect(params="self images targets"),
        )
        for model in _MODELS
    ),
    Replace(
        f"{_HOME}.roi_heads:fastrcnn_loss",
        reason="it gives NaN for a batch with no objects and no proposals",
        replacement=empty.box_losses,
        check=expect(params="class_logits box_regression labels regression_targets"),
    ),
    Replace(
        "torchvision.ops.boxes:masks_to_boxes",
        reason="it fails on a blank mask",
        replacement=empty.masks_to_boxes,
        check=expect(params="masks", uses="where"),
    ),
]

_COUNTING = Replace(
    f"{_HOME}.transform:GeneralizedRCNNTransform.forward",
    reason=rows.ONLY_COUNTS,
    replacement=matching.count,
    check=expect(params="self images targets"),
)

plugin = Plugin(
    "torchvision",
    [*_BOXES, *_MASKS, *_EMPTY, _COUNTING],
    images=batches.in_targets,
    needs=rows.needs_all([*_BOXES, *_MASKS], but=[("FCOS.compute_loss", None)]),
)
