"""torchvision's `image_id`, in each form that data sets give it."""

import torch
from torchvision.models.detection import FasterRCNN

from plugins.common.scenarios.helpers import boxes_of
from plugins.torchvision.scenarios.models import SIDE, rcnn
from support import memory


def _step(counts):
    targets = [
        {"boxes": boxes_of(n, SIDE), "labels": torch.ones(n, dtype=torch.int64), "image_id": name}
        for name, n in counts
    ]
    model = rcnn(FasterRCNN)
    with memory.address_space_limit(5 * 10**8):
        model([torch.rand(3, SIDE, SIDE) for _ in targets], targets)


def case_training():
    for _ in range(2):
        _step([(torch.tensor([7001]), 3), (torch.tensor([4242]), 5000)])
    _step([("faulty\x1b[2J", 10_000), (7002, 9), (777, 4500)])
