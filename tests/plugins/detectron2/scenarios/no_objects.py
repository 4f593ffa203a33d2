"""detectron2's model zoo and bundled projects, narrow and with random weights."""

import contextlib
import sys
from functools import partial
from unittest import mock

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.config import get_cfg, instantiate
from detectron2.data import MetadataCatalog
from detectron2.data.detection_utils import annotations_to_instances
from detectron2.modeling import build_model
from detectron2.projects import deeplab, point_rend
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from plugins.common.scenarios import no_objects
from plugins.common.scenarios.no_objects import BOXES, SIDE
from plugins.detectron2.scenarios import models

vars(np).setdefault("bool", bool)  # or stock 0.6 could not draw a polygon

_NARROW = {
    "DEVICE": "cpu",
    "RESNETS.DEPTH": 50,
    "RESNETS.NORM": "BN",
    "RESNETS.STEM_OUT_CHANNELS": 8,
    "RESNETS.RES2_OUT_CHANNELS": 8,
    "RESNETS.WIDTH_PER_GROUP": 2,
    "BACKBONE.FREEZE_AT": 0,
    "FPN.OUT_CHANNELS": 32,
    "ROI_BOX_HEAD.CONV_DIM": 32,
    "ROI_BOX_HEAD.FC_DIM": 8,
    "ROI_MASK_HEAD.CONV_DIM": 32,
    "ROI_KEYPOINT_HEAD.CONV_DIMS": (8,),
    "ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "RPN.POST_NMS_TOPK_TEST": 20,
    "POINT_HEAD.FC_DIM": 8,
}


def narrow(cfg, changes):
    """With these changes under `MODEL`."""
    for key, value in {**_NARROW, **dict(changes)}.items():
        cfg.merge_from_list([f"MODEL.{key}", value])
    cfg.TEST.DETECTIONS_PER_IMAGE = 3
    return cfg


def configured(name, changes=(), add_config=deeplab.add_deeplab_config):
    cfg = get_cfg()
    point_rend.add_pointrend_config(cfg)
    add_config(cfg)
    cfg.merge_from_file(model_zoo.get_config_file(f"{name}.yaml"))
    return narrow(cfg, changes)


def image(cfg, count, background=1):
    """What `DatasetMapper` gives. With no objects, that has no field for masks or keypoints."""
    records = [
        {
            "bbox": box.tolist(),
            "bbox_mode": 0,
            "category_id": 0,
            "segmentation": [box[[0, 1, 2, 1, 2, 3, 0, 3]].tolist()],
            "keypoints": np.tile([*(box[:2] + 20).tolist(), 2], (17, 1)),
        }
        for box in BOXES[:count]
    ]
    found = {"image": torch.rand(3, SIDE, SIDE) * 255, "height": SIDE, "width": SIDE}
    found["instances"] = annotations_to_instances(records, (SIDE, SIDE), cfg.INPUT.MASK_FORMAT)
    found["sem_seg"] = torch.where(no_objects.masks_of(BOXES[:count]).any(0), 0, background)
    if cfg.MODEL.LOAD_PROPOSALS:
        found["proposals"] = Instances(
            (SIDE, SIDE), proposal_boxes=Boxes(BOXES + 2), objectness_logits=torch.ones(2)
        )
    return found


def losses(model, image, counts):
    with EventStorage():
        return model([image(count) for count in counts])


def detections(model, image, changes):
    """The length of each image's fields, with these changes to each module that has the attribute."""
    for module in model.modules():
        vars(module).update({key: changes[key] for key in vars(module).keys() & changes.keys()})
    with torch.no_grad():
        found = model.eval()([image(0), image(0)])
    instances = [x.get("instances", x.get("proposals")) for x in found]
    fields = [{} if x is None else x.get_fields() for x in instances]
    return [{name: len(x) for name, x in each.items()} for each in fields]


_EVALUATIONS = {
    "detections": {"test_score_thresh": 0.0, "threshold": 1e-9},
    "no detections": {"test_score_thresh": 2.0, "threshold": 1e9},
    "no proposals": {"min_box_size": 1e4},
}


