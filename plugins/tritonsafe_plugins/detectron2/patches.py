"""The rows of detectron2."""

from functools import partial
from importlib.machinery import PathFinder

from tritonsafe import Fuse, Guard, InPieces, Intercept, Plugin, Replace
from tritonsafe.plugin import expect
from tritonsafe_plugins.common import checks, memory, rows
from tritonsafe_plugins.common import matching as common_matching
from tritonsafe_plugins.detectron2 import empty, evaluation, matching, samples


def _matching(target: str, matcher: str, iou: str = "pairwise_iou") -> Fuse:
    return common_matching.patch(
        target,
        iou=iou,
        matcher=matcher,
        match=matching.match,
        example=partial(matching.example, iou=iou),
    )


_BOXES = [
    _matching(
        "detectron2.modeling.proposal_generator.rpn:RPN.label_and_sample_anchors",
        matcher="self.anchor_matcher",
    ),
    _matching(
        "detectron2.modeling.proposal_generator.rrpn:RRPN.label_and_sample_anchors",
        matcher="self.anchor_matcher",
        iou="pairwise_iou_rotated",
    ),
    _matching(
        "detectron2.modeling.meta_arch.retinanet:RetinaNet.label_anchors",
        matcher="self.anchor_matcher",
    ),
    _matching(
        "detectron2.modeling.roi_heads.roi_heads:ROIHeads.label_and_sample_proposals",
        matcher="self.proposal_matcher",
    ),
    _matching(
        "detectron2.modeling.roi_heads.rotated_fast_rcnn:RROIHeads.label_and_sample_proposals",
        matcher="self.proposal_matcher",
        iou="pairwise_iou_rotated",
    ),
    _matching(
        "detectron2.modeling.roi_heads.cascade_rcnn:CascadeROIHeads._match_and_label_boxes",
        matcher="self.proposal_matchers[stage]",
    ),
    common_matching.low_quality_patch(
        "detectron2.modeling.matcher:Matcher.set_low_quality_matches_",
        check=expect(params="self match_labels match_quality_matrix", only="max nonzero_tuple"),
    ),
    Replace(
        "detectron2.layers.wrappers:nonzero_tuple",
        reason="nonzero fails past INT_MAX elements",
        replacement=matching.nonzero_tuple,
        check=expect(
            params="x", uses="nonzero", only="torch jit is_scripting dim unsqueeze unbind"
        ),
        under_compile="break",
    ),
]

_MASKS = [
    InPieces(
        "detectron2.structures.masks:BitMasks.crop_and_resize",
        reason=rows.FLOAT_MASKS,
        split="boxes self",
        need=lambda self: 4 * self.tensor.numel(),
    ),
    InPieces(
        "detectron2.layers.mask_ops:paste_masks_in_image",
        reason=rows.PASTING,
        split="masks boxes",
        need=lambda masks, image_shape: memory.pasted_masks(masks, image_shape),
        advice="Lower TEST.DETECTIONS_PER_IMAGE, or raise MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    ),
]

_HEADS = "detectron2.projects.point_rend.mask_head"
_NO_OBJECTS = "it fails on a batch with no objects"

_POINT_REND = [
    Intercept(
        f"{_HEADS}:PointRendMaskHead.forward",
        reason=_NO_OBJECTS,
        handlers={"self._sample_train_points": empty.point_sampler},
        check=checks.contains("self._sample_train_points(coarse_mask, instances)"),
    ),
    Intercept(
        f"{_HEADS}:ImplicitPointRendMaskHead.forward",
        reason=_NO_OBJECTS,
        handlers={
            "self._uniform_sample_train_points": empty.point_sampler,
            "(parameters ** 2).mean": empty.mean_or_zero,
        },
        check=checks.contains("self._uniform_sample_train_points(instances)"),
    ),
]

_EMPTY = [
    # Only PointRend needs OpenCV. Without it, `status` would call the installation broken.
    *(_POINT_REND if PathFinder.find_spec("cv2") else []),
    Replace(
        "detectron2.modeling.meta_arch.fcos:FCOS.label_anchors",
        reason="it fails on an image with no objects",
        replacement=empty.fcos_labels,
        check=checks.contains("self.match_anchors(anchors, gt_instances)"),
    ),
    Replace(
        "detectron2.modeling.meta_arch.panoptic_fpn:PanopticFPN.forward",
        reason="it gives NaN for a batch with no objects and no labelled pixel",
        replacement=empty.panoptic_losses,
        check=expect(params="self batched_inputs", uses="sem_seg_head ignore_value"),
    ),
    Intercept(
        "detectron2.layers.wrappers:Conv2d.forward",
        reason="with SyncBatchNorm, it refuses a batch with no objects",
        handlers={"isinstance(self.norm, torch.nn.SyncBatchNorm)": empty.allow_sync_norm},
        check=empty.check_sync_norm,
    ),
    Replace(
        "densepose.modeling.filter:DensePoseDataFilter.__call__",
        reason="an image with no objects makes the DensePose head fail",
        replacement=empty.densepose_proposals,
        check=expect(params="self features proposals_with_targets"),
    ),
]

_OLD_NUMPY = [
    Guard(
        f"detectron2.structures.masks:{name}",
        reason="it uses np.bool, which NumPy 1.24 to 1.26 lack",
        check=checks.contains("np.bool"),
    )
    for name in ("polygons_to_bitmask", "PolygonMasks.nonempty")
]

_COUNTING = Replace(
    "detectron2.data.build:get_detection_dataset_dicts",
    reason=rows.ONLY_COUNTS,
    replacement=samples.check_labels,
)

plugin = Plugin(
    "detectron2",
    [*_BOXES, *_MASKS, *_EMPTY, *_OLD_NUMPY, _COUNTING, *evaluation.PATCHES],
    images=samples.images,
    labels=partial(samples.labels, package="detectron2"),
    log=partial(samples.log, package="detectron2"),
    needs=rows.needs_all([*_BOXES, *_MASKS], but=[("nonzero_tuple", None)]),
)
