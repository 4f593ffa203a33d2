"""What each stock assigner needs, as measured on a CPU for float32.

The plugins and `estimates` both read it, so it does not import torch.
"""

from __future__ import annotations

from typing import NamedTuple


class Need(NamedTuple):
    #: Peak bytes for each box and anchor.
    per_pair: float
    #: The class costs are a later peak: `per_class` for each box, candidate and class, on top of
    #: what is still `held` for each box and anchor.
    per_class: float = 0
    held: float = 0

    def with_classes(self, classes: int, candidates: float = 1) -> float:
        """`per_pair`, if this share of the anchors are candidates: those near any box."""
        return max(self.per_pair, self.held + self.per_class * classes * candidates)


YOLO = Need(19)
YOLO_ROTATED = YOLO._replace(per_pair=25)
YOLO_BEFORE_8_4_134 = YOLO._replace(per_pair=32)
YOLO_BEFORE_8_0_52 = YOLO._replace(per_pair=110)
YOLO_NAS = Need(130)

#: YOLOX's and mmdet's.
SIM_OTA = Need(105, per_class=12, held=14)
#: A class takes 36 bytes with torch 2.1, and 28 with 2.10.
RTMDET = Need(44, per_class=32, held=44)

ATSS_AND_TOOD = Need(36)
MMDET_FCOS = Need(50)
TORCHVISION_FCOS = Need(36)

MATCHING = Need(36)
DETECTRON2_MATCHING = Need(24)
