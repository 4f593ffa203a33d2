"""YOLO-NAS's assigner, with a padded batch and with one image, and the whole model."""

import torch
from super_gradients.training import models
from super_gradients.training.losses.ppyolo_loss import PPYoloELoss, TaskAlignedAssigner

from plugins.scenarios import top_k
from plugins.scenarios.common import boxes_of, train
from support import crowds


def _prepare(kind, counts, seed, half):
    scores, predicted, points, labels, boxes, mask = crowds.batch(kind, counts, seed=seed)
    scores, mask = scores.bfloat16() if half else scores, mask if len(counts) > 1 else None
    return lambda: TaskAlignedAssigner()(scores, predicted, points, [], labels, boxes, mask, 5)


ASSIGNERS = {
    "batched": lambda kind, count, *rest: _prepare(kind, (7, 0, count), *rest),
    "one_image": lambda kind, count, *rest: _prepare(kind, (count,), *rest),
}

globals().update(top_k.cases(ASSIGNERS))


def case_model():
    model = models.get("yolo_nas_s", num_classes=3).train()
    loss = PPYoloELoss(3, use_static_assigner=False)

    def losses(step):
        boxes = crowds.centred(boxes_of(200, 128, step))
        targets = torch.cat([torch.zeros(200, 1), torch.arange(200)[:, None] % 3, boxes], 1)
        return {"total": loss(model(torch.rand(2, 3, 128, 128)), targets)[0]}

    return train(model, losses, steps=2)