def run(model, image):
    found = no_objects.steps(model, partial(losses, model, image))
    for name, changes in _EVALUATIONS.items():
        found[name] = no_objects.outcome(detections, model, image, changes)
    found["nothing proposed"] = no_objects.outcome(
        no_objects.step, model, partial(losses, model, image), (0, 0)
    )
    return found


def of_zoo(name, changes=(), mask_format="polygon"):
    cfg = configured(name, changes)
    cfg.INPUT.MASK_FORMAT = mask_format
    return run(build_model(cfg), partial(image, cfg))


def of_lazy(config):
    if "square_pad" in config.backbone:
        config.backbone.square_pad = config.backbone.net.img_size = SIDE
    if "stages" in config.backbone.get("bottom_up", ()):
        config.backbone.bottom_up.stem.norm = config.backbone.bottom_up.stages.norm = "BN"
    if "head" in config and config.head.get("norm") == "GN":
        config.head.norm = None  # 0.6 cannot build this head with it
    if "roi_heads" in config:
        config.roi_heads.box_predictor.test_topk_per_image = 3
        config.roi_heads.batch_size_per_image = 16
        config.proposal_generator.post_nms_topk = (20, 20)
    return run(instantiate(config), partial(image, get_cfg()))


def of_lazy_config(name):
    return of_lazy(model_zoo.get_config(f"{name}.py").model)


def case_panoptic_with_no_label():
    """Only objects are labelled, so an image with none has no labelled pixel."""
    cfg = configured("COCO-PanopticSegmentation/panoptic_fpn_R_50_1x")
    return run(build_model(cfg), partial(image, cfg, background=255))


@contextlib.contextmanager
def process_group():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def _with_naive_sync_norm(norm):
    """It is plain batch norm unless it believes that there are other ranks."""
    with process_group(), mock.patch("detectron2.utils.comm.get_world_size", lambda: 2):
        return of_zoo("Cityscapes/mask_rcnn_R_50_FPN", {"ROI_MASK_HEAD.NORM": norm})


case_naive_sync_norm = partial(_with_naive_sync_norm, "naiveSyncBN")
case_weighted_sync_norm = partial(_with_naive_sync_norm, "naiveSyncBN_N")


def case_rotated():
    def rotated(count):
        boxes = models.rotated(BOXES[:count])
        return {"image": torch.rand(3, SIDE, SIDE), "instances": models.instances(boxes)}

    return run(models.build({**models.ROTATED, "RPN.PRE_NMS_TOPK_TEST": 20}), rotated)


def case_panoptic_deeplab():
    sys.modules["panopticapi.utils"] = mock.Mock()  # not on PyPI, and only for reading files
    from detectron2.projects import panoptic_deeplab

    changes = {"META_ARCHITECTURE": "PanopticDeepLab", "BACKBONE.NAME": "build_resnet_backbone"}
    changes["RESNETS.OUT_FEATURES"] = ["res2", "res3", "res5"]
    changes["PANOPTIC_DEEPLAB.SIZE_DIVISIBILITY"] = 32
    for head, name in (("SEM_SEG_HEAD", "SemSeg"), ("INS_EMBED_HEAD", "InsEmbed")):
        changes[f"{head}.NAME"] = f"PanopticDeepLab{name}Head"
        changes[f"{head}.IN_FEATURES"] = ["res2", "res3", "res5"]
        changes[f"{head}.PROJECT_FEATURES"] = ["res2", "res3"]
        changes[f"{head}.PROJECT_CHANNELS"] = [8, 8]
        changes[f"{head}.NORM"] = "BN"
    cfg = configured("Base-RCNN-FPN", changes, panoptic_deeplab.add_panoptic_deeplab_config)
    cfg.DATASETS.TRAIN = ("things",)
    MetadataCatalog.get("things").set(
        thing_dataset_id_to_contiguous_id={x: x for x in range(1, 54)},
        label_divisor=1000,
        ignore_label=255,
    )
    targets = panoptic_deeplab.target_generator.PanopticDeepLabTargetGenerator(255, range(1, 54))

    def panoptic(count):
        ids = no_objects.masks_of(BOXES[:count]).any(0).long().numpy()
        segments = [{"id": x, "category_id": x, "iscrowd": 0} for x in np.unique(ids)]
        return {**image(cfg, 0), **targets(ids, segments)}

    return run(build_model(cfg), panoptic)


