"""mmdet 2, mmdet 3 and the onedl fork, which differ in where things are kept."""

from __future__ import annotations

from tritonsafe import Guard, Plugin, Replace
from tritonsafe.plugin import expect
from tritonsafe_plugins.mmdet import empty, max_iou
from tritonsafe_plugins.mmdet.environment import diagnose

_CROWDED = "the boxes x anchors matrix of a crowded image overflows memory"
_DEVICE = "it indexes a CPU tensor with an index on the GPU"
_EMPTY = "it fails on input with no rows"

_HEADS = "mmdet.models.roi_heads.bbox_heads"


def _patches(assigners: str, coders: str, nms: str) -> list[Guard | Replace]:
    return [
        Guard(f"{assigners}.point_assigner:PointAssigner.assign", _DEVICE, expect(uses="arange")),
        Guard(f"{nms}:multiclass_nms", _EMPTY, expect(uses="view")),
        Replace(f"{nms}:fast_nms", _EMPTY, empty.fast_nms, expect(params=empty.FAST_NMS)),
        Replace(f"{coders}.bucketing_bbox_coder:bbox2bucket", _EMPTY, empty.bbox2bucket, expect(params=empty.BBOX2BUCKET)),
    ]


plugin = Plugin(
    "mmdet",
    [
        Replace(f"{max_iou.V3}:MaxIoUAssigner.assign", _CROWDED, max_iou.assign_v3, max_iou.CHECK_V3),
        *_patches("mmdet.models.task_modules.assigners", "mmdet.models.task_modules.coders", "mmdet.models.layers.bbox_nms"),
        Replace(f"{max_iou.V2}:MaxIoUAssigner.assign", _CROWDED, max_iou.assign_v2, max_iou.CHECK_V2),
        *_patches("mmdet.core.bbox.assigners", "mmdet.core.bbox.coder", "mmdet.core.post_processing.bbox_nms"),
        Guard(f"{_HEADS}.double_bbox_head:DoubleConvFCBBoxHead.forward", _EMPTY, expect(uses="view")),
        Guard(f"{_HEADS}.sabl_head:SABLHead.cls_forward", _EMPTY, expect(uses="view")),
        Replace(f"{_HEADS}.sabl_head:SABLHead.reg_pred", _EMPTY, empty.reg_pred, expect(params="self x offset_fcs cls_fcs", uses="view")),
    ],
    diagnose,
)
