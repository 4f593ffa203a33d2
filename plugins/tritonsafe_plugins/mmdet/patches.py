"""mmdet 3, the onedl fork and mmdet 2, which differ in where things are kept."""
# ruff: noqa: E501

from __future__ import annotations

from math import prod
from typing import Any

from tritonsafe import Guard, InPieces, Intercept, Plugin, Replace
from tritonsafe._patches.expect import expect
from tritonsafe_plugins import (
    BY_IMAGE,
    FLOATS,
    MASKS,
    ONLY_COUNTS,
    OTHER_DEVICE,
    PASTING,
    adapted,
    batched,
    denoising,
    later,
    needs,
    pasting,
    thresholded,
)

_V3, _V2 = "mmdet.models.task_modules.assigners", "mmdet.core.bbox.assigners"
_NMS = "mmdet.models.layers.bbox_nms", "mmdet.core.post_processing.bbox_nms"
_CODERS = "mmdet.models.task_modules.coders", "mmdet.core.bbox.coder"
_DENSE, _ROI = "mmdet.models.dense_heads", "mmdet.models.roi_heads"
_PRED = "priors=priors,predicted=bboxes,scores=scores"
_GT, _EMPTY = "boxes=bboxes,labels=labels,masks=masks ignored=bboxes", "it fails on no rows"


def _rescaling(self: Any, scale: Any) -> float:
    if not isinstance(scale, (int, float)):
        sides = self.height, self.width
        scale = min(max(scale) / max(sides), min(scale) / min(sides))
    return float(2 * self.masks.size * scale**2)


