"""mmdet 3's `CocoMetric.process`, and what mmdet 2's test loop does with masks."""

import importlib
from functools import partial

import numpy as np
import torch

from plugins.common.scenarios import encoding
from plugins.mmdet.scenarios.api import IS_V2

utils = importlib.import_module(f"mmdet.{'core' if IS_V2 else 'structures'}.mask.utils")


def by_class(masks):
    arrays = list(masks.numpy())
    return [arrays[:1], [], arrays[1:]]


def _evaluate_2(masks):
    """Mask Scoring R-CNN gives scores too."""
    scored = by_class(masks), [np.ones(1), np.ones(0), np.ones(len(masks[1:]))]
    return utils.encode_mask_results(scored[0]), utils.encode_mask_results(scored)


def _evaluate_3(masks):
    from mmdet.evaluation import CocoMetric

    metric, numbers = CocoMetric(metric="segm"), torch.arange(len(masks))
    found = {"bboxes": torch.ones(len(masks), 4), "scores": numbers / 9, "labels": numbers}
    image = {"img_id": 7, "ori_shape": (200, 230), "instances": []}
    metric.process({}, [{**image, "pred_instances": {**found, "masks": masks}}])
    return metric.results


evaluate = _evaluate_2 if IS_V2 else _evaluate_3

case_encoded = partial(encoding.taken, evaluate)
case_encoded_on_a_gpu = partial(encoding.on_a_gpu, evaluate)


def case_left_to_stock():
    masks = encoding.ellipses(12, 200, 230).numpy()
    arrays = {"flipped": masks[:, ::-1], "read-only": np.broadcast_to(masks[0], masks.shape)}
    found = {
        name: encoding.digest(utils.encode_mask_results([list(x)] if IS_V2 else x))
        for name, x in arrays.items()
    }
    return {**encoding.left(evaluate), **found}


def case_encoding_mutants():
    masks = encoding.ellipses(12, 200, 230)
    arguments = [by_class(masks) if IS_V2 else masks]  # mmdet 3's inferencer gives it a tensor
    return encoding.mutants(utils, "encode_mask_results", "encode_masks", arguments)
