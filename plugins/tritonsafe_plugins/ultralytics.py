"""ultralytics: `TaskAlignedAssigner` and its subclasses, rotated NMS, and the segment loss."""

from tritonsafe import Plugin, Replace
from tritonsafe_plugins import MASKS, ONLY_COUNTS, adapted, later

_UTILS, _OLD_UTILS = "ultralytics.utils", "ultralytics.yolo.utils"  # until 8.0.135
_LOSSES = [f"{home}.loss:v8SegmentationLoss" for home in (_UTILS, _OLD_UTILS)]
_LOSSES += ["ultralytics.yolo.v8.segment.train:SegLoss"]  # until 8.0.110

_ASSIGNER = "ultralytics.fused:FusedYolo", "scores predicted points labels boxes mask"
_NMS = "ultralytics.nms:YoloNms", "", "its boxes x boxes matrix overflows memory, and is slow"
_OF_BATCH = "is_positive masks objects boxes images features weights size overlap"
_OF_IMAGE = "ultralytics.masks:ImageMaskLoss", "masks weights features boxes areas", MASKS

#: From 8.3.30 `forward` only calls `_forward`, and from 8.0.196 the mask loss takes a whole batch.
_WORKS = later("checks:does_the_work", "_forward")
_BY_IMAGE = later("checks:does_the_work", "calculate_segmentation_loss")

# fmt: off
_PATCHES = [
    adapted(f"{_UTILS}.tal:TaskAlignedAssigner._forward", *_ASSIGNER),
    adapted(f"{_UTILS}.tal:TaskAlignedAssigner.forward", *_ASSIGNER, check=_WORKS),
    adapted(f"{_OLD_UTILS}.tal:TaskAlignedAssigner.forward", *_ASSIGNER),
    # Under another name for `forward`, so that `status` does not take it for the assigner's.
    Replace(f"{_UTILS}.tal:TaskAlignedAssigner.forward.__wrapped__", ONLY_COUNTS,
        later("ultralytics.assigner:count_if_empty"), later("checks:contains", "self._forward")),
    Replace(f"{_UTILS}.autobatch:autobatch",
        "it sets aside the stock assigner's memory, and may find no batch size that fits",
        later("ultralytics.autobatch:choose"), later("ultralytics.autobatch:check")),
    adapted(f"{_UTILS}.nms:TorchNMS.fast_nms", *_NMS),
    adapted(f"{_UTILS}.ops:nms_rotated", *_NMS),
    adapted(f"{_LOSSES[0]}.calculate_segmentation_loss", "ultralytics.masks:BatchMaskLoss",
        _OF_BATCH, MASKS),
    *(adapted(f"{loss}.single_mask_loss", *_OF_IMAGE, check=_BY_IMAGE) for loss in _LOSSES),
    *(Replace(f"{x}.__call__", MASKS, later("ultralytics.masks:retry"), _BY_IMAGE)
        for x in _LOSSES),
]
_NEEDS = [
    ("TaskAlignedAssigner._forward", "TaskAlignedAssigner.forward"),
    ("TorchNMS.fast_nms", "nms_rotated", None),
    ("v8SegmentationLoss.calculate_segmentation_loss", "v8SegmentationLoss.single_mask_loss",
        "SegLoss.single_mask_loss"),
]
plugin = Plugin("ultralytics", _PATCHES, images=later("ultralytics.run:images"),
    log=later("ultralytics.run:log", "ultralytics"), needs=_NEEDS)