# fmt: off
_ASSIGNERS = [
    (f"{_V3}.max_iou_assigner:MaxIoUAssigner.assign", "max_iou:MaxIou", f"{_PRED} {_GT}"),
    (f"{_V2}.max_iou_assigner:MaxIoUAssigner.assign", "max_iou:MaxIou",
        "priors boxes ignored labels"),
    (f"{_V3}.atss_assigner:ATSSAssigner.assign", "fixed_k:Atss", f"{_PRED} levels {_GT}"),
    (f"{_V2}.atss_assigner:ATSSAssigner.assign", "fixed_k:Atss",
        "priors levels boxes ignored labels scores predicted"),
    (f"{_V3}.task_aligned_assigner:TaskAlignedAssigner.assign", "fixed_k:Tood",
        f"{_PRED} {_GT} alpha beta"),
    (f"{_V2}.task_aligned_assigner:TaskAlignedAssigner.assign", "fixed_k:Tood",
        "scores predicted priors boxes ignored labels alpha beta"),
    (f"{_V3}.sim_ota_assigner:SimOTAAssigner.assign", "dynamic_k:SimOta", f"{_PRED} {_GT}"),
    (f"{_V2}.sim_ota_assigner:SimOTAAssigner._assign", "dynamic_k:SimOta",
        "scores priors predicted boxes labels ignored eps"),
    (f"{_V3}.dynamic_soft_label_assigner:DynamicSoftLabelAssigner.assign", "dynamic_k:SoftLabel",
        f"{_PRED} {_GT}"),
    (f"{_DENSE}.fcos_head:FCOSHead._get_targets_single", "fcos:FcosTargets",
        "boxes=bboxes,labels=labels points ranges levels"),
    (f"{_DENSE}.fcos_head:FCOSHead._get_target_single", "fcos:FcosTargets",
        "boxes labels points ranges levels"),
]
_RESHAPES = [
    *(f"{home}:multiclass_nms" for home in _NMS),
    f"{_ROI}.bbox_heads.double_bbox_head:DoubleConvFCBBoxHead.forward",
    f"{_ROI}.bbox_heads.sabl_head:SABLHead.cls_forward",
]
_NO_ROWS = [
    *((f"{home}:fast_nms", "fast_nms") for home in _NMS),
    *((f"{home}.bucketing_bbox_coder:bbox2bucket", "bbox2bucket") for home in _CODERS),
    (f"{_ROI}.bbox_heads.sabl_head:SABLHead.reg_pred", "reg_pred"),
    (f"{_ROI}.point_rend_roi_head:PointRendRoIHead._get_fine_grained_point_feats", "point_feats"),
    ("mmcv.ops.point_sample:SimpleRoIAlign.forward", "roi_features"),
]
_PATCHES = [
    *(adapted(target, f"mmdet.{adapter}", arguments) for target, adapter, arguments in _ASSIGNERS),
    adapted(f"{_DENSE}.rtmdet_ins_head:RTMDetInsHead.loss_mask_by_feat",
        "mmdet.masks:RtmdetMaskLoss", "features weights samples truth", MASKS,
        check=later("mmdet.masks:check")),
    *(Guard(f"{home}.point_assigner:PointAssigner.assign", OTHER_DEVICE, expect(uses="arange"))
        for home in (_V3, _V2)),
    *(Guard(target, _EMPTY, expect(uses="view")) for target in _RESHAPES),
    *(Replace(target, _EMPTY, later(f"mmdet.empty:{name}"), later("mmdet.empty:check", name))
        for target, name in _NO_ROWS),
    *(Intercept(f"{_ROI}.mask_heads.mask_point_head:MaskPointHead.{name}",
        "it gives NaN for no rows", {"self.loss_point": later("mmdet.empty:point_loss")},
        later("common.checks:only_calls", "self.loss_point"))
        for name in ("loss_and_target", "loss")),
    denoising("mmdet.models.layers.transformer.dino_layers:DinoTransformerDecoder.forward"),
]
_HEADS = [
    batched(f"{_DENSE}.rtmdet_head:RTMDetHead.get_targets", "mmdet.heads:RtmdetTargets",
        "scores predicted anchors flags truth metas ignored unmaps"),
    Intercept(f"{_DENSE}.yolox_head:YOLOXHead.loss_by_feat", BY_IMAGE,
        {"multi_apply": later("mmdet.heads:YoloxTargets.in_place_of")}),
]
_BITMAPS = [f"mmdet.{home}.mask.structures:BitmapMasks" for home in ("structures", "core")]
_TWICE, _SMALLER = "it holds every mask twice", "Use a smaller scale, or poly2mask=False"
_FCN = f"{_ROI}.mask_heads.fcn_mask_head"
_OF_BITMAPS: list[tuple[str, str, str, Any]] = [
    ("crop_and_resize", FLOATS, "bboxes self[inds]",
        lambda self, inds: 5 * len(inds) * self.height * self.width),
    ("__getitem__", _TWICE, "index",  # of numbers, and not of bools
        lambda self, index: 2 * len(index) * self.height * self.width * (index.itemsize > 1)),
    ("rescale", _TWICE, "self", _rescaling),
    ("resize", _TWICE, "self", lambda self, out_shape: 2 * len(self) * prod(out_shape)),
    ("pad", _TWICE, "self", lambda self, out_shape: 2 * len(self) * prod(out_shape)),
    ("flip", _TWICE, "self", lambda self: 2 * self.masks.size),
]
_MASKS = [
    *(InPieces(f"{bitmaps}.{name}", reason, split, need, _SMALLER)
        for bitmaps in _BITMAPS for name, reason, split, need in _OF_BITMAPS),
    InPieces(f"{_FCN}:FCNMaskHead._predict_by_feat_single", PASTING, "mask_preds bboxes labels",
        lambda mask_preds, img_meta: pasting(mask_preds, img_meta["ori_shape"]),
        "Lower test_cfg.rcnn.max_per_img, or raise its score_thr"),
    InPieces(f"{_FCN}:_do_paste_mask", PASTING, "masks boxes",
        lambda masks, img_h, img_w, skip_empty:
            0 if skip_empty else 12 * len(masks) * int(img_h) * int(img_w)),
    thresholded(f"{_DENSE}.rtmdet_ins_head:RTMDetInsHead._bbox_mask_post_process",
        "F.interpolate", 9, "masks > cfg.mask_thr_binary"),
    thresholded(f"{_DENSE}.solov2_head:SOLOV2Head._predict_by_feat_single", "F.interpolate", 5,
        "mask_preds > cfg.mask_thr"),
]
_COUNTING = [
    Replace(f"{_V3}.hungarian_assigner:HungarianAssigner.assign",
        "a cost of NaN raises with no cause; this only adds a note", later("mmdet.samples:explain_nan"),
        later("common.checks:takes", "predicted truth meta", None)),
    Intercept("mmdet.datasets.base_det_dataset:BaseDetDataset.full_init", ONLY_COUNTS,
        {"self.filter_data()": later("mmdet.samples:check_labels")}),
    Intercept("mmdet.datasets.coco:CocoDataset.load_annotations", ONLY_COUNTS,
        {"COCO(ann_file)": later("mmdet.samples:check_coco")}),
]
_NEEDS = needs(_PATCHES, "SimOTAAssigner.assign|SimOTAAssigner._assign|",
    "TaskAlignedAssigner.assign|", "FCOSHead._get_targets_single|FCOSHead._get_target_single",
    "DynamicSoftLabelAssigner.assign|", "RTMDetInsHead.loss_mask_by_feat|",
    "DinoTransformerDecoder.forward|",
    "MaskPointHead.loss_and_target|MaskPointHead.loss")
plugin = Plugin("mmdet", [*_PATCHES, *_HEADS, *_MASKS, *_COUNTING],
    later("mmdet.environment:diagnose"), images=later("mmdet.samples:images"),
    log=later("mmdet.samples:log", "mmdet"), needs=_NEEDS)
