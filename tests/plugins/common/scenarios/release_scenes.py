"""Equality scenes for tools/add_release.py, where the other scenarios need more than one release."""

import importlib
from functools import partial

import torch

from plugins.common.scenarios.helpers import yolo_module
from plugins.ultralytics.scenarios import rotated_boxes
from support import crowds


def case_rotated_nms():
    api = importlib.import_module("plugins.ultralytics.scenarios.api")
    boxes, scores = rotated_boxes.clustered(720, 150)
    ranked = boxes[scores.argsort(descending=True)]
    deciding = api.metrics.batch_probiou(ranked, ranked).triu(1).amax(0)[-6:].tolist()
    calls = [*rotated_boxes.hard(720).values(), *((boxes, scores, x) for x in deciding)]
    return [api.nms(*call) for call in calls]


def case_polygons():
    found = []
    for size, polygons, ratio in crowds.hard_polygons(most=255):
        masks, order = yolo_module("data.utils").polygons2masks_overlap(size, polygons, ratio)
        each = yolo_module("data.utils").polygons2masks(size, polygons, 1, ratio)
        found += map(torch.tensor, (masks, order, each))
    return found


def _encoded(package):
    encode = importlib.import_module(f"{package}.utils.amg").mask_to_rle_pytorch
    noise = [torch.rand(4, 70, 90) < share for share in (0, 0.001, 0.5, 1)]
    return repr([encode(x) for x in (*noise, noise[2].mT, noise[2][:, :1], noise[2].int() * 3)])


case_segment_anything, case_sam2 = (partial(_encoded, x) for x in ("segment_anything", "sam2"))
