import copy

import cv2
import numpy as np
import torch
from mmdet.datasets import CocoDataset
from mmdet.models import dense_heads
from mmdet.models.roi_heads.mask_heads import fcn_mask_head

from plugins.common.scenarios import data_sets
from plugins.common.scenarios.stages import areas, both_ways, capped, filled, small_boxes
from plugins.mmdet.scenarios import api
from plugins.mmdet.scenarios.evaluation import *  # noqa: F403 - its cases share this process

cv2.setNumThreads(0)

BOXES, ABSENT = small_boxes(600, 512), "absent"
MASKS = api.BitmapMasks(filled(BOXES, 512).numpy(), 512, 512)

#: onedl-mmdetection's `BitmapMasks` takes an array as it is, so some steps fit.
COPIES = not np.shares_memory(api.BitmapMasks(MASKS.masks[:1], 512, 512).masks, MASKS.masks)


def case_targets():
    matched = torch.randint(600, (128,)).numpy()
    boxes = BOXES.numpy()[matched] + 2
    return both_ways(80, lambda: MASKS.crop_and_resize(boxes, (28, 28), matched).masks)


def case_rescaling():
    return both_ways(320, lambda: MASKS.rescale((1000, 600)).masks)


def case_resizing():
    return both_ways(320, lambda: MASKS.resize((600, 600)).masks)


def case_padding():
    return both_ways(320, lambda: MASKS.pad((600, 600)).masks)


def case_flipping():
    return both_ways(240, lambda: MASKS.flip().masks) if COPIES else ABSENT


def case_pasting():
    """As a GPU does it, on whole images."""
    masks = torch.rand(100, 1, 28, 28)
    return both_ways(
        200, lambda: fcn_mask_head._do_paste_mask(masks, BOXES[:100], 512, 512, False)[0]
    )


def case_too_many_masks():
    if api.IS_V2:
        return ABSENT
    head = fcn_mask_head.FCNMaskHead(num_convs=0, num_classes=1)
    meta = {"scale_factor": (2, 2), "ori_shape": (999, 999), "img_path": "crowd.png"}
    given = torch.rand(600, 1, 28, 28), BOXES.clone(), torch.zeros(600).long(), meta
    return capped(
        200,
        lambda: head._predict_by_feat_single(*given, api.Config({"mask_thr_binary": 0.5}), True),
    )


def _predicted(folder, name, **test):
    """A shipped model's masks, for an image that was much larger before it was resized."""
    config = api.Config.fromfile(f"{api.CONFIGS}/{folder}/{name}").model
    config.backbone.init_cfg = None
    config.test_cfg.update(test)
    if "mask_head" in config:
        config.mask_head.update(num_grids=[8] * 5, num_classes=2)
    model = api.build_detector(config).eval()
    meta = {"img_shape": (128, 128), "ori_shape": (1024, 1024), "scale_factor": (0.125, 0.125)}
    features = model.extract_feat(torch.randn(1, 3, 128, 128) * 50)
    head = getattr(model, "mask_head", None) or model.bbox_head
    outputs = head(features)

    def predict():
        given = copy.deepcopy(outputs)  # SOLOv2 changes them
        return head.predict_by_feat(*given, batch_img_metas=[meta], rescale=True)[0].masks

    return both_ways(250, predict, areas)


@torch.no_grad()
def case_rtmdet():
    if not hasattr(dense_heads, "RTMDetInsHead"):
        return ABSENT
    return _predicted(
        "rtmdet", "rtmdet-ins_tiny_8xb32-300e_coco.py", score_thr=0, mask_thr_binary=0.3
    )


@torch.no_grad()
def case_solov2():
    if api.IS_V2:
        return ABSENT
    options = {"score_thr": 0, "filter_thr": 0, "mask_thr": 0.3}
    path = "solov2", "solov2-light_r18_fpn_ms-3x_coco.py"
    return _predicted(*path, **options)


def case_choosing():
    return both_ways(240, lambda: MASKS[np.arange(600)].masks) if COPIES else ABSENT


def case_warning():
    labels = str(data_sets.coco("faulty", 64, {"calm": 3, "faulty": 15_000}, (4, 9)))
    classes = {"classes": ("red", "cyan")}
    options = classes if api.IS_V2 else {"metainfo": classes, "data_prefix": {"img": ""}}
    return len(CocoDataset(ann_file=labels, pipeline=[], **options))
