"""The rows of ultralytics and of DocLayout-YOLO."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Callable

from tritonsafe import InPieces, Intercept, Plugin, Replace
from tritonsafe.experimental import Check, Implementation, reimplement
from tritonsafe.plugin import expect
from tritonsafe_plugins.common import checks, padded_batch, rows, upsampling
from tritonsafe_plugins.common.detr.matcher import match_by_image
from tritonsafe_plugins.ultralytics import (
    assigner,
    autobatch,
    confusion,
    cropping,
    drawing,
    empty,
    fused,
    image_mask_loss,
    label_masks,
    mask_json,
    mask_loss,
    mask_scores,
    matcher,
    nms,
    numbered,
    samples,
    segment_assigner,
    validation,
    windowed_loss,
)
from tritonsafe_plugins.ultralytics.loader_rows import LOADING
from tritonsafe_plugins.ultralytics.shared_rows import PAIRS, in_both_homes, iou_matrix

_EVERY_MASK = "it makes every object's mask at once"
_THIN = "a thin image has fewer anchors than it keeps"
_FEWER = "Lower max_det, imgsz or batch, raise conf, or drop retina_masks, save_json and save_txt"


def _assigner(target: str, check: Check | None = None) -> Replace:
    return reimplement(
        target,
        reason=rows.CROWDED,
        check=check,
        read=assigner.read,
        implementations=[fused.assign_fused, assigner.assign_sparse],
        rescue=padded_batch.assign_by_image,
        rescues_by_image=True,
        recognizer=assigner.RECOGNIZER,
        examples=assigner.examples,
    )


def _image_mask_loss(loss_class: str) -> list[Replace]:
    """From 8.0.196 the loss takes a whole batch, and these are skipped."""
    is_by_image = checks.class_lacks("calculate_segmentation_loss")
    return [
        reimplement(
            f"{loss_class}.single_mask_loss",
            reason=rows.KEEPS_MASKS,
            check=is_by_image,
            read=image_mask_loss.read,
            around=image_mask_loss.run,
            rescue=image_mask_loss.loss_in_pieces,
            recognizer=image_mask_loss.RECOGNIZER,
            examples=lambda function: [image_mask_loss.ImageCall.example(function)],
        ),
        Replace(
            f"{loss_class}.__call__",
            reason=rows.KEEPS_MASKS,
            replacement=image_mask_loss.retry,
            check=is_by_image,
        ),
    ]


def _nms(target: str) -> Replace:
    return reimplement(
        target,
        reason="its boxes x boxes matrix overflows memory, and is slow",
        read=nms.read,
        implementations=[nms.suppress_in_blocks],
        rescue=nms.suppress_by_rank,
        recognizer=nms.RECOGNIZER,
        examples=nms.examples,
    )


def _predicted_masks(
    target: str, need: Callable[..., float], check: Check | None = None
) -> InPieces:
    return InPieces(
        target,
        reason=rows.FLOAT_MASKS,
        split="masks_in bboxes",
        need=need,
        advice=_FEWER,
        check=check,
        least=cropping.fewest_masks,
    )


def _masks_peak(bytes_per_pixel: int) -> Callable[..., float]:
    """Floats at the size of the `(channels, height, width)` prototypes, and more at `shape`."""
    return lambda protos, masks_in, shape: (
        len(masks_in) * (4 * prod(protos.shape[1:]) + bytes_per_pixel * prod(shape))
    )


def _top_detections(target: str) -> Replace:
    return Replace(
        target,
        reason=_THIN,
        replacement=empty.detections,
        check=expect(params="preds max_det nc"),
    )


_TRAINING = [
    _assigner("ultralytics.utils.tal:TaskAlignedAssigner._forward"),
    _assigner(
        "ultralytics.utils.tal:TaskAlignedAssigner.forward",
        check=checks.class_lacks("_forward"),  # which does the work from 8.3.30
    ),
    _assigner("ultralytics.yolo.utils.tal:TaskAlignedAssigner.forward"),
    Intercept(
        # Another name for `forward`, so that `status` does not take this for the assigner's row.
        "ultralytics.utils.tal:TaskAlignedAssigner.forward.__wrapped__",
        reason=rows.ONLY_COUNTS,
        handlers={"gt_bboxes.shape[1]": assigner.count_if_empty},
        check=checks.contains("self._forward"),
    ),
    Replace(
        "ultralytics.utils.autobatch:autobatch",
        reason="it sets aside the stock assigner's memory, and may find no batch size that fits",
        replacement=autobatch.choose,
        check=autobatch.check,
    ),
    reimplement(
        "ultralytics.utils.loss:v8SegmentationLoss.calculate_segmentation_loss",
        reason=rows.KEEPS_MASKS,
        read=mask_loss.read,
        around=windowed_loss.run,
        rescue=mask_loss.loss_in_pieces,
        recognizer=mask_loss.RECOGNIZER,
        examples=lambda function: [mask_loss.BatchCall.example(function)],
    ),
    *in_both_homes(*_image_mask_loss("ultralytics.utils.loss:v8SegmentationLoss")),
    *_image_mask_loss("ultralytics.yolo.v8.segment.train:SegLoss"),  # until 8.0.110
    Intercept(
        "ultralytics.utils.loss:SegmentLoss26.get_assigned_targets_and_loss",
        reason=_EVERY_MASK,
        handlers={"masks[:, None]": numbered.ForAssigner},
        check=checks.only_compares("masks[:, None]"),
    ),
    reimplement(
        "ultralytics.utils.tal:SegTaskAlignedAssigner.pair_overlaps",
        reason="it intersects every object's mask with every predicted one, over the whole image",
        read=segment_assigner.read,
        implementations=[Implementation(segment_assigner.in_boxes, segment_assigner.RECOGNIZER)],
    ),
    reimplement(
        "ultralytics.models.utils.ops:HungarianMatcher.forward",
        reason=rows.WHOLE_BATCH,
        read=matcher.read,
        implementations=[matcher.match_in_blocks],
        rescue=match_by_image,
        recognizer=matcher.RECOGNIZER,
        examples=matcher.examples,
    ),
]

_PLOTTING = in_both_homes(
    Intercept(
        "ultralytics.utils.plotting:plot_images",
        reason=_EVERY_MASK,
        handlers={"masks[[i]]": numbered.for_plot},
        check=checks.contains("image_masks == index"),
    ),
)

_SEGMENTS = "ultralytics.models.yolo.segment.val:SegmentationValidator"
_VALIDATORS = (
    "ultralytics.models.yolo.detect.val:DetectionValidator",
    "ultralytics.models.yolo.pose.val:PoseValidator",
    "ultralytics.models.yolo.obb.val:OBBValidator",
)

_VALIDATION = in_both_homes(
    *(
        Replace(f"{validator}._process_batch", reason=PAIRS, replacement=validation.process)
        for validator in _VALIDATORS
    ),
    Replace(f"{_SEGMENTS}._process_batch", reason=PAIRS, replacement=mask_scores.process),
    Replace(
        f"{_SEGMENTS}._prepare_batch",
        reason=_EVERY_MASK,
        replacement=label_masks.prepare,
        check=expect(params="self si batch", uses="interpolate"),
    ),
    reimplement(
        f"{_SEGMENTS}.pred_to_json",
        reason="it transposes and compares every pixel of every mask",
        read=mask_json.read,
        implementations=[Implementation(mask_json.encoded, mask_json.RECOGNIZER)],
        around=mask_json.run,
        check=checks.contains("multi_encode"),
    ),
    InPieces(
        f"{_SEGMENTS}.scale_preds",
        reason=rows.FLOAT_MASKS,
        split="predn",
        need=lambda predn, pbatch: (
            4 * predn["masks"].numel() + 5 * len(predn["masks"]) * prod(pbatch["ori_shape"])
        ),
        advice=_FEWER,
        check=expect(uses="scale_masks"),
    ),
    Replace(
        "ultralytics.utils.metrics:ConfusionMatrix.process_batch",
        reason=PAIRS,
        replacement=confusion.process,
    ),
    iou_matrix(
        "ultralytics.utils.metrics:box_iou",
        split="box1",
        need=lambda box1, box2: 24 * len(box1) * len(box2),
    ),
    iou_matrix(
        "ultralytics.utils.metrics:batch_probiou",
        split="obb1",
        need=lambda obb1, obb2: 32 * len(obb1) * len(obb2),
    ),
    iou_matrix(
        "ultralytics.utils.metrics:mask_iou",
        split="mask1",
        need=lambda mask1, mask2: 16 * len(mask1) * len(mask2),
    ),
    iou_matrix(
        "ultralytics.utils.metrics:kpt_iou",
        split="kpt1 area",
        need=lambda kpt1, kpt2: 16 * len(kpt1) * prod(kpt2.shape[:2]),
    ),
)

_PREDICTION = [
    _nms("ultralytics.utils.nms:TorchNMS.fast_nms"),
    _nms("ultralytics.utils.ops:nms_rotated"),
    *in_both_homes(
        _predicted_masks(
            "ultralytics.utils.ops:process_mask",
            need=lambda protos, masks_in, shape, upsample: (
                5 * len(masks_in) * (prod(protos.shape[1:]) + (prod(shape) if upsample else 0))
            ),
        ),
        _predicted_masks("ultralytics.utils.ops:process_mask_upsample", need=_masks_peak(9)),
        _predicted_masks(
            "ultralytics.utils.ops:process_mask_native",
            need=_masks_peak(9),
            check=checks.lacks("h * w"),
        ),
        Replace(
            "ultralytics.utils.plotting:Annotator.masks",
            reason=rows.FLOAT_MASKS,
            replacement=drawing.masks,
        ),
    ),
    # From 8.4.83 it has chunks of its own, which it may hold beside the result.
    _predicted_masks(
        "ultralytics.utils.ops:process_mask_native",
        need=_masks_peak(2),
        check=checks.contains("h * w"),
    ),
    upsampling.patch(
        "ultralytics.models.sam.predict:Predictor.postprocess",
        upsample="ops.scale_masks",
        threshold="masks > self.model.mask_threshold",
        bytes_per_pixel=5,
    ),
]

_EMPTY = [
    *(
        Replace(
            f"ultralytics.models.sam.predict:{predictor}.prompt_inference",
            reason="it fails on no boxes",
            replacement=empty.prompts,
            check=checks.has_parameters("bboxes", "points", "masks"),
        )
        for predictor in ("Predictor", "SAM2Predictor")
    ),
    Replace(
        "ultralytics.utils.ops:scale_masks",
        reason="it fails on no masks",
        replacement=empty.scale_masks,
        check=checks.lacks("masks.shape[1] == 0"),
    ),
    _top_detections("ultralytics.nn.modules.head:Detect.postprocess"),
    _top_detections("ultralytics.utils.ops:v10postprocess"),  # in YOLOv10's own fork
    Replace(
        "ultralytics.nn.modules.head:RTDETRDecoder.forward",
        reason=_THIN,
        replacement=empty.queries,
        check=checks.lacks("feats.shape[1]"),
    ),
]

plugin = Plugin(
    "ultralytics",
    [*_TRAINING, *LOADING, *_PLOTTING, *_VALIDATION, *_PREDICTION, *_EMPTY],
    images=samples.images,
    labels=partial(samples.labels, package="ultralytics"),
    names=partial(samples.names, package="ultralytics"),
    log=partial(samples.log, package="ultralytics"),
    needs=[
        ("TaskAlignedAssigner._forward", "TaskAlignedAssigner.forward"),
        ("TorchNMS.fast_nms", "nms_rotated", None),
        (
            "v8SegmentationLoss.calculate_segmentation_loss",
            "v8SegmentationLoss.single_mask_loss",
            "SegLoss.single_mask_loss",
        ),
        "polygons2masks_overlap",
        "DetectionValidator._process_batch",
        "SegmentationValidator._process_batch",
        "ConfusionMatrix.process_batch",
        "process_mask",
    ],
)

doclayout = Plugin(
    "doclayout-yolo",
    [
        _top_detections("doclayout_yolo.utils.ops:v10postprocess"),
        rows.no_patch("doclayout_yolo.utils.tal:TaskAlignedAssigner.forward"),
    ],
)
