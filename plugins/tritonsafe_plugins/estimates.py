"""The rows of `scan`'s estimates. Each is a family's own memory model, given the labels."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from tritonsafe_plugins._families.dynamic_k import memory as dynamic_k
from tritonsafe_plugins._families.fcos import memory as fcos
from tritonsafe_plugins._families.fixed_k import memory as fixed_k
from tritonsafe_plugins._families.matching import memory as matching
from tritonsafe_plugins._families.memory import Array, Grid, Peaks
from tritonsafe_plugins._families.task_aligned import memory as task_aligned


class Estimate(NamedTuple):
    family: str
    #: Peak bytes, with the framework's own code, and with the plugin, which takes a way that fits.
    stock: float
    ours: float


def for_batch(
    images: Sequence[Array], size: int, classes: int, rotated: bool = False
) -> list[Estimate]:
    """One estimate for each family. One that takes an image at a time has its costliest image's.

    Args:
        images: For each, `(n, 4)` finite x1, y1, x2, y2, as shares of its longer side. For a
            rotated box they are those of its bounding box.
        size: The side in pixels of the square to which images are scaled and padded.
        classes: The number of classes.
        rotated: Whether the boxes are. Only ultralytics trains on them as they are.
    """
    # The clip keeps areas finite. No anchor reaches that far.
    pixels = [(np.clip(x, -1e3, 1e3).T * size).astype(np.float32, order="C") for x in images]
    pixels = pixels or [np.zeros((4, 0), np.float32)]
    three, five = Grid(size, (8, 16, 32)), Grid(size, (8, 16, 32, 64, 128))
    rpn = Grid(size, (4, 8, 16, 32, 64))

    def costliest(peaks: Callable[..., Peaks], *args: Any) -> Peaks:
        stock, ours = zip(*(peaks(boxes, *args) for boxes in pixels))
        return max(stock), max(ours)

    yolo = "ultralytics YOLO OBB" if rotated else "ultralytics YOLO"
    rows = {
        yolo: task_aligned.yolo(pixels, three, classes, rotated),
        "YOLO-NAS": task_aligned.yolo_nas(pixels, three, classes),
        "YOLOX, mmdet SimOTA": costliest(dynamic_k.peaks, three, dynamic_k.SIM_OTA, classes, 2.5),
        "RTMDet": costliest(dynamic_k.peaks, three, dynamic_k.RTMDET, classes, 0),
        "ATSS": costliest(fixed_k.atss, five),
        "TOOD": costliest(fixed_k.tood, five),
        "mmdet FCOS": costliest(fcos.peaks, five, fcos.MMDET),
        "torchvision FCOS": costliest(fcos.peaks, five, fcos.TORCHVISION),
    }
    matchers = {"detectron2": matching.DETECTRON2, "torchvision, mmdet": matching.USUAL}
    for name, need in matchers.items():
        rows[f"{name} R-CNN"] = costliest(matching.peaks, rpn, need, 3, 5.6)
        rows[f"{name} RetinaNet"] = costliest(matching.peaks, five, need, 9, 4.5)
    return [Estimate(family, float(peaks[0]), float(min(peaks))) for family, peaks in rows.items()]
