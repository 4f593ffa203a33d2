"""rfdetr's evaluation of masks: its own IoU, and its encoding for COCO's metrics."""

import contextlib
import io
from functools import partial

import torch
from pycocotools.coco import COCO
from rfdetr.evaluation import matching
from rfdetr.evaluation.coco_eval import CocoEvaluator

from plugins.common.scenarios import encoding
from plugins.common.scenarios.encoding import ellipses


def evaluator():
    """Its data set has no category 0, so some masks are dropped."""
    truth = COCO()
    truth.dataset = {"images": [], "annotations": [], "categories": [{"id": 1}, {"id": 2}]}
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
    return CocoEvaluator(truth, ["segm"])


def batch(masks):
    numbers = torch.arange(len(masks))
    found = {"masks": masks[:, None], "scores": numbers / 9, "labels": (numbers + 1) % 3}
    return {4: found, 5: {}, 6: {name: x[:1] for name, x in found.items()}}


def evaluate(masks):
    return evaluator().prepare(batch(masks), "segm")


case_encoded = partial(encoding.taken, evaluate)
case_left_to_stock = partial(encoding.left, evaluate)
case_encoded_on_a_gpu = partial(encoding.on_a_gpu, evaluate)


def case_encoding_mutants():
    arguments = evaluator(), batch(ellipses(12, 200, 230))
    name = "prepare_for_coco_segmentation"
    return encoding.mutants(CocoEvaluator, name, "encode_masks", arguments)


def _pair(count=14):
    predicted = ellipses(count, 200, 230, most=60)
    return predicted, predicted[1:].roll(3, 2)


def case_iou():
    predicted, truth = _pair()
    pairs = [
        (predicted, truth),
        (predicted * -0.25, truth * 256),
        (torch.rand(40, 200, 230) < 0.5, truth),
        (predicted, ellipses(13, 77, 301, most=60)),
    ]
    return [matching._compute_mask_iou(*pair) for pair in pairs]


def case_iou_left_to_stock():
    predicted, truth = _pair()
    pairs = [
        (predicted.transpose(1, 2), truth.transpose(1, 2)),
        (predicted[:, None], truth[:, None]),
        (predicted.repeat(2, 1, 1), truth[:0]),
        (predicted[:2], truth[:2]),
    ]
    found = [encoding.outcome(matching._compute_mask_iou, *pair) for pair in pairs]
    with torch.autocast("cpu"):
        return found, matching._compute_mask_iou(predicted, truth)


def case_iou_on_a_gpu():
    """`{masks: (launches, syncs, result)}`, and then the result under autocast."""
    from support import gpu_costs, simulated_gpu

    costs = {}
    with simulated_gpu.running(holds_inputs=True):
        matching._compute_mask_iou(*_pair())
        for count in (14, 40):
            pair = _pair(count)
            with gpu_costs.counting() as counted:
                iou = matching._compute_mask_iou(*pair)
            costs[count] = counted.launches, counted.syncs, iou.cpu()
        with torch.autocast("cuda"):
            return costs, matching._compute_mask_iou(*_pair()).cpu()


def case_iou_mutants():
    return encoding.mutants(matching, "_compute_mask_iou", "mask_iou", _pair())
