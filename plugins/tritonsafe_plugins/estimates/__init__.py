"""The rows of `scan`'s estimates. Each is the peak memory of one step of a job, given the labels.

Our figures take predictions to be an untrained model's, and smaller ones list fewer pairs. Rotated
boxes are known only by their bounding boxes. The YOLOX row is for 0.3.0, and pixeltable-yolox
needs less.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from tritonsafe_plugins.common import memory
from tritonsafe_plugins.common.memory import Array
from tritonsafe_plugins.estimates import peaks
from tritonsafe_plugins.estimates.peaks import Grid, Peaks


class Estimate(NamedTuple):
    family: str
    #: Peak bytes, with the framework's own code, and with the plugin, which takes a way that fits.
    stock: float
    ours: float


class Step(NamedTuple):
    """One step of a family's job, on the worst batch that it meets."""

    family: str
    step: str
    #: The packages that have it.
    frameworks: Sequence[str]
    images: int
    #: In the batch's fullest image or mosaic.
    boxes: int
    is_mosaic: bool
    stock: float
    #: None where the plugin runs stock while it fits, and else works in pieces or recomputes.
    ours: float | None


class Sample(NamedTuple):
    #: `(n, 4)` finite x1, y1, x2, y2, as shares of the longer side.
    boxes: Array
    width: float = 1
    height: float = 1


class Split(NamedTuple):
    #: Its most crowded images, the fullest first, and one that is fuller than nine in ten.
    fullest: Sequence[Sample]
    usual: Sample
    classes: int
    is_rotated: bool = False
    has_masks: bool = False
    #: The same split without the copies of boxes that ultralytics leaves out, if it has any.
    merged: Split | None = None


_PACKAGES = {
    "ultralytics": "ultralytics",
    "YOLO-NAS": "super_gradients",
    "YOLOX": "yolox",
    "torchvision": "torchvision",
    "detectron2": "detectron2",
    "RT-DETR": "transformers",
    "rfdetr": "rfdetr",
    **dict.fromkeys(("mmdet", "RTMDet", "ATSS", "TOOD"), "mmdet"),
}
#: Those that train on mosaics by default.
_MOSAIC = ("ultralytics", "YOLO-NAS", "YOLOX", "RTMDet")
_STRIDES = (8, 16, 32)
_QUERIES, _WIDTH, _LAYERS = 300, 256, 6


def _in_pixels(images: Sequence[Array], size: int) -> list[Array]:
    # The clip keeps areas finite. No anchor reaches that far.
    pixels = [(np.clip(x, -1e3, 1e3).T * size).astype(np.float32, order="C") for x in images]
    return pixels or [np.zeros((4, 0), np.float32)]


def _yolo(pixels: list[Array], size: int, classes: int, rotated: bool) -> Estimate:
    both = peaks.yolo(pixels, Grid(size, _STRIDES), classes, rotated)
    return _estimate("ultralytics YOLO OBB" if rotated else "ultralytics YOLO", both)


def _estimate(family: str, both: Peaks) -> Estimate:
    return Estimate(family, float(both[0]), float(min(both)))


def for_batch(
    images: Sequence[Array], size: int, classes: int, rotated: bool = False
) -> list[Estimate]:
    """One estimate for each assigner. One that takes an image at a time has its costliest image's.

    Args:
        images: For each, `(n, 4)` finite x1, y1, x2, y2, as shares of its longer side. For a
            rotated box they are those of its bounding box.
        size: The side in pixels of the square to which images are scaled and padded.
        classes: The number of classes.
        rotated: Whether the boxes are. Only ultralytics trains on them as they are.
    """
    pixels = _in_pixels(images, size)
    three, five = Grid(size, _STRIDES), Grid(size, (8, 16, 32, 64, 128))
    rpn = Grid(size, (4, 8, 16, 32, 64))

    def costliest(of_image: Callable[..., Peaks], *args: Any) -> Peaks:
        stock, ours = zip(*(of_image(boxes, *args) for boxes in pixels))
        return max(stock), max(ours)

    rows = {
        "YOLO-NAS": peaks.yolo_nas(pixels, three, classes),
        "YOLOX, mmdet SimOTA": costliest(peaks.dynamic_k, three, memory.SIM_OTA, classes, 2.5),
        "RTMDet": costliest(peaks.dynamic_k, three, memory.RTMDET, classes, 0),
        "ATSS": costliest(peaks.atss, five),
        "TOOD": costliest(peaks.tood, five),
        "mmdet FCOS": costliest(peaks.fcos, five, memory.MMDET_FCOS),
        "torchvision FCOS": costliest(peaks.fcos, five, memory.TORCHVISION_FCOS),
    }
    matchers = {"detectron2": memory.DETECTRON2_MATCHER, "torchvision, mmdet": memory.MATCHER}
    for name, need in matchers.items():
        rows[f"{name} R-CNN"] = costliest(peaks.matcher, rpn, need, 3, 5.6)
        rows[f"{name} RetinaNet"] = costliest(peaks.matcher, five, need, 9, 4.5)
    return [_yolo(pixels, size, classes, rotated), *map(_estimate, rows, rows.values())]


