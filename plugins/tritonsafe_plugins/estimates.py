"""The peak memory of each family's assigner on a batch, from its labels alone and without torch."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np


class Estimate(NamedTuple):
    family: str
    #: Peak bytes, with the framework's own code and with the plugin.
    stock: float
    ours: float


def for_batch(
    images: Sequence[np.ndarray[Any, Any]], size: int, classes: int, rotated: bool = False
) -> list[Estimate]:
    """Each image is `(n, 4)` corners, as shares of the side of a square of `size` pixels."""
    most = max(map(len, images), default=0)
    points = sum((-(-size // stride)) ** 2 for stride in (8, 16, 32))
    rows = [
        ("ultralytics YOLO", len(images), 25 if rotated else 19, 1),
        ("YOLO-NAS", len(images), 130, 1),
        ("YOLOX", 1, 90 + 12 * classes, 1),
        ("RTMDet", 1, 50 + 24 * classes, 1),
        ("ATSS, TOOD", 1, 36, 1),
        ("FCOS", 1, 50, 1),
        ("R-CNN", 1, 36, 12),
        ("RetinaNet", 1, 36, 9),
    ]
    found = []
    for family, together, each, per_point in rows:
        stock = float(together * most * points * per_point * each)
        found.append(Estimate(family, stock, min(stock, 3e7 + 3e4 * together * most)))
    return found
