"""What the loader's rows and the others are both made with."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from tritonsafe import InPieces
from tritonsafe.experimental import Patch

PAIRS = "its objects x objects tensors overflow memory on a crowded image"

#: Where these packages were until 8.0.135.
_OLD_HOMES = {
    "ultralytics.utils": "ultralytics.yolo.utils",
    "ultralytics.data": "ultralytics.yolo.data",
    "ultralytics.models.yolo": "ultralytics.yolo.v8",
}


def in_both_homes(*patches: Patch) -> list[Patch]:
    """Those, and the same for the releases that have them in their old packages."""
    found = list(patches)
    for patch in patches:
        for new, old in _OLD_HOMES.items():
            if patch.target.startswith(new):
                found.append(replace(patch, target=patch.target.replace(new, old)))
    return found


def iou_matrix(target: str, split: str, need: Callable[..., float]) -> InPieces:
    return InPieces(target, reason=PAIRS, split=split, need=need, advice="Pass fewer at a time")
