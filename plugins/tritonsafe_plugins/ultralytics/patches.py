"""ultralytics, from its loader to its predictions, and DocLayout-YOLO's post-processing."""
# ruff: noqa: E501

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Callable

from tritonsafe import InPieces, Intercept, Plugin, Replace
from tritonsafe._patches.expect import Check, expect
from tritonsafe._patches.types import Patch
from tritonsafe_plugins import (
    FLOATS,
    MASKS,
    ONLY_COUNTS,
    PAIRS,
    adapted,
    hungarian,
    later,
    no_patch,
    thresholded,
)

_UTILS, _DATA, _TASKS = "ultralytics.utils", "ultralytics.data", "ultralytics.models.yolo"
_OLD_UTILS = "ultralytics.yolo.utils"

#: Where they were until 8.0.135.
_OLD_HOMES = {_UTILS: _OLD_UTILS, _DATA: "ultralytics.yolo.data", _TASKS: "ultralytics.yolo.v8"}

_LOSSES = [f"{home}.loss:v8SegmentationLoss" for home in (_UTILS, _OLD_UTILS)]
_LOSSES += ["ultralytics.yolo.v8.segment.train:SegLoss"]  # until 8.0.110
_SEGMENTS = f"{_TASKS}.segment.val:SegmentationValidator"
_SAM, _HEADS = "ultralytics.models.sam.predict", "ultralytics.nn.modules.head"

_ASSIGNER = "ultralytics.fused:FusedYolo", "scores predicted points labels boxes mask"
_NMS = "ultralytics.nms:YoloNms", "", "its boxes x boxes matrix overflows memory, and is slow"
_OF_BATCH = "is_positive masks objects boxes images features weights size overlap"
_OF_IMAGE = "ultralytics.masks:ImageMaskLoss", "masks weights features boxes areas", MASKS
_POLYGONS = "it holds every object's mask several times over, and resizes a whole image for each"
_EVERY_MASK = "it makes every object's mask at once"
_THIN = "a thin image has fewer anchors than it keeps"
_V10 = _THIN, later("ultralytics.empty:detections"), expect(params="preds max_det nc")
_FEWER = "Lower max_det, imgsz or batch, raise conf, or drop retina_masks, save_json and save_txt"

#: From 8.3.30 `forward` only calls `_forward`, and from 8.0.196 the mask loss takes a whole batch.
_WORKS = later("common.checks:does_the_work", "_forward")
_BY_IMAGE = later("common.checks:does_the_work", "calculate_segmentation_loss")


def _in_both_homes(*rows: Patch) -> list[Patch]:
    moves = [
        (row, *homes) for row in rows for homes in _OLD_HOMES.items() if homes[0] in row.target
    ]
    return [*rows, *(replace(x, target=x.target.replace(new, old)) for x, new, old in moves)]


def _pairs(name: str, split: str, need: Callable[..., float]) -> InPieces:
    return InPieces(f"{_UTILS}.metrics:{name}", PAIRS, split, need, "Pass fewer at a time")


def _masks(name: str, need: Callable[..., float], check: Check | None = None) -> InPieces:
    fewest = later("ultralytics.masks:fewest_masks")
    return InPieces(f"{_UTILS}.ops:{name}", FLOATS, "masks_in bboxes", need, _FEWER, check, fewest)


def _decoding(per_pixel: int) -> Callable[..., float]:
    return lambda protos, masks_in, shape: (
        len(masks_in) * (4 * prod(protos.shape[1:]) + per_pixel * prod(shape))
    )


def _unless(mended: str) -> Check:
    return later("common.checks:lacks", mended, "this release needs no patch")


