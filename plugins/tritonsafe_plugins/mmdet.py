"""mmdet 2, mmdet 3 and the onedl fork, which differ in where things are kept."""

from __future__ import annotations

from tritonsafe import Guard, Intercept, Plugin, Replace
from tritonsafe.plugin import expect
from tritonsafe_plugins._adapters.mmdet import dynamic_k, empty, fcos, fixed_k, masks, max_iou, run
from tritonsafe_plugins._adapters.mmdet.assigning import Assigning
from tritonsafe_plugins._adapters.mmdet.environment import diagnose
from tritonsafe_plugins._families.assigner import CROWDED
from tritonsafe_plugins._families.mask_loss.loss import TOO_LARGE

_CROWDED = "the boxes x anchors matrix of a crowded image overflows memory"
_DEVICE = "it indexes a CPU tensor with an index on the GPU"
_EMPTY = "it fails on input with no rows"

_HEADS = "mmdet.models.roi_heads"
_ASSIGNERS_V3, _ASSIGNERS_V2 = "mmdet.models.task_modules.assigners", "mmdet.core.bbox.assigners"


def _top_k(target: str, kind: type[Assigning]) -> Replace:
    return Replace(target, CROWDED, kind.assign, under_compile="break", substitute=kind.example)


def _moved_in_v3(assigners: str, coders: str, nms: str) -> list[Guard | Replace]:
    bucketing = f"{coders}.bucketing_bbox_coder"
    return [
        _top_k(f"{assigners}.atss_assigner:ATSSAssigner.assign", fixed_k.Atss),
        _top_k(
            f"{assigners}.task_aligned_assigner:TaskAlignedAssigner.assign", fixed_k.TaskAligned
        ),
        Guard(f"{assigners}.point_assigner:PointAssigner.assign", _DEVICE, expect(uses="arange")),
        Guard(f"{nms}:multiclass_nms", _EMPTY, expect(uses="view")),
        Replace(f"{nms}:fast_nms", _EMPTY, empty.fast_nms, expect(params=empty.FAST_NMS)),
        Replace(
            f"{bucketing}:bbox2bucket", _EMPTY, empty.bbox2bucket, expect(params=empty.BBOX2BUCKET)
        ),
    ]


_V3 = [
    Replace(
        f"{max_iou.V3}:MaxIoUAssigner.assign",
        _CROWDED,
        max_iou.assign_v3,
        max_iou.CHECK_V3,
        under_compile="break",
        substitute=max_iou.example,
    ),
    _top_k(
        f"{_ASSIGNERS_V3}.dynamic_soft_label_assigner:DynamicSoftLabelAssigner.assign",
        dynamic_k.SoftLabel,
    ),
    _top_k(f"{_ASSIGNERS_V3}.sim_ota_assigner:SimOTAAssigner.assign", dynamic_k.SimOta),
    Replace(
        "mmdet.models.dense_heads.rtmdet_ins_head:RTMDetInsHead.loss_mask_by_feat",
        TOO_LARGE,
        masks.loss,
        masks.check,
        under_compile="break",
        substitute=masks.example,
    ),
    *_moved_in_v3(
        _ASSIGNERS_V3,
        "mmdet.models.task_modules.coders",
        "mmdet.models.layers.bbox_nms",
    ),
]
_V2 = [
    Replace(
        f"{max_iou.V2}:MaxIoUAssigner.assign",
        _CROWDED,
        max_iou.assign_v2,
        max_iou.CHECK_V2,
        under_compile="break",
        substitute=max_iou.example,
    ),
    _top_k(f"{_ASSIGNERS_V2}.sim_ota_assigner:SimOTAAssigner._assign", dynamic_k.SimOta),
    *_moved_in_v3(_ASSIGNERS_V2, "mmdet.core.bbox.coder", "mmdet.core.post_processing.bbox_nms"),
]
_BOTH = [
    *(
        Replace(
            f"mmdet.models.dense_heads.fcos_head:FCOSHead.{method}",
            CROWDED,
            fcos.targets,
            under_compile="break",
            substitute=fcos.example,
        )
        for method in ("_get_targets_single", "_get_target_single")  # mmdet 3's, and mmdet 2's
    ),
    Guard(
        f"{_HEADS}.bbox_heads.double_bbox_head:DoubleConvFCBBoxHead.forward",
        _EMPTY,
        expect(uses="view"),
    ),
    Guard(f"{_HEADS}.bbox_heads.sabl_head:SABLHead.cls_forward", _EMPTY, expect(uses="view")),
    Replace(
        f"{_HEADS}.bbox_heads.sabl_head:SABLHead.reg_pred",
        _EMPTY,
        empty.reg_pred,
        expect(params="self x offset_fcs cls_fcs", uses="view"),
    ),
    Replace(
        f"{_HEADS}.point_rend_roi_head:PointRendRoIHead._get_fine_grained_point_feats",
        _EMPTY,
        empty.point_features,
        expect(uses="mask_roi_extractor num_inputs point_sample cat"),
    ),
    Replace(
        "mmcv.ops.point_sample:SimpleRoIAlign.forward",
        _EMPTY,
        empty.roi_features,
        expect(params="self features rois", uses="output_size cat"),
    ),
    *(
        Intercept(
            f"{_HEADS}.mask_heads.mask_point_head:MaskPointHead.{method}",
            "it gives NaN for no rows",
            {"self.loss_point": empty.point_loss},
        )
        for method in ("loss_and_target", "loss")  # mmdet 3's name, and mmdet 2's
    ),
]

_NEEDS: list[str | tuple[str | None, ...]] = [
    "MaxIoUAssigner.assign",
    "ATSSAssigner.assign",
    ("DynamicSoftLabelAssigner.assign", None),
    ("SimOTAAssigner.assign", "SimOTAAssigner._assign", None),
    ("TaskAlignedAssigner.assign", None),
    ("FCOSHead._get_targets_single", "FCOSHead._get_target_single"),
    ("RTMDetInsHead.loss_mask_by_feat", None),
    "PointAssigner.assign",
    "multiclass_nms",
    "fast_nms",
    "bbox2bucket",
    "DoubleConvFCBBoxHead.forward",
    "SABLHead.cls_forward",
    "SABLHead.reg_pred",
    "PointRendRoIHead._get_fine_grained_point_feats",
    "SimpleRoIAlign.forward",
    ("MaskPointHead.loss_and_target", "MaskPointHead.loss"),
]

plugin = Plugin(
    "mmdet", [*_V3, *_V2, *_BOTH], diagnose, images=run.images, log=run.log, needs=_NEEDS
)
