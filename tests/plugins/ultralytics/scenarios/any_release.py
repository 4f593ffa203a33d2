"""Equality scenes for tools/add_release.py, where the other scenarios need more than one release."""

import importlib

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
