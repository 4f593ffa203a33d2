"""Seeded batches for the fused assigners' kernels, which their torch paths are the oracle for."""

import random

import torch

from support import crowds
from tritonsafe_kernels.dynamic_k import costs
from tritonsafe_kernels.task_aligned import fallback as task_aligned


def _choices(seed):
    choose = random.Random(seed).choice
    counts = choose([(9,), (0, 14, 3), (2, 25)])
    workload = crowds.Workload(counts, choose([128, 160]), choose([1, 3, 20]))
    return choose, crowds.KINDS[seed % len(crowds.KINDS)], workload


def padded(seed, workload=None):
    choose, kind, own = _choices(seed)
    counts, side, classes = workload or own
    scores, predicted, points, labels, boxes, mask = crowds.batch(
        kind, counts, seed, side=side, classes=classes
    )
    boxes[-1, 0] = torch.tensor([0.0, 0, 70, 9])  # it holds the anchors that win ties at 0
    scores[-1, :, 0] *= seed % 4 != 0
    batch = task_aligned.Batch(scores, predicted, points, labels[..., 0], mask[..., 0] > 0, boxes)
    rules = task_aligned.Rules(choose([1, 7, 13]), choose([0.5, 1.0]), 6.0, 1e-9)
    if choose([True, False, False]):
        own = {"least_metric": 1e-9, "divides_first": True, "background": classes}
        return batch, rules._replace(compares_all_pairs=True, **own)
    own = {"growth": choose([(0, 0), (8, 16), (16, 16)]), "second_k": choose([0, 1, 9])}
    return batch, rules._replace(is_complete=True, adds_eps_last=choose([True, False]), **own)


def listed(seed, workload=None):
    choose, kind, own = _choices(seed)
    images = (workload or own).images(kind, seed)
    is_soft, dtype = choose([True, False]), choose([torch.float32, torch.float16, torch.bfloat16])
    rounding = torch.float32 if is_soft or kind == "tiny" else choose([torch.float32, dtype])
    corners = torch.cat([x.boxes for x in images]).to(rounding).float()
    predicted = torch.stack([x.predicted for x in images]).to(rounding).float()
    logits = torch.stack([x.logits for x in images]) * choose([1, 1, 30])
    reach = images[0].strides[:, None].expand(-1, 2) * (1 if is_soft else choose([1.5, 2.5]))
    batch = costs.Batch(
        images=torch.cat([x.labels * 0 + number for number, x in enumerate(images)]),
        labels=torch.cat([x.labels for x in images]),
        corners=corners,
        centres=crowds.centred(corners)[:, :2].to(rounding).float(),
        areas=crowds.centred(corners)[:, 2:].prod(1),
        priors=torch.cat([images[0].points, reach], 1),
        is_valid=(images[0].points[:, 1] > choose([0, 50])).expand(len(images), -1),
        predicted_areas=crowds.centred(predicted)[..., 2:].prod(2),
        predicted=predicted,
        scores=(logits if is_soft else logits.double().sigmoid().clamp(min=1e-30)).to(dtype),
    )
    if is_soft:
        return batch, costs.Rules(True, 13, 3.0, 1e-7, 1e-6, soft_radius=choose([3.0, -30.0]))
    rules = costs.Rules(False, 10, 3.0, 1e-8, penalty=choose([1e5, 1e6, 1e8]), rounding=rounding)
    own = {"needs_box": choose([True, False]), "has_boxes_first": choose([True, False])}
    return batch, rules._replace(class_weight=choose([1.0, 0.3]), **own)