_POINTS = {"MASK_ON": True, "ROI_MASK_HEAD.POOLER_TYPE": "", "ROI_MASK_HEAD.FC_DIM": 8}
_POINT_REND = {
    **_POINTS,
    "ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": True,
    "ROI_MASK_HEAD.NAME": "PointRendMaskHead",
    "ROI_MASK_HEAD.POINT_HEAD_ON": True,
    "POINT_HEAD.SUBDIVISION_STEPS": 3,
}
_IMPLICIT = {
    **_POINTS,
    "ROI_MASK_HEAD.NAME": "ImplicitPointRendMaskHead",
    "POINT_HEAD.NAME": "ImplicitPointHead",
    "POINT_HEAD.SUBDIVISION_STEPS": 1,
}
_SEMANTIC_POINTS = {"SEM_SEG_HEAD.NAME": "PointRendSemSegHead", "POINT_HEAD.NUM_CLASSES": 54}
_DEEPLAB = {
    "BACKBONE.NAME": "build_resnet_deeplab_backbone",
    "RESNETS.OUT_FEATURES": ["res2", "res5"],
    "SEM_SEG_HEAD.NAME": "DeepLabV3PlusHead",
    "SEM_SEG_HEAD.IN_FEATURES": ["res2", "res5"],
    "SEM_SEG_HEAD.PROJECT_FEATURES": ["res2"],
    "SEM_SEG_HEAD.PROJECT_CHANNELS": [8],
    "SEM_SEG_HEAD.NORM": "BN",
}

case_point_rend = partial(of_zoo, "Base-RCNN-FPN", _POINT_REND, "bitmask")
case_implicit_point_rend = partial(of_zoo, "Base-RCNN-FPN", _IMPLICIT, "bitmask")
case_semantic_point_rend = partial(of_zoo, "Misc/semantic_R_50_FPN_1x", _SEMANTIC_POINTS)
case_deeplab = partial(of_zoo, "Misc/semantic_R_50_FPN_1x", _DEEPLAB)

_ZOO = """
    COCO-Detection/faster_rcnn_R_50_FPN_1x
    COCO-Detection/faster_rcnn_R_50_C4_1x
    COCO-Detection/faster_rcnn_R_50_DC5_1x
    COCO-Detection/fast_rcnn_R_50_FPN_1x
    COCO-Detection/retinanet_R_50_FPN_1x
    COCO-Detection/rpn_R_50_FPN_1x
    COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x
    COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x_giou
    COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x
    COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x
    COCO-PanopticSegmentation/panoptic_fpn_R_50_1x
    Cityscapes/mask_rcnn_R_50_FPN
    Detectron1-Comparisons/keypoint_rcnn_R_50_FPN_1x
    LVISv1-InstanceSegmentation/mask_rcnn_R_50_FPN_1x
    PascalVOC-Detection/faster_rcnn_R_50_FPN
    Misc/cascade_mask_rcnn_R_50_FPN_1x
    Misc/mask_rcnn_R_50_FPN_1x_cls_agnostic
    Misc/mask_rcnn_R_50_FPN_3x_gn
    Misc/mask_rcnn_R_50_FPN_3x_syncbn
    Misc/semantic_R_50_FPN_1x
"""
_LAZY = """
    COCO-Detection/fcos_R_50_FPN_1x
    COCO-InstanceSegmentation/mask_rcnn_regnetx_4gf_dds_fpn_1x
    new_baselines/mask_rcnn_R_50_FPN_50ep_LSJ
"""
globals().update({f"case_{name}": partial(of_zoo, name) for name in _ZOO.split()})
globals().update({f"case_{name}": partial(of_lazy_config, name) for name in _LAZY.split()})
