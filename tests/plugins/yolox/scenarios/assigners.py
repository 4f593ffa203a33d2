"""YOLOX's `get_assignments`, and a whole model."""

import inspect
from unittest import mock

import torch
from yolox import models

from plugins.common.scenarios import fused, top_k
from plugins.common.scenarios.helpers import boxes_of, train
from support import crowds

Head = getattr(models, "YOLOXHead", None) or models.YoloxHead


def sim_ota(kind, count, seed, half):
    if half and kind == "tiny":  # bfloat16 corners would give IoUs on which stock fails
        kind = "duplicates"
    scene = crowds.image(kind, count, seed=seed, classes=(11, 1, 80)[seed % 3])
    head, dtype = Head(scene.logits.shape[1], 1 / 64), torch.bfloat16 if half else torch.float32
    x_shifts, y_shifts = (scene.points / scene.strides[:, None] - 0.5).t()[:, None]
    tensors = {
        "gt_bboxes_per_image": crowds.centred(scene.boxes),
        "gt_classes": scene.labels,
        "bboxes_preds_per_image": crowds.centred(scene.predicted),
        "expanded_strides": scene.strides[None],
        "x_shifts": x_shifts,
        "y_shifts": y_shifts,
        "cls_preds": scene.logits[None],
        "obj_preds": scene.logits[None, :, :1].flip(1),
    }
    given = {name: x.to(dtype) for name, x in tensors.items()}
    given.update(batch_idx=0, num_gt=count, total_num_anchors=len(scene.points), mode="gpu")
    names = inspect.signature(head.get_assignments).parameters
    return lambda: head.get_assignments(*(given.get(name) for name in names))


def head(kind, count, seed, half):
    """The losses, and their gradients, which show each target. Its trainer narrows the labels too."""
    workload = crowds.workload(count, (11, 1, 80)[seed % 3])
    images, model = workload.images(kind, seed), Head(workload.classes, 1 / 64)
    model.use_l1, dtype = seed % 2 == 0, half or torch.float32
    rows = [torch.cat([x.labels[:, None], crowds.centred(x.boxes)], 1) for x in images]
    labels = torch.nn.utils.rnn.pad_sequence([*rows, torch.zeros(120, 5)], batch_first=True)[:-1]
    labels = labels if seed % 4 == 3 else labels.to(dtype)
    outputs = [(crowds.centred(x.predicted), x.logits[:, :1].flip(0), x.logits) for x in images]
    outputs = torch.stack([torch.cat(x, 1) for x in outputs]).to(dtype).requires_grad_()
    strides = images[0].strides.to(dtype)
    xs, ys = (images[0].points / strides[:, None] - 0.5).t()[:, None].to(dtype)
    offsets = [outputs[..., :4] / 100]

    def call():
        losses = model.get_losses(
            None, [xs], [ys], [strides[None]], labels, outputs, offsets, dtype
        )
        gradients = torch.autograd.grad(losses[0], outputs, retain_graph=True)
        return [x.detach() if torch.is_tensor(x) else x for x in losses], gradients

    return call


ASSIGNERS = {"sim_ota": sim_ota}

globals().update(top_k.cases(ASSIGNERS), **fused.cases({"head": head}, within=("get_losses",)))


def case_model():
    neck = (getattr(models, "YOLOPAFPN", None) or models.YoloPafpn)(0.33, 0.125)
    head = Head(80, 0.125)
    head.initialize_biases(1e-2)

    def losses(step):
        images, labels = torch.rand(2, 3, 192, 192), torch.zeros(2, 60, 5)
        labels[0, :, 0] = torch.arange(60)
        labels[0, :, 1:] = crowds.centred(boxes_of(60, 192, step))
        return {"total": head(neck(images), labels, images)[0]}

    return train(torch.nn.ModuleList([neck, head]), losses, steps=2)


def case_own_loss():
    """It keeps a count, as Wise-IoU keeps a mean. So a trial must not run it twice."""
    stock, calls = type(Head(1, 1 / 64).iou_loss), []

    def forward(self, *boxes, stock=stock.forward):
        calls.append(self)
        return stock(self, *boxes) * len(calls)

    with mock.patch.object(stock, "forward", forward):
        return head("trained", 30, 0, None)()


def case_little_room():
    """There is room for stock's assigner, but there would not be if the padding were boxes."""
    from support import free_memory

    with free_memory.only(2 * 10**7):
        return head("trained", 9, 0, None)()
