"""`COCOEvaluator.process`."""

from functools import partial

import torch
from detectron2.evaluation import COCOEvaluator, coco_evaluation
from detectron2.structures import Boxes, Instances

from plugins.common.scenarios import encoding


def instances(masks, **others):
    numbers = torch.arange(len(masks))
    return Instances(
        masks.shape[-2:],
        pred_boxes=Boxes(numbers[:, None] + torch.tensor([0.0, 1, 20, 30])),
        scores=numbers / numbers,  # the first is NaN
        pred_classes=numbers % 2,
        pred_masks=masks,
        **others,
    )


def evaluate(masks, **others):
    evaluator = object.__new__(COCOEvaluator)  # its constructor reads a data set
    evaluator._cpu_device, evaluator._predictions = torch.device("cpu"), []
    evaluator.process([{"image_id": 7}], [{"instances": instances(masks, **others)}])
    return evaluator._predictions


case_encoded = partial(encoding.taken, evaluate)
case_encoded_on_a_gpu = partial(encoding.on_a_gpu, evaluate)


def case_left_to_stock():
    masks, keypoints = encoding.ellipses(12, 200, 230), torch.ones(12, 17, 3)
    with_keypoints = evaluate(masks, pred_keypoints=keypoints), keypoints
    return {**encoding.left(evaluate), "keypoints": encoding.digest(with_keypoints)}


def case_encoding_mutants():
    arguments = instances(encoding.ellipses(12, 200, 230)), 7
    return encoding.mutants(coco_evaluation, "instances_to_coco_json", "encode_masks", arguments)
