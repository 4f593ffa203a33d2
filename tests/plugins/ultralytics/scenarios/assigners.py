"""The assigners of whichever release is installed, called as its losses call them."""

import importlib
import importlib.util
import inspect

import torch

from plugins.common.scenarios import fused, top_k
from support import crowds

_HOME = "utils" if importlib.util.find_spec("ultralytics.utils") else "yolo.utils"
tal = importlib.import_module(f"ultralytics.{_HOME}.tal")

CLASSES = 5


def _batch(kind, count, seed, half):
    counts, side, classes = crowds.workload(count)
    scores, predicted, points, *truth = crowds.batch(kind, counts, seed, side=side, classes=classes)
    if half:
        scores, points = scores.to(half), points.to(half)
    labels, boxes = torch.cat(truth[:2], 2).split((1, 4), 2)
    return [scores, predicted, points, labels, boxes, truth[2]]


def detect(*scene, kind=tal.TaskAlignedAssigner, **options):
    batch = _batch(*scene)
    assigner = kind(**{"topk": 10, "num_classes": batch[0].shape[2], "alpha": 0.5, **options})
    return lambda: assigner(*batch)


def second_top_k(*scene):
    return detect(*scene, topk=7, topk2=1 + scene[2] % 3)


def rotated(*scene):
    batch = _batch(*scene)
    assigner = tal.RotatedTaskAlignedAssigner(10, batch[0].shape[2], 0.5)
    for place in (1, 4):
        corners = batch[place]
        angle = corners[..., :1] % 3 * (scene[0] != "whole numbers")
        batch[place] = torch.cat([crowds.centred(corners), angle], -1)
    batch[4][0, :2, 2] = torch.tensor([0, 1e-5])[
        : batch[4].shape[1]
    ]  # a side of no length holds a whole strip

    def call():
        boxes = batch[4].clone()  # some releases change them
        return assigner(*batch[:4], boxes, batch[5]), boxes

    return call


def pose(*scene):
    assigner = tal.PoseTaskAlignedAssigner(torch.tensor([0.3, 0.5]), topk=10, num_classes=CLASSES)
    batch = _batch(*scene)
    corners = batch[4].view(3, -1, 2, 2)
    truth = torch.cat([corners, (corners[..., :1] % 3).floor()], -1)
    extra = {"pd_kpts": batch[1].view(3, -1, 2, 2), "gt_kpts": truth}
    if "anc_strides" in inspect.signature(assigner.forward).parameters:
        extra["anc_strides"] = crowds.image("tiny", 1).strides
    return lambda: assigner(*batch, **extra)


def segment(*scene):
    assigner, batch = tal.SegTaskAlignedAssigner(10, CLASSES), _batch(*scene)
    extra = {
        "pd_coef": torch.randn(3, len(batch[2]), 2).round(),
        "mask_scale": torch.full((3, 4), 8 / 320),
        "proto": torch.randn(3, 2, 8, 8).round(),
        "gt_masks": torch.rand(3, batch[4].shape[1], 8, 8) < 0.2,
    }
    return lambda: assigner(*batch, **extra)


class _OwnIou(tal.TaskAlignedAssigner):
    """As forks with Wise-IoU do, it keeps a running mean. So an extra call would change the run."""

    mean = torch.tensor(1.0)

    def iou_calculation(self, boxes, predicted):
        found = (-(boxes - predicted).abs().sum(-1) / 40).exp().pow(1.3)
        self.mean = 0.9 * self.mean + 0.1 * found.nan_to_num().mean()
        return found / (1 + self.mean)


def own_iou(*scene):
    call = detect(*scene, kind=_OwnIou)
    return lambda: (call(), call())


ASSIGNERS = {"detect": detect}
if hasattr(tal, "RotatedTaskAlignedAssigner"):
    ASSIGNERS.update(rotated=rotated, own_iou=own_iou)
if hasattr(tal.TaskAlignedAssigner(), "topk2"):
    ASSIGNERS.update(second_top_k=second_top_k)
if hasattr(tal, "PoseTaskAlignedAssigner"):
    ASSIGNERS.update(pose=pose)
if hasattr(tal, "SegTaskAlignedAssigner"):
    ASSIGNERS.update(segment=segment)

globals().update(top_k.cases(ASSIGNERS), **fused.cases(ASSIGNERS))
