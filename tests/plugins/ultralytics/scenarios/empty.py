"""No boxes for SAM, and a thin image for the heads that keep their best 300 anchors."""

import importlib
from types import SimpleNamespace

import numpy as np
import torch

from plugins.common.scenarios.stages import both_ways

THIN = 32, 320  # 210 anchors


def _sam(build, predictor):
    """The real predictor, with a model of random weights."""
    from ultralytics.models import sam
    from ultralytics.models.sam import build as builders

    options = {"imgsz": 1024, "conf": 0.0, "save": False, "verbose": False, "device": "cpu"}
    predicting = getattr(sam, predictor)(overrides=options)
    predicting.setup_model(getattr(builders, build)(), verbose=False)
    predicting.set_image(np.full((90, 120, 3), 99, np.uint8))
    found = []
    for boxes in ([], np.zeros((0, 4)), torch.zeros(0, 4), [[5, 5, 50, 50]]):
        try:
            (result,) = predicting(bboxes=boxes)
            found.append(0 if result.masks is None else len(result.masks))
        except (RuntimeError, AssertionError):
            found.append("error")
    return found


def case_sam():
    return _sam("build_mobile_sam", "Predictor")


def case_sam2():
    return _sam("build_sam2_t", "SAM2Predictor")


def case_sam_on_a_large_image():
    from ultralytics.models import sam

    predicting = sam.Predictor(overrides={"conf": 0.0})
    predicting.model, predicting.batch = SimpleNamespace(mask_threshold=0.0), [["large.png"]]
    found, image = (torch.randn(60, 64, 64), torch.rand(60)), np.zeros((1500, 1500, 3), np.uint8)
    return both_ways(
        400,
        lambda: predicting.postprocess(found, torch.zeros(1, 3, 256, 256), [image])[0].masks.data,
    )


def _thin(kind, name):
    model = getattr(importlib.import_module("ultralytics.nn.tasks"), kind)(
        name, nc=1, verbose=False
    )
    if "v10" in name:
        model.end2end = True  # the newest releases use NMS unless they are told
    with torch.no_grad():
        return tuple(model.eval()(torch.rand(1, 3, *THIN))[0].shape[:2])


def case_yolov10():
    return _thin("DetectionModel", "yolov10n.yaml")


def case_rtdetr():
    return _thin("RTDETRDetectionModel", "yolov8n-rtdetr.yaml")


def case_doclayout():
    from doclayout_yolo.utils import ops

    predictions = torch.rand(1, 210, 4 + 1)
    boxes, scores, _ = ops.v10postprocess(predictions, 300, 1)
    order = predictions[0, :, 4].argsort(descending=True)
    return boxes[0].equal(predictions[0, order, :4]) and scores[0].equal(predictions[0, order, 4])