def _mosaics(split: Split, images: int) -> list[Array]:
    """Tiles are drawn from the images loaded last, so over a run the fullest meets itself."""

    def joined(*tiles: Sample) -> Array:
        corners = np.tile([[0, 0], [0.5, 0], [0, 0.5], [0.5, 0.5]], 2)
        return np.concatenate([tile.boxes / 2 + corner for tile, corner in zip(tiles, corners)])

    fullest, usual = split.fullest[0], split.usual
    return [joined(fullest, usual, usual, fullest), *[joined(*[usual] * 4)] * (images - 1)]


def _step(
    family: str,
    step: str,
    batch: Sequence[Array],
    is_mosaic: bool,
    stock: float,
    ours: float | None = None,
) -> Step:
    frameworks = [package for word, package in _PACKAGES.items() if word in family]
    most = max(map(len, batch))
    return Step(family, step, frameworks, len(batch), most, is_mosaic, stock, ours)


def _assigners(split: Split, batch: list[Array], size: int, is_mosaic: bool) -> list[Step]:
    rows = for_batch(batch, size, split.classes, split.is_rotated)
    return [_step(x.family, "assigner", batch, is_mosaic, x.stock, x.ours) for x in rows]


def _ultralytics(split: Split, batch: list[Array], size: int, is_mosaic: bool) -> list[Step]:
    family, stock, ours = _yolo(_in_pixels(batch, size), size, split.classes, split.is_rotated)
    steps = [_step(family, "assigner", batch, is_mosaic, stock, ours)]
    if split.has_masks:
        pixels, most = (size // 4) ** 2, max(map(len, batch))
        need = memory.overlap_map(most, most * pixels)
        steps.append(_step("ultralytics YOLO", "a loader's masks", batch, is_mosaic, need))
    return steps


def _detrs(batch: list[Array], classes: int) -> Iterator[Step]:
    counts, step = [len(boxes) for boxes in batch], partial(_step, batch=batch, is_mosaic=False)
    stock, ours = peaks.detr_loss(counts, _QUERIES, _LAYERS, classes)
    yield step("RT-DETR, D-FINE", "matching and losses", stock=stock, ours=ours)
    stock, ours = peaks.grouped_matcher(counts, 13 * _QUERIES)
    yield step("rfdetr", "matching", stock=stock, ours=ours)
    queries = _QUERIES + 2 * max(counts) * peaks.denoising_groups(max(counts))
    # transformers' attention is fused. The checkouts keep the weights of eight heads.
    for family, weights in (("transformers RT-DETR", 0), ("D-FINE's checkout", 32)):
        yield step(
            family,
            "decoder",
            stock=memory.detr_decoder(len(batch), queries, _WIDTH, _LAYERS, weights),
        )


def for_training(split: Split, images: int, size: int) -> list[Step]:
    """With `images` in a batch, each scaled and padded to a square of `size` pixels."""
    batch = [sample.boxes for sample in split.fullest[:images]]
    mosaics = _mosaics(split.merged or split, len(batch))
    steps = _ultralytics(split, mosaics, size, is_mosaic=True)
    joined = _assigners(split, _mosaics(split, len(batch)), size, is_mosaic=True)
    plain = _assigners(split, batch, size, is_mosaic=False)
    steps += [a if a.family.startswith(_MOSAIC) else b for a, b in zip(joined[1:], plain[1:])]
    if split.has_masks:
        losses = peaks.yolo_mask_losses(
            _in_pixels(mosaics, size), Grid(size, _STRIDES), (size // 4) ** 2
        )
        for name, need in zip(("ultralytics YOLO11", "ultralytics YOLO26"), losses):
            steps.append(_step(name, "mask loss", mosaics, True, need))
        need = max(
            peaks.resizing_masks(len(x.boxes), x.width, x.height, size) for x in split.fullest
        )
        steps.append(_step("torchvision Mask R-CNN", "resizing masks", batch, False, need))
    return [*steps, *_detrs(batch, split.classes)]


def for_validation(split: Split, images: int, size: int) -> list[Step]:
    """ultralytics computes its loss there too, on twice the batch unless the boxes are rotated."""
    split = split.merged or split
    batch = [sample.boxes for sample in split.fullest[: images * (1 if split.is_rotated else 2)]]
    return _ultralytics(split, batch, size, is_mosaic=False)
