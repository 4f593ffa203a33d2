"""mmdet 3, the onedl fork and mmdet 2, which differ in where things are kept."""

from tritonsafe import Guard, Intercept, Plugin, Replace
from tritonsafe._patches.expect import expect
from tritonsafe_plugins import BY_IMAGE, MASKS, OTHER_DEVICE, adapted, batched, later, needs

_V3, _V2 = "mmdet.models.task_modules.assigners", "mmdet.core.bbox.assigners"
_NMS = "mmdet.models.layers.bbox_nms", "mmdet.core.post_processing.bbox_nms"
_CODERS = "mmdet.models.task_modules.coders", "mmdet.core.bbox.coder"
_DENSE, _ROI = "mmdet.models.dense_heads", "mmdet.models.roi_heads"
_PRED = "priors=priors,predicted=bboxes,scores=scores"
_GT, _EMPTY = "boxes=bboxes,labels=labels,masks=masks ignored=bboxes", "it fails on no rows"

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
        "it gives NaN for no rows", {"self.loss_point": later("mmdet.empty:point_loss")})
        for name in ("loss_and_target", "loss")),
]
_HEADS = [
    batched(f"{_DENSE}.rtmdet_head:RTMDetHead.get_targets", "mmdet.heads:RtmdetTargets",
        "scores predicted anchors flags truth metas ignored unmaps"),
    Intercept(f"{_DENSE}.yolox_head:YOLOXHead.loss_by_feat", BY_IMAGE,
        {"multi_apply": later("mmdet.heads:YoloxTargets.in_place_of")}),
]
_NEEDS = needs(_PATCHES, "SimOTAAssigner.assign|SimOTAAssigner._assign|",
    "TaskAlignedAssigner.assign|", "FCOSHead._get_targets_single|FCOSHead._get_target_single",
    "DynamicSoftLabelAssigner.assign|", "RTMDetInsHead.loss_mask_by_feat|",
    "MaskPointHead.loss_and_target|MaskPointHead.loss")
plugin = Plugin("mmdet", [*_PATCHES, *_HEADS], later("mmdet.environment:diagnose"),
    images=later("mmdet.run:images"), log=later("mmdet.run:log", "mmdet"), needs=_NEEDS)
