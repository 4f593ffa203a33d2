"""The projects that detectron2 does not install, from the clone at `DETECTRON2_CHECKOUT`."""

import importlib
import os
import sys
from functools import partial
from pathlib import Path

import torch
from detectron2.config import LazyConfig, get_cfg
from detectron2.modeling import build_model

from plugins.common.scenarios.no_objects import SIDE
from plugins.detectron2.scenarios import no_objects

_PROJECTS = Path(os.environ["DETECTRON2_CHECKOUT"], "projects")


def _imported(project, package):
    sys.path.append(str(_PROJECTS / project))
    return importlib.import_module(package)


def _run(project, name, add_config, image=no_objects.image, changes=()):
    cfg = get_cfg()
    no_objects.point_rend.add_pointrend_config(cfg)
    add_config(cfg)
    cfg.merge_from_file(str(_PROJECTS / project / "configs" / f"{name}.yaml"))
    no_objects.narrow(cfg, changes)
    return no_objects.run(build_model(cfg), partial(image, cfg))


def case_tridentnet():
    add_config = _imported("TridentNet", "tridentnet").add_tridentnet_config
    return _run("TridentNet", "tridentnet_fast_R_50_C4_1x", add_config)


def _with_points(cfg, count):
    found = no_objects.image(cfg, count)
    if count:
        found["instances"].gt_point_coords = found["instances"].gt_boxes.get_centers()[:, None]
        found["instances"].gt_point_labels = torch.ones(count, 1)
    return found


def _point_sup(name):
    add_config = _imported("PointSup", "point_sup").add_point_sup_config
    return _run("PointSup", name, add_config, _with_points)


def _with_surfaces(cfg, count):
    from densepose.structures import DensePoseDataRelative, DensePoseList

    found = no_objects.image(cfg, count)
    labels = {f"dp_{key}": [1.0, 1.0] for key in "xyIUV"}
    labels["segmentation"] = [[0, 0, 90, 0, 90, 90]]
    labels["dp_masks"] = []
    if count:
        surfaces = [DensePoseDataRelative(labels) for _ in range(count)]
        boxes = found["instances"].gt_boxes
        found["instances"].gt_densepose = DensePoseList(surfaces, boxes, (SIDE, SIDE))
    return found


def _densepose(name):
    add_config = _imported("DensePose", "densepose").add_densepose_config
    changes = {"CONV_HEAD_DIM": 32, "DECODER_NUM_CLASSES": 32, "FG_IOU_THRESHOLD": 0.5}
    changes = {f"ROI_DENSEPOSE_HEAD.{key}": value for key, value in changes.items()}
    return _run("DensePose", name, add_config, _with_surfaces, changes)


def _lazy(project, name):
    return no_objects.of_lazy(LazyConfig.load(str(_PROJECTS / project / "configs" / name)).model)


case_point_sup = partial(_point_sup, "mask_rcnn_R_50_FPN_3x_point_sup_coco")
case_implicit_point_sup = partial(
    _point_sup, "implicit_pointrend_R_50_FPN_3x_point_sup_point_aug_coco"
)
case_densepose = partial(_densepose, "densepose_rcnn_R_50_FPN_s1x")
case_densepose_deeplab = partial(_densepose, "densepose_rcnn_R_50_FPN_DL_WC2M_s1x")
case_mvit = partial(_lazy, "MViTv2", "mask_rcnn_mvitv2_t_3x.py")
case_vitdet = partial(_lazy, "ViTDet", "COCO/mask_rcnn_vitdet_b_100ep.py")
case_norm = partial(_lazy, "Rethinking-BatchNorm", "mask_rcnn_BNhead.py")
case_batch_stats = partial(_lazy, "Rethinking-BatchNorm", "mask_rcnn_BNhead_batch_stats.py")
case_sync_norm = partial(_lazy, "Rethinking-BatchNorm", "mask_rcnn_SyncBNhead.py")


def case_shuffled_norm():
    with no_objects.process_group():
        return _lazy("Rethinking-BatchNorm", "mask_rcnn_BNhead_shuffle.py")
