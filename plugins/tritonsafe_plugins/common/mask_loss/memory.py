"""The stock code's peaks in bytes for a batch with masks, as measured on a CPU in float32."""

from __future__ import annotations

import numpy as np

from tritonsafe_plugins.common.memory import Array, Grid
from tritonsafe_plugins.common.task_aligned.memory import enlarged

#: For each pixel of ultralytics' mask loss: what each positive keeps for the backward pass, and
#: what each of one image's takes besides.
YOLO_LOSS = (8, 8)


def overlap_map(objects: int, pixels: float) -> float:
    """ultralytics' loader holds three copies of the `pixels` of all masks, as int32 from 256."""
    return (3 if objects < 256 else 12) * pixels


def _positives(boxes: Array, grid: Grid) -> float:
    """Each box takes up to ten anchors. Boxes that overlap take some of the same."""
    corners, sides = enlarged(boxes)
    covered = np.count_nonzero(grid.depths(corners))
    taken = np.minimum(10, sides.prod(0) * sum(stride**-2 for stride in grid.strides)).sum()
    return float(covered * -np.expm1(-taken / max(1, covered)))


def yolo_losses(images: list[Array], grid: Grid, pixels: int) -> tuple[float, float]:
    """YOLOv8's and YOLO11's, and YOLO26's, which has two heads and compares masks to assign."""
    positives = [_positives(boxes, grid) for boxes in images]
    kept, working = YOLO_LOSS
    objects = sum(boxes.shape[1] for boxes in images)
    earlier = kept * sum(positives) + working * max(positives)
    return pixels * earlier, pixels * (30 * sum(positives) + 8 * objects)


def resizing(objects: int, width: float, height: float, size: int) -> float:
    """torchvision makes floats of one image's masks, at both sizes."""
    return objects * width * height * (4 + 4.5 * (size / max(width, height)) ** 2)
