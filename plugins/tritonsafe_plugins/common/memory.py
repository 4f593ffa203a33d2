"""The peak memory of the frameworks' own code, in bytes, as measured on a CPU in float32.

A patch asks with the shapes of a call, and `estimates` with a data set's labels. A call has phases,
each of which frees most of what the last one made, so its peak is the greatest of a few terms.
This module does not import torch.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from numpy.typing import NDArray

Array = NDArray[Any]

#: On a CPU, temporary tensors of more bytes than this fall out of cache.
CACHE_BYTES = 2**24


class PerImage(NamedTuple):
    """An assigner that takes one image."""

    #: Peak bytes for each box and anchor.
    per_pair: float
    #: The class costs are a later peak: `per_class` for each box, candidate and class, on top of
    #: what is still `held` for each box and anchor.
    per_class: float = 0
    held: float = 0

    def peak(self, boxes: int, anchors: int, classes: int = 0, candidates: float = 1) -> float:
        """`candidates` is the share of the anchors that are near any box."""
        with_classes = self.held + self.per_class * classes * candidates
        return boxes * anchors * max(self.per_pair, with_classes)


MATCHER = PerImage(36)
DETECTRON2_MATCHER = PerImage(24)
MMDET_FCOS = PerImage(50)
TORCHVISION_FCOS = PerImage(36)
#: ATSS and TOOD.
FIXED_K = PerImage(36)
#: YOLOX's and mmdet's.
SIM_OTA = PerImage(105, per_class=12, held=14)
#: A class takes 36 bytes with torch 2.1, and 28 with 2.10.
RTMDET = PerImage(44, per_class=32, held=44)


class PerBatch(NamedTuple):
    """A task-aligned assigner, which takes a padded batch."""

    #: Peak bytes for each box and anchor, and those still `held` beside the dense targets.
    per_pair: float
    held: float = 10
    #: The targets' bytes for each anchor and class.
    per_class: float = 9

    def peak(self, images: int, boxes: int, anchors: int, classes: int, ious: float = 0) -> float:
        """`ious` is the bytes for the overlaps of the pairs, which only the labels can tell."""
        padded = images * boxes * anchors
        targets = self.held * padded + images * anchors * (40 + self.per_class * classes)
        return max(self.per_pair * padded, 4 * padded + ious, targets)


#: By its release, ultralytics' measures a list of pairs, fills matrices, or compares all pairs.
YOLO = PerBatch(19)
YOLO_DENSE = PerBatch(32)
YOLO_ALL_PAIRS = PerBatch(110)
YOLO_ROTATED = PerBatch(25)
#: Its one-hot targets are int64.
YOLO_NAS = PerBatch(130, held=40, per_class=16)

#: For each pixel of ultralytics' mask loss: what each positive keeps for the backward pass, and
#: what each of one image's takes besides.
YOLO_MASK_LOSS = (8, 8)


def overlap_map(objects: int, pixels: float) -> float:
    """ultralytics' loader holds three copies of the `pixels` of all masks, as int32 from 256."""
    return (3 if objects < 256 else 12) * pixels


def detr_matcher(queries: int, boxes: int) -> float:
    """`queries` are those of the whole batch, and `boxes` those that each is compared with."""
    return 64 * queries * boxes


def detr_diagonal(matches: int, has_gradient: bool) -> float:
    """The matrix of IoUs whose diagonal a box loss takes."""
    return (96 if has_gradient else 56) * matches**2


def detr_decoder(images: int, queries: int, width: int, layers: int, weights: float) -> float:
    """What a step takes from the decoder on, with its loss and its backward pass.

    `weights` is the bytes that a layer keeps for each pair of an image's queries. It has a margin,
    because too low a figure ends the run, and too high a one only slows a step. In nine steps
    of seven models it was 1.05 to 1.33 times the measured peak.
    """
    per_query = width * (160 * layers + 80) + weights * queries * (layers + 2)
    return 1.15 * images * queries * per_query


def pasted_masks(masks: Any, size: Sequence[int]) -> float:
    """detectron2's and mmdet's: the result for `(n, ...)` masks, and on a GPU its grids."""
    pixels = len(masks) * int(size[0]) * int(size[1])
    return pixels + (0 if masks.device.type == "cpu" else 13 * min(pixels, 2**28))
