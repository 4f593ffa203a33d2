"""detectron2: anchor matching without the matrix, masks, and `nonzero` past INT_MAX."""

from tritonsafe import Guard, InPieces, Plugin, Replace
from tritonsafe._patches.expect import expect
from tritonsafe_plugins import (
    FLOATS,
    ONLY_COUNTS,
    PASTING,
    in_row_chunks,
    later,
    matching,
    needs,
    pasting,
)

_ANCHORS, _PROPOSALS = "self.anchor_matcher", "self.proposal_matcher"
_UPRIGHT, _ROTATED = "pairwise_iou", "pairwise_iou_rotated"

_MATCHING = {
    "proposal_generator.rpn:RPN.label_and_sample_anchors": (_UPRIGHT, _ANCHORS),
    "proposal_generator.rrpn:RRPN.label_and_sample_anchors": (_ROTATED, _ANCHORS),
    "meta_arch.retinanet:RetinaNet.label_anchors": (_UPRIGHT, _ANCHORS),
    "roi_heads.roi_heads:ROIHeads.label_and_sample_proposals": (_UPRIGHT, _PROPOSALS),
    "roi_heads.rotated_fast_rcnn:RROIHeads.label_and_sample_proposals": (_ROTATED, _PROPOSALS),
    "roi_heads.cascade_rcnn:CascadeROIHeads._match_and_label_boxes": (
        _UPRIGHT,
        "self.proposal_matchers[stage]",
    ),
}

_PATCHES = [
    *(
        matching(f"detectron2.modeling.{x}", "detectron2.matching", *calls)
        for x, calls in _MATCHING.items()
    ),
    in_row_chunks(
        "detectron2.modeling.matcher:Matcher.set_low_quality_matches_",
        params="self match_labels match_quality_matrix",
        only="max nonzero_tuple",
    ),
    Replace(
        "detectron2.layers.wrappers:nonzero_tuple",
        "nonzero fails past INT_MAX elements",
        later("detectron2.matching:nonzero_tuple"),
        expect(params="x", uses="nonzero", only="torch jit is_scripting dim unsqueeze unbind"),
        under_compile="break",
    ),
    InPieces(
        "detectron2.structures.masks:BitMasks.crop_and_resize",
        FLOATS,
        "boxes self",
        lambda self: 4 * self.tensor.numel(),
    ),
    InPieces(
        "detectron2.layers.mask_ops:paste_masks_in_image",
        PASTING,
        "masks boxes",
        lambda masks, image_shape: pasting(masks, image_shape),
        "Lower TEST.DETECTIONS_PER_IMAGE, or raise MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    ),
]
_OLD_NUMPY = [
    Guard(
        f"detectron2.structures.masks:{name}",
        "it uses np.bool, which NumPy 1.24 to 1.26 lack",
        later("common.checks:contains", "np.bool"),
    )
    for name in ("polygons_to_bitmask", "PolygonMasks.nonempty")
]
_COUNTING = Replace(
    "detectron2.data.build:get_detection_dataset_dicts",
    ONLY_COUNTS,
    later("detectron2.matching:check_labels"),
)

plugin = Plugin(
    "detectron2",
    [*_PATCHES, *_OLD_NUMPY, _COUNTING],
    images=later("detectron2.matching:images"),
    log=later("detectron2.matching:log", "detectron2"),
    needs=needs(_PATCHES, "nonzero_tuple|"),
)
