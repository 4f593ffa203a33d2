"""The measured peaks of the steps with masks and of the DETRs, and the boxes of real mosaics."""

import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

import tritonsafe
from plugins.common.scenarios.estimates import CPU, Batch
from support import memory
from tritonsafe_bench.cases import detr

MASKED = {
    "dense": Batch((400, 50), 320, 3, (0.03, 0.15)),
    "even": Batch((30,) * 3, 448, 3, (0.1, 0.4)),
}
DETR = {"few": (12,) * 6, "crowd": (400, 20, 5)}

#: The boxes of each image, for mosaics.
COUNTS = [380, *range(5, 44)]


def peak(call):
    call()
    with memory.peak() as used:
        call()
    return used.bytes


def _outlines(batch, number):
    return (batch.boxes(number)[:, [0, 1, 2, 1, 2, 3, 0, 3]] * batch.size).view(-1, 4, 2).numpy()


def _criterion(name, batch):
    """The whole loss of a model's real outputs, with its gradient."""
    from torch.utils._pytree import tree_map
    from ultralytics.cfg import get_cfg
    from ultralytics.data.utils import polygons2masks_overlap
    from ultralytics.nn.tasks import SegmentationModel

    torch.manual_seed(0)
    model = SegmentationModel(f"{name}-seg.yaml", nc=batch.classes, verbose=False).train()
    model.args, numbers = get_cfg(), range(len(batch.counts))
    maps, orders = zip(
        *(polygons2masks_overlap([batch.size] * 2, _outlines(batch, n), 4) for n in numbers)
    )
    low, high = torch.cat([batch.boxes(n)[orders[n].copy()] for n in numbers]).split(2, 1)
    masks = torch.from_numpy(np.stack(maps).astype(np.int32))
    targets = {
        "cls": torch.zeros(len(low), 1),
        "bboxes": torch.cat([(low + high) / 2, high - low], 1),
        "batch_idx": torch.tensor(numbers).repeat_interleave(torch.tensor(batch.counts)).float(),
        "masks": masks,
        "sem_masks": torch.zeros_like(masks),
    }
    with torch.no_grad():
        outputs = model(torch.rand(len(masks), 3, batch.size, batch.size))
    outputs, criterion = tree_map(torch.Tensor.requires_grad_, outputs), model.init_criterion()
    return lambda: criterion(outputs, targets)[0].sum().backward()


def case_masks():
    from torchvision.models.detection.transform import GeneralizedRCNNTransform
    from ultralytics.data.utils import polygons2masks_overlap

    tritonsafe.deactivate()
    peaks = {
        (x, name): peak(_criterion(x, batch))
        for x in ("yolo11n", "yolo26n")
        for name, batch in MASKED.items()
    }
    outlines = _outlines(MASKED["dense"], 0) * 2
    peaks["loader"] = peak(lambda: polygons2masks_overlap((640, 640), outlines, 4))
    transform = GeneralizedRCNNTransform(640, 640, [0] * 3, [1] * 3)
    target = {"boxes": torch.rand(100, 4), "masks": torch.ones(100, 300, 400, dtype=torch.uint8)}
    peaks["resizing"] = peak(lambda: transform([torch.rand(3, 300, 400)], [target]))
    return peaks


def case_detr():
    works = {"RT-DETR, D-FINE": detr._loss, "rfdetr": detr._rfdetr}
    calls = {
        (x, name): work(counts, CPU) for x, work in works.items() for name, counts in DETR.items()
    }
    ours = {key: peak(call) for key, call in calls.items()}
    tritonsafe.deactivate()
    return {key: (peak(call), ours[key]) for key, call in calls.items()}


def case_mosaics():
    """The most boxes in a sample of 50 epochs."""
    import cv2
    from ultralytics.cfg import get_cfg
    from ultralytics.data.dataset import YOLODataset

    rng = np.random.default_rng(0)
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    for number, count in enumerate(COUNTS):
        cv2.imwrite(f"images/{number}.png", np.zeros((128, 128, 3), np.uint8))
        rows = (f"0 {x} {y} .1 .1\n" for x, y in rng.uniform(0.1, 0.9, (count, 2)))
        Path(f"labels/{number}.txt").write_text("".join(rows))
    random.seed(0)
    options = SimpleNamespace(imgsz=128, augment=True, hyp=get_cfg(), data={"names": {0: "a"}})
    data = YOLODataset(str(Path("images").resolve()), **vars(options))
    return max(len(data[n]["cls"]) for _ in range(50) for n in range(len(data)))
