"""YOLO-NAS's assigner, with a padded batch and with one image, and the whole model."""

import torch
from super_gradients.training import models
from super_gradients.training.losses.ppyolo_loss import PPYoloELoss, TaskAlignedAssigner

from plugins.common.scenarios import fused, top_k
from plugins.common.scenarios.helpers import boxes_of, train
from support import crowds


def batched(kind, count, seed, half, has_mask=True):
    counts, side, classes = crowds.workload(count)
    scores, *rest, mask = crowds.batch(kind, counts, seed, side=side, classes=classes)
    scores, mask = scores.to(half or torch.float32), mask if has_mask else None
    return lambda: TaskAlignedAssigner()(scores, *rest[:2], [], *rest[2:], mask, classes)


def one_image(kind, count, seed, half):
    whole = crowds.workload(count)
    return batched(kind, whole._replace(counts=(max(whole.counts),)), seed, half, has_mask=False)


ASSIGNERS = {"batched": batched, "one_image": one_image}

globals().update(top_k.cases(ASSIGNERS), **fused.cases(ASSIGNERS))


def case_model():
    model = models.get("yolo_nas_s", num_classes=3).train()
    loss = PPYoloELoss(3, use_static_assigner=False)

    def losses(step):
        boxes = crowds.centred(boxes_of(200, 128, step))
        targets = torch.cat([torch.zeros(200, 1), torch.arange(200)[:, None] % 3, boxes], 1)
        return {"total": loss(model(torch.rand(2, 3, 128, 128)), targets)[0]}

    return train(model, losses, steps=2)
