"""The rows of mmdet 3, the onedl fork and mmdet 2."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any, Callable

from tritonsafe import Guard, InPieces, Intercept, Plugin, Replace
from tritonsafe.experimental import Patch, reimplement
from tritonsafe.plugin import expect
from tritonsafe_plugins.common import checks, matching, memory, rows, upsampling
from tritonsafe_plugins.common.detr import decoder
from tritonsafe_plugins.common.mask_loss.loss import loss_in_pieces
from tritonsafe_plugins.mmdet import (
    atss,
    empty,
    environment,
    evaluation,
    fcos,
    fixed_k,
    mask_loss,
    max_iou,
    rtmdet_head,
    samples,
    sim_ota,
    soft_label,
    tood,
    yolox_head,
)

#: Where mmdet 3 has its assigners, and where mmdet 2 has.
_V3, _V2 = "mmdet.models.task_modules.assigners", "mmdet.core.bbox.assigners"
_NMS = "mmdet.models.layers.bbox_nms", "mmdet.core.post_processing.bbox_nms"
_CODERS = "mmdet.models.task_modules.coders", "mmdet.core.bbox.coder"
_DENSE, _ROI = "mmdet.models.dense_heads", "mmdet.models.roi_heads"

_NO_ROWS = "it fails on no rows"


def _max_iou(target: str, read: Callable[..., Any]) -> Replace:
    return reimplement(
        target,
        reason=rows.CROWDED,
        read=read,
        implementations=[max_iou.assign],
        rescue=matching.match_by_anchors,
        recognizer=max_iou.RECOGNIZER,
        examples=max_iou.examples,
    )


def _atss(target: str, read: Callable[..., Any]) -> Replace:
    return reimplement(
        target,
        reason=rows.CROWDED,
        read=read,
        implementations=[atss.assign_sparse],
        rescue=fixed_k.assign_by_boxes,
        recognizer=atss.RECOGNIZER,
        examples=atss.examples,
    )


def _tood(target: str, read: Callable[..., Any]) -> Replace:
    return reimplement(
        target,
        reason=rows.CROWDED,
        read=read,
        implementations=[tood.assign_sparse],
        rescue=fixed_k.assign_by_boxes,
        recognizer=tood.RECOGNIZER,
        examples=tood.examples,
    )


def _sim_ota(target: str, read: Callable[..., Any]) -> Replace:
    return reimplement(
        target,
        reason=rows.CROWDED,
        read=read,
        implementations=[sim_ota.assign_sparse],
        recognizer=sim_ota.RECOGNIZER,
        examples=sim_ota.examples,
    )


def _fcos(target: str, read: Callable[..., Any]) -> Replace:
    return reimplement(
        target,
        reason=rows.CROWDED,
        read=read,
        implementations=[fcos.assign],
        rescue=fcos.assign_by_points,
        recognizer=fcos.RECOGNIZER,
        examples=fcos.examples,
    )


_TRAINING = [
    _max_iou(f"{_V3}.max_iou_assigner:MaxIoUAssigner.assign", max_iou.read),
    _max_iou(f"{_V2}.max_iou_assigner:MaxIoUAssigner.assign", max_iou.read_mmdet_2),
    _atss(f"{_V3}.atss_assigner:ATSSAssigner.assign", atss.read),
    _atss(f"{_V2}.atss_assigner:ATSSAssigner.assign", atss.read_mmdet_2),
    _tood(f"{_V3}.task_aligned_assigner:TaskAlignedAssigner.assign", tood.read),
    _tood(f"{_V2}.task_aligned_assigner:TaskAlignedAssigner.assign", tood.read_mmdet_2),
    _sim_ota(f"{_V3}.sim_ota_assigner:SimOTAAssigner.assign", sim_ota.read),
    _sim_ota(f"{_V2}.sim_ota_assigner:SimOTAAssigner._assign", sim_ota.read_mmdet_2),
    reimplement(
        f"{_V3}.dynamic_soft_label_assigner:DynamicSoftLabelAssigner.assign",
        reason=rows.CROWDED,
        read=soft_label.read,
        implementations=[soft_label.assign_sparse],
        recognizer=soft_label.RECOGNIZER,
        examples=soft_label.examples,
    ),
    _fcos(f"{_DENSE}.fcos_head:FCOSHead._get_targets_single", fcos.read),
    _fcos(f"{_DENSE}.fcos_head:FCOSHead._get_target_single", fcos.read_mmdet_2),
    reimplement(
        f"{_DENSE}.rtmdet_ins_head:RTMDetInsHead.loss_mask_by_feat",
        reason=rows.KEEPS_MASKS,
        check=mask_loss.check,
        read=mask_loss.read,
        around=mask_loss.run,
        rescue=loss_in_pieces,
        recognizer=mask_loss.RECOGNIZER,
        examples=lambda function: [mask_loss.RtmdetMaskCall.example(function)],
    ),
    *(
        Guard(
            f"{home}.point_assigner:PointAssigner.assign",
            reason=rows.OTHER_DEVICE,
            check=expect(uses="arange"),
        )
        for home in (_V3, _V2)
    ),
    decoder.patch("mmdet.models.layers.transformer.dino_layers:DinoTransformerDecoder.forward"),
]

_EMPTY = [
    *(
        Guard(target, reason=_NO_ROWS, check=expect(uses="view"))
        for target in (
            *(f"{home}:multiclass_nms" for home in _NMS),
            f"{_ROI}.bbox_heads.double_bbox_head:DoubleConvFCBBoxHead.forward",
            f"{_ROI}.bbox_heads.sabl_head:SABLHead.cls_forward",
        )
    ),
    *(
        Replace(
            f"{home}:fast_nms",
            reason=_NO_ROWS,
            replacement=empty.fast_nms,
            check=expect(
                params="multi_bboxes multi_scores multi_coeffs score_thr iou_thr top_k max_num"
            ),
        )
        for home in _NMS
    ),
    *(
        Replace(
            f"{home}.bucketing_bbox_coder:bbox2bucket",
            reason=_NO_ROWS,
            replacement=empty.bbox2bucket,
            check=expect(
                params="proposals gt num_buckets scale_factor offset_topk offset_upperbound "
                "cls_ignore_neighbor"
            ),
        )
        for home in _CODERS
    ),
    Replace(
        f"{_ROI}.bbox_heads.sabl_head:SABLHead.reg_pred",
        reason=_NO_ROWS,
        replacement=empty.reg_pred,
        check=expect(params="self x offset_fcs cls_fcs", uses="view"),
    ),
    Replace(
        f"{_ROI}.point_rend_roi_head:PointRendRoIHead._get_fine_grained_point_feats",
        reason=_NO_ROWS,
        replacement=empty.point_feats,
        check=expect(uses="mask_roi_extractor num_inputs point_sample cat"),
    ),
    Replace(
        "mmcv.ops.point_sample:SimpleRoIAlign.forward",
        reason=_NO_ROWS,
        replacement=empty.roi_features,
        check=expect(params="self features rois", uses="output_size cat"),
    ),
    Replace(
        "mmcv.ops.carafe:CARAFEPack.forward",
        reason=_NO_ROWS,
        replacement=empty.carafe,
        check=expect(params="self x", uses="kernel_normalizer"),
    ),
    *(
        Intercept(
            f"{_ROI}.mask_heads.mask_point_head:MaskPointHead.{name}",
            reason="it gives NaN for no rows",
            handlers={"self.loss_point": empty.point_loss},
            check=checks.only_calls("self.loss_point"),
        )
        for name in ("loss_and_target", "loss")
    ),
]

#: `status` does not need these, since other releases have other code.
_OF_MMDET_3 = [
    *(
        Intercept(
            f"{_ROI}.{head}.loss",
            reason="it fails on a batch with no objects and no proposals",
            handlers={"bbox_head.refine_bboxes": empty.box_refiner},
            check=checks.lacks("results_list is None"),
        )
        for head in ("htc_roi_head:HybridTaskCascadeRoIHead", "scnet_roi_head:SCNetRoIHead")
    ),
    Intercept(
        f"{_ROI}.dynamic_roi_head:DynamicRoIHead.loss",
        reason="it fails on an image with no objects and no proposals",
        handlers={"torch.topk(assign_result.max_overlaps, iou_topk)": empty.best_overlaps},
        check=checks.contains("cur_iou.append(ious[-1].item())"),
    ),
    *(
        Replace(
            f"{_ROI}.{head}.predict_bbox",
            reason="with SABL's head, it fails on no proposals",
            replacement=empty.roi_detections,
            check=expect(uses="empty_instances predict_box_type"),
        )
        for head in ("standard_roi_head:StandardRoIHead", "cascade_roi_head:CascadeRoIHead")
    ),
    Replace(
        f"{_DENSE}.base_dense_head:BaseDenseHead._predict_by_feat_single",
        reason="with SSD's head, it fails on any image",
        replacement=empty.dense_detections,
        check=checks.contains("getattr(self.loss_cls, 'custom_cls_channels', False)"),
    ),
]

_FUSED_HEADS = [
    reimplement(
        f"{_DENSE}.rtmdet_head:RTMDetHead.get_targets",
        reason=rows.BY_IMAGE,
        read=rtmdet_head.read,
        implementations=[rtmdet_head.targets_fused],
    ),
    Intercept(
        f"{_DENSE}.yolox_head:YOLOXHead.loss_by_feat",
        reason=rows.BY_IMAGE,
        handlers={"multi_apply": yolox_head.in_place_of},
    ),
]


def _bitmap_masks(masks: str) -> list[Patch]:
    """The rows for the class `BitmapMasks` that has that name."""
    smaller = "Use a smaller scale, or poly2mask=False"
    copying = partial(InPieces, reason="it holds every mask twice", advice=smaller)
    return [
        InPieces(
            f"{masks}.crop_and_resize",
            reason=rows.FLOAT_MASKS,
            split="bboxes self[inds]",
            need=lambda self, inds: 5 * len(inds) * self.height * self.width,
            advice=smaller,
        ),
        copying(f"{masks}.__getitem__", split="index", need=_indexing_peak),
        copying(f"{masks}.rescale", split="self", need=_rescaling_peak),
        copying(f"{masks}.resize", split="self", need=_resizing_peak),
        copying(f"{masks}.pad", split="self", need=_resizing_peak),
        copying(f"{masks}.flip", split="self", need=lambda self: 2 * self.masks.size),
    ]


def _indexing_peak(self: Any, index: Any) -> float:
    """Only an array of numbers can be split, and not one of bools."""
    return 2 * len(index) * self.height * self.width if index.itemsize > 1 else 0


def _rescaling_peak(self: Any, scale: Any) -> float:
    if not isinstance(scale, (int, float)):
        sides = self.height, self.width
        scale = min(max(scale) / max(sides), min(scale) / min(sides))
    return float(2 * self.masks.size * scale**2)


def _resizing_peak(self: Any, out_shape: Any) -> float:
    return float(2 * len(self) * prod(out_shape))


_MASKS = [
    *_bitmap_masks("mmdet.structures.mask.structures:BitmapMasks"),
    *_bitmap_masks("mmdet.core.mask.structures:BitmapMasks"),
    InPieces(
        f"{_ROI}.mask_heads.fcn_mask_head:FCNMaskHead._predict_by_feat_single",
        reason=rows.PASTING,
        split="mask_preds bboxes labels",
        need=lambda mask_preds, img_meta: memory.pasted_masks(mask_preds, img_meta["ori_shape"]),
        advice="Lower test_cfg.rcnn.max_per_img, or raise its score_thr",
    ),
    InPieces(
        f"{_ROI}.mask_heads.fcn_mask_head:_do_paste_mask",
        reason=rows.PASTING,
        split="masks boxes",
        need=lambda masks, img_h, img_w, skip_empty: (
            0 if skip_empty else 12 * len(masks) * int(img_h) * int(img_w)
        ),
    ),
    upsampling.patch(
        f"{_DENSE}.rtmdet_ins_head:RTMDetInsHead._bbox_mask_post_process",
        upsample="F.interpolate",
        threshold="masks > cfg.mask_thr_binary",
        bytes_per_pixel=9,
    ),
    upsampling.patch(
        f"{_DENSE}.solov2_head:SOLOV2Head._predict_by_feat_single",
        upsample="F.interpolate",
        threshold="mask_preds > cfg.mask_thr",
        bytes_per_pixel=5,
    ),
]


_OBSERVING = [
    Replace(
        f"{_V3}.hungarian_assigner:HungarianAssigner.assign",
        reason="a cost of NaN raises with no cause; this only adds a note",
        replacement=samples.explain_nan,
    ),
    Intercept(
        "mmdet.datasets.base_det_dataset:BaseDetDataset.full_init",
        reason=rows.ONLY_COUNTS,
        handlers={"self.filter_data()": samples.check_labels},
    ),
    Intercept(
        "mmdet.datasets.coco:CocoDataset.load_annotations",
        reason=rows.ONLY_COUNTS,
        handlers={"COCO(ann_file)": samples.check_coco},
    ),
]

plugin = Plugin(
    "mmdet",
    [*_TRAINING, *_EMPTY, *_OF_MMDET_3, *_FUSED_HEADS, *_MASKS, *_OBSERVING, *evaluation.PATCHES],
    diagnose=environment.diagnose,
    images=samples.images,
    labels=partial(samples.labels, package="mmdet"),
    names=partial(samples.names, package="mmdet"),
    log=partial(samples.log, package="mmdet"),
    needs=rows.needs_all(
        [*_TRAINING, *_EMPTY],
        but=[
            ("SimOTAAssigner.assign", "SimOTAAssigner._assign", None),
            ("TaskAlignedAssigner.assign", None),
            ("FCOSHead._get_targets_single", "FCOSHead._get_target_single"),
            ("DynamicSoftLabelAssigner.assign", None),
            ("RTMDetInsHead.loss_mask_by_feat", None),
            ("DinoTransformerDecoder.forward", None),
            ("MaskPointHead.loss_and_target", "MaskPointHead.loss"),
        ],
    ),
)
