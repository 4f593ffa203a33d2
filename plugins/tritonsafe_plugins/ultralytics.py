"""ultralytics: `TaskAlignedAssigner` and its subclasses, rotated NMS, and the segment loss."""

from __future__ import annotations

from typing import Any

from tritonsafe import Plugin, Replace
from tritonsafe.plugin import expect
from tritonsafe_plugins._adapters.ultralytics import assigner, autobatch, masks, run
from tritonsafe_plugins._families.assigner import (
    CROWDED,
    ONLY_COUNTS,
    class_of,
    names_in,
    parameters_of,
)
from tritonsafe_plugins._families.mask_loss.loss import TOO_LARGE
from tritonsafe_plugins._families.rotated_nms import algorithm as nms

_MATRIX = "its boxes x boxes matrix overflows memory, and is slow"

_OF_BATCH = "self fg_mask masks target_gt_idx target_bboxes batch_idx proto pred_masks imgsz"


def _does_the_work(forward: Any) -> str | None:
    """From 8.3.30 `forward` only calls `_forward`, and retries it when memory runs out."""
    return "this release does the work in _forward" if "_forward" in names_in(forward) else None


def _assigner(module: str, method: str) -> Replace:
    target = f"{module}:TaskAlignedAssigner.{method}"
    return Replace(target, CROWDED, assigner.assign, _does_the_work, "break", assigner.example)


def _takes_a_threshold(function: Any) -> str | None:
    is_usual = parameters_of(function)[:2] in (("scores", "threshold"), ("scores", "iou_threshold"))
    return None if is_usual else "its parameters do not start with boxes, scores and a threshold"


def _nms(target: str) -> Replace:
    return Replace(target, _MATRIX, nms.nms, _takes_a_threshold, "break", nms.example)


def _takes_a_batch(method: Any) -> str | None:
    overlap = " overlap" if "overlap" in parameters_of(method) else ""
    return expect(params=_OF_BATCH + overlap)(method)


def _is_by_image(method: Any) -> str | None:
    if hasattr(class_of(method), "calculate_segmentation_loss"):
        return "this release does the work in calculate_segmentation_loss"
    return None


def _takes_an_image(method: Any) -> str | None:
    return _is_by_image(method) or expect(params="self gt_mask pred proto xyxy area")(method)


def _masks_by_image(kind: str) -> list[Replace]:
    each = f"{kind}.single_mask_loss"
    return [
        Replace(each, TOO_LARGE, masks.of_image, _takes_an_image, "break", masks.example),
        Replace(f"{kind}.__call__", TOO_LARGE, masks.retry, _is_by_image),
    ]


plugin = Plugin(
    "ultralytics",
    [
        _assigner("ultralytics.utils.tal", "_forward"),
        _assigner("ultralytics.utils.tal", "forward"),
        _assigner("ultralytics.yolo.utils.tal", "forward"),  # before 8.0.136
        # Under another name for `forward`, so that `status` does not take it for the assigner's.
        Replace(
            "ultralytics.utils.tal:TaskAlignedAssigner.forward.__wrapped__",
            ONLY_COUNTS,
            assigner.count_if_empty,
            expect(uses="_forward"),
        ),
        Replace(
            "ultralytics.utils.autobatch:autobatch",
            autobatch.RESERVES,
            autobatch.choose,
            autobatch.check,
        ),
        _nms("ultralytics.utils.nms:TorchNMS.fast_nms"),
        _nms("ultralytics.utils.ops:nms_rotated"),  # before 8.3.190
        Replace(
            "ultralytics.utils.loss:v8SegmentationLoss.calculate_segmentation_loss",
            TOO_LARGE,
            masks.of_batch,
            _takes_a_batch,
            under_compile="break",
            substitute=masks.example,
        ),
        *_masks_by_image("ultralytics.utils.loss:v8SegmentationLoss"),  # before 8.0.196
        *_masks_by_image("ultralytics.yolo.utils.loss:v8SegmentationLoss"),  # before 8.0.136
        *_masks_by_image("ultralytics.yolo.v8.segment.train:SegLoss"),  # before 8.0.111
    ],
    images=run.images,
    log=run.log,
    needs=[
        ("TaskAlignedAssigner._forward", "TaskAlignedAssigner.forward"),
        ("TorchNMS.fast_nms", "nms_rotated", None),
        (
            "v8SegmentationLoss.calculate_segmentation_loss",
            "v8SegmentationLoss.single_mask_loss",
            "SegLoss.single_mask_loss",
        ),
    ],
)