# fmt: off
_LOADING = _in_both_homes(
    Replace(f"{_DATA}.base:BaseDataset.__init__", ONLY_COUNTS,
        later("ultralytics.samples:check_labels")),
    adapted(f"{_DATA}.utils:polygons2masks_overlap", "ultralytics.polygons:OverlapMask", "",
        _POLYGONS),
    adapted(f"{_DATA}.utils:polygons2masks", "ultralytics.polygons:EachMask", "", _POLYGONS),
    _pairs("bbox_ioa", "box1", lambda box1, box2: 16 * len(box1) * len(box2)),
    Intercept(f"{_UTILS}.plotting:plot_images", _EVERY_MASK,
        {"masks[[i]]": later("ultralytics.numbered:for_plot")},
        later("common.checks:contains", "image_masks == index")),
)
_TRAINING = [
    adapted(f"{_UTILS}.tal:TaskAlignedAssigner._forward", *_ASSIGNER),
    adapted(f"{_UTILS}.tal:TaskAlignedAssigner.forward", *_ASSIGNER, check=_WORKS),
    adapted(f"{_OLD_UTILS}.tal:TaskAlignedAssigner.forward", *_ASSIGNER),
    # Under another name for `forward`, so that `status` does not take it for the assigner's.
    Replace(f"{_UTILS}.tal:TaskAlignedAssigner.forward.__wrapped__", ONLY_COUNTS,
        later("ultralytics.assigner:count_if_empty"), later("common.checks:contains", "self._forward")),
    Replace(f"{_UTILS}.autobatch:autobatch",
        "it sets aside the stock assigner's memory, and may find no batch size that fits",
        later("ultralytics.autobatch:choose"), later("ultralytics.autobatch:check")),
    adapted(f"{_LOSSES[0]}.calculate_segmentation_loss", "ultralytics.masks:BatchMaskLoss",
        _OF_BATCH, MASKS),
    *(adapted(f"{loss}.single_mask_loss", *_OF_IMAGE, check=_BY_IMAGE) for loss in _LOSSES),
    *(Replace(f"{x}.__call__", MASKS, later("ultralytics.masks:retry"), _BY_IMAGE)
        for x in _LOSSES),
    Intercept(f"{_UTILS}.loss:SegmentLoss26.get_assigned_targets_and_loss", _EVERY_MASK,
        {"masks[:, None]": later("ultralytics.numbered:ForAssigner")},
        later("common.checks:only_compares", "masks[:, None]")),
    hungarian("ultralytics.models.utils.ops:HungarianMatcher.forward",
        "ultralytics.matcher:YoloMatcher"),
]
_VALIDATION = _in_both_homes(
    *(Replace(f"{_TASKS}.{name}Validator._process_batch", PAIRS,
        later("ultralytics.validation:process")) for name in
        ("detect.val:Detection", "segment.val:Segmentation", "pose.val:Pose", "obb.val:OBB")),
    Replace(f"{_SEGMENTS}._prepare_batch", _EVERY_MASK, later("ultralytics.validation:prepare"),
        expect(params="self si batch", uses="interpolate")),
    InPieces(f"{_SEGMENTS}.scale_preds", FLOATS, "predn", lambda predn, pbatch:
        4 * predn["masks"].numel() + 5 * len(predn["masks"]) * prod(pbatch["ori_shape"]), _FEWER,
        expect(uses="scale_masks")),
    Replace(f"{_UTILS}.metrics:ConfusionMatrix.process_batch", PAIRS,
        later("ultralytics.confusion:process")),
    _pairs("box_iou", "box1", lambda box1, box2: 24 * len(box1) * len(box2)),
    _pairs("batch_probiou", "obb1", lambda obb1, obb2: 32 * len(obb1) * len(obb2)),
    _pairs("mask_iou", "mask1", lambda mask1, mask2: 16 * len(mask1) * len(mask2)),
    _pairs("kpt_iou", "kpt1 area", lambda kpt1, kpt2: 16 * len(kpt1) * prod(kpt2.shape[:2])),
)
_PREDICTION = [
    adapted(f"{_UTILS}.nms:TorchNMS.fast_nms", *_NMS),
    adapted(f"{_UTILS}.ops:nms_rotated", *_NMS),
    *_in_both_homes(
        _masks("process_mask", lambda protos, masks_in, shape, upsample:
            5 * len(masks_in) * (prod(protos.shape[1:]) + prod(shape) * upsample)),
        _masks("process_mask_upsample", _decoding(9)),
        _masks("process_mask_native", _decoding(9), _unless("h * w")),
        Replace(f"{_UTILS}.plotting:Annotator.masks", FLOATS, later("ultralytics.drawing:masks")),
    ),
    # From 8.4.83 it has chunks of its own, which it may hold beside the result.
    _masks("process_mask_native", _decoding(2), later("common.checks:contains", "h * w")),
    thresholded(f"{_SAM}:Predictor.postprocess", "ops.scale_masks", 5,
        "masks > self.model.mask_threshold"),
]
_EMPTY = [
    *(Replace(f"{_SAM}:{name}.prompt_inference", "it fails on no boxes",
        later("ultralytics.empty:prompts"), later("common.checks:has_parameters", "bboxes points masks"))
        for name in ("Predictor", "SAM2Predictor")),
    Replace(f"{_UTILS}.ops:scale_masks", "it fails on no masks",
        later("ultralytics.empty:scale_masks"), _unless("masks.shape[1] == 0")),
    Replace(f"{_HEADS}:Detect.postprocess", *_V10),
    Replace(f"{_UTILS}.ops:v10postprocess", *_V10),  # YOLOv10's own fork
    Replace(f"{_HEADS}:RTDETRDecoder.forward", _THIN, later("ultralytics.empty:queries"),
        _unless("feats.shape[1]")),
]
_NEEDS: list[str | tuple[str | None, ...]] = [
    ("TaskAlignedAssigner._forward", "TaskAlignedAssigner.forward"),
    ("TorchNMS.fast_nms", "nms_rotated", None),
    ("v8SegmentationLoss.calculate_segmentation_loss", "v8SegmentationLoss.single_mask_loss",
        "SegLoss.single_mask_loss"),
    "polygons2masks_overlap", "DetectionValidator._process_batch",
    "SegmentationValidator._process_batch", "ConfusionMatrix.process_batch", "process_mask",
]
plugin = Plugin("ultralytics", [*_TRAINING, *_LOADING, *_VALIDATION, *_PREDICTION, *_EMPTY],
    images=later("ultralytics.samples:images"), log=later("ultralytics.samples:log", "ultralytics"),
    needs=_NEEDS)

doclayout = Plugin("doclayout-yolo", [Replace("doclayout_yolo.utils.ops:v10postprocess", *_V10),
    no_patch("doclayout_yolo.utils.tal:TaskAlignedAssigner.forward")])
