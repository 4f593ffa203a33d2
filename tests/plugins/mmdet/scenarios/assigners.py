"""mmdet's top-k assigners, called as its heads call them."""

import importlib
from functools import partial

import torch
from mmdet.models.dense_heads import FCOSHead

from plugins.common.scenarios import top_k
from plugins.common.scenarios.helpers import boxes_of, train
from plugins.mmdet.scenarios import api
from support import crowds, memory

LEVELS = [1600, 400, 100]


def _call(assigner, scene, priors, scores, v2_arguments, *, levels=(), regions=None, **truth):
    arguments = v2_arguments
    if not api.IS_V2:
        predictions = {} if scores is None else {"scores": scores, "bboxes": scene.predicted}
        arguments = (
            api.InstanceData(priors=priors, **predictions),
            *levels,
            api.InstanceData(**{"bboxes": scene.boxes, "labels": scene.labels, **truth}),
            None if regions is None else api.InstanceData(bboxes=regions),
        )

    def call():
        found = assigner.assign(*arguments)
        metrics = getattr(found, "assign_metrics", None)
        return found.num_gts, found.gt_inds, found.max_overlaps.detach(), found.labels, metrics

    return call


def _scene(kind, count, seed, half):
    scene = crowds.image(kind, count, seed=seed, classes=(11, 1, 80)[seed % 3])
    scene.priors = torch.cat([scene.points, scene.strides[:, None].expand(-1, 2)], 1)
    if half:
        scene.logits, scene.predicted = scene.logits.bfloat16(), scene.predicted.bfloat16()
    return scene


def soft_label(*arguments):
    scene = _scene(*arguments)
    return _call(api.assigners.DynamicSoftLabelAssigner(), scene, scene.priors, scene.logits, None)


def soft_label_with_masks(*arguments):
    """As RTMDet-Ins, and with box objects, which include their edges. One mask is empty."""
    from mmdet.structures.bbox import HorizontalBoxes

    scene = _scene(*arguments)
    masks = torch.zeros(len(scene.boxes), 320, 320, dtype=torch.bool)
    for mask, (x1, y1, x2, y2) in zip(masks[1:], scene.boxes[1:].long()):
        mask[y1:y2, x1 : (x1 + x2) // 2] = True
    assigner = api.assigners.DynamicSoftLabelAssigner(2.0, 9, 2.0)
    truth = {"bboxes": HorizontalBoxes(scene.boxes), "masks": masks}
    return _call(assigner, scene, scene.priors, scene.logits, None, **truth)


def sim_ota(*arguments):
    scene = _scene(*arguments)
    scores, priors = scene.logits.sigmoid(), scene.priors.to(scene.logits.dtype)
    v2 = scores, priors, scene.predicted, scene.boxes, scene.labels
    return _call(api.assigners.SimOTAAssigner(), scene, priors, scores, v2)


def atss(*arguments, alpha=None):
    scene = _scene(*arguments)
    priors, regions = crowds.squares(scene, 8), torch.tensor([[0.0, 0, 150, 90]]).to(scene.boxes)
    scores = None if alpha is None else scene.logits.requires_grad_()
    v2 = priors, LEVELS, scene.boxes, regions, scene.labels
    v2 += () if alpha is None else (scores, scene.predicted)
    assigner = api.assigners.ATSSAssigner(9, alpha, ignore_iof_thr=0.5)
    return _call(assigner, scene, priors, scores, v2, levels=[LEVELS], regions=regions)


def tood(*arguments):
    scene = _scene(*arguments)
    priors, scores = crowds.squares(scene, 8), scene.logits.sigmoid()
    v2 = scores, scene.predicted, priors, scene.boxes, None, scene.labels
    return _call(api.assigners.TaskAlignedAssigner(13), scene, priors, scores, v2)


def fcos(*arguments, **options):
    scene = _scene(*arguments)
    head = FCOSHead(80, 1, stacked_convs=0, feat_channels=1, strides=(8, 16, 32), **options)
    ranges = torch.tensor([[-1, 32], [32, 64], [64, 1e8]]).repeat_interleave(
        torch.tensor(LEVELS), 0
    )
    rest = {
        "points": scene.points.to(scene.logits.dtype),
        "regress_ranges": ranges.to(scene.logits),
        "num_points_per_lvl": LEVELS,
    }
    if api.IS_V2:
        return lambda: head._get_target_single(scene.boxes, scene.labels, **rest)
    truth = api.InstanceData(bboxes=scene.boxes, labels=scene.labels)
    return lambda: head._get_targets_single(truth, **rest)


ASSIGNERS = {
    "sim_ota": sim_ota,
    "atss": atss,
    "ddod": partial(atss, alpha=0.8),
    "tood": tood,
    "fcos": fcos,
    "fcos_centres": partial(fcos, center_sampling=True),
}
if not api.IS_V2:
    ASSIGNERS.update(soft_label=soft_label, soft_label_with_masks=soft_label_with_masks)

globals().update(top_k.cases(ASSIGNERS))


def _trained(model):
    def losses(step):
        boxes = [boxes_of(count, 256, step) for count in (130, 0)]
        return api.losses(model, torch.rand(2, 3, 256, 256), boxes)

    return train(model, losses, steps=2)


def _narrow(folder, name):
    return api.detector(folder, name, stacked_convs=1, feat_channels=32)


def shipped(folder, name):
    model = api.Config.fromfile(f"{api.CONFIGS}/{folder}/{name}").model
    model.backbone.init_cfg = None
    return api.build_detector(model).train()


def case_atss_model():
    return _trained(_narrow("atss", "atss_r50_fpn_1x_coco.py"))


def case_fcos_model():
    name = "r50_caffe_fpn_gn-head_1x" if api.IS_V2 else "r50-caffe_fpn_gn-head_1x"
    return _trained(_narrow("fcos", f"fcos_{name}_coco.py"))


def case_tood_model():
    """For its first epochs it assigns with ATSS."""
    model = _narrow("tood", "tood_r50_fpn_1x_coco.py")
    if api.IS_V2:
        model.bbox_head.epoch = 9
    else:
        importlib.import_module("mmengine").MessageHub.get_current_instance().update_info(
            "epoch", 9
        )
    return _trained(model)


def case_yolox_model():
    name = "yolox_nano_8x8_300e_coco.py" if api.IS_V2 else "yolox_nano_8xb8-300e_coco.py"
    return _trained(shipped("yolox", name))


def case_rtmdet_model():
    return _trained(shipped("rtmdet", "rtmdet_tiny_8xb32-300e_coco.py"))


def case_rtmdet_under_a_cap():
    model = shipped("rtmdet", "rtmdet_tiny_8xb32-300e_coco.py")
    sample = api.DetDataSample(metainfo={"img_shape": (640, 640), "pad_shape": (640, 640)})
    scene = crowds.image("tiny", 15_000, side=640, classes=80)
    sample.gt_instances = api.InstanceData(bboxes=scene.boxes, labels=scene.labels)
    with memory.address_space_limit(2 * 10**9):
        return train(model, lambda _: model(torch.rand(1, 3, 640, 640), [sample], mode="loss"), 1)
