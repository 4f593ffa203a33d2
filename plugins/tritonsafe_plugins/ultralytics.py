"""ultralytics, from its loader to its predictions, and DocLayout-YOLO's post-processing."""

from __future__ import annotations

from math import prod
from typing import Any

from tritonsafe import InPieces, Intercept, Plugin, Replace
from tritonsafe._patches.expect import Check, expect
from tritonsafe_plugins import (
    FLOATS,
    MASKS,
    ONLY_COUNTS,
    PAIRS,
    adapted,
    later,
    thresholded,
)

# These moved in 8.0.136.
_UTILS, _OLD_UTILS = "ultralytics.utils", "ultralytics.yolo.utils"
_DATA, _TASKS = (
    ("ultralytics.data", "ultralytics.yolo.data"),
    ("ultralytics.models.yolo", "ultralytics.yolo.v8"),
)
_LOSSES = [f"{home}.loss:v8SegmentationLoss" for home in (_UTILS, _OLD_UTILS)]
_LOSSES += ["ultralytics.yolo.v8.segment.train:SegLoss"]  # until 8.0.110

_ASSIGNER = "ultralytics.fused:FusedYolo", "scores predicted points labels boxes mask"
_NMS = "ultralytics.nms:YoloNms", "", "its boxes x boxes matrix overflows memory, and is slow"
_OF_BATCH = "is_positive masks objects boxes images features weights size overlap"
_OF_IMAGE = "ultralytics.masks:ImageMaskLoss", "masks weights features boxes areas", MASKS
_POLYGONS = "it holds every object's mask several times over, and resizes a whole image for each"
_EVERY_MASK = "it makes every object's mask at once"
_FEW_ANCHORS = "a thin image has fewer anchors than it keeps"
_FEWER = "Lower max_det or imgsz, raise conf, or leave out retina_masks, save_json and save_txt"
_FEWER_BOXES = "Pass fewer boxes at a time"

#: From 8.3.30 `forward` only calls `_forward`, and from 8.0.196 the mask loss takes a whole batch.
_WORKS = later("checks:does_the_work", "_forward")
_BY_IMAGE = later("checks:does_the_work", "calculate_segmentation_loss")
_FEWEST = later("ultralytics.masks:fewest_masks")
_V10 = _FEW_ANCHORS, later("ultralytics.empty:detections"), expect(params="preds max_det nc")


def _masks(target: str, per_pixel: int, check: Check | None = None) -> InPieces:
    def need(protos: Any, masks_in: Any, shape: Any) -> float:
        return float(len(masks_in) * (per_pixel * shape[0] * shape[1] + 4 * protos[0].numel()))

    return InPieces(target, FLOATS, "masks_in bboxes", need, _FEWER, check, _FEWEST)


