"""`MeanAveragePrecision`, in any release from 1.0."""

import os
import sys
import warnings
from functools import partial

import torch
from torchmetrics.detection import MeanAveragePrecision, helpers

from plugins.common.scenarios import encoding
from plugins.common.scenarios.encoding import ellipses


def item(masks):
    numbers = torch.arange(len(masks))
    boxes = numbers[:, None] + torch.tensor([0.0, 1, 20, 30])
    return {"masks": masks, "boxes": boxes, "labels": numbers % 2, "scores": 1 / (numbers + 1)}


def state_of(metric):
    return {name: getattr(metric, name) for name in metric._defaults}


def evaluate(masks, **options):
    metric = MeanAveragePrecision(**{"iou_type": "segm", **options})
    metric.update([item(masks)], [item(masks)])
    return state_of(metric)


def case_no_masks():
    """Our modules that are loaded by a program that evaluates only boxes. It comes first."""
    state = evaluate(ellipses(12, 200, 230), iou_type="bbox")
    ours = "tritonsafe_plugins.torchmetrics."
    return encoding.digest(state), [name for name in sys.modules if name.startswith(ours)]


case_encoded = partial(encoding.taken, evaluate)
case_left_to_stock = partial(encoding.left, evaluate)
case_encoded_on_a_gpu = partial(encoding.on_a_gpu, evaluate)


def case_faster_coco_eval():
    with_it = partial(evaluate, backend="faster_coco_eval")
    return encoding.taken(with_it), encoding.left(with_it)


def case_metrics():
    """Boxes and masks together, an image with no objects, and torchvision's class for masks."""
    from torchvision.tv_tensors import Mask

    metric = MeanAveragePrecision(iou_type=("bbox", "segm"), class_metrics=True)
    for seed in range(3):
        truth = ellipses(14, 200, 230, seed)
        found = [item(truth.roll(seed + 1, 2)), item(truth[:0])]
        metric.update(found, [item(Mask(truth.byte())), item(truth)])
    return metric.compute()


def case_warnings():
    """Each call warns once, in a trial too, and the warning can be made an error."""
    masks = ellipses(12, 200, 230)
    update = partial(evaluate, masks, max_detection_thresholds=[1, 2, 3])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        states = [encoding.digest(update()) for _ in range(3)]
        warnings.simplefilter("error")
        error = encoding.outcome(update)
    return states, [str(x.message) for x in caught], error


def case_warnings_in_trials():
    if os.environ.get("TRITONSAFE_DISABLE"):
        return case_warnings()
    import tritonsafe

    os.environ["TRITONSAFE_FAST"] = "auto"
    tritonsafe.activate()
    try:
        return case_warnings()
    finally:
        os.environ["TRITONSAFE_FAST"] = "always"
        tritonsafe.activate()


def case_encoding_mutants():
    settings = ("bbox", "segm"), "xyxy", [1, 10, 100], helpers.CocoBackend("pycocotools")
    arguments = *settings, item(ellipses(12, 200, 230)), False
    return encoding.mutants(helpers, "_get_safe_item_values", "encode_masks", arguments)
