"""FCOS's matching, and the whole model."""

from types import SimpleNamespace

import torch
from torchvision.models.detection import FCOS, backbone_utils
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from plugins.common.scenarios import fused, top_k
from plugins.common.scenarios.helpers import boxes_of, train
from support import crowds


def fcos(kind, count, seed, half):
    workload = crowds.workload(count)
    images = workload.images(kind, seed)
    if kind == "NaN":
        images[-1].boxes[3, 0] = torch.nan
    head = SimpleNamespace(compute_loss=lambda *arguments: arguments[-1])
    model = SimpleNamespace(head=head, center_sampling_radius=1.5)
    targets = [{"boxes": x.boxes} for x in images]
    anchors = [crowds.squares(x, 1).to(half or torch.float32) for x in images]
    levels = [(workload.side // stride) ** 2 for stride in (8, 16, 32)]
    return lambda: FCOS.compute_loss(model, targets, {}, anchors, levels)


ASSIGNERS = {"fcos": fcos}

globals().update(top_k.cases(ASSIGNERS), **fused.cases(ASSIGNERS))


def case_model():
    backbone = backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18",
        weights=None,
        returned_layers=[2, 3, 4],
        extra_blocks=LastLevelP6P7(256, 256),
    )
    model = FCOS(backbone, 3, min_size=128)

    def losses(step):
        boxes = [boxes_of(count, 128, step) for count in (400, 0)]
        targets = [{"boxes": x, "labels": torch.arange(len(x)) % 3} for x in boxes]
        return model(list(torch.rand(2, 3, 128, 128)), targets)

    return train(model, losses, steps=2)