# fmt: off
_LOADING = [row for data in _DATA for row in (
    adapted(f"{data}.utils:polygons2masks_overlap", "ultralytics.polygons:OverlapMask", "", _POLYGONS),
    adapted(f"{data}.utils:polygons2masks", "ultralytics.polygons:EachMask", "", _POLYGONS),
    Replace(f"{data}.base:BaseDataset.__init__", ONLY_COUNTS, later("ultralytics.run:check_labels")),
)]
_TRAINING = [
    adapted(f"{_UTILS}.tal:TaskAlignedAssigner._forward", *_ASSIGNER),
    adapted(f"{_UTILS}.tal:TaskAlignedAssigner.forward", *_ASSIGNER, check=_WORKS),
    adapted(f"{_OLD_UTILS}.tal:TaskAlignedAssigner.forward", *_ASSIGNER),
    # Under another name for `forward`, so that `status` does not take it for the assigner's.
    Replace(f"{_UTILS}.tal:TaskAlignedAssigner.forward.__wrapped__", ONLY_COUNTS,
        later("ultralytics.assigner:count_if_empty"), later("checks:contains", "self._forward")),
    Replace(f"{_UTILS}.autobatch:autobatch",
        "it sets aside the stock assigner's memory, and may find no batch size that fits",
        later("ultralytics.autobatch:choose"), later("ultralytics.autobatch:check")),
    adapted(f"{_LOSSES[0]}.calculate_segmentation_loss", "ultralytics.masks:BatchMaskLoss",
        _OF_BATCH, MASKS),
    *(adapted(f"{loss}.single_mask_loss", *_OF_IMAGE, check=_BY_IMAGE) for loss in _LOSSES),
    *(Replace(f"{x}.__call__", MASKS, later("ultralytics.masks:retry"), _BY_IMAGE)
        for x in _LOSSES),
    Intercept(f"{_UTILS}.loss:SegmentLoss26.get_assigned_targets_and_loss", _EVERY_MASK,
        {"masks[:, None]": later("ultralytics.numbered:ForAssigner")}),
]
_VALIDATORS = ["detect.val:Detection", "segment.val:Segmentation", "pose.val:Pose", "obb.val:OBB"]
_SEGMENTS = f"{_TASKS[0]}.segment.val:SegmentationValidator"
_VALIDATION = [
    *(Replace(f"{home}.{name}Validator._process_batch", PAIRS, later("ultralytics.validation:process"))
        for home in _TASKS for name in _VALIDATORS),
    Replace(f"{_SEGMENTS}._prepare_batch", _EVERY_MASK, later("ultralytics.validation:prepare"),
        expect(params="self si batch", uses="interpolate")),
    InPieces(f"{_SEGMENTS}.scale_preds", FLOATS, "predn", lambda predn, pbatch:
        4 * predn["masks"].numel() + 5 * len(predn["masks"]) * prod(pbatch["ori_shape"]), _FEWER),
    *(row for home in (_UTILS, _OLD_UTILS) for row in (
        Replace(f"{home}.metrics:ConfusionMatrix.process_batch", PAIRS, later("ultralytics.confusion:process")),
        Intercept(f"{home}.plotting:plot_images", _EVERY_MASK,
            {"masks[[i]]": later("ultralytics.numbered:for_plot")}, later("checks:contains", "image_masks == index")),
        *(InPieces(f"{home}.metrics:{name}", PAIRS, split, need, _FEWER_BOXES) for name, split, need in (
            ("box_iou", "box1", lambda box1, box2: 24 * len(box1) * len(box2)),
            ("bbox_ioa", "box1", lambda box1, box2: 16 * len(box1) * len(box2)),
            ("batch_probiou", "obb1", lambda obb1, obb2: 32 * len(obb1) * len(obb2)),
            ("mask_iou", "mask1", lambda mask1, mask2: 16 * len(mask1) * len(mask2)),
            ("kpt_iou", "kpt1 area", lambda kpt1, kpt2: 16 * len(kpt1) * prod(kpt2.shape[:2])),
        )),
    )),
]
_HAS_CHUNKS = "h * w"  # from 8.4.83
_PREDICTION = [
    adapted(f"{_UTILS}.nms:TorchNMS.fast_nms", *_NMS),
    adapted(f"{_UTILS}.ops:nms_rotated", *_NMS),
    _masks(f"{_UTILS}.ops:process_mask_native", 2, later("checks:contains", _HAS_CHUNKS)),
    *(row for home in (_UTILS, _OLD_UTILS) for row in (
        InPieces(f"{home}.ops:process_mask", FLOATS, "masks_in bboxes", lambda protos, masks_in, shape, upsample:
            len(masks_in) * 5 * (protos[0].numel() + prod(shape) * upsample), _FEWER, least=_FEWEST),
        _masks(f"{home}.ops:process_mask_upsample", 9),
        _masks(f"{home}.ops:process_mask_native", 9, later("checks:lacks", _HAS_CHUNKS, "this release works in chunks")),
        Replace(f"{home}.plotting:Annotator.masks", FLOATS, later("ultralytics.drawing:masks")),
    )),
    thresholded("ultralytics.models.sam.predict:Predictor.postprocess", "ops.scale_masks", 5,
        "masks > self.model.mask_threshold"),
    *(Replace(f"ultralytics.models.sam.predict:{name}.prompt_inference", "it fails on no boxes",
        later("ultralytics.empty:prompts"), later("checks:has_parameters", "bboxes points masks"))
        for name in ("Predictor", "SAM2Predictor")),
    Replace("ultralytics.nn.modules.head:Detect.postprocess", *_V10),
    Replace(f"{_UTILS}.ops:v10postprocess", *_V10),  # YOLOv10's own fork
    Replace("ultralytics.nn.modules.head:RTDETRDecoder.forward", _FEW_ANCHORS, later("ultralytics.empty:queries"),
        later("checks:lacks", "feats.shape[1]", "this release keeps no more than it has")),
]
_NEEDS = [
    ("TaskAlignedAssigner._forward", "TaskAlignedAssigner.forward"),
    ("TorchNMS.fast_nms", "nms_rotated", None),
    ("v8SegmentationLoss.calculate_segmentation_loss", "v8SegmentationLoss.single_mask_loss",
        "SegLoss.single_mask_loss"),
    "polygons2masks_overlap", "DetectionValidator._process_batch",
    "SegmentationValidator._process_batch", "ConfusionMatrix.process_batch", "process_mask",
]
plugin = Plugin("ultralytics", [*_TRAINING, *_LOADING, *_VALIDATION, *_PREDICTION], images=later("ultralytics.run:images"),
    log=later("ultralytics.run:log", "ultralytics"), needs=_NEEDS)

doclayout = Plugin("doclayout-yolo", [Replace("doclayout_yolo.utils.ops:v10postprocess", *_V10)])
