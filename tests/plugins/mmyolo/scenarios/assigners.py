"""mmyolo's YOLOv7 assigner, called as its head calls it."""

from unittest import mock

import mmcv
import mmdet
import torch

from support import gpu_costs

# mmyolo asserts that these are older than any that has a build for this torch.
with mock.patch.object(mmcv, "__version__", "2.0.0"), mock.patch.object(
    mmdet, "__version__", "3.0.0"
):
    from mmyolo.models.task_modules.assigners.batch_yolov7_assigner import BatchYOLOv7Assigner

SIDE, STRIDES, CLASSES = 128, (8, 16, 32), 4


def assign(move, sizes=(0.05, 0.6)):
    """Three images, of which the second has no objects."""
    predictions = [torch.randn(3, 3, SIDE // n, SIDE // n, 5 + CLASSES) for n in STRIDES]
    images = torch.tensor([0.0] * 7 + [2] * 5)[:, None]
    labels = torch.randint(CLASSES, (12, 1))
    boxes = torch.cat([images, labels, torch.rand(12, 2), torch.empty(12, 2).uniform_(*sizes)], 1)
    targets = torch.stack([torch.cat([boxes, torch.full((12, 1), n)], 1) for n in range(3)])
    priors = torch.tensor([[1.0, 2], [2, 1], [3, 3]]).repeat(3, 1, 1)
    offsets = torch.tensor([[0.0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]])[:, None]
    assigner = BatchYOLOv7Assigner(CLASSES, 3, STRIDES)
    return assigner(
        [*map(move, predictions)], move(targets), (SIDE, SIDE), move(priors), move(offsets)
    )


def case_on_the_cpu():
    return assign(lambda x: x)


def case_on_another_device():
    from support.second_device import move

    found, device = assign(move), move(torch.zeros(1)).device
    assert all(x.device == device for levels in found.values() for x in levels)
    return {name: [x.cpu() for x in levels] for name, levels in found.items()}


def case_costs():
    with gpu_costs.counting() as counts:
        case_on_the_cpu()
    return counts.ops, counts.syncs
